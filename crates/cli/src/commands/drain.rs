//! `outboard drain`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use outboard_pool::Connection;
use outboard_protocol::control::{Drain, ListGpus, ListSessions};

use crate::output;
use crate::target::Target;

#[derive(clap::Args)]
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

pub fn run(Args { wait, cancel, target }: Args) -> Result<ExitCode> {
    let mut connections = Vec::new();
    for server in target.named_or_local()? {
        let mut connection = Connection::open(&server)?;
        let left = output::count(connection.ask(&Drain { cancel })?.sessions as usize, "session");
        let news = if cancel { "takes new programs".into() } else { format!("is draining, with {left} left") };
        output::line(format!("{server} {news}"))?;
        connections.push(connection);
    }
    for connection in connections.iter_mut().filter(|_| wait) {
        while !connection.ask(&ListSessions {})?.sessions.is_empty() {
            ensure!(
                connection.ask(&ListGpus {})?.draining,
                "someone cancelled the draining of {}",
                connection.address()
            );
            std::thread::sleep(Duration::from_millis(250));
        }
        output::line(format!("{} is idle", connection.address()))?;
    }
    Ok(ExitCode::SUCCESS)
}
