//! Stream-ordered pools, and the memory that streams have freed.
//!
//! All pools of a device draw on its heap, so a pool is only its settings and its counts. What a stream frees is at
//! once free for that stream, and for the others when the stream has got there.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{PoolId, StreamId};

use crate::errors::{Outcome, require};
use crate::memory::allocations::{Allocation, HasAllocations, Origin};
use crate::memory::heap::{self, HasHeaps};
use crate::memory::location::{AccessList, Placement, Processor};
use crate::process::connected::{device, process};
use crate::process::device::Device;
use crate::process::ids;
use crate::queue::stream_ref::StreamRef;
use crate::ranges::Ranges;
use crate::transport::session::Ticket;

/// An amount, and the most that it has been.
#[derive(Clone, Copy, Default)]
pub struct Gauge {
    /// The amount now.
    pub bytes: u64,
    /// The high-water mark.
    pub peak_bytes: u64,
}

impl Gauge {
    /// Sets the amount.
    pub fn set(&mut self, bytes: u64) {
        self.bytes = bytes;
        self.peak_bytes = self.peak_bytes.max(bytes);
    }

    /// Raises the amount.
    pub fn add(&mut self, bytes: u64) {
        self.set(self.bytes + bytes);
    }
}

/// A memory pool.
pub struct Pool {
    /// The kind of memory, and where it is.
    pub placement: Placement,
    /// The kinds of handle as which the pool can be exported.
    pub handle_types: CUmemAllocationHandleType,
    /// The most that may be allocated, or zero for no limit.
    pub max_bytes: u64,
    /// Whether this is its placement's default pool, which cannot be destroyed.
    pub is_default: bool,
    /// The three policies of reuse. They only allow things, and the client's own way of reuse needs none of them.
    pub policies: [i32; 3],
    /// How much the pool keeps after a wait.
    pub release_threshold_bytes: u64,
    /// What the program has allocated.
    pub used: Gauge,
    /// What the pool holds, used or not.
    pub reserved: Gauge,
    /// Who else may use the pool's memory.
    pub access: AccessList,
}

impl Pool {
    /// Makes an empty pool with no limit.
    pub fn new(placement: Placement, handle_types: CUmemAllocationHandleType) -> Pool {
        Pool {
            placement,
            handle_types,
            max_bytes: 0,
            is_default: false,
            policies: [1; 3],
            release_threshold_bytes: 0,
            used: Gauge::default(),
            reserved: Gauge::default(),
            access: AccessList::default(),
        }
    }

    /// Lowers what a device's pool counts as held. A pool on the host counts what it really holds.
    pub fn shrink_to(&mut self, bytes: u64) {
        if self.placement.owner() != Processor::Cpu {
            self.reserved.bytes = self.reserved.bytes.min(bytes).max(self.used.bytes);
        }
    }
}

/// The pools that a placement uses when the program names none.
#[derive(Clone, Copy)]
pub struct ChosenPools {
    /// The default pool.
    pub default: PoolId,
    /// The current pool.
    pub current: PoolId,
}

/// Freed memory that no stream has first claim on. It goes back to its heap when the fence is done.
struct PendingFree {
    fence: Ticket,
    device: &'static Device,
    ranges: Ranges,
}

/// All pools, and the memory on its way back to the heaps.
#[derive(Default)]
pub struct Pools {
    all: Map<PoolId, Pool>,
    chosen: Map<Placement, ChosenPools>,
    /// What each stream has freed on each device, and may use again at once.
    freed: Map<(StreamId, CUdevice), Ranges>,
    pending: Vec<PendingFree>,
}

/// The client's lock, held, with access to the [`Pools`].
pub trait HasPools: HasAllocations {
    /// Returns the pools.
    fn pools(&mut self) -> &mut Pools;
}

impl Pools {
    /// Returns a pool.
    pub fn get(&mut self, id: PoolId) -> Outcome<&mut Pool> {
        self.all.get_mut(&id).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Adds a pool, and returns its id.
    pub fn add(&mut self, pool: Pool) -> Outcome<PoolId> {
        let session = pool.placement.device()?.unwrap_or(device(0)?).session;
        let id = PoolId::new(session.number, ids::new_number());
        self.all.insert(id, pool);
        Ok(id)
    }

    /// Removes a pool. Where it was the current one, the default pool takes its place.
    pub fn remove(&mut self, id: PoolId) {
        self.all.remove(&id);
        for chosen in self.chosen.values_mut().filter(|chosen| chosen.current == id) {
            chosen.current = chosen.default;
        }
    }

    /// Returns a placement's default and current pool. The default pool is made when it is first needed.
    pub fn chosen_for(&mut self, placement: Placement) -> Outcome<ChosenPools> {
        if let Some(chosen) = self.chosen.get(&placement) {
            return Ok(*chosen);
        }
        let id = self.add(Pool { is_default: true, ..Pool::new(placement, CU_MEM_HANDLE_TYPE_NONE) })?;
        let chosen = ChosenPools { default: id, current: id };
        self.chosen.insert(placement, chosen);
        Ok(chosen)
    }

    /// Makes a pool the current one of its placement.
    pub fn choose(&mut self, placement: Placement, id: PoolId) -> Outcome {
        let chosen = self.chosen_for(placement)?;
        require(self.get(id)?.placement == placement)?;
        self.chosen.insert(placement, ChosenPools { current: id, ..chosen });
        Ok(())
    }

    /// Takes an allocation that has been freed off its pool's count, if it has a pool.
    pub fn uncount(&mut self, allocation: &Allocation) {
        if let Origin::Pool(id) = allocation.origin
            && let Ok(pool) = self.get(id)
        {
            pool.used.bytes -= allocation.len_bytes;
        }
    }

    /// Keeps what a stream has freed for that stream's later allocations.
    pub fn keep_for_stream(&mut self, stream: StreamId, device: &Device, range: Range<u64>) {
        self.freed.entry((stream, device.ordinal)).or_default().give(range);
    }

    /// Takes addresses from what a stream has freed.
    pub fn take_freed(&mut self, stream: StreamId, device: &Device, len: u64, alignment: u64) -> Option<u64> {
        Some(self.freed.get_mut(&(stream, device.ordinal))?.take(len, alignment)?.start)
    }

    /// Hands a stream some memory that others have freed. Returns the fence that the stream must then follow.
    pub fn hand_over_pending(&mut self, stream: StreamRef, device: &Device) -> Option<Ticket> {
        let is_usable = |pending: &PendingFree| {
            pending.device.ordinal == device.ordinal && pending.fence.session.number == stream.session().number
        };
        let position = self.pending.iter().position(is_usable)?;
        let PendingFree { fence, ranges, .. } = self.pending.remove(position);
        for range in ranges.iter() {
            self.keep_for_stream(stream.id, device, range);
        }
        Some(fence)
    }

    fn has_freed_memory(&self) -> bool {
        !self.freed.is_empty() || !self.pending.is_empty()
    }

    /// Returns the unused memory that a device's pools wish to keep.
    fn retained_bytes(&self, device: &Device) -> u64 {
        let on_device = self.all.values().filter(|pool| pool.placement.owner() == Processor::Gpu(device.ordinal));
        on_device.map(|pool| pool.reserved.bytes - pool.used.bytes).sum()
    }
}

/// Trims a heap after a free. A few empty chunks stay, so that allocating and freeing in turn makes no new ones.
pub fn trim_heap(lock: &mut impl HasPools, device: &Device) -> Outcome {
    let spare_bytes = 2 * device.max_chunk_bytes();
    let keep_bytes = spare_bytes.saturating_add(lock.pools().retained_bytes(device));
    heap::trim(lock, device, keep_bytes)?;
    Ok(())
}

fn give_to_heap(lock: &mut impl HasHeaps, device: &Device, ranges: &Ranges) {
    for range in ranges.iter() {
        lock.heaps().of(device).give(range);
    }
}

/// Ends a stream's first claim on what it has freed.
pub fn end_claim(lock: &mut impl HasPools, stream: StreamId) -> Outcome {
    let freed = Vec::from_iter(lock.pools().freed.extract_if(|(owner, _), _| *owner == stream));
    for ((_, ordinal), ranges) in freed {
        let device = device(ordinal)?;
        match lock.queue().fence(stream).unwrap_or_default() {
            Some(fence) => lock.pools().pending.push(PendingFree { fence, device, ranges }),
            None => give_to_heap(lock, device, &ranges),
        }
    }
    Ok(())
}

fn finish_pending_frees(lock: &mut impl HasPools) {
    let finished = Vec::from_iter(lock.pools().pending.extract_if(.., |pending| pending.fence.is_done()));
    for PendingFree { device, ranges, .. } in finished {
        give_to_heap(lock, device, &ranges);
    }
}

/// Starts all that streams have freed on its way back to the heaps.
pub fn end_all_claims(lock: &mut impl HasPools) -> Outcome {
    while let Some(&(stream, _)) = lock.pools().freed.keys().next() {
        end_claim(lock, stream)?;
    }
    finish_pending_frees(lock);
    Ok(())
}

/// Waits until all that streams have freed is back in the heaps. Returns whether there was any.
pub fn wait_for_freed(lock: &mut impl HasPools) -> Outcome<bool> {
    let had_any = lock.pools().has_freed_memory();
    end_all_claims(lock)?;
    let fences = Vec::from_iter(lock.pools().pending.iter().map(|pending| pending.fence));
    if !fences.is_empty() {
        lock.wait_for(&fences)?;
        finish_pending_frees(lock);
    }
    Ok(had_any)
}

/// Has the devices' pools give up what exceeds their thresholds, as CUDA does after a wait.
pub fn release_beyond_thresholds(lock: &mut impl HasPools) -> Outcome {
    if !lock.pools().has_freed_memory() {
        return Ok(());
    }
    let mut streams = Vec::from_iter(lock.pools().freed.keys().map(|(stream, _)| *stream));
    streams.retain(|stream| lock.queue().work.is_idle(*stream));
    for stream in streams {
        end_claim(lock, stream)?;
    }
    finish_pending_frees(lock);
    for pool in lock.pools().all.values_mut() {
        pool.shrink_to(pool.release_threshold_bytes);
    }
    process()?.devices.iter().try_for_each(|device| trim_heap(lock, device))
}
