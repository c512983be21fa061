//! How many blocks and clusters of a function fit on a device.
#![allow(unsafe_code)]

use super::function::saturating_volume;
use super::launch::Attributes;
use super::module::resolve_function;
use super::*;
use crate::code::Function;
use crate::device::{MULTIPROCESSORS, RESERVED_SHARED_BYTES, SHARED_BYTES_PER_MULTIPROCESSOR, SHARED_STEP_BYTES};
use crate::program::WARP_SIZE;

fn blocks_per_multiprocessor(function: FunctionId, threads: c_int, shared_bytes: usize) -> Result<c_int> {
    let mut state = lock_state()?;
    let function = resolve_function(&mut state, function, ContextId::NULL)?;
    Ok(function.occupancy(&state, threads.max(0) as u32, shared_bytes)? as c_int)
}

/// Returns how many blocks of a size fit on one multiprocessor.
pub fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Out<c_int>,
    function: FunctionId,
    threads: c_int,
    shared_bytes: usize,
) -> Result {
    blocks.write(blocks_per_multiprocessor(function, threads, shared_bytes)?)
}

/// Like [`cuOccupancyMaxActiveBlocksPerMultiprocessor`]. No flag changes the answer.
pub fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: Out<c_int>,
    function: FunctionId,
    threads: c_int,
    shared_bytes: usize,
    flags: c_uint,
) -> Result {
    valid(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE)?;
    cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes)
}

/// Returns the largest block that keeps the most threads resident, and how many such blocks fill the device.
///
/// # Safety
/// `shared_bytes_for` must be null, or sound to call with any size of block.
pub unsafe fn cuOccupancyMaxPotentialBlockSize(
    grid: Out<c_int>,
    block: Out<c_int>,
    function: FunctionId,
    shared_bytes_for: CUoccupancyB2DSize,
    shared_bytes: usize,
    thread_limit: c_int,
) -> Result {
    valid(thread_limit >= 0)?;
    let mut state = lock_state()?;
    let resolved = resolve_function(&mut state, function, ContextId::NULL)?;
    let mut max_threads = resolved.attribute(&state, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
    // The caller's function may call the driver.
    drop(state);
    if thread_limit > 0 {
        max_threads = max_threads.min(thread_limit);
    }
    let mut best_blocks = 0;
    let mut best_threads = 0;
    for warps in (1..=(max_threads as usize).div_ceil(WARP_SIZE)).rev() {
        let threads = max_threads.min((warps * WARP_SIZE) as c_int);
        let shared_bytes = match shared_bytes_for {
            // SAFETY: the caller vouches for the function.
            Some(shared_bytes_for) => unsafe { shared_bytes_for(threads) },
            None => shared_bytes,
        };
        let blocks = blocks_per_multiprocessor(function, threads, shared_bytes)?;
        if blocks * threads > best_blocks * best_threads {
            best_blocks = blocks;
            best_threads = threads;
        }
    }
    grid.write(best_blocks * MULTIPROCESSORS as c_int)?;
    block.write(best_threads)
}

/// Like [`cuOccupancyMaxPotentialBlockSize`]. No flag changes the answer.
///
/// # Safety
/// `shared_bytes_for` must be null, or sound to call with any size of block.
pub unsafe fn cuOccupancyMaxPotentialBlockSizeWithFlags(
    grid: Out<c_int>,
    block: Out<c_int>,
    function: FunctionId,
    shared_bytes_for: CUoccupancyB2DSize,
    shared_bytes: usize,
    thread_limit: c_int,
    flags: c_uint,
) -> Result {
    valid(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE)?;
    // SAFETY: the caller vouches for the function.
    unsafe { cuOccupancyMaxPotentialBlockSize(grid, block, function, shared_bytes_for, shared_bytes, thread_limit) }
}

/// Returns how much dynamic shared memory each block can have, if `blocks` of them are to share a multiprocessor.
pub fn cuOccupancyAvailableDynamicSMemPerBlock(
    shared_bytes: Out<usize>,
    function: FunctionId,
    blocks: c_int,
    threads: c_int,
) -> Result {
    let mut state = lock_state()?;
    let function = resolve_function(&mut state, function, ContextId::NULL)?;
    let max_blocks = function.occupancy(&state, threads.max(0) as u32, 0)? as c_int;
    valid((1..=max_blocks).contains(&blocks))?;
    let block_bytes = SHARED_BYTES_PER_MULTIPROCESSOR / blocks as usize / SHARED_STEP_BYTES * SHARED_STEP_BYTES;
    let available_bytes = block_bytes - RESERVED_SHARED_BYTES - function.kernel().shared_bytes;
    let allowed_bytes = function.attribute(&state, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)? as usize;
    shared_bytes.write(available_bytes.min(allowed_bytes))
}

/// Returns how many blocks of a launch the whole device holds at once.
fn max_resident_blocks(state: &State, function: &Function, config: &CUlaunchConfig) -> Result<u32> {
    let threads = saturating_volume([config.blockDimX, config.blockDimY, config.blockDimZ]);
    Ok(function.occupancy(state, threads, config.sharedMemBytes as usize)? * MULTIPROCESSORS)
}

/// Returns how many clusters of a launch the device holds at once.
///
/// # Safety
/// `config` must be as [`Attributes::of_config`] requires.
pub unsafe fn cuOccupancyMaxActiveClusters(
    out: Out<c_int>,
    function: FunctionId,
    config: In<CUlaunchConfig>,
) -> Result {
    let mut state = lock_state()?;
    let config = config.read()?;
    let function = resolve_function(&mut state, function, ContextId::NULL)?;
    // SAFETY: the caller vouches for the attributes.
    let requested = unsafe { Attributes::of_config(&config) }?.cluster;
    // Too large a cluster is no error, since cuBLAS asks about sizes up to 32 and reads the answer whatever the result.
    if let Some(size) = requested
        && saturating_volume(size) > function.max_cluster_blocks(&state)?
    {
        return out.write(0);
    }
    let size = function.cluster_size(&state, requested)?.ok_or(CUDA_ERROR_INVALID_CLUSTER_SIZE)?;
    out.write((max_resident_blocks(&state, &function, &config)? / saturating_volume(size)) as c_int)
}

/// Returns the most blocks that a cluster of a launch can have.
pub fn cuOccupancyMaxPotentialClusterSize(out: Out<c_int>, function: FunctionId, config: In<CUlaunchConfig>) -> Result {
    let mut state = lock_state()?;
    let config = config.read()?;
    let function = resolve_function(&mut state, function, ContextId::NULL)?;
    let blocks = match function.cluster_size(&state, None)? {
        Some(required) => saturating_volume(required),
        None => function.max_cluster_blocks(&state)?,
    };
    out.write(blocks.min(max_resident_blocks(&state, &function, &config)?) as c_int)
}
