//! The program's own virtual memory calls.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, MemoryId, MemoryProperties};

use crate::client::root::{Client, lock};
use crate::errors::{Outcome, refuse, require};
use crate::hostmem::pinning;
use crate::memory::allocations::{self, Allocation, Allocations, Origin};
use crate::memory::credit::{self, GRANULE_BYTES};
use crate::memory::location::{self, AccessList, Placement, Processor};
use crate::memory::mappings::{self, PhysicalMemory, Reservation};
use crate::memory::reclaim;
use crate::nccl;
use crate::process::connected::{self, device};
use crate::process::current;
use crate::process::ids::{self, Handle};
use crate::queue::answers::{self, WhenKnown};
use crate::queue::send::{HasQueue, Validity};

/// What is not supported of host memory. Each process would have a mirror of its own, and miss the others' stores.
pub const SHARED_WITH_HOST: &str = "access by the CPU to memory from cuMemCreate that is shared between processes";

fn is_granular(value: u64) -> bool {
    value > 0 && value.is_multiple_of(GRANULE_BYTES)
}

/// Handles `cuMemGetAllocationGranularity`.
pub fn granularity(out: &mut usize, properties: &CUmemAllocationProp, option: u32) -> Outcome {
    require(option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)?;
    require(properties.location.type_ != CU_MEM_LOCATION_TYPE_INVALID)?;
    *out = GRANULE_BYTES as usize;
    Ok(())
}

/// Handles `cuMemAddressReserve`.
pub fn reserve(out: &mut u64, len_bytes: usize, alignment: usize, hint: u64, flags: u64) -> Outcome {
    let len = len_bytes as u64;
    require(is_granular(len) && flags == 0 && (alignment == 0 || alignment.is_power_of_two()))?;
    let alignment = GRANULE_BYTES.max(alignment as u64);
    let session = current::device_or_first()?.session;
    let client = &mut lock()?;
    let unused = client.heaps.unused_addresses(session);
    let hinted = if hint.is_multiple_of(alignment) { unused.take_at(hint, len) } else { None };
    let range = hinted.or_else(|| unused.take(len, alignment)).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    client.mappings.reservations.insert(range.start, Reservation { end: range.end, session });
    *out = range.start;
    Ok(())
}

/// Handles `cuMemAddressFree`.
pub fn unreserve(address: u64, len_bytes: usize) -> Outcome {
    let client = &mut lock()?;
    let Reservation { end, session } = *client.mappings.reservations.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    require(end - address == len_bytes as u64 && client.allocations.all.range(address..end).next().is_none())?;
    client.mappings.reservations.remove(&address);
    client.heaps.unused_addresses(session).give(address..end);
    Ok(())
}

/// Handles `cuMemCreate`.
pub fn create(out: &mut Handle<MemoryId>, len_bytes: usize, wanted: &CUmemAllocationProp, flags: u64) -> Outcome {
    let len_bytes = len_bytes as u64;
    let placement = Placement::new(&wanted.location, wanted.type_)?;
    require(placement.kind == CU_MEM_ALLOCATION_TYPE_PINNED && is_granular(len_bytes) && flags == 0)?;
    location::check_handle_types(wanted.requestedHandleTypes)?;
    let owner = placement.device()?;
    let device = owner.map_or_else(current::device_or_first, Ok)?;
    let properties = MemoryProperties {
        location_type: placement.location_type,
        location_id: owner.map_or(placement.location_id, |owner| owner.index as i32),
        handle_types: wanted.requestedHandleTypes,
        compression: wanted.allocFlags.compressionType,
        rdma: wanted.allocFlags.gpuDirectRDMACapable,
        usage: wanted.allocFlags.usage,
    };

    let client = &mut lock()?;
    let id = MemoryId::new(device.session.number, ids::new_number());
    let target = device.session.target();
    let request = calls::CreateMemory { id, len_bytes, properties };
    if owner.is_some() {
        reclaim::spend(client, device, len_bytes)?;
        let question = ("cuMemCreate", device.model, properties);
        if let Err(error) = answers::remember(client, question, WhenKnown::Queue, target, &request.into(), &[]) {
            let _ = credit::refund(client, device, len_bytes);
            return Err(error);
        }
    } else {
        // No credit vouches for the server's host memory, so the server is asked.
        client.ask(target, request)?;
    }
    client.mappings.physical.insert(id, PhysicalMemory::new(len_bytes, device, properties));
    *out = id.into();
    owner.map_or(Ok(()), |owner| credit::refill(client, owner))
}

/// Handles `cuMemRelease`.
pub fn release(id: MemoryId) -> Outcome {
    let client = &mut lock()?;
    client.mappings.get(id)?.handle_count -= 1;
    mappings::release_if_unused(client, id)
}

/// Handles `cuMemMap`.
pub fn map(address: u64, len_bytes: usize, offset: usize, id: MemoryId, flags: u64) -> Outcome {
    let mut client = lock()?;
    let len_bytes = len_bytes as u64;
    require(is_granular(address) && is_granular(len_bytes) && flags == 0)?;
    let end = address.checked_add(len_bytes).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let physical = *client.mappings.get(id)?;
    // NVIDIA's driver answers so too.
    if offset != 0 {
        return Err(CUDA_ERROR_NOT_SUPPORTED);
    }
    let session = physical.device.session;
    let (_, reservation) =
        client.mappings.reservations.range(..=address).next_back().ok_or(CUDA_ERROR_INVALID_VALUE)?;
    require(end <= reservation.end)?;
    if reservation.session.number != session.number {
        drop(client);
        if nccl::is_calling() {
            return nccl::refuse_other_server();
        }
        return refuse("mapping memory of one server into addresses reserved for another");
    }
    require(client.allocations.all.range(..end).next_back().is_none_or(|(_, before)| before.end() <= address))?;

    let validity = Validity::certain_if(len_bytes == physical.len_bytes);
    client.submit(session.target(), &calls::MapMemory { id, address, len_bytes }.into(), &[], validity)?;
    client.mappings.get(id)?.mapping_count += 1;
    let origin = Origin::Mapping { memory: id, access: AccessList::default() };
    client.allocations.insert(Allocation::new(address, len_bytes, physical.device, origin));
    Ok(())
}

/// Returns the mappings that make up exactly this range.
fn mappings_in(table: &Allocations, address: u64, len_bytes: usize) -> Outcome<Vec<Allocation>> {
    let end = address.checked_add(len_bytes as u64).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let found = Vec::from_iter(table.all.range(address..end).map(|(_, mapping)| mapping.clone()));
    let mut next = address;
    for mapping in &found {
        require(mapping.address == next && mapping.is_mapping())?;
        next = mapping.end();
    }
    require(len_bytes > 0 && next == end)?;
    Ok(found)
}

/// Handles `cuMemUnmap`. The program has waited for the work that used the range.
pub fn unmap(address: u64, len_bytes: usize) -> Outcome {
    let client = &mut lock()?;
    for Allocation { address, len_bytes, device, origin, .. } in mappings_in(&client.allocations, address, len_bytes)? {
        pinning::close_mapping(client, address)?;
        allocations::remove(client, address)?;
        client.queue.send(device.session.target(), calls::UnmapMemory { address, len_bytes })?;
        if let Origin::Mapping { memory, .. } = origin {
            mappings::end_mapping(client, memory)?;
        }
    }
    Ok(())
}

/// Does the work of `cuMemSetAccess`.
pub fn set_access(address: u64, len_bytes: usize, wanted: &[CUmemAccessDesc]) -> Outcome {
    let client = &mut lock()?;
    let mut changed = mappings_in(&client.allocations, address, len_bytes)?;
    require(!wanted.is_empty())?;
    for mapping in &mut changed {
        let Origin::Mapping { access, memory } = &mut mapping.origin else { continue };
        let is_on_host = client.mappings.get_mapped(*memory)?.is_on_host();
        let owner = if is_on_host { Processor::Cpu } else { Processor::Gpu(mapping.device.ordinal) };
        wanted.iter().try_for_each(|wanted| access.grant(owner, wanted))?;
    }

    let session = changed[0].device.session;
    let mut access = Vec::new();
    for wanted in wanted {
        let Processor::Gpu(ordinal) = Processor::at(&wanted.location)? else {
            changed.iter().try_for_each(|mapping| set_host_access(client, mapping, wanted))?;
            continue;
        };
        let user = device(ordinal)?;
        if user.session.number != session.number {
            return Err(CUDA_ERROR_INVALID_DEVICE);
        }
        access.push(location::access_for_worker(user, wanted.flags));
    }
    if !access.is_empty() {
        client.queue.send(session.target(), calls::SetAccess { address, len_bytes: len_bytes as u64, access })?;
    }
    for mapping in changed {
        client.allocations.insert(mapping);
    }
    Ok(())
}

fn set_host_access(client: &mut Client, mapping: &Allocation, access: &CUmemAccessDesc) -> Outcome {
    let Origin::Mapping { memory, .. } = mapping.origin else { return Ok(()) };
    let physical = *client.mappings.get_mapped(memory)?;
    if access.flags == CU_MEM_ACCESS_FLAGS_PROT_NONE {
        return pinning::close_mapping(client, mapping.address);
    }
    // Only kernels use the memory through which NCCL's ranks meet, though NCCL asks for the host's access too.
    if physical.properties.handle_types != 0 && client.unlocked(nccl::is_calling) {
        return Ok(());
    }
    if physical.is_imported || physical.export.is_some() {
        return refuse(SHARED_WITH_HOST);
    }
    let context = connected::primary_context(mapping.device.ordinal)?;
    pinning::open_mapping(client, context, mapping.range(), (&access.location).into())
}

/// Whether the program's CPU has access to any mapping of some memory.
pub fn is_open_to_host(client: &Client, id: MemoryId) -> bool {
    let maps_it = |mapping: &&Allocation| matches!(mapping.origin, Origin::Mapping { memory, .. } if memory == id);
    client.mappings.physical.get(&id).is_some_and(PhysicalMemory::is_on_host)
        && client.allocations.all.values().filter(maps_it).any(|mapping| client.host.regions.contains(mapping.address))
}

/// Handles `cuMemGetAccess`.
pub fn access(out: &mut u64, location: &CUmemLocation, address: u64) -> Outcome {
    let user = Processor::at(location)?;
    let client = lock()?;
    let Some(Allocation { origin: Origin::Mapping { access, .. }, .. }) = client.allocations.find(address) else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    *out = access.of(user).into();
    Ok(())
}

/// Handles `cuMemRetainAllocationHandle`.
pub fn retain(out: &mut Handle<MemoryId>, address: u64) -> Outcome {
    let client = &mut lock()?;
    let Some(&Allocation { origin: Origin::Mapping { memory, .. }, .. }) = client.allocations.find(address) else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    client.mappings.get_mapped(memory)?.handle_count += 1;
    *out = memory.into();
    Ok(())
}

/// Handles `cuMemGetAllocationPropertiesFromHandle`.
pub fn properties(out: &mut CUmemAllocationProp, id: MemoryId) -> Outcome {
    let physical = *lock()?.mappings.get(id)?;
    let properties = physical.properties;
    let location_id = if physical.is_on_host() { properties.location_id } else { physical.device.ordinal };
    *out = CUmemAllocationProp {
        type_: CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: properties.handle_types,
        location: CUmemLocation::new(properties.location_type, location_id),
        ..Default::default()
    };
    out.allocFlags.compressionType = properties.compression;
    out.allocFlags.gpuDirectRDMACapable = properties.rdma;
    out.allocFlags.usage = properties.usage;
    Ok(())
}
