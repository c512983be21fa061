//! Lets another thread have the dispatcher do something between two of its rounds.
//!
//! Parking and moving a session are long sequences of steps, with waits between them. Each runs on a thread of its own,
//! and hands every step that touches the session to the dispatcher as an *errand*.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError, mpsc};

use super::worker::Worker;
use crate::connection::wake_dispatcher;

/// An errand returns whether it is done. If not, it is run again in the next round.
type Errand = Box<dyn FnMut(&mut Worker) -> bool + Send>;

static PENDING: Mutex<Option<Errand>> = Mutex::new(None);
/// Whether `PENDING` holds an errand, so that the dispatcher can look without a lock.
static IS_PENDING: AtomicBool = AtomicBool::new(false);
/// Is held by the one thread that may have errands run.
static TURN: Mutex<()> = Mutex::new(());
/// How many threads are waiting for `TURN`.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// The right to have errands run.
pub struct Errands(());

/// Starts a thread that runs `procedure`, once every earlier procedure has finished.
pub fn start_procedure(name: &str, procedure: impl FnOnce(&Errands) + Send + 'static) -> std::io::Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(|| {
        WAITING.fetch_add(1, SeqCst);
        wake_dispatcher();
        let _turn = TURN.lock();
        WAITING.fetch_sub(1, SeqCst);
        procedure(&Errands(()));
    });
    thread.map(drop)
}

/// Whether a procedure is waiting for an earlier one to finish.
pub fn is_procedure_waiting() -> bool {
    WAITING.load(SeqCst) > 0
}

impl Errands {
    /// Has the dispatcher run `step` in each round until that gives a value, and returns the value.
    pub fn until<T: Send + 'static>(&self, mut step: impl FnMut(&mut Worker) -> Option<T> + Send + 'static) -> T {
        let (sender, receiver) = mpsc::channel();
        let errand = move |worker: &mut Worker| step(worker).map(|value| sender.send(value)).is_some();
        let mut pending = PENDING.lock().unwrap_or_else(PoisonError::into_inner);
        *pending = Some(Box::new(errand));
        IS_PENDING.store(true, Release);
        drop(pending);
        wake_dispatcher();
        receiver.recv().expect("an errand is dropped only when it is done")
    }

    /// Has the dispatcher run `step` once, and returns its value.
    pub fn once<T: Send + 'static>(&self, step: impl FnOnce(&mut Worker) -> T + Send + 'static) -> T {
        let mut step = Some(step);
        self.until(move |worker| step.take().map(|step| step(worker)))
    }
}

/// Whether an errand is waiting to be run.
#[inline]
pub fn is_pending() -> bool {
    IS_PENDING.load(Acquire)
}

/// Runs the pending errand. Returns whether it is done.
pub fn run(worker: &mut Worker) -> bool {
    let mut pending = PENDING.lock().unwrap_or_else(PoisonError::into_inner);
    let is_done = pending.as_mut().is_some_and(|errand| errand(worker));
    if is_done {
        *pending = None;
        IS_PENDING.store(false, Release);
    }
    is_done
}
