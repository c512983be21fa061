//! Passes what a child writes to standard error on to the server's log.
//!
//! A child that held the log's own descriptor would block when its reader stalls, and could truncate its file.

use std::io::{self, BufRead, BufReader, PipeWriter, Read};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

/// A longer line is passed on in parts.
const MAX_LINE_BYTES: u64 = 16 << 10;
/// How long to wait for the pipe to close. A process that the child has started may keep it open.
const LAST_LINES_TIMEOUT: Duration = Duration::from_secs(1);

/// The thread that reads one child's standard error.
pub struct ChildLog {
    /// A channel that disconnects when the thread ends.
    finished: Receiver<()>,
}

impl ChildLog {
    /// Gives `command` a pipe as its standard error. The thread ends once the command and its child are gone.
    pub fn attach(command: &mut Command) -> io::Result<ChildLog> {
        let (log, writer) = ChildLog::start()?;
        command.stderr(writer);
        Ok(log)
    }

    /// Returns a log with the pipe that leads to it. The thread ends once the pipe is closed.
    pub fn start() -> io::Result<(ChildLog, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        let (running, finished) = mpsc::channel();
        crate::threads::spawn("child-log", move || {
            pass_on_lines(BufReader::new(reader));
            drop(running);
        })?;
        Ok((ChildLog { finished }, writer))
    }

    /// Waits until the last lines of a child that has ended are in the log.
    pub fn finish(&self) {
        let _ = self.finished.recv_timeout(LAST_LINES_TIMEOUT);
    }
}

fn pass_on_lines(mut reader: impl BufRead) {
    let mut line = Vec::new();
    while let Ok(1..) = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
        outboard_base::logging::pass_on(String::from_utf8_lossy(&line).trim_end_matches('\n'));
        line.clear();
    }
}
