//! `outboard man`.

use std::process::ExitCode;

use crate::{help, output};

/// The arguments of `outboard man`.
#[derive(clap::Args)]
pub struct Args {}

/// Prints the man page of `program`.
pub fn run(_: Args, program: clap::Command) -> anyhow::Result<ExitCode> {
    output::line(help::man_page::render(program).trim_end())?;
    Ok(ExitCode::SUCCESS)
}
