//! Occupancy. Each distinct question is put to the driver once.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, ClusterQuestion, FunctionId, LaunchConfig};

use crate::api::code::attributes;
use crate::client::root::{Client, lock};
use crate::errors::Outcome;
use crate::objects::code::code_table::KernelHandle;
use crate::objects::code::resolving;
use crate::process::current;
use crate::process::device::Fingerprint;
use crate::queue::answers;
use crate::queue::forward::{self, PackedCall};
use crate::transport::session::Target;

/// Returns a function, with the target and the fingerprint for a question about it.
fn subject_of(client: &mut Client, handle: KernelHandle) -> Outcome<(FunctionId, Target, Fingerprint)> {
    let id = resolving::function(client, handle, None)?;
    let function = client.code.function(id)?;
    Ok((id, function.context.target().reading(id), function.fingerprint))
}

fn ask_once<'a>(handle: KernelHandle, call: impl FnOnce(FunctionId) -> PackedCall<'a>) -> Outcome {
    let client = &mut lock()?;
    let (id, target, fingerprint) = subject_of(client, handle)?;
    call(id).remember(client, target, &fingerprint)
}

/// Handles `cuOccupancyMaxActiveBlocksPerMultiprocessor`.
pub fn blocks(out: &mut i32, function: KernelHandle, threads: i32, shared_bytes: usize) -> Outcome {
    blocks_with_flags(out, function, threads, shared_bytes, 0)
}

/// Handles `cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags`.
pub fn blocks_with_flags(
    out: &mut i32,
    function: KernelHandle,
    threads: i32,
    shared_bytes: usize,
    flags: u32,
) -> Outcome {
    ask_once(function, |id| {
        forward::cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out, id, threads, shared_bytes, flags)
    })
}

/// Handles `cuOccupancyAvailableDynamicSMemPerBlock`.
pub fn shared_memory(out: &mut usize, function: KernelHandle, blocks: i32, threads: i32) -> Outcome {
    ask_once(function, |id| forward::cuOccupancyAvailableDynamicSMemPerBlock(out, id, blocks, threads))
}

/// Does the work of `cuOccupancyMaxPotentialBlockSize`, where every block size has the same shared memory.
pub fn block_size(
    grid: &mut i32,
    block: &mut i32,
    function: KernelHandle,
    shared_bytes: usize,
    limit: i32,
    flags: u32,
) -> Outcome {
    ask_once(function, |id| {
        forward::cuOccupancyMaxPotentialBlockSizeWithFlags(grid, block, id, (), shared_bytes, limit, flags)
    })
}

/// As [`block_size`], where a function of the program tells each size's shared memory. The worker cannot call that
/// function, so the client tries the sizes itself.
pub fn block_size_by_search(
    grid: &mut i32,
    block: &mut i32,
    function: KernelHandle,
    shared_bytes_for: impl Fn(i32) -> usize,
    limit: i32,
    flags: u32,
) -> Outcome {
    let device = current::context()?.device;
    let mut largest = 0;
    attributes::of_function(&mut largest, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)?;
    if limit > 0 {
        largest = largest.min(limit);
    }
    let warp_size = device.limit(CU_DEVICE_ATTRIBUTE_WARP_SIZE).max(1);
    let mut best_size = 0;
    let mut best_count = 0;
    for warps in (1..=(largest as u32).div_ceil(warp_size)).rev() {
        let size = largest.min((warps * warp_size) as i32);
        let mut count = 0;
        blocks_with_flags(&mut count, function, size, shared_bytes_for(size), flags)?;
        if count * size > best_count * best_size {
            best_count = count;
            best_size = size;
        }
        if (best_count * best_size) as u32 == device.limit(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) {
            break;
        }
    }
    *grid = best_count * device.limit(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) as i32;
    *block = best_size;
    Ok(())
}

/// Does the work of `cuOccupancyMaxActiveClusters` and `cuOccupancyMaxPotentialClusterSize`.
pub fn of_clusters(handle: KernelHandle, config: LaunchConfig, question: ClusterQuestion) -> Outcome<i32> {
    let client = &mut lock()?;
    let (function, target, fingerprint) = subject_of(client, handle)?;
    let request = calls::ClusterOccupancy { function, config: config.clone(), question };
    Ok(answers::ask_once(client, ("clusters", fingerprint, &config, question), target, request)?.most)
}
