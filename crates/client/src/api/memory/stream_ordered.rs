//! The calls that allocate and free in a stream's order.

use outboard_abi::cuda::*;
use outboard_protocol::calls::PoolId;

use crate::client::root::{Client, lock};
use crate::errors::{Outcome, refuse};
use crate::memory::allocations::{Allocation, Origin};
use crate::memory::credit::GRANULE_BYTES;
use crate::memory::graph_allocator::{self, HOST_MEMORY_IN_GRAPH};
use crate::memory::location::Placement;
use crate::memory::pools::Pool;
use crate::memory::{allocator, host_pools};
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::queue::stream_ref::StreamRef;

/// Handles `cuMemAllocAsync`.
pub fn allocate(out: &mut u64, len_bytes: usize, stream: StreamHandle) -> Outcome {
    let mut client = lock()?;
    let ordinal = stream_life::resolve(&mut client, stream)?.context.ordinal();
    let pool = client.pools.chosen_for(Placement::on_device(ordinal))?.current;
    drop(client);
    allocate_from(out, len_bytes, pool, stream)
}

/// Handles `cuMemAllocFromPoolAsync`.
pub fn allocate_from(out: &mut u64, len_bytes: usize, pool: PoolId, stream: StreamHandle) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, stream)?;
    *out = take(client, stream, pool, len_bytes as u64)?;
    Ok(())
}

fn take(client: &mut Client, stream: StreamRef, id: PoolId, len_bytes: u64) -> Outcome<u64> {
    let Pool { placement, max_bytes, used, .. } = *client.pools.get(id)?;
    if len_bytes == 0 {
        return Ok(0);
    }
    if let Some(capture) = stream.capture_id() {
        let Some(device) = placement.device()? else { return refuse(HOST_MEMORY_IN_GRAPH) };
        return graph_allocator::allocate_in_capture(client, capture, stream.id, device, len_bytes);
    }
    if max_bytes != 0 && used.bytes.saturating_add(len_bytes) > max_bytes {
        return Err(CUDA_ERROR_OUT_OF_MEMORY);
    }
    client.queue.keep_implicit_order(stream)?;
    let Some(device) = placement.device()? else { return host_pools::allocate(client, stream, id, len_bytes) };
    let address = allocator::take_for_stream(client, stream, device, len_bytes)?;
    client.allocations.insert(Allocation::new(address, len_bytes, device, Origin::Pool(id)));
    let pool = client.pools.get(id)?;
    pool.used.add(len_bytes);
    pool.reserved.set(pool.reserved.bytes.max(pool.used.bytes.next_multiple_of(GRANULE_BYTES)));
    Ok(address)
}

/// Handles `cuMemFreeAsync`.
pub fn free(address: u64, stream: StreamHandle) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, stream)?;
    if address == 0 {
        return Ok(());
    }
    if let Some(capture) = stream.capture_id() {
        return graph_allocator::free_in_capture(client, capture, stream.id, address);
    }
    if client.host_pools.is_allocated(address) {
        client.queue.keep_implicit_order(stream)?;
        return host_pools::free(client, stream, address);
    }
    allocator::free_in_stream(client, stream, address)
}
