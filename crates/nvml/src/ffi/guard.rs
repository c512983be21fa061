//! The guard that every call of the program passes through.

use std::panic::{AssertUnwindSafe, catch_unwind};

use outboard_abi::nvml::*;

use crate::outcome::Outcome;

/// Runs the call `name` and returns its result. A panic becomes an error, since it would abort the program.
pub fn guard(name: &str, call: impl FnOnce() -> Outcome) -> nvmlReturn_t {
    let result = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => NVML_SUCCESS,
        Ok(Err(error)) => error,
        Err(_) => NVML_ERROR_UNKNOWN,
    };
    log::trace!("{name} = {result}");
    result
}
