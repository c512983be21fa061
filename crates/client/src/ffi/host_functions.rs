//! The handlers that take a function of the program.

use outboard_abi::cuda::*;
use outboard_protocol::calls::UserObjectId;

use crate::api;
use crate::errors::{Outcome, require};
use crate::objects::code::code_table::KernelHandle;
use crate::objects::streams::StreamHandle;
use crate::process::ids::Handle;
use crate::sys::functions::HostFunction;

/// Handles `cuLaunchHostFunc`.
pub unsafe fn launch(stream: StreamHandle, function: CUhostFn, argument: u64) -> Outcome {
    // SAFETY: the program gave this function to be called with this argument.
    let function = unsafe { HostFunction::new(function, argument) }?;
    api::host_function::launch(stream, function)
}

/// Handles `cuLaunchHostFunc_v2`. The mode says only how the driver's thread should wait.
pub unsafe fn launch_v2(stream: StreamHandle, function: CUhostFn, argument: u64, _mode: u32) -> Outcome {
    // SAFETY: both calls have the same contract.
    unsafe { launch(stream, function, argument) }
}

/// Handles `cuStreamAddCallback`.
pub unsafe fn add_callback(stream: StreamHandle, function: CUstreamCallback, argument: u64, flags: u32) -> Outcome {
    require(flags == 0)?;
    let function = function.ok_or(CUDA_ERROR_INVALID_VALUE)?;
    // SAFETY: the program gave this function to be called with this stream, a result and this argument.
    api::host_function::add_callback(stream, move |result| unsafe { function(stream.0 as _, result, argument as _) })
}

/// Handles `cuUserObjectCreate`.
pub unsafe fn create_user_object(
    out: &mut Handle<UserObjectId>,
    argument: u64,
    destructor: CUhostFn,
    count: u32,
    flags: u32,
) -> Outcome {
    // SAFETY: the program gave this function to be called with this argument.
    let destructor = unsafe { HostFunction::new(destructor, argument) }?;
    *out = api::host_function::create_user_object(destructor, count, flags)?.into();
    Ok(())
}

/// Handles `cuOccupancyMaxPotentialBlockSize`.
pub unsafe fn block_size(
    grid: &mut i32,
    block: &mut i32,
    kernel: KernelHandle,
    shared_bytes_for: CUoccupancyB2DSize,
    shared_bytes: usize,
    limit: i32,
) -> Outcome {
    // SAFETY: both calls have the same contract.
    unsafe { block_size_with_flags(grid, block, kernel, shared_bytes_for, shared_bytes, limit, 0) }
}

/// Handles `cuOccupancyMaxPotentialBlockSizeWithFlags`.
pub unsafe fn block_size_with_flags(
    grid: &mut i32,
    block: &mut i32,
    kernel: KernelHandle,
    shared_bytes_for: CUoccupancyB2DSize,
    shared_bytes: usize,
    limit: i32,
    flags: u32,
) -> Outcome {
    let Some(function) = shared_bytes_for else {
        return api::occupancy::block_size(grid, block, kernel, shared_bytes, limit, flags);
    };
    // SAFETY: the program gave this function to be called with block sizes.
    api::occupancy::block_size_by_search(grid, block, kernel, |size| unsafe { function(size) }, limit, flags)
}
