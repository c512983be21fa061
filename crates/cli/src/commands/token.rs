//! `outboard token`. It works on a server's files, so the server need not run, and follows at once if it does.

mod options;
mod role;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use outboard_base::text;
use outboard_base::units::show_seconds;
use outboard_link::{Address, Endpoint, Token};
use outboard_server::state_dir::StateDir;
use outboard_server::tokens::{self, Entry, Tenant, TokenError, now_seconds};
use outboard_server::{DEFAULT_PORT, caches};
use serde_json::json;

use self::options::TokenOptions;
use self::role::role;
use super::serve::{Advertised, parse_advertise};
use crate::output;
use crate::target::Local;

/// The arguments of `outboard token`.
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
    #[command(flatten)]
    options: TokenOptions,
    /// Take the token from this file, such as a mounted secret, and print no address
    #[arg(long, value_name = "FILE", conflicts_with = "advertise")]
    from: Option<PathBuf>,
    /// Revoke any token that has this name, and keep those of its limits that are not given anew
    #[arg(long)]
    replace: bool,
    /// What the address should name [default: what the server advertises]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_advertise)]
    advertise: Option<Advertised>,
    #[command(flatten)]
    local: Local,
}

/// Makes, lists or revokes tokens.
pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Create(create) => create.run()?,
        Action::List { json, local } => {
            let entries = tokens::list(&local.state_dir()?.tokens())?;
            if json { print_json(&entries)? } else { print_table(&entries)? }
        }
        Action::Revoke { name, local } => {
            change(&local.state_dir()?, |path| tokens::revoke(path, &name))?;
            output::line(format!("Revoked the token of {name}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Create {
    fn run(self) -> Result<()> {
        let Create { name, options, from, replace, advertise, local } = self;
        let state_dir = local.state_dir()?;
        let is_endpoint_guessed = from.is_none() && advertise.is_none() && state_dir.record()?.advertise.is_none();
        let (token, printed) = match from {
            Some(path) => (read(&path)?, format!("Stored the token of {name}")),
            None => {
                let token = tokens::generate()?;
                let fingerprint = state_dir.identity()?.fingerprint()?;
                let endpoint = endpoint_of(&state_dir, advertise)?;
                (token.clone(), Address::Tls { token, endpoint, fingerprint }.with_token())
            }
        };
        let mut changes = None;
        let decide = |old: Option<&Entry>| {
            if old.is_some() && !replace {
                return Err(TokenError::Exists(name.clone()));
            }
            let (tenant, scope) = options.apply(&name, old)?;
            changes = old.and_then(|old| options.describe_replacing(old, &tenant, &scope));
            Ok((tenant, scope))
        };
        change(&state_dir, |path| tokens::store_with(path, &name, &token, decide))?;
        if let Some(changes) = changes {
            output::note(changes);
        }
        if is_endpoint_guessed {
            let folder = state_dir.path().display();
            let endpoint = default_endpoint();
            log::warn!("no server has run in {folder}, so the address names {endpoint}; for another, give --advertise");
        }
        output::line(printed)
    }
}

/// Lets `write` change the file of tokens, also on a full disk, and then deletes the caches of the tokens that have
/// gone. A running server would delete them too, but none may be running.
pub fn change<T>(state_dir: &StateDir, write: impl FnOnce(&Path) -> Result<T, TokenError>) -> Result<T, TokenError> {
    let written = state_dir.reserve().lend(|| write(&state_dir.tokens()))?;
    caches::delete_orphans(state_dir);
    Ok(written)
}

/// Reads a file that holds only a token.
pub fn read(path: &Path) -> Result<Token> {
    let unreadable = || format!("cannot read {}", path.display());
    let bytes = std::fs::read(path).with_context(unreadable)?;
    let token = text::decode(&bytes).with_context(unreadable)?.trim().parse();
    token.map_err(|_| anyhow!("{} must hold only a token, of letters, digits and -._~", path.display()))
}

/// Returns where clients reach the server of `state_dir`. That is `advertise` if it is given, and else what the server
/// last advertised.
pub fn endpoint_of(state_dir: &StateDir, advertise: Option<Advertised>) -> Result<Endpoint> {
    let recorded = state_dir.record()?.advertise.map(|text| text.parse::<Endpoint>()).transpose()?;
    let endpoint = recorded.unwrap_or_else(default_endpoint);
    Ok(advertise.map_or(endpoint.clone(), |advertise| advertise.or_port(endpoint.port)))
}

fn default_endpoint() -> Endpoint {
    SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).into()
}

fn print_json(entries: &[Entry]) -> Result<()> {
    let tokens = entries.iter().map(|Entry { tenant, scope, created, .. }| {
        let Tenant { name, memory, weight, operator, expires } = tenant;
        json!({ "name": name, "memory": memory, "weight": weight, "operator": operator, "created": created,
                "expires": expires, "role": role(tenant, scope), "gpus": scope.gpus, "node": scope.node })
    });
    output::json(&json!({ "tokens": tokens.collect::<Vec<_>>() }))
}

fn print_table(entries: &[Entry]) -> Result<()> {
    let now = now_seconds();
    let rows = entries.iter().map(|Entry { tenant, scope, created, .. }| {
        let memory = tenant.memory.map_or("all".into(), |size| size.to_string());
        let age = show_seconds(now.saturating_sub(*created));
        let expires = match tenant.expires {
            None => "never".into(),
            Some(expiry) if expiry <= now => "expired".into(),
            Some(expiry) => format!("in {}", show_seconds(expiry - now)),
        };
        [tenant.name.clone(), role(tenant, scope).into(), memory, tenant.weight.to_string(), age, expires]
    });
    output::table(["NAME", "ROLE", "MEMORY", "WEIGHT", "AGE", "EXPIRES"], rows)
}
