//! The names and the descriptions of error codes.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::LazyLock;

use outboard_abi::RESULT_NAMES;
use outboard_abi::cuda::*;

use crate::errors::{Outcome, require};

fn give(text: Option<&'static CStr>, out: &mut u64) -> Outcome {
    *out = text.map_or(0, |text| text.as_ptr() as u64);
    require(text.is_some())
}

/// Handles `cuGetErrorName`.
pub fn name(result: CUresult, out: &mut u64) -> Outcome {
    give(outboard_abi::result_name(result), out)
}

/// Handles `cuGetErrorString`.
pub fn description(result: CUresult, out: &mut u64) -> Outcome {
    static DESCRIPTIONS: LazyLock<BTreeMap<CUresult, CString>> =
        LazyLock::new(|| RESULT_NAMES.iter().map(|&(result, name)| (result, describe(result, name))).collect());
    give(DESCRIPTIONS.get(&result).map(CString::as_c_str), out)
}

/// Programs search descriptions for a few phrases, such as "out of memory". Most are the error's name in plain words.
fn describe(result: CUresult, name: &CStr) -> CString {
    let text = match result {
        CUDA_SUCCESS => "no error".into(),
        CUDA_ERROR_INVALID_VALUE => "invalid argument".into(),
        CUDA_ERROR_ASSERT => "device-side assert triggered".into(),
        CUDA_ERROR_ILLEGAL_ADDRESS => "illegal memory access".into(),
        _ => name.to_string_lossy().trim_start_matches("CUDA_ERROR_").replace('_', " ").to_lowercase(),
    };
    CString::new(text).unwrap_or_default()
}
