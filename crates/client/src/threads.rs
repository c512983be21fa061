//! The client's own threads. They take none of the program's signals, and start only when they are first needed.

use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;

use crate::errors::{Outcome, warn_once};
use crate::status;

/// Work for another thread.
pub type Job = Box<dyn FnOnce() + Send>;

/// A thread that does jobs in order.
pub struct JobThread {
    name: &'static str,
    /// Takes each job with the time at which it is due.
    jobs: OnceLock<mpsc::Sender<(Instant, Job)>>,
}

/// Runs the program's host functions. As with NVIDIA's driver, they run one at a time.
pub static CALLBACK_THREAD: JobThread = JobThread::new("outboard-calls");
/// Sends host memory that streams are waiting for. It runs nothing of the program's, so nothing can hold it up.
pub static SENDER_THREAD: JobThread = JobThread::new("outboard-send");
/// Share the copying and searching of large transfers with the thread that asked for them.
pub static COPY_THREADS: [JobThread; 2] = [const { JobThread::new("outboard-copy") }; 2];

/// Starts a thread, under the same guard against panics as a call of the program's.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Outcome {
    let guarded = move || {
        status::guard(|| {
            body();
            Ok(())
        });
    };
    outboard_link::spawn_without_signals(name, guarded).map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)
}

impl JobThread {
    const fn new(name: &'static str) -> JobThread {
        JobThread { name, jobs: OnceLock::new() }
    }

    /// Has the thread run a job after those that are due already.
    pub fn post(&self, job: impl FnOnce() + Send + 'static) {
        self.post_later(Duration::ZERO, job);
    }

    /// Has the thread run a job after a delay.
    pub fn post_later(&self, delay: Duration, job: impl FnOnce() + Send + 'static) {
        let jobs = self.jobs.get_or_init(|| {
            let (sender, receiver) = mpsc::channel();
            if spawn(self.name, move || run_jobs(&receiver)).is_err() {
                warn_once("cannot start a thread, so a stream will stall; raise the limit on processes");
            }
            sender
        });
        let _ = jobs.send((Instant::now() + delay, Box::new(job)));
    }
}

fn run_jobs(jobs: &mpsc::Receiver<(Instant, Job)>) {
    let mut pending: Vec<(Instant, Job)> = Vec::new();
    loop {
        let received = match pending.iter().map(|(due, _)| *due).min() {
            Some(due) => jobs.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
            None => jobs.recv().ok(),
        };
        pending.extend(received);
        let now = Instant::now();
        for (_, job) in pending.extract_if(.., |(due, _)| *due <= now) {
            job();
        }
    }
}
