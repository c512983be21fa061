//! The flags that every call checks, and the guard that keeps a panic from reaching the program.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};

use outboard_abi::cuda::*;

use crate::errors::{Outcome, warn_once};

/// A state of the library in which calls need more than the usual steps.
#[derive(Clone, Copy)]
pub enum Condition {
    /// `cuInit` has not succeeded in this process.
    Uninitialised = 1,
    /// Calls are counted or logged.
    Observed = 2,
    /// The process has run its exit handlers.
    Exited = 4,
    /// The client has panicked. Half a change may have been made, so no later answer can be trusted.
    Broken = 8,
    /// `run --trace` or a profiler wants records.
    Traced = 16,
}

/// One bit for each [`Condition`] that holds.
static CONDITIONS: AtomicU8 = AtomicU8::new(Condition::Uninitialised as u8);

thread_local! {
    static IN_PER_THREAD_EXPORT: Cell<bool> = const { Cell::new(false) };
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

impl Condition {
    /// Whether the library is in this state.
    pub fn holds(self) -> bool {
        CONDITIONS.load(Acquire) & self as u8 != 0
    }

    /// Puts the library into this state.
    pub fn set(self) {
        CONDITIONS.fetch_or(self as u8, Release);
    }

    /// Takes the library out of this state.
    pub fn clear(self) {
        CONDITIONS.fetch_and(!(self as u8), Release);
    }
}

/// Whether no [`Condition`] holds.
#[inline(always)]
pub fn is_normal() -> bool {
    CONDITIONS.load(Acquire) == 0
}

/// Runs `call`, and turns a panic into an error for this call and all later ones.
#[inline(always)]
pub fn guard(call: impl FnOnce() -> Outcome) -> CUresult {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => CUDA_SUCCESS,
        Ok(Err(error)) => error,
        Err(_) => report_panic(),
    }
}

#[cold]
fn report_panic() -> CUresult {
    Condition::Broken.set();
    warn_once("a fault in Outboard's client has ended this program's use of CUDA; please report the message above");
    CUDA_ERROR_UNKNOWN
}

/// Runs the body of a `_ptsz` or `_ptds` export, in which stream 0 is the calling thread's own.
pub fn with_per_thread_stream(call: impl FnOnce() -> Outcome) -> Outcome {
    IN_PER_THREAD_EXPORT.set(true);
    let outcome = call();
    IN_PER_THREAD_EXPORT.set(false);
    outcome
}

/// Whether stream 0 is the calling thread's own stream in the current call.
pub fn default_stream_is_per_thread() -> bool {
    IN_PER_THREAD_EXPORT.get()
}

/// Runs a host function of the program, which CUDA forbids to call the driver.
pub fn run_as_callback(function: impl FnOnce()) {
    IN_CALLBACK.set(true);
    function();
    IN_CALLBACK.set(false);
}

/// Whether the calling thread is inside a host function of the program.
pub fn is_in_callback() -> bool {
    IN_CALLBACK.get()
}
