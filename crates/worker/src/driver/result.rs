//! The results of driver calls.

use std::ffi::CStr;

use anyhow::anyhow;
use outboard_abi::cuda::*;

/// A value, or the error that CUDA gives in its place.
pub type CudaResult<T = ()> = Result<T, CUresult>;

/// Turns the code that a driver function returns into a `Result`.
#[inline]
pub(super) fn status(code: CUresult) -> CudaResult {
    if code == CUDA_SUCCESS { Ok(()) } else { Err(code) }
}

/// Runs a driver call that has one output, and returns that output. The pointer is valid for one `T` during `call`.
#[inline]
pub(super) fn output<T: Default>(call: impl FnOnce(*mut T) -> CUresult) -> CudaResult<T> {
    let mut value = T::default();
    status(call(&raw mut value))?;
    Ok(value)
}

/// Turns the error of the driver function `call` into a sentence for an operator.
pub fn with_call_name<T>(call: &str, result: CudaResult<T>) -> anyhow::Result<T> {
    result.map_err(|code| {
        let name = outboard_abi::result_name(code).map_or("an unknown error".into(), CStr::to_string_lossy);
        anyhow!("{call} failed with {name} ({code})")
    })
}

/// Whether an error means that the context is lost, whichever call reported it.
pub fn is_sticky(error: CUresult) -> bool {
    let kernel_faults = CUDA_ERROR_HARDWARE_STACK_ERROR..=CUDA_ERROR_LAUNCH_FAILED;
    let others = [
        CUDA_ERROR_ILLEGAL_ADDRESS,
        CUDA_ERROR_LAUNCH_TIMEOUT,
        CUDA_ERROR_ASSERT,
        CUDA_ERROR_TENSOR_MEMORY_LEAK,
        CUDA_ERROR_ECC_UNCORRECTABLE,
        CUDA_ERROR_NVLINK_UNCORRECTABLE,
    ];
    kernel_faults.contains(&error) || others.contains(&error)
}
