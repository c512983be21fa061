//! `cuMemAlloc`, `cuMemFree`, and how much is free.

use super::credit::Patience;
use super::heap::{self, Fit};
use super::{Allocation, GRANULE_BYTES, Origin};
use crate::order::Scope;
use crate::prelude::*;

pub fn allocate(out: &mut u64, len_bytes: usize) -> Outcome {
    let (context, mut client) = (current()?, lock()?);
    require(len_bytes > 0)?;
    context.check()?;
    client.forbid_in_capture()?;
    let address = client.take_from_heap(context.ordinal, len_bytes as u64, Fit::Exact, Patience::MayWait)?;
    *out =
        client.add_allocation(Allocation::new(address, len_bytes as u64, context.ordinal, context.id, Origin::Plain));
    Ok(())
}

pub fn allocate_pitched(
    out: &mut u64,
    pitch: &mut usize,
    width_bytes: usize,
    height: usize,
    item_bytes: u32,
) -> Outcome {
    let alignment = current()?.device()?.limit(CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT).max(1) as usize;
    require(matches!(item_bytes, 4 | 8 | 16))?;
    let row_bytes = width_bytes.checked_next_multiple_of(alignment).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    allocate(out, row_bytes.checked_mul(height).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?).map(|()| *pitch = row_bytes)
}

pub fn free(address: u64) -> Outcome {
    let mut client = lock()?;
    if address == 0 {
        return current()?.check();
    }
    client.forbid_in_capture()?;
    if client.host.is_managed(address) || client.memory.pools.is_hosted(address) {
        return client.free_host_memory(address);
    }
    // For stream-ordered memory, the program has waited. For other memory this call does, and so reveals any fault.
    if let &Allocation { origin: Origin::Plain, ordinal, .. } = client.freeable(address)? {
        client.wait_if_visible(Scope::Memory(process()?.device(ordinal)?))?;
    }
    client.free_now(address)?;
    current().map_or(Ok(()), Context::check)
}

impl Client {
    pub fn freeable(&self, address: u64) -> Outcome<&Allocation> {
        let allocation = self.memory.allocations.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let pool_import = matches!(allocation.origin, Origin::Imported { .. }) && allocation.context == Id::NONE;
        require(
            pool_import
                || matches!(allocation.origin, Origin::Plain | Origin::Pool(_) | Origin::Graph { allocated: true, .. }),
        )?;
        Ok(allocation)
    }

    /// Frees an allocation whose users have finished, or stand before a barrier.
    pub fn free_now(&mut self, address: u64) -> Outcome {
        if let Some(Allocation { origin: Origin::Graph { .. }, .. }) = self.memory.allocations.get(&address) {
            return self.free_graph_allocation(address, None);
        }
        let allocation = self.remove_allocation(address)?;
        if let Origin::Imported { .. } = allocation.origin {
            return self.unmap_import(&allocation);
        }
        self.uncount(&allocation);
        self.give_to_heap(allocation.ordinal, heap::extent(&allocation));
        self.tidy_heap(allocation.ordinal)
    }
}

pub fn info(free: Option<&mut usize>, total: Option<&mut usize>) -> Outcome {
    let (context, mut client) = (current()?, lock()?);
    let device = context.device()?;
    context.check()?;
    let available = client.ask(context.target(), calls::AvailableMemory { device: device.index })?.bytes;
    // Replies come in order, so credit that was asked for earlier has arrived, and is no longer available.
    client.collect_refill(device.ordinal, false)?;
    let free_bytes = (available + client.heap(device.ordinal)?.spare_bytes()).min(device.info.memory_bytes);
    let free_bytes = free_bytes / GRANULE_BYTES * GRANULE_BYTES;
    free.into_iter().for_each(|out| *out = free_bytes as usize);
    total.into_iter().for_each(|out| *out = device.info.memory_bytes as usize);
    Ok(())
}
