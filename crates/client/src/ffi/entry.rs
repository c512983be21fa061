//! The one way in. Every export passes through here, so that no panic reaches the program and every call is traced.

use outboard_abi::cuda::*;

use crate::client::startup;
use crate::errors::{Outcome, refuse};
use crate::stats;
use crate::status::{self, Condition};

/// Runs a call. With `IS_EARLY`, the call needs no `cuInit`.
#[inline(always)]
pub fn enter<const IS_EARLY: bool>(name: &'static str, mut call: impl FnMut() -> Outcome) -> CUresult {
    if status::is_normal() { status::guard(call) } else { enter_with_checks(name, IS_EARLY, &mut call) }
}

#[cold]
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
