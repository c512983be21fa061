//! The exported functions, which the build script writes from the table of calls, and `cuGetProcAddress`.

use std::ffi::{CStr, c_char};

use outboard_abi::VERSIONS;
use outboard_abi::cuda::*;

use crate::api;
use crate::api::outputs::set_optional;
use crate::errors::{Outcome, require};

#[allow(dead_code, reason = "only profilers read the structures of arguments")]
#[allow(non_snake_case, unused_unsafe, clippy::undocumented_unsafe_blocks, clippy::redundant_closure)]
mod generated {
    use outboard_abi::cuda::*;

    use crate::client::root::lock;
    use crate::ffi::arguments::FromRaw;
    use crate::ffi::entry;
    use crate::profiler::calls::CallFacts;
    use crate::queue::forward;
    use crate::sys::profiler_hooks::Arguments;
    use crate::{api, ffi, status};

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}

/// Marks this library as Outboard's, so that a worker never takes it for NVIDIA's driver.
#[unsafe(no_mangle)]
extern "C" fn outboardClientVersion() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Finds the newest signature of a name that is not newer than `version`.
fn find(name: &CStr, version: i32, flags: u64) -> Outcome<Result<u64, CUdriverProcAddressQueryResult>> {
    require(flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM.into())?;
    let name = name.to_str().unwrap_or_default();
    // Runtime 12.1 spells out the suffix of one name.
    let base = name.strip_suffix("_ptsz").unwrap_or(name);
    let wants_per_thread = flags == u64::from(CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) || base != name;
    let first = VERSIONS.partition_point(|variant| variant.name < base);
    let variants = &VERSIONS[first..VERSIONS.partition_point(|variant| variant.name <= base)];
    if variants.is_empty() {
        // A call from another header than cuda.h, such as the profiler's, has only one signature.
        let address = generated::address(name).filter(|_| !name.contains('_'));
        return Ok(address.ok_or(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND));
    }
    let allowed = variants.iter().filter(|it| it.since as i32 <= version && (wants_per_thread || !it.is_per_thread));
    let Some(best) = allowed.max_by_key(|variant| (variant.is_per_thread, variant.since)) else {
        return Ok(Err(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT));
    };
    api::init::note_asked_version(best.since as i32);
    Ok(generated::address(best.symbol).ok_or(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND))
}

/// Handles `cuGetProcAddress`.
pub fn look_up_v1(name: &CStr, out: &mut u64, version: i32, flags: u64) -> Outcome {
    *out = find(name, version, flags)?.or(Err(CUDA_ERROR_NOT_FOUND))?;
    Ok(())
}

/// Handles `cuGetProcAddress_v2`, which succeeds even if it finds nothing.
pub fn look_up(name: &CStr, out: &mut u64, version: i32, flags: u64, status: Option<&mut u32>) -> Outcome {
    let found = find(name, version, flags)?;
    *out = found.unwrap_or(0);
    set_optional(status, found.err().unwrap_or(CU_GET_PROC_ADDRESS_SUCCESS));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_gets_its_own_signature() {
        for (name, version, flags, symbol) in [
            (c"cuCtxCreate", 11080, 0, "cuCtxCreate_v3"),
            (c"cuCtxCreate", 13000, 0, "cuCtxCreate_v4"),
            (c"cuMemcpyHtoD", 3020, 0, "cuMemcpyHtoD_v2"),
            (c"cuMemcpyHtoD", 7000, 2, "cuMemcpyHtoD_v2_ptds"),
            (c"cuStreamGetCaptureInfo", 12020, 2, "cuStreamGetCaptureInfo_v2_ptsz"),
            (c"cuGraphInstantiateWithParams_ptsz", 12000, 0, "cuGraphInstantiateWithParams_ptsz"),
        ] {
            assert_eq!(find(name, version, flags).unwrap().ok(), generated::address(symbol), "{symbol}");
        }
        assert_eq!(find(c"cuLibraryLoadData", 11080, 0), Ok(Err(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT)));
        assert_eq!(find(c"", 0, 0), Ok(Err(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)));
    }
}
