//! `outboard token`. It works on the files of a server on this machine, or through any server that takes the user for
//! an operator.

mod create;
mod limits;
mod people;
mod place;

use std::process::ExitCode;

use anyhow::Result;
use outboard_base::units::{Size, show_seconds};
use outboard_protocol::control::tokens::{ALL_MEMORY, NO_RESERVE, RevokeToken, TokenInfo, UpdateToken};
use outboard_server::membership::TokenPlace;
use outboard_server::tokens::now_seconds;
use serde_json::json;

pub use self::create::read;
use self::limits::LimitOptions;
use self::place::PlaceOptions;
pub use self::place::{change, endpoint_of};
use crate::output;

/// The arguments of `outboard token`.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a tenant's token, and print the address that holds it
    Create(create::Args),
    /// List the tokens' names and limits
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        place: PlaceOptions,
    },
    /// Change a token's limits, while its address and its programs stay as they are
    #[command(mut_group("LimitOptions", |limits| limits.required(true)))]
    Update {
        /// The tenant's name
        name: String,
        #[command(flatten)]
        limits: LimitOptions,
        #[command(flatten)]
        place: PlaceOptions,
    },
    /// Withdraw a token, which ends its sessions
    Revoke {
        /// The tenant's name
        name: String,
        #[command(flatten)]
        place: PlaceOptions,
    },
}

/// Makes, lists, changes or revokes tokens.
pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Create(args) => create::run(args)?,
        Action::List { json: true, place } => print_json(&place.open()?.list()?)?,
        Action::List { json: false, place } => print_table(&place.open()?.list()?)?,
        Action::Update { name, limits, place } => {
            let updated = place.open()?.change(UpdateToken { name, limits: limits.into() }, TokenPlace::update)?;
            print_table(&[updated])?;
        }
        Action::Revoke { name, place } => {
            place.open()?.change(RevokeToken { name: name.clone() }, TokenPlace::revoke)?;
            output::line(format!("Revoked the token of {name}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn memory_of(token: &TokenInfo) -> Option<Size> {
    token.memory.as_ref()?.parse().ok()
}

fn reserve_of(token: &TokenInfo) -> Option<Size> {
    token.reserve.as_ref()?.parse().ok()
}

fn print_json(tokens: &[TokenInfo]) -> Result<()> {
    let tokens = tokens.iter().map(|token| {
        let TokenInfo { name, role, weight, class, max_gpus, mps, created, expires, gpus, node, .. } = token;
        json!({ "name": name, "memory": memory_of(token), "weight": weight, "operator": role == "operator",
                "created": created, "expires": expires, "role": role, "gpus": gpus, "max_gpus": max_gpus,
                "reserve": reserve_of(token), "node": node, "class": class, "mps": mps })
    });
    output::json(&json!({ "tokens": tokens.collect::<Vec<_>>() }))
}

fn print_table(tokens: &[TokenInfo]) -> Result<()> {
    let now = now_seconds();
    let rows = tokens.iter().map(|token| {
        let memory = memory_of(token).map_or(ALL_MEMORY.into(), |size| size.to_string());
        let age = show_seconds(now.saturating_sub(token.created));
        let expires = match token.expires {
            None => "never".into(),
            Some(expiry) if expiry <= now => "expired".into(),
            Some(expiry) => format!("in {}", show_seconds(expiry - now)),
        };
        let gpus = token.max_gpus.map_or("all".into(), |count| count.to_string());
        let reserve = reserve_of(token).map_or(NO_RESERVE.into(), |size| size.to_string());
        [
            token.name.clone(),
            token.role.clone(),
            memory,
            token.weight.to_string(),
            age,
            expires,
            gpus,
            token.class.to_string(),
            reserve,
            if token.mps { "on" } else { "off" }.into(),
        ]
    });
    output::table(["NAME", "ROLE", "MEMORY", "WEIGHT", "AGE", "EXPIRES", "GPUS", "CLASS", "RESERVE", "MPS"], rows)
}
