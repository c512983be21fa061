//! `outboard stop`. It returns once the server's process has ended.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use outboard_link::Address;
use outboard_pool::Connection;
use outboard_protocol::control::{Ping, Stop};
use outboard_server::state_dir::StateDir;

use crate::output;
use crate::target::{self, Target};

const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// The arguments of `outboard stop`.
#[derive(clap::Args)]
#[command(mut_arg("server", target::instead_of_local))]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

/// Stops each named server.
pub fn run(args: Args) -> Result<ExitCode> {
    for server in args.target.named_or_local()? {
        let mut connection = match Connection::open(&server) {
            Ok(connection) => connection,
            Err(error) => {
                let ended = end_orphans(&server);
                ensure!(ended > 0, error);
                output::line(format!("{server} was not running; ended {}", output::count(ended, "session")))?;
                continue;
            }
        };
        let start = Instant::now();
        connection.ask(&Stop {})?;
        // The connection lasts as long as the process, so once it breaks another server can start.
        while connection.ask(&Ping {}).is_ok() {
            ensure!(start.elapsed() < STOP_TIMEOUT, "{server} has not stopped yet; see its log");
            std::thread::sleep(Duration::from_millis(20));
        }
        output::line(format!("Stopped {server}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Ends the sessions that a killed server on this machine has left, and returns how many there were.
fn end_orphans(server: &Address) -> usize {
    let Address::Unix(socket) = server else { return 0 };
    let Some(folder) = socket.parent() else { return 0 };
    outboard_server::end_orphans(&StateDir::new(folder)).unwrap_or_else(|error| {
        log::warn!("{error}");
        0
    })
}
