//! `outboard token`. It works on a server's files, so the server need not run, and follows at once if it does.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use outboard_link::{Address, Endpoint};
use outboard_pool::units::{Size, parse_duration, show_seconds};
use outboard_server::DEFAULT_PORT;
use outboard_server::state_dir::StateDir;
use outboard_server::tokens::{self, Tenant, now_seconds};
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
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    weight: u32,
    /// How long the token lasts, such as 12h or 30d [default: for ever]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    expires: Option<Duration>,
    /// Let it see and end everyone's sessions, and drain and stop the server
    #[arg(long)]
    operator: bool,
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
        Action::Create(Create { name, memory, weight, expires, operator, replace, advertise, local }) => {
            let expires = expires.map(|lasts| now_seconds() + lasts.as_secs());
            let tenant = Tenant { name, memory, weight, operator, expires };
            output::line(create(&local.state_dir()?, tenant, replace, advertise)?.with_token())?;
        }
        Action::List { json, local } => list(&local.state_dir()?, json)?,
        Action::Revoke { name, local } => {
            tokens::revoke(&local.state_dir()?.tokens(), &name)?;
            output::line(format!("Revoked the token of {name}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub fn create(state_dir: &StateDir, tenant: Tenant, replace: bool, advertise: Option<Advertised>) -> Result<Address> {
    let fingerprint = state_dir.identity()?.fingerprint()?;
    let recorded = state_dir.record()?.advertise.map(|text| text.parse::<Endpoint>()).transpose()?;
    let guessed = recorded.is_none() && advertise.is_none();
    let endpoint = recorded.unwrap_or(SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).into());
    let endpoint = advertise.map_or(endpoint.clone(), |advertise| advertise.or_port(endpoint.port));
    let token = tokens::create(&state_dir.tokens(), tenant, replace)?;
    if guessed {
        let folder = state_dir.path().display();
        log::warn!("no server has run in {folder}, so the address names {endpoint}; for another, give --advertise");
    }
    Ok(Address::Tls { token, endpoint, fingerprint })
}

fn list(state_dir: &StateDir, json: bool) -> Result<()> {
    let (entries, now) = (tokens::list(&state_dir.tokens())?, now_seconds());
    if json {
        let tokens = entries.iter().map(|tokens::Entry { tenant, created, .. }| {
            let Tenant { name, memory, weight, operator, expires } = tenant;
            json!({ "name": name, "memory": memory, "weight": weight, "operator": operator, "created": created, "expires": expires })
        });
        return output::json(&json!({ "tokens": tokens.collect::<Vec<_>>() }));
    }
    let rows = entries.into_iter().map(|tokens::Entry { tenant, created, .. }| {
        let expires = match tenant.expires {
            None => "never".into(),
            Some(expiry) if expiry <= now => "expired".into(),
            Some(expiry) => format!("in {}", show_seconds(expiry - now)),
        };
        let role = if tenant.operator { "operator" } else { "tenant" };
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
