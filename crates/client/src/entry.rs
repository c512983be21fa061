//! The one way in: every export passes through here, so that no panic reaches the program and every call is traced.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU8, Ordering::*};

use crate::prelude::*;
use crate::{errors, stats};

/// Reasons to leave the fast path.
static DETOURS: AtomicU8 = AtomicU8::new(UNINITIALISED);
pub const UNINITIALISED: u8 = 1;
pub const OBSERVED: u8 = 2;
pub const EXITED: u8 = 4;
/// After a panic. Half a change may have been made, so no later answer can be trusted.
const BROKEN: u8 = 8;

pub fn set_detour(detour: u8, on: bool) {
    match on {
        true => DETOURS.fetch_or(detour, Release),
        false => DETOURS.fetch_and(!detour, Release),
    };
}

pub fn has_detour(detour: u8) -> bool {
    DETOURS.load(Acquire) & detour != 0
}

thread_local! {
    static PER_THREAD_STREAM: Cell<bool> = const { Cell::new(false) };
}

/// With `EARLY`, the call needs no `cuInit`.
#[inline(always)]
pub fn enter<const EARLY: bool>(name: &'static str, mut call: impl FnMut() -> Outcome) -> CUresult {
    match DETOURS.load(Acquire) {
        0 => guard(call),
        detours => detour(name, detours, EARLY, &mut call),
    }
}

#[inline(always)]
pub fn guard(call: impl FnOnce() -> Outcome) -> CUresult {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(outcome) => outcome.err().unwrap_or(CUDA_SUCCESS),
        Err(_) => broken(),
    }
}

#[cold]
fn broken() -> CUresult {
    set_detour(BROKEN, true);
    errors::say_once(
        "a fault in Outboard's client has ended this program's use of CUDA; please report the message above",
    );
    CUDA_ERROR_UNKNOWN
}

#[cold]
fn detour(name: &'static str, detours: u8, early: bool, call: &mut dyn FnMut() -> Outcome) -> CUresult {
    stats::count_call(name);
    let result = match detours {
        _ if early => guard(call),
        _ if detours & BROKEN != 0 => CUDA_ERROR_UNKNOWN,
        _ if detours & UNINITIALISED != 0 => CUDA_ERROR_NOT_INITIALIZED,
        _ if detours & EXITED != 0 => CUDA_ERROR_DEINITIALIZED,
        _ => guard(call),
    };
    log::trace!("{name} -> {result}");
    result
}

pub fn unsupported(name: &'static str) -> CUresult {
    enter::<true>(name, || refuse(name))
}

/// For the `_ptsz` and `_ptds` exports, in which stream 0 is the calling thread's own.
pub fn with_per_thread_stream(call: impl FnOnce() -> Outcome) -> Outcome {
    PER_THREAD_STREAM.set(true);
    let outcome = call();
    PER_THREAD_STREAM.set(false);
    outcome
}

pub fn default_stream_is_per_thread() -> bool {
    PER_THREAD_STREAM.get()
}
