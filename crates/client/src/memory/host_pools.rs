//! The allocations of pools of pinned host memory and of managed memory.
//!
//! Each is an ordinary region of that kind. Giving such memory back has to wait for the GPU. So what the program frees
//! is kept for reuse, until its session has no unfinished work.

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{PoolId, StreamId};

use crate::errors::Outcome;
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::pinning;
use crate::hostmem::regions::{Region, RegionSource};
use crate::memory::pools::{HasPools, Pool};
use crate::queue::stream_ref::{Scope, StreamRef};
use crate::transport::session::{Session, Ticket};

/// A region that belongs to a pool.
#[derive(Clone, Copy)]
struct PooledRegion {
    pool: PoolId,
    session: &'static Session,
    capacity_bytes: u64,
    usage: Usage,
}

#[derive(Clone, Copy)]
enum Usage {
    /// The program has the region, and asked for this many bytes.
    Used { len_bytes: u64 },
    /// The region is free for this stream, and for all once the fence is done.
    Freed { stream: StreamId, fence: Option<Ticket> },
}

impl PooledRegion {
    fn is_free_for_all(&self) -> bool {
        matches!(self.usage, Usage::Freed { fence, .. } if fence.is_none_or(|fence| fence.is_done()))
    }

    fn is_free_for(&self, user: StreamRef) -> bool {
        let was_freed_there = matches!(self.usage, Usage::Freed { stream, .. } if stream == user.id);
        self.session.number == user.session().number && (was_freed_there || self.is_free_for_all())
    }
}

/// The regions of all pools on the host, by address.
#[derive(Default)]
pub struct HostPools(Map<u64, PooledRegion>);

/// The client's lock, held, with access to the [`HostPools`].
pub trait HasHostPools: HasPools + HasHostMemory {
    /// Returns the pools' regions.
    fn host_pools(&mut self) -> &mut HostPools;
}

impl HostPools {
    /// Whether a pool's allocation that the program has not freed begins at an address.
    pub fn is_allocated(&self, address: u64) -> bool {
        self.0.get(&address).is_some_and(|region| matches!(region.usage, Usage::Used { .. }))
    }

    /// Returns the pool of the region that begins at an address.
    pub fn pool_of(&self, address: u64) -> Option<PoolId> {
        self.0.get(&address).map(|region| region.pool)
    }

    /// Returns the capacity and the address of the smallest free region that is at most twice as large as needed.
    fn find_spare(&self, stream: StreamRef, pool: PoolId, len_bytes: u64) -> Option<(u64, u64)> {
        let fits = |region: &PooledRegion| (region.capacity_bytes / 2..=region.capacity_bytes).contains(&len_bytes);
        let spare =
            self.0.iter().filter(|(_, region)| region.pool == pool && fits(region) && region.is_free_for(stream));
        spare.map(|(address, region)| (region.capacity_bytes, *address)).min()
    }
}

/// Allocates from a pool on the host, for a stream's later work.
pub fn allocate(lock: &mut impl HasHostPools, stream: StreamRef, pool: PoolId, len_bytes: u64) -> Outcome<u64> {
    let (capacity_bytes, address) = match lock.host_pools().find_spare(stream, pool, len_bytes) {
        Some(spare) => spare,
        None => {
            let source = match lock.pools().get(pool)?.placement.kind {
                CU_MEM_ALLOCATION_TYPE_MANAGED => RegionSource::Managed,
                _ => RegionSource::Allocated,
            };
            let address = pinning::allocate(lock, stream.context, source, len_bytes, 0)?;
            if let Ok(pool) = lock.pools().get(pool) {
                pool.reserved.add(len_bytes);
            }
            (len_bytes, address)
        }
    };
    let region = PooledRegion { pool, session: stream.session(), capacity_bytes, usage: Usage::Used { len_bytes } };
    lock.host_pools().0.insert(address, region);
    if let Ok(pool) = lock.pools().get(pool) {
        pool.used.add(len_bytes);
    }
    Ok(address)
}

/// Frees an allocation in a stream's order. Its region stays in the pool.
pub fn free(lock: &mut impl HasHostPools, stream: StreamRef, address: u64) -> Outcome {
    let fence = lock.queue().fence(stream.id)?;
    let region = lock.host_pools().0.get_mut(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let PooledRegion { pool, usage: Usage::Used { len_bytes }, .. } = *region else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    region.usage = Usage::Freed { stream: stream.id, fence };
    if let Ok(pool) = lock.pools().get(pool) {
        pool.used.bytes -= len_bytes;
    }
    Ok(())
}

/// Frees any region of host memory, and takes it out of its pool if it has one. No work may be using it.
pub fn free_region(lock: &mut impl HasHostPools, address: u64) -> Outcome {
    if let Some(region) = lock.host_pools().0.remove(&address)
        && let Ok(pool) = lock.pools().get(region.pool)
    {
        pool.reserved.bytes -= region.capacity_bytes;
        if let Usage::Used { len_bytes } = region.usage {
            pool.used.bytes -= len_bytes;
        }
    }
    pinning::free(lock, address)
}

/// Frees all regions that pass a test, even if some fail. Returns the first error.
pub fn free_regions(lock: &mut impl HasHostPools, is_selected: impl Fn(&Region) -> bool) -> Outcome {
    let mut outcome = Ok(());
    for address in lock.host().regions.select(is_selected) {
        outcome = outcome.and(free_region(lock, address));
    }
    outcome
}

/// Gives back free regions, for as long as their pool holds more than `keep_bytes` says of it.
pub fn trim(lock: &mut impl HasHostPools, keep_bytes: impl Fn(PoolId, &Pool) -> u64) -> Outcome {
    for address in Vec::from_iter(lock.host_pools().0.keys().copied()) {
        let Some(&region) = lock.host_pools().0.get(&address) else { continue };
        let is_surplus = match lock.pools().get(region.pool) {
            Ok(pool) => pool.reserved.bytes > keep_bytes(region.pool, pool),
            Err(_) => true,
        };
        if is_surplus && region.is_free_for_all() && lock.queue().find_busy(Scope::Session(region.session)).is_empty() {
            free_region(lock, address)?;
        }
    }
    Ok(())
}
