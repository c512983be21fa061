//! The files that hold a task's output.

use std::fs;
use std::path::{Path, PathBuf};

use crate::ids::{JobId, TaskNumber};

/// One of a task's two streams of output. As a number, it is the stream's index in arrays of two.
#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    /// Standard output.
    Out,
    /// Standard error.
    Err,
}

impl Stream {
    /// Both streams, in the order of their numbers.
    pub const BOTH: [Stream; 2] = [Stream::Out, Stream::Err];

    /// Returns `out` or `err`.
    pub fn name(self) -> &'static str {
        match self {
            Stream::Out => "out",
            Stream::Err => "err",
        }
    }
}

/// The logs of a task's last attempt, one for each stream. A log that would be empty is not made.
pub struct TaskLogs([PathBuf; 2]);

impl TaskLogs {
    /// Names the logs of a task whose records are in the folder `records`.
    pub fn new(records: &Path, job: JobId, task: TaskNumber) -> TaskLogs {
        TaskLogs(Stream::BOTH.map(|stream| records.join(format!("{job}/{task}.{}", stream.name()))))
    }

    /// Returns the path of one log.
    pub fn path(&self, stream: Stream) -> &Path {
        &self.0[stream as usize]
    }

    /// Returns the length of each log now.
    pub fn len_bytes(&self) -> [u64; 2] {
        self.0.each_ref().map(|path| path.metadata().map_or(0, |file| file.len()))
    }

    /// Deletes the logs that exist.
    pub(crate) fn remove(&self) {
        for path in &self.0 {
            let _ = fs::remove_file(path);
        }
    }
}
