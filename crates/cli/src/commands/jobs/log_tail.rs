//! As much of a task's output as a report holds.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result};

/// The end of a log.
#[derive(Default)]
pub struct LogTail {
    /// The bytes that were read, as text.
    pub text: String,
    /// Whether the log has more before them.
    pub is_truncated: bool,
    /// The log's path, or `None` if the task wrote nothing.
    pub path: Option<String>,
}

impl LogTail {
    /// Reads at most the last `max_bytes` of the log at `path`.
    pub fn read(path: &Path, max_bytes: u64) -> Result<LogTail> {
        match LogTail::read_existing(path, max_bytes) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(LogTail::default()),
            tail => tail.with_context(|| format!("cannot read {}", path.display())),
        }
    }

    fn read_existing(path: &Path, max_bytes: u64) -> io::Result<LogTail> {
        let mut log = File::open(path)?;
        let skipped_bytes = log.metadata()?.len().saturating_sub(max_bytes);
        log.seek(SeekFrom::Start(skipped_bytes))?;
        let mut bytes = Vec::new();
        log.take(max_bytes).read_to_end(&mut bytes)?;
        Ok(LogTail {
            text: String::from_utf8_lossy(&bytes).into(),
            is_truncated: skipped_bytes > 0,
            path: Some(path.to_string_lossy().into()),
        })
    }
}
