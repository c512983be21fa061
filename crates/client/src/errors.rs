//! Error codes, and the lines that tell the user what a bare code cannot.

use std::collections::BTreeSet;
use std::fmt::Display;

use outboard_abi::cuda::*;
use parking_lot::Mutex;

/// The result of a driver call, or of a step of one.
pub type Outcome<T = ()> = Result<T, CUresult>;

/// Fails with `CUDA_ERROR_INVALID_VALUE` unless an argument is valid.
pub fn require(is_valid: bool) -> Outcome {
    if is_valid { Ok(()) } else { Err(CUDA_ERROR_INVALID_VALUE) }
}

/// Prints a line, unless this process has printed it already.
pub fn warn_once(line: impl Display) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    outboard_base::logging::init("client");
    if PRINTED.lock().insert(line.to_string()) {
        log::warn!("{line}");
    }
}

/// Fails a call that is not built, and names it. Success with nothing done would be far worse.
pub fn refuse<T>(what: impl Display) -> Outcome<T> {
    warn_once(format_args!("{what} is not supported"));
    Err(CUDA_ERROR_NOT_SUPPORTED)
}

/// Returns an error's name, for a message.
pub fn name_of(result: CUresult) -> String {
    match outboard_abi::result_name(result) {
        Some(name) => name.to_string_lossy().into(),
        None => format!("error {result}"),
    }
}

/// Spells a CUDA version for a message: 12040 is "12.4".
pub fn dotted(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}
