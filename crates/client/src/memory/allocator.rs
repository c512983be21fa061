//! Allocates and frees the memory of the heaps, at once or in a stream's order.

use outboard_abi::cuda::*;

use crate::errors::Outcome;
use crate::memory::allocations::{self, Allocation, HasAllocations, Origin};
use crate::memory::deferred::{self, Cleanup};
use crate::memory::heap::{self, Fit};
use crate::memory::reclaim::{self, HasDeviceMemory, IfInUse};
use crate::memory::{graph_allocator, pools};
use crate::process::context::Context;
use crate::process::device::Device;
use crate::queue::stream_ref::StreamRef;

/// Returns the address of `len_bytes` of a heap's memory, which later work on any stream may use.
pub fn take_from_heap(
    lock: &mut impl HasDeviceMemory,
    device: &Device,
    len_bytes: u64,
    fit: Fit,
    if_in_use: IfInUse,
) -> Outcome<u64> {
    let (len, alignment) = fit.shape(len_bytes)?;
    if len > lock.heaps().of(device).capacity_bytes {
        return Err(CUDA_ERROR_OUT_OF_MEMORY);
    }
    let mut has_collected_frees = false;
    loop {
        let Some(range) = lock.heaps().take_addresses(device, len, alignment) else {
            reclaim::free_something(lock, device, if_in_use)?;
            continue;
        };
        if fit == Fit::Exact {
            let oversized = lock.heaps().of(device).oversized_chunks(&range);
            heap::release_chunks(lock, device, &oversized)?;
        }
        let gaps = lock.heaps().of(device).gaps(&range);
        let price = gaps.iter().map(|gap| gap.end - gap.start).sum();
        if price == 0 || (has_collected_frees && price <= lock.credits().of(device).bytes) {
            heap::occupy(lock, device, &range, &gaps)?;
            return Ok(range.start);
        }
        lock.heaps().of(device).free.give(range);
        if has_collected_frees {
            reclaim::raise_credit(lock, device, price, if_in_use)?;
        } else {
            // Memory that streams have freed comes before new memory.
            pools::end_all_claims(lock)?;
            has_collected_frees = true;
        }
    }
}

/// Returns the address of memory for a stream's later work.
///
/// That is what the stream has freed, or else the heap's, or else what other streams have yet to finish with.
pub fn take_for_stream(
    lock: &mut impl HasDeviceMemory,
    stream: StreamRef,
    device: &Device,
    len_bytes: u64,
) -> Outcome<u64> {
    let (len, alignment) = Fit::Pooled.shape(len_bytes)?;
    if let Some(address) = lock.pools().take_freed(stream.id, device, len, alignment) {
        return Ok(address);
    }
    match take_from_heap(lock, device, len_bytes, Fit::Pooled, IfInUse::Fail) {
        Err(CUDA_ERROR_OUT_OF_MEMORY) => pools::end_all_claims(lock)?,
        taken => return taken,
    }
    while let Some(fence) = lock.pools().hand_over_pending(stream, device) {
        lock.queue().follow(stream, fence)?;
        if let Some(address) = lock.pools().take_freed(stream.id, device, len, alignment) {
            return Ok(address);
        }
    }
    // The memory is in pieces, which can be put together only once the GPU has finished with them.
    take_from_heap(lock, device, len_bytes, Fit::Pooled, IfInUse::Wait)
}

/// Frees an allocation whose users have finished, or stand before a barrier.
pub fn free_now(lock: &mut impl HasDeviceMemory, address: u64) -> Outcome {
    if let Some(Allocation { origin: Origin::Graph(_), .. }) = lock.allocations().all.get(&address) {
        return graph_allocator::free(lock, address, None);
    }
    let allocation = allocations::remove(lock, address)?;
    if let Origin::Imported { .. } = allocation.origin {
        return allocations::unmap_import(lock, &allocation);
    }
    lock.pools().uncount(&allocation);
    lock.heaps().of(allocation.device).give(allocation.heap_range());
    pools::trim_heap(lock, allocation.device)
}

/// Frees an allocation after a stream's work so far.
pub fn free_in_stream(lock: &mut impl HasDeviceMemory, stream: StreamRef, address: u64) -> Outcome {
    let is_graphs = matches!(lock.allocations().freeable(address)?.origin, Origin::Graph(_));
    lock.queue().keep_implicit_order(stream)?;
    if is_graphs {
        let last_use = lock.queue().fence(stream.id)?;
        return graph_allocator::free(lock, address, last_use);
    }
    let allocation = allocations::remove(lock, address)?;
    if let Origin::Imported { .. } = allocation.origin {
        let last_use = Vec::from_iter(lock.queue().fence(stream.id)?);
        return deferred::run_after(lock, last_use, Cleanup::UnmapImport(allocation));
    }
    lock.pools().uncount(&allocation);
    lock.pools().keep_for_stream(stream.id, allocation.device, allocation.heap_range());
    Ok(())
}

/// Frees the allocations that die with a context, whose work has finished.
pub fn free_all_of(lock: &mut impl HasAllocations, context: &Context) -> Outcome {
    let owned = lock.allocations().all.values().filter(|allocation| allocation.context == Some(context.id));
    for address in Vec::from_iter(owned.map(|allocation| allocation.address)) {
        let allocation = allocations::remove(lock, address)?;
        match allocation.origin {
            Origin::Plain => lock.heaps().of(context.device).give(allocation.heap_range()),
            Origin::Imported { .. } => allocations::unmap_import(lock, &allocation)?,
            Origin::Pool(_) | Origin::Graph(_) | Origin::Variable | Origin::Mapping { .. } => {}
        }
    }
    heap::trim(lock, context.device, 0)?;
    Ok(())
}
