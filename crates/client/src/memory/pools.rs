//! Allocating and freeing in stream order. All pools of a device draw on its heap; a pool is its settings and counts.
//!
//! What a stream frees is at once free for that stream, and for the others when the stream has got there.

use super::credit::Patience;
use super::heap::{self, Fit};
use super::host_pools::Hosted;
use super::location::Home;
use super::ranges::Ranges;
use super::{Allocation, Origin};
use crate::prelude::*;
use crate::stream::Lane;

pub const HOSTED_IN_GRAPH: &str = "allocating host or managed memory in a graph";

pub struct Pool {
    pub home: Home,
    pub handle_types: u32,
    pub max_bytes: u64,
    pub is_default: bool,
    /// The three policies of reuse. They only allow things, so ours needs none of them.
    pub policies: [i32; 3],
    pub release_threshold: u64,
    pub used: Gauge,
    pub reserved: Gauge,
    pub access: Vec<(CUdevice, CUmemAccess_flags)>,
}

#[derive(Clone, Copy, Default)]
pub struct Gauge {
    pub now: u64,
    pub high: u64,
}

impl Gauge {
    pub fn set(&mut self, bytes: u64) {
        *self = Gauge { now: bytes, high: self.high.max(bytes) };
    }
}

impl Pool {
    pub fn new(home: Home, handle_types: u32, max_bytes: u64, is_default: bool) -> Pool {
        let (used, reserved, access) = Default::default();
        Pool {
            home,
            handle_types,
            max_bytes,
            is_default,
            policies: [1; 3],
            release_threshold: 0,
            used,
            reserved,
            access,
        }
    }

    /// A pool on the host counts what it really holds.
    pub fn shrink_to(&mut self, bytes: u64) {
        if self.home.device().is_some() {
            self.reserved.now = self.reserved.now.min(bytes).max(self.used.now);
        }
    }
}

#[derive(Default)]
pub struct Pools {
    pub all: Map<Id, Pool>,
    /// Each home's default pool and current one.
    pub of_home: Map<Home, (Id, Id)>,
    /// What pools on the host hold, by address.
    pub hosted: Map<u64, Hosted>,
    /// By stream and device.
    freed: Map<(Id, CUdevice), Ranges>,
    /// No longer for one stream, and for all when the ticket is done.
    cooling: Vec<(Ticket, CUdevice, Ranges)>,
}

impl Pools {
    pub fn get(&mut self, id: Id) -> Outcome<&mut Pool> {
        self.all.get_mut(&id).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Unused memory that the device's pools wish to keep.
    pub fn retained_bytes(&self, ordinal: CUdevice) -> u64 {
        self.all
            .values()
            .filter(|pool| pool.home.device() == Some(ordinal))
            .map(|pool| pool.reserved.now - pool.used.now)
            .sum()
    }
}

impl Client {
    /// For an allocation that has been freed.
    pub(super) fn uncount(&mut self, allocation: &Allocation) {
        if let Origin::Pool(pool) = allocation.origin {
            _ = self.memory.pools.get(pool).map(|pool| pool.used.now -= allocation.len_bytes);
        }
    }

    /// Memory for a stream's later work: what the stream has freed, else the heap's, else what others have yet to free.
    fn take_for_stream(&mut self, lane: Lane, ordinal: CUdevice, len_bytes: u64) -> Outcome<u64> {
        let (len, alignment) = Fit::Pooled.shape(len_bytes)?;
        let take_own = |pools: &mut Pools| pools.freed.get_mut(&(lane.id, ordinal))?.take(len, alignment);
        if let Some(range) = take_own(&mut self.memory.pools) {
            return Ok(range.start);
        }
        match self.take_from_heap(ordinal, len_bytes, Fit::Pooled, Patience::MustNotWait) {
            Err(CUDA_ERROR_OUT_OF_MEMORY) => self.sweep_freed()?,
            taken => return taken,
        }
        let is_ours = |(ticket, device, _): &(Ticket, CUdevice, Ranges)| {
            *device == ordinal && ticket.session.number == lane.context.session.number
        };
        while let Some(index) = self.memory.pools.cooling.iter().position(is_ours) {
            let (ticket, _, ranges) = self.memory.pools.cooling.remove(index);
            let own = self.memory.pools.freed.entry((lane.id, ordinal)).or_default();
            ranges.iter().for_each(|range| own.give(range));
            self.follow(lane, ticket)?;
            if let Some(range) = take_own(&mut self.memory.pools) {
                return Ok(range.start);
            }
        }
        // The memory is in pieces, which can be put together only once the GPU has finished with them.
        self.take_from_heap(ordinal, len_bytes, Fit::Pooled, Patience::MayWait)
    }

    /// Gives up a stream's first claim on what it has freed.
    pub fn retire_freed(&mut self, stream: Id) -> Outcome {
        for ((_, ordinal), ranges) in
            Vec::from_iter(self.memory.pools.freed.extract_if(|(owner, _), _| *owner == stream))
        {
            match self.fence(stream).unwrap_or_default() {
                Some(ticket) => self.memory.pools.cooling.push((ticket, ordinal, ranges)),
                None => ranges.iter().for_each(|range| self.give_to_heap(ordinal, range)),
            }
        }
        Ok(())
    }

    fn collect_cooled(&mut self) {
        for (_, ordinal, ranges) in
            Vec::from_iter(self.memory.pools.cooling.extract_if(.., |(ticket, ..)| ticket.is_done()))
        {
            ranges.iter().for_each(|range| self.give_to_heap(ordinal, range));
        }
    }

    /// Starts all that streams have freed on its way back to the heaps.
    pub(super) fn sweep_freed(&mut self) -> Outcome {
        while let Some(&(stream, _)) = self.memory.pools.freed.keys().next() {
            self.retire_freed(stream)?;
        }
        self.collect_cooled();
        Ok(())
    }

    /// Waits until all that streams have freed is back. Returns whether there was any.
    pub(super) fn await_freed(&mut self) -> Outcome<bool> {
        let any = !self.memory.pools.freed.is_empty() || !self.memory.pools.cooling.is_empty();
        self.sweep_freed()?;
        let tickets = Vec::from_iter(self.memory.pools.cooling.iter().map(|(ticket, ..)| *ticket));
        if !tickets.is_empty() {
            self.wait_for(&tickets)?;
            self.collect_cooled();
        }
        Ok(any)
    }

    /// After a wait, pools give up what exceeds their thresholds.
    pub fn release_freed(&mut self) -> Outcome {
        self.run_due_cleanups()?;
        self.free_unheld_graph_buffers()?;
        self.trim_hosted(|_, pool| pool.release_threshold)?;
        if self.memory.pools.freed.is_empty() && self.memory.pools.cooling.is_empty() {
            return Ok(());
        }
        for stream in
            Vec::from_iter(self.memory.pools.freed.keys().map(|key| key.0).filter(|stream| self.is_idle(*stream)))
        {
            self.retire_freed(stream)?;
        }
        self.collect_cooled();
        self.memory.pools.all.values_mut().for_each(|pool| pool.shrink_to(pool.release_threshold));
        (0..self.memory.heaps.len()).try_for_each(|ordinal| self.tidy_heap(ordinal as CUdevice))
    }
}

pub fn allocate(out: &mut u64, len_bytes: usize, stream: Id) -> Outcome {
    let pool = {
        let mut client = lock()?;
        let ordinal = client.lane(stream)?.context.ordinal;
        client.pools_of(Home::on_device(ordinal))?.1
    };
    allocate_from(out, len_bytes, pool, stream)
}

pub fn allocate_from(out: &mut u64, len_bytes: usize, id: Id, stream: Id) -> Outcome {
    let (mut client, len_bytes) = (lock()?, len_bytes as u64);
    let lane = client.work_lane(stream)?;
    let &mut Pool { home, max_bytes, used, .. } = client.memory.pools.get(id)?;
    if len_bytes == 0 {
        *out = 0;
        return Ok(());
    }
    if lane.capture.is_some() {
        let ordinal = home.device().map_or_else(|| refuse(HOSTED_IN_GRAPH), Ok)?;
        return client.allocate_in_capture(lane, ordinal, len_bytes).map(|address| *out = address);
    }
    if max_bytes != 0 && used.now.saturating_add(len_bytes) > max_bytes {
        return Err(CUDA_ERROR_OUT_OF_MEMORY);
    }
    client.keep_implicit_order(lane)?;
    let Some(ordinal) = home.device() else {
        return client.allocate_hosted(lane, id, len_bytes).map(|address| *out = address);
    };
    let address = client.take_for_stream(lane, ordinal, len_bytes)?;
    *out = client.add_allocation(Allocation::new(address, len_bytes, ordinal, Id::NONE, Origin::Pool(id)));
    let pool = client.memory.pools.get(id)?;
    pool.used.set(pool.used.now + len_bytes);
    pool.reserved.set(pool.reserved.now.max(pool.used.now.next_multiple_of(super::GRANULE_BYTES)));
    Ok(())
}

pub fn free(address: u64, stream: Id) -> Outcome {
    let mut client = lock()?;
    let lane = client.work_lane(stream)?;
    if address == 0 {
        return Ok(());
    }
    if lane.capture.is_some() {
        return client.free_in_capture(lane, address);
    }
    if client.memory.pools.is_hosted(address) {
        client.keep_implicit_order(lane)?;
        return client.free_hosted(lane, address);
    }
    let origin = client.freeable(address)?.origin.clone();
    client.keep_implicit_order(lane)?;
    if let Origin::Graph { .. } = origin {
        let last_use = client.fence(lane.id)?;
        return client.free_graph_allocation(address, last_use);
    }
    let allocation = client.remove_allocation(address)?;
    if let Origin::Imported { .. } = origin {
        let last_use = Vec::from_iter(client.fence(lane.id)?);
        return client.clean_up_after(last_use, move |client| client.unmap_import(&allocation));
    }
    client.uncount(&allocation);
    client.memory.pools.freed.entry((lane.id, allocation.ordinal)).or_default().give(heap::extent(&allocation));
    Ok(())
}
