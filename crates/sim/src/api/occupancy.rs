//! How many blocks and clusters of a function fit on a device.

use super::function::Subject;
use super::function::cuFuncGetAttribute;
use super::launch::Attributes;
use super::*;
use crate::device::{MULTIPROCESSORS, SHARED_BYTES_PER_MULTIPROCESSOR};

pub unsafe fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: *mut c_int,
    function: CUfunction,
    threads: c_int,
    shared: usize,
) -> Result {
    let mut state = enter()?;
    put(blocks, Subject::of_either(&mut state, function)?.occupancy(&state, threads.max(0) as u64, shared)? as c_int)
}

pub unsafe fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: *mut c_int,
    function: CUfunction,
    threads: c_int,
    shared: usize,
    flags: c_uint,
) -> Result {
    valid(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE)?;
    cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared)
}

pub unsafe fn cuOccupancyMaxPotentialBlockSize(
    grid: *mut c_int,
    block: *mut c_int,
    function: CUfunction,
    shared_for: CUoccupancyB2DSize,
    shared: usize,
    limit: c_int,
) -> Result {
    let mut most = 0;
    valid(limit >= 0)
        .and_then(|()| cuFuncGetAttribute(&mut most, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function))?;
    let (most, mut best) = (if limit > 0 { limit.min(most) } else { most }, (0, 0));
    for threads in (1..=(most + 31) / 32).rev().map(|warps| most.min(warps * 32)) {
        let (mut blocks, shared) = (0, shared_for.map_or(shared, |shared_for| shared_for(threads)));
        cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, function, threads, shared)?;
        if blocks * threads > best.0 * best.1 {
            best = (blocks, threads);
        }
    }
    put(grid, best.0 * MULTIPROCESSORS as c_int).and_then(|()| put(block, best.1))
}

pub unsafe fn cuOccupancyMaxPotentialBlockSizeWithFlags(
    grid: *mut c_int,
    block: *mut c_int,
    function: CUfunction,
    shared_for: CUoccupancyB2DSize,
    shared: usize,
    limit: c_int,
    flags: c_uint,
) -> Result {
    valid(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE)?;
    cuOccupancyMaxPotentialBlockSize(grid, block, function, shared_for, shared, limit)
}

pub unsafe fn cuOccupancyAvailableDynamicSMemPerBlock(
    shared: *mut usize,
    function: CUfunction,
    blocks: c_int,
    threads: c_int,
) -> Result {
    let mut state = enter()?;
    let subject = Subject::of_either(&mut state, function)?;
    valid((1..=subject.occupancy(&state, threads.max(0) as u64, 0)? as c_int).contains(&blocks))?;
    let share = SHARED_BYTES_PER_MULTIPROCESSOR / blocks as usize / 128 * 128 - 1024 - subject.kernel().shared_bytes;
    put(shared, share.min(subject.get(&state, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)? as usize))
}

/// How many blocks of a launch the device holds.
fn capacity(state: &State, subject: &Subject, config: &CUlaunchConfig) -> Result<u32> {
    let threads = [config.blockDimX, config.blockDimY, config.blockDimZ].into_iter().fold(1, u32::saturating_mul);
    Ok(subject.occupancy(state, threads.into(), config.sharedMemBytes as usize)? * MULTIPROCESSORS)
}

pub unsafe fn cuOccupancyMaxActiveClusters(
    out: *mut c_int,
    function: CUfunction,
    config: *const CUlaunchConfig,
) -> Result {
    let (mut state, config) = (enter()?, get(config)?);
    let subject = Subject::of_either(&mut state, function)?;
    let asked = Attributes::of(&config)?.cluster;
    // cuBLAS asks about sizes up to 32, and reads the answer whatever the result.
    if asked.is_some_and(|size| {
        size.into_iter().fold(1, u32::saturating_mul) > subject.largest_cluster(&state).unwrap_or(0)
    }) {
        return put(out, 0);
    }
    let size = subject.cluster(&state, asked)?.ok_or(CUDA_ERROR_INVALID_CLUSTER_SIZE)?;
    put(out, (capacity(&state, &subject, &config)? / size.iter().product::<u32>()) as c_int)
}

pub unsafe fn cuOccupancyMaxPotentialClusterSize(
    out: *mut c_int,
    function: CUfunction,
    config: *const CUlaunchConfig,
) -> Result {
    let (mut state, config) = (enter()?, get(config)?);
    let subject = Subject::of_either(&mut state, function)?;
    let size = subject.cluster(&state, None)?.map_or(subject.largest_cluster(&state)?, |it| it.iter().product());
    put(out, size.min(capacity(&state, &subject, &config)?) as c_int)
}
