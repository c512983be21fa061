//! `outboard enrol`, which `join ssh://` runs on the other machine. It starts a server unless one runs, and makes a token
//! unless the user has one.

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use outboard_link::{Address, Fingerprint};
use outboard_pool::{program_token, servers};
use outboard_server::DEFAULT_PORT;
use outboard_server::state_dir::StateDir;
use outboard_server::tokens::{self, Entry, Tenant};
use serde::{Deserialize, Serialize};

use super::{serve, token};
use crate::{background, output};

/// Comes before the [`Enrolment`] on standard output.
pub const MARK: &str = "outboard-enrolment:";
/// How the names of the tokens that this command makes begin.
pub const NAME_PREFIX: &str = "ssh/";

#[derive(clap::Args)]
pub struct Args {
    /// The name of a new token, which replaces any other of that name
    name: String,
    /// A token that the user has already, as FINGERPRINT:ID
    #[arg(long)]
    saved: Vec<String>,
    #[arg(last = true)]
    serve: Vec<String>,
}

/// The server that runs on the other machine, and the user's token for it.
#[derive(Serialize, Deserialize)]
pub struct Enrolment {
    /// The token.
    pub token: EnrolledToken,
    /// The token's name.
    pub name: String,
    /// Of the server's certificate.
    pub fingerprint: Fingerprint,
    /// The `HOST:PORT` that the server's addresses name.
    pub endpoint: String,
    /// Whether the user said what they should name.
    pub advertised: bool,
    /// Where the server listens.
    pub listen: SocketAddr,
    /// The path of `outboard` on that machine.
    pub program: String,
    /// The server's state folder.
    pub state_dir: String,
}

/// Which token the user is to show.
#[derive(Serialize, Deserialize)]
pub enum EnrolledToken {
    /// This one, which was just made.
    New(String),
    /// The saved one that [`describe_saved`] describes so.
    Saved(String),
}

/// Names the token of `address` to its server, and reveals it to nobody.
pub fn describe_saved(address: &Address) -> Option<String> {
    let Address::Tls { token, fingerprint, .. } = address else { return None };
    Some(format!("{fingerprint}:{}", program_token::id_of(token)))
}

#[derive(Parser)]
#[command(name = "outboard serve", no_binary_name = true)]
struct Serve {
    #[command(flatten)]
    args: serve::Args,
}

pub fn run(Args { name, saved, serve: mut arguments }: Args) -> Result<ExitCode> {
    let serve = Serve::parse_from(&arguments).args;
    let state_dir = serve.local.state_dir()?;
    if outboard_link::dial(&servers::in_state_dir(state_dir.path())).is_err() {
        arguments.extend(serve.listen.is_none().then(|| format!("--listen=0.0.0.0:{DEFAULT_PORT}")));
        background::detach(arguments, &state_dir)?;
    } else if !arguments.is_empty() {
        log::warn!("a server already runs there, and keeps its settings");
    }
    let listen = state_dir.record()?.listen.context("the server there has no port")?;
    let fingerprint = state_dir.identity()?.fingerprint()?;
    let (name, token) = match find_saved(&state_dir, fingerprint, saved)? {
        Some(found) => found,
        None => {
            // Whoever can log in as the server's user is its operator already.
            let tenant = Tenant { name: name.clone(), memory: None, weight: 1, operator: true, expires: None };
            let made = token::change(&state_dir, |path| tokens::create(path, tenant, true))?;
            (name, EnrolledToken::New(made.reveal().into()))
        }
    };
    let enrolment = Enrolment {
        token,
        name,
        fingerprint,
        advertised: serve.advertise.is_some(),
        endpoint: token::endpoint_of(&state_dir, serve.advertise)?.to_string(),
        listen,
        program: std::env::current_exe()?.to_string_lossy().into(),
        state_dir: state_dir.path().to_string_lossy().into(),
    };
    output::line(format!("{MARK}{}", serde_json::to_string(&enrolment)?))?;
    Ok(ExitCode::SUCCESS)
}

/// The one of `saved` that an earlier enrolment made here and that still holds, after its name.
fn find_saved(
    state_dir: &StateDir,
    fingerprint: Fingerprint,
    saved: Vec<String>,
) -> Result<Option<(String, EnrolledToken)>> {
    let is_enrolled = |entry: &Entry| entry.tenant.name.starts_with(NAME_PREFIX) && !entry.has_expired();
    let enrolled: Vec<Entry> = tokens::list(&state_dir.tokens())?.into_iter().filter(is_enrolled).collect();
    for description in saved {
        let Some(id) = description.strip_prefix(&format!("{fingerprint}:")) else { continue };
        if let Some(entry) = enrolled.iter().find(|entry| entry.has_id(id)) {
            return Ok(Some((entry.tenant.name.clone(), EnrolledToken::Saved(description))));
        }
    }
    Ok(None)
}
