//! `outboard token`. It works on a server's files, so the server need not run, and follows at once if it does.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use outboard_link::{Address, Endpoint, Token};
use outboard_pool::units::{Size, parse_duration, show_seconds};
use outboard_server::DEFAULT_PORT;
use outboard_server::state_dir::StateDir;
use outboard_server::tokens::{self, MAX_WEIGHT, Scope, Tenant, now_seconds};
use serde_json::json;

use super::serve::{Advertised, parse_advertise};
use crate::output;
use crate::target::Local;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a tenant's token, and print the address that holds it
    Create(Create),
    /// List the tokens' names and limits
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        local: Local,
    },
    /// Withdraw a token, which ends its sessions
    Revoke {
        name: String,
        #[command(flatten)]
        local: Local,
    },
}

#[derive(clap::Args)]
struct Create {
    /// The tenant's name, as listings show it
    name: String,
    /// The most that all its programs together may hold of each GPU, such as 8G or 50%
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Its share of a contended GPU's time
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_WEIGHT)))]
    weight: u32,
    /// How long the token lasts, such as 12h or 30d [default: for ever]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    expires: Option<Duration>,
    /// Let it see and end everyone's sessions, and drain and stop the server
    #[arg(long)]
    operator: bool,
    /// Let it make the tokens of Kubernetes pods and run no programs, for `device-plugin`
    #[arg(long, conflicts_with_all = ["operator", "observer", "memory", "weight"])]
    issuer: bool,
    /// Let it see everyone's sessions and metrics, change nothing and run no programs
    #[arg(long, conflicts_with_all = ["operator", "memory", "weight"])]
    observer: bool,
    /// Take the token from this file, such as a mounted secret, and print no address
    #[arg(long, value_name = "FILE", conflicts_with = "advertise")]
    from: Option<PathBuf>,
    /// Revoke any token that has this name
    #[arg(long)]
    replace: bool,
    /// What the address should name [default: what the server advertises]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_advertise)]
    advertise: Option<Advertised>,
    #[command(flatten)]
    local: Local,
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Create(create) => create.run()?,
        Action::List { json, local } => list(&local.state_dir()?, json)?,
        Action::Revoke { name, local } => {
            tokens::revoke(&local.state_dir()?.tokens(), &name)?;
            output::line(format!("Revoked the token of {name}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Create {
    fn run(self) -> Result<()> {
        let Create { name, memory, weight, expires, operator, issuer, observer, from, replace, advertise, local } =
            self;
        let expires = expires.map(|lasts| now_seconds() + lasts.as_secs());
        let (tenant, state_dir) = (Tenant { name, memory, weight, operator, expires }, local.state_dir()?);
        let scope = Scope { issuer, observer, ..Scope::default() };
        let Some(path) = from else {
            return output::line(create_scoped(&state_dir, tenant, scope, replace, advertise)?.with_token());
        };
        let done = format!("Stored the token of {}", tenant.name);
        tokens::store(&state_dir.tokens(), tenant, scope, &read(&path)?, replace)?;
        output::line(done)
    }
}

/// The token that is alone in a file.
pub fn read(path: &Path) -> Result<Token> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let token = text.trim_start_matches('\u{feff}').trim().parse();
    token.map_err(|_| anyhow!("{} must hold only a token, of letters, digits and -._~", path.display()))
}

pub fn create(state_dir: &StateDir, tenant: Tenant, replace: bool, advertise: Option<Advertised>) -> Result<Address> {
    create_scoped(state_dir, tenant, Scope::default(), replace, advertise)
}

fn create_scoped(
    state_dir: &StateDir,
    tenant: Tenant,
    scope: Scope,
    replace: bool,
    advertise: Option<Advertised>,
) -> Result<Address> {
    let fingerprint = state_dir.identity()?.fingerprint()?;
    let recorded = state_dir.record()?.advertise.map(|text| text.parse::<Endpoint>()).transpose()?;
    let guessed = recorded.is_none() && advertise.is_none();
    let endpoint = recorded.unwrap_or(SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).into());
    let endpoint = advertise.map_or(endpoint.clone(), |advertise| advertise.or_port(endpoint.port));
    let token = tokens::generate()?;
    tokens::store(&state_dir.tokens(), tenant, scope, &token, replace)?;
    if guessed {
        let folder = state_dir.path().display();
        log::warn!("no server has run in {folder}, so the address names {endpoint}; for another, give --advertise");
    }
    Ok(Address::Tls { token, endpoint, fingerprint })
}

fn role(tenant: &Tenant, scope: &Scope) -> &'static str {
    let roles = [
        (tenant.operator, "operator"),
        (scope.issuer, "issuer"),
        (scope.observer, "observer"),
        (scope.node.is_some(), "pod"),
    ];
    roles.into_iter().find_map(|(holds, role)| holds.then_some(role)).unwrap_or("tenant")
}

fn list(state_dir: &StateDir, json: bool) -> Result<()> {
    let (entries, now) = (tokens::list(&state_dir.tokens())?, now_seconds());
    if json {
        let tokens = entries.iter().map(|tokens::Entry { tenant, scope, created, .. }| {
            let Tenant { name, memory, weight, operator, expires } = tenant;
            json!({ "name": name, "memory": memory, "weight": weight, "operator": operator, "created": created,
                    "expires": expires, "role": role(tenant, scope), "gpus": scope.gpus, "node": scope.node })
        });
        return output::json(&json!({ "tokens": tokens.collect::<Vec<_>>() }));
    }
    let rows = entries.into_iter().map(|tokens::Entry { tenant, scope, created, .. }| {
        let expires = match tenant.expires {
            None => "never".into(),
            Some(expiry) if expiry <= now => "expired".into(),
            Some(expiry) => format!("in {}", show_seconds(expiry - now)),
        };
        let role = role(&tenant, &scope);
        let memory = tenant.memory.map_or("all".into(), |size| size.to_string());
        [
            tenant.name,
            role.into(),
            memory,
            tenant.weight.to_string(),
            show_seconds(now.saturating_sub(created)),
            expires,
        ]
    });
    output::table(["NAME", "ROLE", "MEMORY", "WEIGHT", "AGE", "EXPIRES"], rows)
}
