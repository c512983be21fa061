//! The calls that make memory pools, choose them, and read and set their attributes.

use std::ops::RangeInclusive;

use outboard_abi::cuda::*;
use outboard_protocol::calls::PoolId;

use crate::api::outputs::AttributeValue;
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, require};
use crate::memory::host_pools;
use crate::memory::location::{self, Placement, Processor};
use crate::memory::pools::{self, Pool};
use crate::process::ids::Handle;

/// The attributes that are a pool's policies of reuse, in the order of [`Pool::policies`]. Each is an `int`.
pub const POLICIES: RangeInclusive<CUmemPool_attribute> =
    CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES..=CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES;

fn policy_index(which: CUmemPool_attribute) -> usize {
    (which - POLICIES.start()) as usize
}

/// Handles `cuMemPoolCreate`.
pub fn create(out: &mut Handle<PoolId>, properties: &CUmemPoolProps) -> Outcome {
    let placement = Placement::new(&properties.location, properties.allocType)?;
    let can_be_shared =
        placement.kind == CU_MEM_ALLOCATION_TYPE_PINNED && placement.location_type != CU_MEM_LOCATION_TYPE_HOST;
    require(can_be_shared || properties.handleTypes == CU_MEM_HANDLE_TYPE_NONE)?;
    location::check_handle_types(properties.handleTypes)?;
    let pool = Pool { max_bytes: properties.maxSize as u64, ..Pool::new(placement, properties.handleTypes) };
    *out = lock()?.pools.add(pool)?.into();
    Ok(())
}

/// Gives back what a pool holds unused, beyond `keep_bytes`.
fn release_unused(client: &mut Client, id: PoolId, placement: Placement, keep_bytes: u64) -> Outcome {
    match placement.device()? {
        Some(device) => pools::trim_heap(client, device),
        None => host_pools::trim(client, |pool, _| if pool == id { keep_bytes } else { u64::MAX }),
    }
}

/// Handles `cuMemPoolDestroy`. The pool's allocations live on until they are freed.
pub fn destroy(id: PoolId) -> Outcome {
    let client = &mut lock()?;
    let Pool { placement, is_default, .. } = *client.pools.get(id)?;
    require(!is_default)?;
    client.pools.remove(id);
    release_unused(client, id, placement, 0)
}

/// Handles `cuMemPoolTrimTo`.
pub fn trim_to(id: PoolId, keep_bytes: usize) -> Outcome {
    let client = &mut lock()?;
    let pool = client.pools.get(id)?;
    pool.shrink_to(keep_bytes as u64);
    let placement = pool.placement;
    client.queue.work.forget_finished();
    pools::end_all_claims(client)?;
    release_unused(client, id, placement, keep_bytes as u64)
}

/// Does the work of `cuMemPoolGetAttribute`.
pub fn attribute(id: PoolId, which: CUmemPool_attribute) -> Outcome<AttributeValue> {
    use AttributeValue::{Long, Word};
    let client = &mut lock()?;
    let pool = client.pools.get(id)?;
    Ok(match which {
        _ if POLICIES.contains(&which) => Word(pool.policies[policy_index(which)] as u32),
        CU_MEMPOOL_ATTR_ALLOCATION_TYPE => Word(pool.placement.kind),
        CU_MEMPOOL_ATTR_EXPORT_HANDLE_TYPES => Word(pool.handle_types),
        CU_MEMPOOL_ATTR_LOCATION_ID => Word(pool.placement.location_id as u32),
        CU_MEMPOOL_ATTR_LOCATION_TYPE => Word(pool.placement.location_type),
        CU_MEMPOOL_ATTR_HW_DECOMPRESS_ENABLED => Word(0),
        CU_MEMPOOL_ATTR_MAX_POOL_SIZE => Long(pool.max_bytes),
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => Long(pool.release_threshold_bytes),
        CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => Long(pool.reserved.bytes),
        CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => Long(pool.reserved.peak_bytes),
        CU_MEMPOOL_ATTR_USED_MEM_CURRENT => Long(pool.used.bytes),
        CU_MEMPOOL_ATTR_USED_MEM_HIGH => Long(pool.used.peak_bytes),
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    })
}

/// Does the work of `cuMemPoolSetAttribute`. A high-water mark can only be reset.
pub fn set_attribute(id: PoolId, which: CUmemPool_attribute, value: u64) -> Outcome {
    let client = &mut lock()?;
    let pool = client.pools.get(id)?;
    match which {
        _ if POLICIES.contains(&which) => pool.policies[policy_index(which)] = value as i32,
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => pool.release_threshold_bytes = value,
        CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH if value == 0 => pool.reserved.peak_bytes = pool.reserved.bytes,
        CU_MEMPOOL_ATTR_USED_MEM_HIGH if value == 0 => pool.used.peak_bytes = pool.used.bytes,
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    }
    Ok(())
}

/// Handles `cuMemPoolGetAccess`.
pub fn access(out: &mut CUmemAccess_flags, id: PoolId, location: &CUmemLocation) -> Outcome {
    let user = Processor::at(location)?;
    let client = &mut lock()?;
    let pool = client.pools.get(id)?;
    let is_owner = pool.placement.kind == CU_MEM_ALLOCATION_TYPE_MANAGED || user == pool.placement.owner();
    *out = if is_owner { CU_MEM_ACCESS_FLAGS_PROT_READWRITE } else { pool.access.of(user) };
    Ok(())
}

/// Does the work of `cuMemPoolSetAccess`, which is only to record it. A heap is open to every device that can reach it,
/// and so is host memory.
pub fn set_access(id: PoolId, wanted: &[CUmemAccessDesc]) -> Outcome {
    let client = &mut lock()?;
    let pool = client.pools.get(id)?;
    wanted.iter().try_for_each(|wanted| pool.access.grant(pool.placement.owner(), wanted))
}

/// Handles `cuDeviceGetDefaultMemPool`.
pub fn default_of_device(out: &mut Handle<PoolId>, ordinal: CUdevice) -> Outcome {
    *out = lock()?.pools.chosen_for(Placement::on_device(ordinal))?.default.into();
    Ok(())
}

/// Handles `cuDeviceGetMemPool`.
pub fn current_of_device(out: &mut Handle<PoolId>, ordinal: CUdevice) -> Outcome {
    *out = lock()?.pools.chosen_for(Placement::on_device(ordinal))?.current.into();
    Ok(())
}

/// Handles `cuDeviceSetMemPool`.
pub fn set_for_device(ordinal: CUdevice, id: PoolId) -> Outcome {
    lock()?.pools.choose(Placement::on_device(ordinal), id)
}

/// Handles `cuMemGetDefaultMemPool`.
pub fn default_at(out: &mut Handle<PoolId>, location: &CUmemLocation, kind: CUmemAllocationType) -> Outcome {
    *out = lock()?.pools.chosen_for(Placement::new(location, kind)?)?.default.into();
    Ok(())
}

/// Handles `cuMemGetMemPool`.
pub fn current_at(out: &mut Handle<PoolId>, location: &CUmemLocation, kind: CUmemAllocationType) -> Outcome {
    *out = lock()?.pools.chosen_for(Placement::new(location, kind)?)?.current.into();
    Ok(())
}

/// Handles `cuMemSetMemPool`.
pub fn set_at(location: &CUmemLocation, kind: CUmemAllocationType, id: PoolId) -> Outcome {
    lock()?.pools.choose(Placement::new(location, kind)?, id)
}
