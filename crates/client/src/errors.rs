//! Error codes, their names and descriptions, and the lines that tell the user what a bare number cannot.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::sync::LazyLock;

use outboard_abi::RESULT_NAMES;
use outboard_abi::cuda::*;
use parking_lot::Mutex;

pub type Outcome<T = ()> = Result<T, CUresult>;

/// Refuses an argument unless `valid`.
pub fn require(valid: bool) -> Outcome {
    if valid { Ok(()) } else { Err(CUDA_ERROR_INVALID_VALUE) }
}

/// Prints a line, unless this process has printed it already.
pub fn say_once(line: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    outboard_base::logging::init("client");
    if SAID.lock().insert(line.to_string()) {
        log::warn!("{line}");
    }
}

/// Answers for what is not built. Success with nothing done would be far worse.
pub fn refuse<T>(what: impl Display) -> Outcome<T> {
    say_once(format_args!("{what} is not supported"));
    Err(CUDA_ERROR_NOT_SUPPORTED)
}

pub fn spelt(result: CUresult) -> String {
    outboard_abi::result_name(result).map_or(format!("error {result}"), |name| name.to_string_lossy().into())
}

fn give(text: Option<&'static CStr>, out: &mut u64) -> Outcome {
    *out = text.map_or(0, |text| text.as_ptr() as u64);
    require(text.is_some())
}

pub fn name(result: CUresult, out: &mut u64) -> Outcome {
    give(outboard_abi::result_name(result), out)
}

/// Programs search descriptions for a few phrases, such as "out of memory"; the rest are the name in plain words.
pub fn description(result: CUresult, out: &mut u64) -> Outcome {
    static DESCRIPTIONS: LazyLock<Vec<(CUresult, CString)>> = LazyLock::new(|| {
        let describe = |&(result, name): &(CUresult, &CStr)| {
            let text = match result {
                CUDA_SUCCESS => "no error".into(),
                CUDA_ERROR_INVALID_VALUE => "invalid argument".into(),
                CUDA_ERROR_ASSERT => "device-side assert triggered".into(),
                CUDA_ERROR_ILLEGAL_ADDRESS => "illegal memory access".into(),
                _ => name.to_string_lossy().trim_start_matches("CUDA_ERROR_").replace('_', " ").to_lowercase(),
            };
            (result, CString::new(text).unwrap_or_default())
        };
        RESULT_NAMES.iter().map(describe).collect()
    });
    let found = DESCRIPTIONS.binary_search_by_key(&result, |(result, _)| *result);
    give(found.ok().map(|index| DESCRIPTIONS[index].1.as_c_str()), out)
}
