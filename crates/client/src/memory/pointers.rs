//! What the program can ask about an address. The worker's driver knows only chunks, so nearly all is answered from our
//! tables.

use super::{GRANULE_BYTES, Origin};
use crate::host::Source;
use crate::prelude::*;
use crate::session::addresses::is_readable;

/// The device of an address that CUDA does not know.
const NO_DEVICE: i32 = -2;

#[derive(Default)]
struct Facts {
    context: Id,
    memory_type: CUmemorytype,
    device_pointer: u64,
    host_pointer: u64,
    buffer_id: u64,
    managed: bool,
    ordinal: CUdevice,
    start: u64,
    len_bytes: u64,
    shareable: bool,
    handle_types: u32,
    access: u32,
    pool: Id,
    strict: bool,
}

/// The driver is asked only about an address that is not the program's own.
fn facts(client: &mut Client, address: u64) -> Option<Facts> {
    if let Some(known) = known_facts(client, address) {
        return Some(known);
    }
    let context = current().ok().filter(|_| !is_readable(address))?;
    let range = client.locate_in_driver(context, address).ok()??;
    Some(Facts {
        context: context.id,
        memory_type: CU_MEMORYTYPE_DEVICE,
        device_pointer: address,
        ordinal: context.ordinal,
        start: range.start,
        len_bytes: range.end - range.start,
        access: CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE,
        ..Default::default()
    })
}

fn known_facts(client: &Client, address: u64) -> Option<Facts> {
    let access = CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE;
    if let Some((region, offset)) = client.host.find(address).filter(|(region, _)| region.source != Source::Mapping) {
        return Some(Facts {
            context: region.context.id,
            memory_type: if region.is_managed() { CU_MEMORYTYPE_DEVICE } else { CU_MEMORYTYPE_HOST },
            device_pointer: region.device_address + offset,
            host_pointer: region.address + offset,
            buffer_id: region.buffer_id,
            managed: region.is_managed(),
            ordinal: region.context.ordinal,
            start: address - offset,
            len_bytes: region.len_bytes,
            access,
            pool: client.memory.pools.hosted.get(&region.address).map_or(Id::NONE, |hosted| hosted.pool),
            strict: client.memory.strict.contains(&region.buffer_id),
            ..Default::default()
        });
    }
    let allocation = client.memory.find(address)?;
    let mut facts = Facts {
        context: allocation.context,
        memory_type: CU_MEMORYTYPE_DEVICE,
        device_pointer: address,
        buffer_id: allocation.buffer_id,
        ordinal: allocation.ordinal,
        start: allocation.address,
        len_bytes: allocation.len_bytes,
        access,
        strict: client.memory.strict.contains(&allocation.buffer_id),
        ..Default::default()
    };
    match &allocation.origin {
        Origin::Plain => facts.shareable = true,
        Origin::Pool(pool) => facts.pool = *pool,
        Origin::Mapping { memory, access } => {
            let asking = current().map_or(allocation.ordinal, |context| context.ordinal);
            facts.access = access.iter().find(|(device, _)| *device == asking).map_or(0, |(_, flags)| *flags);
            facts.handle_types = client.memory.mappings.handle_types(*memory);
            if client.memory.mappings.is_on_host(*memory) {
                (facts.memory_type, facts.host_pointer) = (CU_MEMORYTYPE_HOST, address);
            }
        }
        _ => {}
    }
    Some(facts)
}

fn write(facts: &Facts, which: CUpointer_attribute, out: u64) -> Outcome {
    let (word, long) = (|value: u32| Items::at(out).set(0, value), |value: u64| Items::at(out).set(0, value));
    // The header calls these booleans. Callers pass a byte or a zeroed word, so a byte suits both.
    let flag = |value: bool| Items::at(out).set(0, u8::from(value));
    let mapping = facts.start / GRANULE_BYTES * GRANULE_BYTES;
    match which {
        CU_POINTER_ATTRIBUTE_CONTEXT => long(facts.context.0),
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => word(facts.memory_type),
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => long(facts.device_pointer),
        CU_POINTER_ATTRIBUTE_HOST_POINTER => long(facts.host_pointer),
        CU_POINTER_ATTRIBUTE_BUFFER_ID | CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID => long(facts.buffer_id),
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => word(facts.ordinal as u32),
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => long(facts.start),
        CU_POINTER_ATTRIBUTE_RANGE_SIZE => long(facts.len_bytes),
        CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR => long(mapping),
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE => {
            long((facts.start + facts.len_bytes).next_multiple_of(GRANULE_BYTES) - mapping)
        }
        CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES => word(facts.handle_types),
        CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => word(facts.access),
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => long(facts.pool.0),
        CU_POINTER_ATTRIBUTE_IS_MANAGED => word(facts.managed.into()),
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => flag(facts.shareable),
        CU_POINTER_ATTRIBUTE_MAPPED => flag(facts.len_bytes > 0),
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS => flag(facts.strict),
        CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE | CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE => flag(false),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

pub fn attribute(out: u64, which: CUpointer_attribute, address: u64) -> Outcome {
    let facts = facts(&mut lock()?, address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    require(which != CU_POINTER_ATTRIBUTE_HOST_POINTER || facts.host_pointer != 0)?;
    write(&facts, which, out)
}

/// Unlike the singular, this succeeds for ordinary host memory.
pub fn attributes(count: u32, which: Items<CUpointer_attribute>, outs: Items<u64>, address: u64) -> Outcome {
    let facts = facts(&mut lock()?, address).unwrap_or(Facts {
        ordinal: NO_DEVICE,
        host_pointer: address,
        ..Default::default()
    });
    (0..count as usize).try_for_each(|index| write(&facts, which.get(index)?, outs.get(index)?))
}

/// While it is set on any allocation, blocking copies and memsets of all are really waited for.
pub fn set_attribute(value: u64, which: CUpointer_attribute, address: u64) -> Outcome {
    let mut client = lock()?;
    let facts = facts(&mut client, address)
        .filter(|_| which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        .ok_or(CUDA_ERROR_INVALID_VALUE)?;
    match Items::<u8>::at(value).get(0)? {
        0 => client.memory.strict.remove(&facts.buffer_id),
        _ => client.memory.strict.insert(facts.buffer_id),
    };
    client.order.strict = !client.memory.strict.is_empty();
    Ok(())
}

pub fn address_range(start: Option<&mut u64>, len_bytes: Option<&mut usize>, address: u64) -> Outcome {
    let facts = facts(&mut lock()?, address).ok_or(CUDA_ERROR_NOT_FOUND)?;
    start.into_iter().for_each(|out| *out = facts.start);
    len_bytes.into_iter().for_each(|out| *out = facts.len_bytes as usize);
    Ok(())
}
