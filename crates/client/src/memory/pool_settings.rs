//! Making memory pools, choosing them, and their attributes.

use super::location::{HOST, Home, check_handle_types, grant, user_at};
use super::pools::Pool;
use crate::device::device;
use crate::prelude::*;

impl Client {
    pub(super) fn add_pool(&mut self, pool: Pool) -> Outcome<Id> {
        let id = self.new_id(Kind::Pool, device(pool.home.device().unwrap_or(0))?.session);
        self.memory.pools.all.insert(id, pool);
        Ok(id)
    }

    /// A home's default pool and its current one.
    pub(super) fn pools_of(&mut self, home: Home) -> Outcome<(Id, Id)> {
        if let Some(pools) = self.memory.pools.of_home.get(&home) {
            return Ok(*pools);
        }
        let id = self.add_pool(Pool::new(home, CU_MEM_HANDLE_TYPE_NONE, 0, true))?;
        self.memory.pools.of_home.insert(home, (id, id));
        Ok((id, id))
    }

    fn choose_pool(&mut self, home: Home, id: Id) -> Outcome {
        let (default, _) = self.pools_of(home)?;
        require(self.memory.pools.get(id)?.home == home)?;
        self.memory.pools.of_home.insert(home, (default, id));
        Ok(())
    }

    /// Gives back what a pool no longer wants, beyond `keep_bytes`.
    fn tidy_pool(&mut self, id: Id, home: Home, keep_bytes: u64) -> Outcome {
        match home.device() {
            Some(ordinal) => self.tidy_heap(ordinal),
            None => self.trim_hosted(|pool, _| if pool == id { keep_bytes } else { u64::MAX }),
        }
    }
}

pub fn create(out: &mut Id, properties: &CUmemPoolProps) -> Outcome {
    let home = Home::new(&properties.location, properties.allocType)?;
    let can_be_shared = home.kind == CU_MEM_ALLOCATION_TYPE_PINNED && home.location_type != CU_MEM_LOCATION_TYPE_HOST;
    require(can_be_shared || properties.handleTypes == CU_MEM_HANDLE_TYPE_NONE)?;
    check_handle_types(properties.handleTypes)?;
    lock()?.add_pool(Pool::new(home, properties.handleTypes, properties.maxSize as u64, false)).map(|id| *out = id)
}

/// Its allocations live on until they are freed.
pub fn destroy(id: Id) -> Outcome {
    let mut client = lock()?;
    let &mut Pool { home, is_default, .. } = client.memory.pools.get(id)?;
    require(!is_default)?;
    client.memory.pools.all.remove(&id);
    for (default, current) in client.memory.pools.of_home.values_mut().filter(|pools| pools.1 == id) {
        *current = *default;
    }
    client.tidy_pool(id, home, 0)
}

pub fn attribute(id: Id, which: CUmemPool_attribute, out: u64) -> Outcome {
    let mut client = lock()?;
    let (pool, word) = (client.memory.pools.get(id)?, |value: u32| Items::at(out).set(0, value));
    let bytes = match which {
        CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES..=CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES => {
            return word(pool.policies[which as usize - 1] as u32);
        }
        CU_MEMPOOL_ATTR_ALLOCATION_TYPE => return word(pool.home.kind),
        CU_MEMPOOL_ATTR_EXPORT_HANDLE_TYPES => return word(pool.handle_types),
        CU_MEMPOOL_ATTR_LOCATION_ID => return word(pool.home.id as u32),
        CU_MEMPOOL_ATTR_LOCATION_TYPE => return word(pool.home.location_type),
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
    let (user, mut client) = (user_at(location)?, lock()?);
    let pool = client.memory.pools.get(id)?;
    let granted =
        pool.access.iter().find(|(device, _)| *device == user).map_or(CU_MEM_ACCESS_FLAGS_PROT_NONE, |entry| entry.1);
    let owns = pool.home.kind == CU_MEM_ALLOCATION_TYPE_MANAGED || user == pool.home.device().unwrap_or(HOST);
    *out = if owns { CU_MEM_ACCESS_FLAGS_PROT_READWRITE } else { granted };
    Ok(())
}

/// Only recorded: a heap is open to every device that can reach it, and so is host memory.
pub fn set_access(id: Id, wanted: Items<CUmemAccessDesc>, count: usize) -> Outcome {
    let mut client = lock()?;
    let pool = client.memory.pools.get(id)?;
    wanted
        .read(count)?
        .iter()
        .try_for_each(|wanted| grant(&mut pool.access, pool.home.device().unwrap_or(HOST), wanted))
}

pub fn trim_to(id: Id, keep_bytes: usize) -> Outcome {
    let mut client = lock()?;
    let pool = client.memory.pools.get(id)?;
    pool.shrink_to(keep_bytes as u64);
    let home = pool.home;
    client.prune();
    client.sweep_freed()?;
    client.tidy_pool(id, home, keep_bytes as u64)
}

pub fn default_of_device(out: &mut Id, ordinal: CUdevice) -> Outcome {
    lock()?.pools_of(Home::on_device(ordinal)).map(|(default, _)| *out = default)
}

pub fn current_of_device(out: &mut Id, ordinal: CUdevice) -> Outcome {
    lock()?.pools_of(Home::on_device(ordinal)).map(|(_, current)| *out = current)
}

pub fn set_for_device(ordinal: CUdevice, id: Id) -> Outcome {
    lock()?.choose_pool(Home::on_device(ordinal), id)
}

pub fn default_at(out: &mut Id, location: &CUmemLocation, kind: CUmemAllocationType) -> Outcome {
    lock()?.pools_of(Home::new(location, kind)?).map(|(default, _)| *out = default)
}

pub fn current_at(out: &mut Id, location: &CUmemLocation, kind: CUmemAllocationType) -> Outcome {
    lock()?.pools_of(Home::new(location, kind)?).map(|(_, current)| *out = current)
}

pub fn set_at(location: &CUmemLocation, kind: CUmemAllocationType, id: Id) -> Outcome {
    lock()?.choose_pool(Home::new(location, kind)?, id)
}
