//! `outboard device-plugin`.

use std::process::ExitCode;

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(Args {}: Args) -> Result<ExitCode> {
    bail!("`outboard device-plugin` is not implemented")
}
