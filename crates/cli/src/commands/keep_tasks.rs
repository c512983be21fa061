//! `outboard keep-tasks`: the executor that `each` and `map` start for each slot.

use std::path::PathBuf;
use std::process::ExitCode;

use outboard_jobs::executor;
use outboard_jobs::ids::JobId;

#[derive(clap::Args)]
pub struct Args {
    records: PathBuf,
    job: JobId,
}

/// Runs this process as an executor.
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    executor::serve(&args.records, args.job)?;
    Ok(ExitCode::SUCCESS)
}
