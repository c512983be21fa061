//! `outboard lib`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::{libraries, output};

#[derive(clap::Args)]
pub struct Args {
    /// A program with this folder in LD_LIBRARY_PATH uses the saved pool, or OUTBOARD_SERVER
    dir: PathBuf,
}

pub fn run(Args { dir }: Args) -> Result<ExitCode> {
    libraries::write(&dir)?.iter().try_for_each(|path| output::line(path.display()))?;
    if let Some(obstacle) = libraries::obstacle(&dir) {
        log::warn!("programs cannot load them from there: {} {obstacle}", dir.display());
    }
    Ok(ExitCode::SUCCESS)
}
