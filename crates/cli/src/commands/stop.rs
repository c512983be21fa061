//! `outboard stop`. It returns once the server's process has ended.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use outboard_pool::Connection;
use outboard_protocol::control::{Ping, Stop};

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
        let mut connection = Connection::open(&server)?;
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
