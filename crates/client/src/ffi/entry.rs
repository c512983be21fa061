//! The one way in. Every export passes through here, so that no panic reaches the program and every call is traced.

use outboard_abi::cuda::*;

use crate::client::startup;
use crate::errors::{Outcome, refuse};
use crate::profiler::calls::{self, CallFacts};
use crate::stats;
use crate::status::{self, Condition};

/// Runs a call that profilers do not know. With `IS_EARLY`, the call needs no `cuInit`.
#[inline(always)]
pub fn enter<const IS_EARLY: bool>(name: &'static str, mut call: impl FnMut() -> Outcome) -> CUresult {
    if status::is_normal() { status::guard(call) } else { enter_unusually(name, IS_EARLY, None, &mut call) }
}

/// As [`enter`], for a call that profilers know. `unusually` gives them its arguments, and calls [`enter_unusually`].
#[inline(always)]
pub fn enter_known<F: FnMut() -> Outcome>(call: F, unusually: impl FnOnce(F) -> CUresult) -> CUresult {
    if status::is_normal() { status::guard(call) } else { unusually(call) }
}

/// Runs a call while a [`Condition`] holds.
#[cold]
pub fn enter_unusually(
    name: &'static str,
    is_early: bool,
    facts: Option<CallFacts<'_>>,
    call: &mut dyn FnMut() -> Outcome,
) -> CUresult {
    if !Condition::Traced.holds() {
        return enter_with_checks(name, is_early, call);
    }
    status::guard(|| match calls::observe(name, facts, &mut || enter_with_checks(name, is_early, call)) {
        CUDA_SUCCESS => Ok(()),
        error => Err(error),
    })
}

fn enter_with_checks(name: &'static str, is_early: bool, call: &mut dyn FnMut() -> Outcome) -> CUresult {
    stats::count_call(name);
    let result = if is_early {
        status::guard(call)
    } else if Condition::Broken.holds() {
        CUDA_ERROR_UNKNOWN
    } else if Condition::Uninitialised.holds() {
        CUDA_ERROR_NOT_INITIALIZED
    } else if Condition::Exited.holds() {
        CUDA_ERROR_DEINITIALIZED
    } else {
        status::guard(call)
    };
    log::trace!("{name} -> {result}");
    result
}

/// Answers for a function that is exported and not built.
pub fn unsupported(name: &'static str) -> CUresult {
    enter::<true>(name, || refuse(name))
}

/// Runs after the program's exit handlers, from which CUDA's runtime still calls the driver.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    status::guard(startup::shut_down);
}
