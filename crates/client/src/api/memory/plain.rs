//! `cuMemAlloc`, `cuMemFree`, and how much is free.

use outboard_abi::cuda::*;
use outboard_protocol::calls;

use crate::api::host_memory::pinned;
use crate::api::outputs::set_optional;
use crate::api::wait;
use crate::client::root::lock;
use crate::errors::{Outcome, require};
use crate::hostmem::regions::RegionSource;
use crate::memory::allocations::{Allocation, Origin};
use crate::memory::allocator;
use crate::memory::credit::{self, GRANULE_BYTES};
use crate::memory::heap::Fit;
use crate::memory::reclaim::IfInUse;
use crate::process::context::Context;
use crate::process::current;
use crate::queue::send::HasQueue;
use crate::queue::stream_ref::Scope;
use crate::stats::WaitCost;

/// Handles `cuMemAlloc`.
pub fn allocate(out: &mut u64, len_bytes: usize) -> Outcome {
    let context = current::context()?;
    let client = &mut lock()?;
    require(len_bytes > 0)?;
    context.check()?;
    client.captures.forbid_unsafe_call()?;
    let address = allocator::take_from_heap(client, context.device, len_bytes as u64, Fit::Exact, IfInUse::Wait)?;
    client.allocations.insert(Allocation::in_context(address, len_bytes as u64, context, Origin::Plain));
    *out = address;
    Ok(())
}

/// Handles `cuMemAllocPitch`.
pub fn allocate_pitched(
    out: &mut u64,
    pitch: &mut usize,
    width_bytes: usize,
    height: usize,
    item_bytes: u32,
) -> Outcome {
    let alignment = current::context()?.device.limit(CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT).max(1) as usize;
    require(matches!(item_bytes, 4 | 8 | 16))?;
    let row_bytes = width_bytes.checked_next_multiple_of(alignment).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    allocate(out, row_bytes.checked_mul(height).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?)?;
    *pitch = row_bytes;
    Ok(())
}

/// Handles `cuMemFree`.
pub fn free(address: u64) -> Outcome {
    let client = &mut lock()?;
    if address == 0 {
        return current::context()?.check();
    }
    client.captures.forbid_unsafe_call()?;
    if client.host.regions.has(address, RegionSource::Managed) || client.host_pools.is_allocated(address) {
        return pinned::free_after_all_work(client, address);
    }
    // For stream-ordered memory, the program has waited. For other memory this call does, and so reveals any fault.
    if let Allocation { origin: Origin::Plain, device, .. } = *client.allocations.freeable(address)? {
        wait::wait_or_skip(client, Scope::Memory(device))?;
    }
    allocator::free_now(client, address)?;
    current::context().map_or(Ok(()), Context::check)
}

/// Handles `cuMemGetInfo`. Free memory is what the server could grant, and what the client holds unused.
pub fn info(free: Option<&mut usize>, total: Option<&mut usize>) -> Outcome {
    let context = current::context()?;
    let device = context.device;
    let client = &mut lock()?;
    context.check()?;
    let available_bytes = client.ask(context.target(), calls::AvailableMemory { device: device.index })?.bytes;
    // Replies come in order, so credit that was asked for earlier has arrived, and no longer counts as available.
    credit::collect_refill(client, device, WaitCost::NoRoundTrip)?;
    let held_bytes = client.credits.of(device).bytes + client.heaps.of(device).empty_bytes;
    let free_bytes = (available_bytes + held_bytes).min(device.info.memory_bytes);
    set_optional(free, (free_bytes / GRANULE_BYTES * GRANULE_BYTES) as usize);
    set_optional(total, device.info.memory_bytes as usize);
    Ok(())
}
