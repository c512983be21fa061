//! `outboard lib`. It writes the drop-in libraries to a folder of the user's.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::{libraries, output};

/// The arguments of `outboard lib`.
#[derive(clap::Args)]
pub struct Args {
    /// A program with this folder in LD_LIBRARY_PATH uses the saved pool, or OUTBOARD_SERVER
    dir: PathBuf,
}

/// Writes the libraries, and prints their paths.
pub fn run(Args { dir }: Args) -> Result<ExitCode> {
    for path in libraries::write(&dir)? {
        output::line(path.display())?;
    }
    if let Some(obstacle) = libraries::obstacle(&dir) {
        log::warn!("programs cannot load them from there: {} {obstacle}", dir.display());
    }
    Ok(ExitCode::SUCCESS)
}
