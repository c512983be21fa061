//! `outboard keep-tasks`, which `each` and `map` start for each slot.

use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    records: PathBuf,
    job: u32,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    outboard_jobs::keeper::serve(&args.records, args.job).map(|()| ExitCode::SUCCESS)
}
