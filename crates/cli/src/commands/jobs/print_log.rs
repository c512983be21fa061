//! Printing one of a job's logs.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};

/// Copies the log at `path` to `sink`.
pub fn print_log(path: &Path, mut sink: impl Write) -> Result<()> {
    let mut copy = || {
        io::copy(&mut File::open(path)?, &mut sink)?;
        sink.flush()
    };
    match copy() {
        // A task that wrote nothing has no log, and a reader such as `head` may leave early.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::BrokenPipe) => Ok(()),
        copied => copied.with_context(|| format!("cannot print {}", path.display())),
    }
}
