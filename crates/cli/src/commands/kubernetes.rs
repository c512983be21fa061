//! `outboard kubernetes`: the processes that `map --kubernetes` starts, here and in pods.

use std::process::ExitCode;

use outboard_kube::sweep::{guard, pod};

use crate::libraries;

#[derive(clap::Args)]
pub struct Args {
    role: Role,
}

#[derive(Clone, clap::ValueEnum)]
enum Role {
    Guard,
    Install,
    Task,
}

/// Runs this process in one of the roles of a sweep.
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.role {
        Role::Guard => guard::serve()?,
        Role::Install => pod::install()?,
        Role::Task => {
            let environment = libraries::cached().map(|folder| libraries::environment(&folder));
            return Ok(ExitCode::from(pod::run_task(environment)?));
        }
    }
    Ok(ExitCode::SUCCESS)
}
