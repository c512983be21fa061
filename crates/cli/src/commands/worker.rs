//! `outboard worker`, which only a server runs. The worker itself is the crate `outboard_worker`.

use std::process::{Command, ExitCode};

use outboard_pool::{job, servers, stats};
use outboard_protocol::supervisor::Setup;
use outboard_server::WORKER_USER;
use outboard_server::state_dir::StateDir;
use outboard_worker::ServerConventions;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    crate::background::stand_apart();
    outboard_worker::main(ServerConventions {
        worker_user: WORKER_USER,
        private_file: |state_dir| StateDir::new(state_dir).lock_file(),
    })
}

/// The command that a server starts a worker with.
pub fn command(setup: &Setup) -> Command {
    with_drivers_settings(crate::background::beside_the_driver("worker"), setup)
}

/// Sets the variables of a command whose process starts a driver for the server.
pub fn with_drivers_settings(mut command: Command, setup: &Setup) -> Command {
    // These are for clients. Blocking launches would also stop the thread that must never wait.
    for name in [servers::VARIABLE, job::DEVICES_VARIABLE, stats::FOLDER_VARIABLE, "CUDA_LAUNCH_BLOCKING"] {
        command.env_remove(name);
    }
    if setup.simulation.is_some() {
        command.env_remove("CUDA_VISIBLE_DEVICES");
    } else if ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"].iter().all(|name| std::env::var_os(name).is_none()) {
        // As nvidia-smi numbers them.
        command.env("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    }
    command
}
