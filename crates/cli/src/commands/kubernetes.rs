//! `outboard kubernetes`: the processes that `map --kubernetes` starts, here and in pods.

use std::process::ExitCode;

use outboard_jobs::kubernetes::{self, pod};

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

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.role {
        Role::Guard => kubernetes::guard().map(|()| ExitCode::SUCCESS),
        Role::Install => pod::install().map(|()| ExitCode::SUCCESS),
        Role::Task => pod::task(libraries::cached().map(|folder| libraries::environment(&folder))).map(ExitCode::from),
    }
}
