//! `outboard drain`. A draining server lets its programs finish, and takes no new ones.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use outboard_pool::Connection;
use outboard_protocol::control::{Drain, ListGpus, ListSessions};

use crate::output;
use crate::target::{self, Target};

/// The arguments of `outboard drain`.
#[derive(clap::Args)]
#[command(mut_arg("server", target::instead_of_local))]
pub struct Args {
    /// Return only when the last program has finished
    #[arg(long)]
    wait: bool,
    /// Take new programs again
    #[arg(long, conflicts_with = "wait")]
    cancel: bool,
    #[command(flatten)]
    target: Target,
}

/// Starts or cancels the draining of each named server.
pub fn run(Args { wait, cancel, target }: Args) -> Result<ExitCode> {
    let mut connections = Vec::new();
    for server in target.named_or_local()? {
        let mut connection = Connection::open(&server)?;
        let drained = connection.ask(&Drain { cancel })?;
        if cancel {
            output::line(format!("{server} takes new programs"))?;
        } else {
            let left = output::count(drained.sessions as usize, "session");
            output::line(format!("{server} is draining, with {left} left"))?;
        }
        connections.push(connection);
    }
    if wait {
        for connection in &mut connections {
            wait_until_idle(connection)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn wait_until_idle(connection: &mut Connection) -> Result<()> {
    while !connection.ask(&ListSessions {})?.sessions.is_empty() {
        let is_draining = connection.ask(&ListGpus {})?.draining;
        ensure!(is_draining, "someone cancelled the draining of {}", connection.address());
        std::thread::sleep(Duration::from_millis(250));
    }
    output::line(format!("{} is idle", connection.address()))
}
