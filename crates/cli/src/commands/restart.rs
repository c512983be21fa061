//! `outboard restart`. It returns once the new server answers.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use outboard_link::Address;
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::{ListSessions, Restart};

use super::serve;
use crate::output;
use crate::target::{self, Target};

/// How long the old server may take to check its successor, and to wait for the sessions that are opening.
const CHECK_TIMEOUT: Duration = Duration::from_secs(330);
/// How long the address may be dead, which it is for a moment if the new server is to listen elsewhere on its port.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(20);

/// The arguments of `outboard restart`.
#[derive(clap::Args)]
#[command(mut_arg("server", target::instead_of_local))]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Options of `serve`, which replace all that the server has [default: it keeps its options]
    #[arg(last = true, value_name = "SERVE_OPTIONS")]
    options: Vec<OsString>,
}

/// Restarts each named server.
pub fn run(Args { target, options }: Args) -> Result<ExitCode> {
    let mut request = Restart::default();
    if !options.is_empty() {
        request.options = Some(serve::options_among(options).map_err(|error| first_line(&error))?);
    }
    for server in target.named_or_local()? {
        let mut old = target::greet(&server)?;
        match old.ask_within(&request, CHECK_TIMEOUT, &mut Vec::new()) {
            Ok(_) | Err(ControlError::Broken { .. } | ControlError::Dial(_)) => {}
            Err(error) => return Err(error.into()),
        }
        let mut new = await_server(&server)?;
        ensure!(!new.is_to_same_server(&old), "the connection to {server} broke before it restarted; see its log");
        let sessions = new.ask(&ListSessions {})?.sessions;
        output::line(format!("Restarted {server}, with {}", output::count(sessions.len(), "session")))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Cuts an error of the parser down to its cause, since the usage that follows is that of another command.
fn first_line(error: &anyhow::Error) -> anyhow::Error {
    let text = error.to_string();
    let cause = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
    anyhow!("{cause}; `outboard serve --help` lists the options")
}

fn await_server(server: &Address) -> Result<Connection> {
    let start = Instant::now();
    loop {
        match target::greet(server) {
            Ok(connection) => return Ok(connection),
            Err(error) if start.elapsed() > LISTEN_TIMEOUT => {
                bail!("the new server does not answer ({error}); see its log, and start it with `outboard serve`")
            }
            Err(_) => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}
