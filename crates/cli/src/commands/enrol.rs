//! `outboard enrol`, which `join ssh://` runs on the other machine. It starts a server unless one runs, and makes a
//! token unless the user has one.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use outboard_link::Fingerprint;
use outboard_pool::servers;
use outboard_server::DEFAULT_PORT;
use outboard_server::state_dir::StateDir;
use outboard_server::tokens::{self, Entry, Tenant};

use super::{serve, token};
use crate::ssh::enrolment::{EnrolledToken, Enrolment, MARK, NAME_PREFIX};
use crate::{background, output};

/// The arguments of `outboard enrol`.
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

/// Makes sure that a server runs and that the user has a token, and prints the [`Enrolment`].
pub fn run(Args { name, saved, serve: mut arguments }: Args) -> Result<ExitCode> {
    let serve = serve::Alone::parse_from(&arguments).args;
    let state_dir = serve.local.state_dir()?;
    if outboard_link::dial(&servers::in_state_dir(state_dir.path())).is_err() {
        if serve.listen.is_none() {
            arguments.push(format!("--listen=0.0.0.0:{DEFAULT_PORT}"));
        }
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
            let tenant = Tenant { operator: true, ..Tenant::named(&name) };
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

/// Returns the name and the description of the token among `saved` that an earlier enrolment made here, if it still
/// holds.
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
