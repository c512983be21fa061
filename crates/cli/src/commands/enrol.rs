//! `outboard enrol`, which `join ssh://` runs on the other machine: it starts a server unless one runs, and makes a token.

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use outboard_pool::servers;
use outboard_server::DEFAULT_PORT;
use outboard_server::tokens::Tenant;
use serde::{Deserialize, Serialize};

use super::{serve, token};
use crate::{background, output};

/// Comes before the [`Enrolment`] on standard output.
pub const MARK: &str = "outboard-enrolment:";

#[derive(clap::Args)]
pub struct Args {
    name: String,
    #[arg(last = true)]
    serve: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Enrolment {
    /// With its token.
    pub address: String,
    pub listen: SocketAddr,
    /// Whether the user said what the address should name.
    pub advertised: bool,
}

#[derive(Parser)]
#[command(name = "outboard serve", no_binary_name = true)]
struct Serve {
    #[command(flatten)]
    args: serve::Args,
}

pub fn run(Args { name, serve: mut arguments }: Args) -> Result<ExitCode> {
    let serve = Serve::parse_from(&arguments).args;
    let state_dir = serve.local.state_dir()?;
    if outboard_link::dial(&servers::in_state_dir(state_dir.path())).is_err() {
        arguments.extend(serve.listen.is_none().then(|| format!("--listen=0.0.0.0:{DEFAULT_PORT}")));
        background::detach(arguments, &state_dir)?;
    } else if !arguments.is_empty() {
        log::warn!("a server already runs there, and keeps its settings");
    }
    let listen = state_dir.record()?.listen.context("the server there has no port")?;
    // Whoever can log in as the server's user is its operator already.
    let tenant = Tenant { name, memory: None, weight: 1, operator: true, expires: None };
    let advertised = serve.advertise.is_some();
    let address = token::create(&state_dir, tenant, false, serve.advertise)?.with_token();
    output::line(format!("{MARK}{}", serde_json::to_string(&Enrolment { address, listen, advertised })?))?;
    Ok(ExitCode::SUCCESS)
}
