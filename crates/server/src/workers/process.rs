//! A child process that cannot outlive its owner.

use std::io;
use std::process::{Child, Command, ExitStatus, Stdio};

use super::child_log::ChildLog;

/// A child process that is killed and reaped when it is dropped.
pub struct ChildProcess {
    child: Child,
    log: ChildLog,
}

impl ChildProcess {
    /// Starts `command`, with no output, and with its standard error going to the server's log.
    pub fn start(mut command: Command) -> io::Result<ChildProcess> {
        let log = ChildLog::attach(&mut command)?;
        let child = command.stdout(Stdio::null()).spawn()?;
        Ok(ChildProcess { child, log })
    }

    /// Returns the process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Reaps the process if it has ended, and returns whether it still runs.
    pub fn check_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Kills the process, and returns when it is gone with all that it held.
    pub fn end(&mut self) -> io::Result<ExitStatus> {
        let _ = self.child.kill();
        let status = self.child.wait();
        self.log.finish();
        status
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
