//! The limits and the role that `token create` is given, and what a new token keeps of the one that it replaces.

use std::time::Duration;

use anyhow::{Result, ensure};
use outboard_base::units::{Size, parse_duration, show_seconds};
use outboard_server::tokens::{Entry, MAX_WEIGHT, Scope, Tenant, TokenError, now_seconds};

use super::role::role;

/// The options of `token create` that say what a token may do.
#[derive(clap::Args)]
pub struct TokenOptions {
    /// The most that all its programs together may hold of each GPU, such as 8G or 50% [default: all]
    #[arg(long, value_name = "SIZE|all", value_parser = parse_memory)]
    memory: Option<Limit<Size>>,
    /// Its share of a contended GPU's time [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_WEIGHT)))]
    weight: Option<u32>,
    /// How long the token lasts, such as 12h, 30d or 3months [default: never]
    #[arg(long, value_name = "TIME|never", value_parser = parse_expiry)]
    expires: Option<Limit<Duration>>,
    /// Let it see and end everyone's sessions, and drain and stop the server
    #[arg(long)]
    operator: bool,
    /// Let it make the tokens of Kubernetes pods and run no programs, for `device-plugin`
    #[arg(long, conflicts_with_all = ["operator", "observer", "memory", "weight"])]
    issuer: bool,
    /// Let it see everyone's sessions and metrics, change nothing and run no programs
    #[arg(long, conflicts_with_all = ["operator", "memory", "weight"])]
    observer: bool,
}

/// A limit that was given, where `None` is the word for no limit.
#[derive(Clone, Copy)]
struct Limit<T>(Option<T>);

fn parse_memory(text: &str) -> Result<Limit<Size>> {
    Ok(Limit(if text.trim().eq_ignore_ascii_case("all") { None } else { Some(text.parse()?) }))
}

fn parse_expiry(text: &str) -> Result<Limit<Duration>> {
    if text.trim().eq_ignore_ascii_case("never") {
        return Ok(Limit(None));
    }
    // Elsewhere a bare number is seconds, but here people mean days by it.
    ensure!(text.contains(char::is_alphabetic), "the time has no unit; write it like 12h or 30d, or write never");
    Ok(Limit(Some(parse_duration(text)?)))
}

impl TokenOptions {
    /// Returns the tenant and the scope of the new token of `name`. The token keeps those limits of `old` that are not
    /// given anew. It is an operator's only if that is asked for, so that replacing a token never hands that right on
    /// unnoticed.
    pub fn apply(&self, name: &str, old: Option<&Entry>) -> Result<(Tenant, Scope), TokenError> {
        let mut tenant = Tenant { name: name.into(), memory: None, weight: 1, operator: self.operator, expires: None };
        let mut scope = Scope { issuer: self.issuer, observer: self.observer, ..Scope::default() };
        if let Some(old) = old {
            if old.has_expired() && self.expires.is_none() {
                return Err(TokenError::Expired(name.into()));
            }
            tenant.expires = old.tenant.expires;
            if !self.issuer && !self.observer {
                tenant.memory = old.tenant.memory;
                tenant.weight = old.tenant.weight;
            }
            scope.gpus = old.scope.gpus.clone();
            if !self.implies_role() {
                scope.issuer = old.scope.issuer;
                scope.observer = old.scope.observer;
            }
        }
        if let Some(Limit(memory)) = self.memory {
            tenant.memory = memory;
        }
        if let Some(weight) = self.weight {
            tenant.weight = weight;
        }
        if let Some(Limit(lasts)) = self.expires {
            tenant.expires = lasts.map(|lasts| now_seconds() + lasts.as_secs());
        }
        Ok((tenant, scope))
    }

    /// Describes what the user did not ask for, and should know of, when `tenant` and `scope` replace `old`.
    pub fn describe_replacing(&self, old: &Entry, tenant: &Tenant, scope: &Scope) -> Option<String> {
        let mut kept = Vec::new();
        if let (None, Some(memory)) = (self.memory, tenant.memory) {
            kept.push(format!("its memory limit of {memory}"));
        }
        if self.weight.is_none() && tenant.weight != 1 {
            kept.push(format!("its weight of {}", tenant.weight));
        }
        if let (None, Some(expiry)) = (self.expires, tenant.expires) {
            kept.push(format!("its expiry in {}", show_seconds(expiry.saturating_sub(now_seconds()))));
        }
        if !self.implies_role() && (scope.issuer || scope.observer) {
            kept.push(format!("its role of {}", role(tenant, scope)));
        }
        let mut facts = Vec::new();
        if !kept.is_empty() {
            facts.push(format!("keeps {}", kept.join(", ")));
        }
        if old.tenant.operator && !tenant.operator {
            facts.push("is no longer an operator, as --operator was not given".into());
        }
        if facts.is_empty() { None } else { Some(format!("{} {}", tenant.name, facts.join("; and "))) }
    }

    /// Returns whether the options say what kind of token it is. Limits on programs imply a token that runs programs.
    fn implies_role(&self) -> bool {
        self.operator || self.issuer || self.observer || self.memory.is_some() || self.weight.is_some()
    }
}
