//! Waiting in the queue for a program's GPUs, and telling the user why.

use anyhow::{Result, ensure};
use outboard_link::Address;
use outboard_pool::queueing::{Progress, QueuedJob, REPORT_DELAY, Reservation};
use outboard_protocol::control::queue::Enqueue;

use crate::output;

/// Whether a job waits for GPUs that are not free.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// The job waits.
    Wait,
    /// The command fails instead.
    NoWait,
}

/// Puts a job in the queue of each head among `servers`, and returns the first GPUs that one of them grants.
pub fn wait(servers: &[Address], request: Enqueue, patience: Patience) -> Result<Reservation> {
    let mut job = QueuedJob::new(servers, None, request);
    let mut last_news = String::new();
    loop {
        let (news, pause) = match job.ask()? {
            Progress::Granted(reservation) => return Ok(*reservation),
            Progress::Waiting { news, pause } => (news, pause),
        };
        if job.waited() >= REPORT_DELAY && news != last_news {
            ensure!(patience == Patience::Wait, "the job would wait ({news}); ask for less, or leave out --no-wait");
            output::note(format!("waiting; {news}"));
            last_news = news;
        }
        std::thread::sleep(pause);
    }
}
