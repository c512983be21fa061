//! `cuGetProcAddress`: the newest signature of a name that is not newer than the version asked for.

use std::ffi::CStr;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use outboard_abi::VERSIONS;

use crate::exports;
use crate::prelude::*;

static NEWEST_ASKED: AtomicI32 = AtomicI32::new(0);

/// The newest CUDA version whose signatures the program has asked for.
pub fn newest_asked() -> i32 {
    NEWEST_ASKED.load(Relaxed)
}

fn find(name: &CStr, version: i32, flags: u64) -> Outcome<Result<u64, CUdriverProcAddressQueryResult>> {
    require(flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM.into())?;
    let name = name.to_str().unwrap_or_default();
    // Runtime 12.1 spells out the suffix of one name.
    let base = name.strip_suffix("_ptsz").unwrap_or(name);
    let per_thread = flags == u64::from(CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) || base != name;
    let variants = &VERSIONS
        [VERSIONS.partition_point(|line| line.name < base)..VERSIONS.partition_point(|line| line.name <= base)];
    let allowed = variants.iter().filter(|line| line.since as i32 <= version && (per_thread || !line.is_per_thread));
    Ok(match allowed.max_by_key(|line| (line.is_per_thread, line.since)) {
        Some(line) => {
            NEWEST_ASKED.fetch_max(line.since as i32, Relaxed);
            exports::address(line.symbol).ok_or(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)
        }
        None if variants.is_empty() => exports::address(name)
            // Calls from headers other than cuda.h, such as the profiler's, have one signature.
            .filter(|_| !name.contains('_'))
            .ok_or(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND),
        None => Err(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT),
    })
}

pub fn address_v1(name: &CStr, out: &mut u64, version: i32, flags: u64) -> Outcome {
    *out = find(name, version, flags)?.map_err(|_| CUDA_ERROR_NOT_FOUND)?;
    Ok(())
}

pub fn address(name: &CStr, out: &mut u64, version: i32, flags: u64, status: Option<&mut u32>) -> Outcome {
    let found = find(name, version, flags)?;
    *out = found.unwrap_or(0);
    if let Some(status) = status {
        *status = found.err().unwrap_or(CU_GET_PROC_ADDRESS_SUCCESS);
    }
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
            assert_eq!(find(name, version, flags).unwrap().ok(), exports::address(symbol), "{symbol}");
        }
        assert_eq!(find(c"cuLibraryLoadData", 11080, 0), Ok(Err(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT)));
        assert_eq!(find(c"", 0, 0), Ok(Err(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)));
    }
}
