//! The guard: a process that removes a sweep's Job if the user's command is killed.
//!
//! The guard reads the Job's description as one line of its standard input. A second line dismisses it. If the input
//! closes before that, the command has died.

use std::fs::File;
use std::io::{self, Write};
use std::process::{Child, ChildStdin, Stdio};

use anyhow::{Context, Result};
use outboard_jobs::folder::JobFolder;
use outboard_jobs::store::Store;
use outboard_programs::this_program;

use super::cluster::ClusterJob;
use super::collect::Collector;

/// A running guard, as the user's command sees it.
pub(super) struct Guard {
    process: Child,
    input: ChildStdin,
}

impl Guard {
    /// Starts the guard of `job`, and returns when it is ready.
    pub(super) fn start(job: &ClusterJob) -> Result<Guard> {
        let mut command = this_program();
        command.args(["kubernetes", "guard"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().context("cannot start a process")?;
        let mut input = process.stdin.take().context("the guard has no input")?;
        writeln!(input, "{}", serde_json::to_string(job)?)?;
        // The guard closes its output once it is ready.
        let mut output = process.stdout.take().context("the guard has no output")?;
        io::copy(&mut output, &mut io::sink())?;
        Ok(Guard { process, input })
    }

    /// Ends the guard, and leaves the Job as it is.
    pub(super) fn dismiss(mut self) {
        let _ = writeln!(self.input, "done");
        let _ = self.process.wait();
    }
}

/// Runs this process as a guard.
pub fn serve() -> Result<()> {
    let mut lines = io::stdin().lines();
    let description = lines.next().context("the command has gone")??;
    let job: ClusterJob = serde_json::from_str(&description)?;
    let _lock = JobFolder::new(&job.records, job.job).hold_cleanup_lock()?;
    rustix::stdio::dup2_stdout(File::create("/dev/null")?)?;
    let was_dismissed = lines.next().is_some();
    if was_dismissed {
        return Ok(());
    }
    let store = Store::open(&job.records)?;
    Collector::take_over(&job, &store)?.remove_job(&mut |_| {})
}
