//! Who wants which records.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::status::Condition;

/// A reason to trace.
#[derive(Clone, Copy)]
pub enum Listener {
    /// The file of `run --trace`, which takes all records.
    File = 1,
    /// A profiler's records of kernels and graphs.
    Kernels = 2,
    /// A profiler's records of copies.
    Copies = 4,
    /// A profiler's records of memsets.
    Memsets = 8,
    /// A profiler's records of driver calls.
    Calls = 16,
    /// A profiler's records of which of its own ids belongs to which call.
    ExternalIds = 32,
    /// A profiler's callbacks.
    Callbacks = 64,
}

/// One bit for each listener that is on.
static LISTENERS: AtomicU8 = AtomicU8::new(0);

impl Listener {
    /// Whether this listener is on.
    pub fn is_on(self) -> bool {
        LISTENERS.load(Relaxed) & self as u8 != 0
    }

    /// Switches this listener on or off.
    pub fn switch(self, is_on: bool) {
        static SWITCHING: Mutex<()> = Mutex::new(());
        let _switching = SWITCHING.lock();
        let others = LISTENERS.load(Relaxed) & !(self as u8);
        store(if is_on { others | self as u8 } else { others });
    }
}

/// Whether any listener is on.
#[inline]
pub fn is_tracing() -> bool {
    Condition::Traced.holds()
}

/// Switches all listeners off, in a forked child. This takes no lock.
pub fn forget_after_fork() {
    store(0);
}

fn store(listeners: u8) {
    LISTENERS.store(listeners, Relaxed);
    if listeners == 0 { Condition::Traced.clear() } else { Condition::Traced.set() }
}
