//! An executor as the job's command sees it.

use std::io::BufReader;
use std::path::Path;
use std::process::{Child, Stdio};
use std::thread;

use anyhow::{Context, Result};
use outboard_programs::this_program;

use super::orders::{Order, read_messages, write_message};
use crate::ids::JobId;
use crate::plan::Environment;
use crate::records::Outcome;

/// The hidden command of `outboard` that is an executor.
const EXECUTOR_COMMAND: &str = "keep-tasks";

/// What is heard from an executor.
pub enum ExecutorEvent {
    /// Its attempt has ended.
    AttemptEnded(Outcome),
    /// Its process has ended.
    Gone,
}

/// A running executor. Dropping this ends its attempt, and waits for its process.
pub struct Executor {
    process: Child,
}

impl Executor {
    /// Starts an executor for a job of the records in the folder `records`. Its attempts inherit `environment`.
    ///
    /// `on_event` is called on a thread of its own.
    pub fn start(
        records: &Path,
        job: JobId,
        environment: &Environment,
        on_event: impl Fn(ExecutorEvent) + Send + 'static,
    ) -> Result<Executor> {
        let mut command = this_program();
        command.arg(EXECUTOR_COMMAND).arg(records).arg(job.to_string());
        command.envs(environment.iter().cloned());
        // A task numbers its GPUs from 0, so a mask meant for this machine's cards would hide them.
        command.env_remove("CUDA_VISIBLE_DEVICES");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().context("cannot start a process; run fewer tasks at once with --jobs")?;

        let outcomes = process.stdout.take().context("the executor has no output")?;
        thread::Builder::new().spawn(move || {
            for outcome in read_messages(BufReader::new(outcomes)) {
                on_event(ExecutorEvent::AttemptEnded(outcome));
            }
            on_event(ExecutorEvent::Gone);
        })?;
        Ok(Executor { process })
    }

    /// Sends an order. That fails only if the executor has gone, which [`ExecutorEvent::Gone`] reports.
    pub fn send(&mut self, order: &Order) {
        if let Some(input) = &mut self.process.stdin {
            let _ = write_message(input, order);
        }
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        // Waiting first closes the executor's standard input, which tells it to end.
        let _ = self.process.wait();
    }
}
