//! The client's own threads. They take none of the program's signals, and start only when first needed.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use crate::entry;
use crate::prelude::*;

pub type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Outcome {
    let guarded = || {
        entry::guard(|| {
            body();
            Ok(())
        })
    };
    outboard_link::spawn_without_signals(name, move || _ = guarded()).map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)
}

/// A thread that does jobs in order.
pub struct Servant(&'static str, OnceLock<Sender<(Instant, Job)>>);

/// Runs the program's host functions. As with NVIDIA's driver, they run one at a time.
pub static CALLBACKS: Servant = Servant("outboard-calls", OnceLock::new());
/// Sends host memory that streams are waiting for. It runs nothing of the program's, so nothing can hold it up.
pub static FEEDER: Servant = Servant("outboard-feed", OnceLock::new());

/// Share large copies with their caller.
pub static COPIERS: [Servant; 2] = [const { Servant("outboard-copy", OnceLock::new()) }; 2];

impl Servant {
    pub fn post(&self, job: impl FnOnce() + Send + 'static) {
        self.post_later(Duration::ZERO, job);
    }

    /// Jobs that are due go first.
    pub fn post_later(&self, delay: Duration, job: impl FnOnce() + Send + 'static) {
        let jobs = self.1.get_or_init(|| {
            let (sender, jobs) = mpsc::channel();
            if spawn(self.0, move || serve(&jobs)).is_err() {
                crate::errors::say_once("cannot start a thread, so a stream will stall; raise the limit on processes");
            }
            sender
        });
        let _ = jobs.send((Instant::now() + delay, Box::new(job)));
    }
}

fn serve(jobs: &Receiver<(Instant, Job)>) {
    let mut later: Vec<(Instant, Job)> = Vec::new();
    loop {
        let first_due = later.iter().map(|(due, _)| *due).min();
        later.extend(match first_due {
            Some(due) => jobs.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
            None => jobs.recv().ok(),
        });
        let now = Instant::now();
        later.extract_if(.., |(due, _)| *due <= now).for_each(|(_, job)| job());
    }
}

/// Runs a function of the program, which CUDA forbids to call the driver.
pub fn call_program(function: impl FnOnce()) {
    IN_CALLBACK.set(true);
    function();
    IN_CALLBACK.set(false);
}

pub fn in_callback() -> bool {
    IN_CALLBACK.get()
}

/// Names the calling thread among those that are alive.
pub fn this_thread() -> u64 {
    // SAFETY: always safe to call.
    unsafe { libc::pthread_self() as u64 }
}
