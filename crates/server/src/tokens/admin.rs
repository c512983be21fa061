//! What an operator's requests do to the file of tokens. A server answers them with these functions, and a command on
//! the server's machine calls them directly, so both give the same results.

use std::path::Path;

use outboard_base::units::{Size, show_seconds};
use outboard_link::Token;
use outboard_protocol::control::Done;
use outboard_protocol::control::tokens::{
    ALL_GPUS, ALL_MEMORY, CreateTokens, Expiry, IfExists, Limits, NO_RESERVE, NewToken, RevokeToken, Role, TokenInfo,
    TokenList, TokensCreated, UpdateToken,
};

use super::caller::Caller;
use super::entry::{Entry, MAX_WEIGHT, Scope, Tenant, now_seconds};
use super::file::{self, TokenError};
use crate::mps_programs::MpsPrograms;

/// Describes stored tokens.
pub fn list(entries: &[Entry]) -> TokenList {
    TokenList { tokens: entries.iter().map(describe).collect() }
}

/// Stores the new tokens: all of them, or none if one is refused.
pub fn create(path: &Path, request: CreateTokens) -> Result<TokensCreated, TokenError> {
    let mut named_tokens = Vec::new();
    for NewToken { name, token, .. } in &request.tokens {
        let token: Option<Token> = token.0.as_str().and_then(|text| text.parse().ok());
        named_tokens.push((name.as_str(), token.ok_or(TokenError::Malformed("token"))?));
    }
    let mut created = TokensCreated::default();
    file::store_all(path, &named_tokens, |index, old| {
        let new = &request.tokens[index];
        match (old, request.if_exists) {
            (Some(_), IfExists::Refuse) => return Err(TokenError::Exists(new.name.clone())),
            (Some(_), IfExists::Skip) => {
                created.skipped.push(new.name.clone());
                return Ok(None);
            }
            (Some(_), IfExists::Replace) | (None, _) => {}
        }
        let (tenant, scope) = terms_of_new(new, request.role, old)?;
        if let Some(old) = old {
            created.notes.extend(describe_replacing(old, &tenant, &scope, &new.limits, request.role));
        }
        Ok(Some((tenant, scope)))
    })?;
    Ok(created)
}

/// Changes a token's limits, and describes the token as it is then.
pub fn update(path: &Path, UpdateToken { name, limits }: UpdateToken) -> Result<TokenInfo, TokenError> {
    file::change_entry(path, &name, |entry| {
        if entry.scope.issued_by.is_some() {
            return Err(TokenError::Issued);
        }
        if entry.has_expired() && limits.expires.is_none() {
            return Err(TokenError::Expired(name.clone()));
        }
        set_limits(&mut entry.tenant, &entry.scope, &limits)?;
        Ok(describe(entry))
    })
}

/// Revokes a token, and those that it has issued.
pub fn revoke(path: &Path, RevokeToken { name }: RevokeToken) -> Result<Done, TokenError> {
    file::revoke(path, &name)?;
    Ok(Done {})
}

/// Returns the tenant and the scope of a new token. The token keeps those limits of `old` that are not given anew. It
/// is an operator's only if that is asked for, so that replacing a token never hands that right on unnoticed.
fn terms_of_new(new: &NewToken, role: Option<Role>, old: Option<&Entry>) -> Result<(Tenant, Scope), TokenError> {
    let operator = role == Some(Role::Operator);
    let mut tenant = Tenant { operator, ..Tenant::named(&new.name) };
    let mut scope =
        Scope { issuer: role == Some(Role::Issuer), observer: role == Some(Role::Observer), ..Scope::default() };
    if let Some(old) = old {
        if old.has_expired() && new.limits.expires.is_none() {
            return Err(TokenError::Expired(new.name.clone()));
        }
        tenant.expires = old.tenant.expires;
        if runs_programs(&scope) {
            tenant.memory = old.tenant.memory;
            tenant.weight = old.tenant.weight;
            tenant.class = old.tenant.class;
            tenant.max_gpus = old.tenant.max_gpus;
            tenant.reserve = old.tenant.reserve;
            tenant.mps = old.tenant.mps;
        }
        scope.gpus = old.scope.gpus.clone();
        // Limits on programs imply a token that runs programs.
        if role.is_none() && !are_on_programs(&new.limits) {
            scope.issuer = old.scope.issuer;
            scope.observer = old.scope.observer;
        }
    }
    set_limits(&mut tenant, &scope, &new.limits)?;
    Ok((tenant, scope))
}

/// Gives `tenant` those of `limits` that are set.
fn set_limits(tenant: &mut Tenant, scope: &Scope, limits: &Limits) -> Result<(), TokenError> {
    if are_on_programs(limits) && !runs_programs(scope) {
        return Err(TokenError::RunsNoPrograms(tenant.name.clone()));
    }
    match limits.memory.as_deref() {
        None => {}
        Some(ALL_MEMORY) => tenant.memory = None,
        Some(size) => tenant.memory = Some(size.parse().map_err(|_| TokenError::Malformed("memory limit"))?),
    }
    match limits.weight {
        None => {}
        Some(weight @ 1..=MAX_WEIGHT) => tenant.weight = weight,
        Some(_) => return Err(TokenError::Malformed("weight")),
    }
    tenant.class = limits.class.or(tenant.class);
    match limits.max_gpus {
        None => {}
        Some(0) => return Err(TokenError::Malformed("number of GPUs")),
        Some(ALL_GPUS) => tenant.max_gpus = None,
        Some(count) => tenant.max_gpus = Some(count),
    }
    match limits.reserve.as_deref() {
        None => {}
        Some(NO_RESERVE) => tenant.reserve = None,
        Some(size) => tenant.reserve = Some(size.parse().map_err(|_| TokenError::Malformed("reserve"))?),
    }
    if limits.mps == Some(true) {
        MpsPrograms::find().map_err(TokenError::NoMps)?;
    }
    tenant.mps = limits.mps.unwrap_or(tenant.mps);
    match limits.expires {
        None => {}
        Some(Expiry::Never) => tenant.expires = None,
        Some(Expiry::After(seconds)) => tenant.expires = Some(now_seconds().saturating_add(seconds)),
        Some(Expiry::At(time)) => tenant.expires = Some(time),
    }
    Ok(())
}

fn are_on_programs(limits: &Limits) -> bool {
    limits.memory.is_some()
        || limits.weight.is_some()
        || limits.class.is_some()
        || limits.max_gpus.is_some()
        || limits.reserve.is_some()
        || limits.mps.is_some()
}

fn runs_programs(scope: &Scope) -> bool {
    !scope.issuer && !scope.observer
}

/// Describes what the user did not ask for, and should know of, when `tenant` and `scope` replace `old`.
fn describe_replacing(
    old: &Entry,
    tenant: &Tenant,
    scope: &Scope,
    given: &Limits,
    role: Option<Role>,
) -> Option<String> {
    let mut kept = Vec::new();
    if let (None, Some(memory)) = (&given.memory, tenant.memory) {
        kept.push(format!("its memory limit of {memory}"));
    }
    if given.weight.is_none() && tenant.weight != 1 {
        kept.push(format!("its weight of {}", tenant.weight));
    }
    if let (None, Some(class)) = (given.class, tenant.class) {
        kept.push(format!("its class of {class}"));
    }
    if let (None, Some(count)) = (given.max_gpus, tenant.max_gpus) {
        kept.push(format!("its limit of {count} on GPUs"));
    }
    if let (None, Some(reserve)) = (&given.reserve, tenant.reserve) {
        kept.push(format!("its reserve of {reserve}"));
    }
    if given.mps.is_none() && tenant.mps {
        kept.push("its use of MPS".into());
    }
    if let (None, Some(expiry)) = (given.expires, tenant.expires) {
        kept.push(format!("its expiry in {}", show_seconds(expiry.saturating_sub(now_seconds()))));
    }
    if role.is_none() && !runs_programs(scope) {
        kept.push(format!("its role of {}", role_name(tenant, scope)));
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

fn describe(entry: &Entry) -> TokenInfo {
    let Entry { tenant, scope, created, .. } = entry;
    TokenInfo {
        name: tenant.name.clone(),
        role: role_name(tenant, scope).into(),
        memory: tenant.memory.map(Size::exact),
        weight: tenant.weight,
        class: Caller::of_entry(entry).highest_class(),
        max_gpus: tenant.max_gpus,
        reserve: tenant.reserve.map(Size::exact),
        mps: tenant.mps,
        created: *created,
        expires: tenant.expires,
        gpus: scope.gpus.clone(),
        node: scope.node.clone(),
    }
}

/// Returns what kind of token it is, as listings name it.
fn role_name(tenant: &Tenant, scope: &Scope) -> &'static str {
    if tenant.operator {
        "operator"
    } else if scope.issuer {
        "issuer"
    } else if scope.observer {
        "observer"
    } else if scope.node.is_some() {
        "pod"
    } else {
        "tenant"
    }
}
