//! The MPS helper, `outboard mps`: the process that runs MPS for one tenant. Only a server runs it.

use std::os::fd::AsFd;
use std::process::{Command, ExitCode};

use anyhow::Result;
use outboard_protocol::supervisor::{Channel, Setup};
use outboard_server::{MpsPlace, WORKER_USER};

use crate::{background, sys};

/// The arguments of `outboard mps`.
#[derive(clap::Args)]
pub struct Args {}

/// Returns the command that a server starts the helper with. MPS gets the same GPUs as the workers, in the same order.
pub fn command(setup: &Setup) -> Command {
    super::worker::with_drivers_settings(background::beside_the_driver("mps"), setup)
}

/// Goes on in the background, until the tenant's last worker has ended.
pub fn run(_: Args) -> Result<ExitCode> {
    background::stand_apart();
    let _ = rustix::thread::set_name(c"outboard-mps");
    let setup = Channel::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let folder = background::temporary_folder()?;
    sys::process::become_daemon()?;
    outboard_server::run_mps_helper(setup, folder.path(), |layers, MpsPlace { folder, programs }| {
        outboard_worker::enter_for_mps(layers, folder, &programs, WORKER_USER)
    })?;
    Ok(ExitCode::SUCCESS)
}
