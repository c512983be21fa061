//! `outboard man`.

use std::process::ExitCode;

use crate::{help, output};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    output::line(help::man_page::render().trim_end()).map(|()| ExitCode::SUCCESS)
}
