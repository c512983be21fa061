//! `outboard worker`, which only a server runs.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<std::process::ExitCode> {
    crate::worker::main()
}
