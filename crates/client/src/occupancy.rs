//! Occupancy. Each distinct question is put to the driver once.

use outboard_protocol::calls::ClusterQuestion;

use crate::client::answer_to;
use crate::launch::from_config;
use crate::memo::Effect;
use crate::prelude::*;
use crate::remote::Forward;

fn ask<'a>(handle: Id, call: impl FnOnce(Id) -> Forward<'a>) -> Outcome {
    let mut client = lock()?;
    let id = client.resolve(handle, None)?;
    let function = client.code.function(id)?;
    let (target, subject) = (function.context.target().reading(id), function.fingerprint);
    call(id).remember(&mut client, target, &subject)
}

pub fn blocks(out: &mut i32, function: Id, threads: i32, shared_bytes: usize) -> Outcome {
    blocks_with_flags(out, function, threads, shared_bytes, 0)
}

pub fn blocks_with_flags(out: &mut i32, function: Id, threads: i32, shared_bytes: usize, flags: u32) -> Outcome {
    ask(function, |id| {
        remote::cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out, id, threads, shared_bytes, flags)
    })
}

pub fn shared_memory(out: &mut usize, function: Id, blocks: i32, threads: i32) -> Outcome {
    ask(function, |id| remote::cuOccupancyAvailableDynamicSMemPerBlock(out, id, blocks, threads))
}

pub fn block_size(
    grid: &mut i32,
    block: &mut i32,
    function: Id,
    shared: CUoccupancyB2DSize,
    shared_bytes: usize,
    limit: i32,
) -> Outcome {
    block_size_with_flags(grid, block, function, shared, shared_bytes, limit, 0)
}

/// The worker cannot call the program's function for shared memory, so with one we try the sizes ourselves.
pub fn block_size_with_flags(
    grid: &mut i32,
    block: &mut i32,
    function: Id,
    shared: CUoccupancyB2DSize,
    shared_bytes: usize,
    limit: i32,
    flags: u32,
) -> Outcome {
    let Some(shared) = shared else {
        return ask(function, |id| {
            remote::cuOccupancyMaxPotentialBlockSizeWithFlags(grid, block, id, (), shared_bytes, limit, flags)
        });
    };
    let (device, mut largest) = (current()?.device()?, 0);
    crate::code::attributes::of_function(&mut largest, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)?;
    let largest = if limit > 0 { largest.min(limit) } else { largest };
    let warp = device.limit(CU_DEVICE_ATTRIBUTE_WARP_SIZE).max(1);
    let (mut best_threads, mut best) = (0, (0, 0));
    for size in (1..=(largest as u32).div_ceil(warp)).rev().map(|warps| largest.min((warps * warp) as i32)) {
        let mut blocks = 0;
        // SAFETY: the program gave us this function to be called with block sizes.
        blocks_with_flags(&mut blocks, function, size, unsafe { shared(size) }, flags)?;
        if blocks * size > best_threads {
            (best_threads, best) = (blocks * size, (blocks, size));
        }
        if best_threads as u32 == device.limit(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) {
            break;
        }
    }
    (*grid, *block) = (best.0 * device.limit(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) as i32, best.1);
    Ok(())
}

fn ask_about_clusters(out: &mut i32, handle: Id, config: &CUlaunchConfig, asked: ClusterQuestion) -> Outcome {
    let (shape, mut client) = (from_config(config)?, lock()?);
    let id = client.resolve(handle, None)?;
    let function = client.code.function(id)?;
    let (target, question) = (function.context.target().reading(id), ("clusters", function.fingerprint, &shape, asked));
    let request = calls::ClusterOccupancy { function: id.typed()?, config: shape.clone(), question: asked };
    let answer = client.remember(question, Effect::None, target, &request.into(), &[])?;
    answer_to::<calls::ClusterOccupancy>(&answer).map(|limit| *out = limit.most)
}

pub fn clusters(out: &mut i32, function: Id, config: &CUlaunchConfig) -> Outcome {
    ask_about_clusters(out, function, config, ClusterQuestion::ActiveClusters)
}

pub fn cluster_size(out: &mut i32, function: Id, config: &CUlaunchConfig) -> Outcome {
    ask_about_clusters(out, function, config, ClusterQuestion::ClusterSize)
}
