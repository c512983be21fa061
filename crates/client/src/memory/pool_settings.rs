//! Making memory pools, choosing them, and their attributes.

use super::pools::Pool;
use crate::device::device;
use crate::prelude::*;

impl Client {
    pub(super) fn add_pool(&mut self, pool: Pool) -> Outcome<Id> {
        let id = self.new_id(Kind::Pool, device(pool.ordinal)?.session);
        self.memory.pools.all.insert(id, pool);
        Ok(id)
    }

    /// A device's default pool and its current one.
    pub(super) fn pools_of(&mut self, ordinal: CUdevice) -> Outcome<(Id, Id)> {
        if let Some(pools) = self.memory.pools.of_device.get(&ordinal) {
            return Ok(*pools);
        }
        let id = self.add_pool(Pool::new(ordinal, CU_MEM_HANDLE_TYPE_NONE, 0, true))?;
        self.memory.pools.of_device.insert(ordinal, (id, id));
        Ok((id, id))
    }
}

/// The device of a place for pinned device memory, the only kind of pool that is offered.
pub fn device_at(location: &CUmemLocation, kind: CUmemAllocationType) -> Outcome<CUdevice> {
    match (location.type_, kind) {
        (CU_MEM_LOCATION_TYPE_DEVICE, CU_MEM_ALLOCATION_TYPE_PINNED) => {
            device(location.id()).map(|device| device.ordinal).map_err(|_| CUDA_ERROR_INVALID_VALUE)
        }
        (_, CU_MEM_ALLOCATION_TYPE_MANAGED) => refuse("a pool of managed memory"),
        (CU_MEM_LOCATION_TYPE_HOST..=CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT, CU_MEM_ALLOCATION_TYPE_PINNED) => {
            // NCCL tries this at every start, and does without.
            log::debug!("host memory from a pool or from cuMemCreate is not supported");
            Err(CUDA_ERROR_NOT_SUPPORTED)
        }
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Programs try the other kinds of handle, and fall back when refused.
pub fn check_handle_types(types: CUmemAllocationHandleType) -> Outcome {
    if types & !CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR == 0 { Ok(()) } else { Err(CUDA_ERROR_NOT_SUPPORTED) }
}

/// Sets a device's entry in a list of who has access to memory of `owner`.
pub fn grant(access: &mut Vec<(CUdevice, CUmemAccess_flags)>, owner: CUdevice, wanted: &CUmemAccessDesc) -> Outcome {
    let user = device_at(&wanted.location, CU_MEM_ALLOCATION_TYPE_PINNED)?;
    require(matches!(
        wanted.flags,
        CU_MEM_ACCESS_FLAGS_PROT_NONE | CU_MEM_ACCESS_FLAGS_PROT_READ | CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    ))?;
    if user != owner && !device(user)?.reaches(device(owner)?) {
        return Err(CUDA_ERROR_INVALID_DEVICE);
    }
    access.retain(|(device, _)| *device != user);
    access.push((user, wanted.flags));
    Ok(())
}

pub fn create(out: &mut Id, properties: &CUmemPoolProps) -> Outcome {
    let ordinal = device_at(&properties.location, properties.allocType)?;
    check_handle_types(properties.handleTypes)?;
    lock()?.add_pool(Pool::new(ordinal, properties.handleTypes, properties.maxSize as u64, false)).map(|id| *out = id)
}

/// Its allocations live on until they are freed.
pub fn destroy(id: Id) -> Outcome {
    let mut client = lock()?;
    let &mut Pool { ordinal, is_default, .. } = client.memory.pools.get(id)?;
    require(!is_default)?;
    client.memory.pools.all.remove(&id);
    for (default, current) in client.memory.pools.of_device.values_mut().filter(|pools| pools.1 == id) {
        *current = *default;
    }
    client.tidy_heap(ordinal)
}

pub fn attribute(id: Id, which: CUmemPool_attribute, out: u64) -> Outcome {
    let mut client = lock()?;
    let (pool, word) = (client.memory.pools.get(id)?, |value: u32| Items::at(out).set(0, value));
    let bytes = match which {
        CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES..=CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES => {
            return word(pool.policies[which as usize - 1] as u32);
        }
        CU_MEMPOOL_ATTR_ALLOCATION_TYPE => return word(CU_MEM_ALLOCATION_TYPE_PINNED),
        CU_MEMPOOL_ATTR_EXPORT_HANDLE_TYPES => return word(pool.handle_types),
        CU_MEMPOOL_ATTR_LOCATION_ID => return word(pool.ordinal as u32),
        CU_MEMPOOL_ATTR_LOCATION_TYPE => return word(CU_MEM_LOCATION_TYPE_DEVICE),
        CU_MEMPOOL_ATTR_HW_DECOMPRESS_ENABLED => return word(0),
        CU_MEMPOOL_ATTR_MAX_POOL_SIZE => pool.max_bytes,
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => pool.release_threshold,
        CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => pool.reserved.now,
        CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => pool.reserved.high,
        CU_MEMPOOL_ATTR_USED_MEM_CURRENT => pool.used.now,
        CU_MEMPOOL_ATTR_USED_MEM_HIGH => pool.used.high,
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    Items::at(out).set(0, bytes)
}

pub fn set_attribute(id: Id, which: CUmemPool_attribute, value: u64) -> Outcome {
    let mut client = lock()?;
    let pool = client.memory.pools.get(id)?;
    let gauge = match which {
        CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES..=CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES => {
            return Items::at(value).get(0).map(|value| pool.policies[which as usize - 1] = value);
        }
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => {
            return Items::at(value).get(0).map(|value| pool.release_threshold = value);
        }
        CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => &mut pool.reserved,
        CU_MEMPOOL_ATTR_USED_MEM_HIGH => &mut pool.used,
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    require(Items::<u64>::at(value).get(0)? == 0).map(|()| gauge.high = gauge.now)
}

pub fn access(out: &mut CUmemAccess_flags, id: Id, location: &CUmemLocation) -> Outcome {
    let (user, mut client) = (device_at(location, CU_MEM_ALLOCATION_TYPE_PINNED)?, lock()?);
    let pool = client.memory.pools.get(id)?;
    let granted =
        pool.access.iter().find(|(device, _)| *device == user).map_or(CU_MEM_ACCESS_FLAGS_PROT_NONE, |entry| entry.1);
    *out = if user == pool.ordinal { CU_MEM_ACCESS_FLAGS_PROT_READWRITE } else { granted };
    Ok(())
}

/// Only recorded: a heap is open to every device that can reach it.
pub fn set_access(id: Id, wanted: Items<CUmemAccessDesc>, count: usize) -> Outcome {
    let mut client = lock()?;
    let pool = client.memory.pools.get(id)?;
    wanted.read(count)?.iter().try_for_each(|wanted| grant(&mut pool.access, pool.ordinal, wanted))
}

pub fn trim_to(id: Id, keep_bytes: usize) -> Outcome {
    let mut client = lock()?;
    let pool = client.memory.pools.get(id)?;
    pool.shrink_to(keep_bytes as u64);
    let ordinal = pool.ordinal;
    client.prune();
    client.sweep_freed()?;
    client.tidy_heap(ordinal)
}

pub fn default_of_device(out: &mut Id, ordinal: CUdevice) -> Outcome {
    lock()?.pools_of(ordinal).map(|(default, _)| *out = default)
}

pub fn current_of_device(out: &mut Id, ordinal: CUdevice) -> Outcome {
    lock()?.pools_of(ordinal).map(|(_, current)| *out = current)
}

pub fn set_for_device(ordinal: CUdevice, id: Id) -> Outcome {
    let mut client = lock()?;
    let (default, _) = client.pools_of(ordinal)?;
    require(client.memory.pools.get(id)?.ordinal == ordinal)?;
    client.memory.pools.of_device.insert(ordinal, (default, id));
    Ok(())
}

pub fn default_at(out: &mut Id, location: &CUmemLocation, kind: CUmemAllocationType) -> Outcome {
    default_of_device(out, device_at(location, kind)?)
}

pub fn current_at(out: &mut Id, location: &CUmemLocation, kind: CUmemAllocationType) -> Outcome {
    current_of_device(out, device_at(location, kind)?)
}

pub fn set_at(location: &CUmemLocation, kind: CUmemAllocationType, id: Id) -> Outcome {
    set_for_device(device_at(location, kind)?, id)
}
