//! What the program can ask about an address. The worker's driver knows only chunks, so the client's tables answer.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, PoolId, TypedId};

use crate::api::outputs::{AttributeValue, set_optional};
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, require};
use crate::hostmem::regions::RegionSource;
use crate::memory::allocations::{self, Origin};
use crate::memory::credit::GRANULE_BYTES;
use crate::memory::location::Processor;
use crate::process::context::Context;
use crate::process::current;
use crate::sys::addresses;

/// The device of an address that CUDA does not know.
const NO_DEVICE: i32 = -2;

/// All that can be asked about an address.
#[derive(Default)]
pub struct PointerInfo {
    context: Option<ContextId>,
    memory_type: CUmemorytype,
    device_pointer: u64,
    host_pointer: u64,
    buffer_id: u64,
    is_managed: bool,
    ordinal: CUdevice,
    start: u64,
    len_bytes: u64,
    has_ipc_handle: bool,
    handle_types: u32,
    access: u32,
    pool: Option<PoolId>,
    has_sync_memops: bool,
}

fn find(client: &mut Client, address: u64) -> Option<PointerInfo> {
    let Some(mut info) = find_on_host(client, address).or_else(|| find_on_device(client, address)) else {
        return find_in_driver(client, address);
    };
    info.has_sync_memops = client.allocations.sync_memops.contains(&info.buffer_id);
    Some(info)
}

fn find_on_host(client: &Client, address: u64) -> Option<PointerInfo> {
    let (region, offset) = client.host.regions.find(address)?;
    if region.source == RegionSource::Mapping {
        return None;
    }
    Some(PointerInfo {
        context: Some(region.context.id),
        memory_type: if region.is_managed() { CU_MEMORYTYPE_DEVICE } else { CU_MEMORYTYPE_HOST },
        device_pointer: region.device_address + offset,
        host_pointer: region.address + offset,
        buffer_id: region.buffer_id,
        is_managed: region.is_managed(),
        ordinal: region.context.ordinal(),
        start: address - offset,
        len_bytes: region.len_bytes,
        access: CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE,
        pool: client.host_pools.pool_of(region.address),
        ..Default::default()
    })
}

fn find_on_device(client: &Client, address: u64) -> Option<PointerInfo> {
    let allocation = client.allocations.find(address)?;
    let mut info = PointerInfo {
        context: allocation.context,
        memory_type: CU_MEMORYTYPE_DEVICE,
        device_pointer: address,
        buffer_id: allocation.buffer_id,
        ordinal: allocation.device.ordinal,
        start: allocation.address,
        len_bytes: allocation.len_bytes,
        access: CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE,
        ..Default::default()
    };
    match &allocation.origin {
        Origin::Plain => info.has_ipc_handle = true,
        Origin::Pool(pool) => info.pool = Some(*pool),
        Origin::Mapping { memory, access } => {
            let asking = current::context().map_or(allocation.device.ordinal, Context::ordinal);
            let physical = client.mappings.physical.get(memory)?;
            info.access = access.of(Processor::Gpu(asking));
            info.handle_types = physical.properties.handle_types;
            if physical.is_on_host() {
                info.memory_type = CU_MEMORYTYPE_HOST;
                info.host_pointer = address;
            }
        }
        Origin::Graph(_) | Origin::Variable | Origin::Imported { .. } => {}
    }
    Some(info)
}

/// The driver is asked only about an address that is not the program's own.
fn find_in_driver(client: &mut Client, address: u64) -> Option<PointerInfo> {
    let context = current::context().ok().filter(|_| !addresses::is_readable(address))?;
    let range = allocations::locate_in_driver(client, context, address).ok()??;
    Some(PointerInfo {
        context: Some(context.id),
        memory_type: CU_MEMORYTYPE_DEVICE,
        device_pointer: address,
        ordinal: context.ordinal(),
        start: range.start,
        len_bytes: range.end - range.start,
        access: CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE,
        ..Default::default()
    })
}

impl PointerInfo {
    /// Returns one attribute.
    pub fn attribute(&self, which: CUpointer_attribute) -> Outcome<AttributeValue> {
        use AttributeValue::{Flag, Long, Word};
        let mapping_start = self.start / GRANULE_BYTES * GRANULE_BYTES;
        let mapping_end = (self.start + self.len_bytes).next_multiple_of(GRANULE_BYTES);
        Ok(match which {
            CU_POINTER_ATTRIBUTE_CONTEXT => Long(self.context.map_or(0, TypedId::bits)),
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE => Word(self.memory_type),
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER => Long(self.device_pointer),
            CU_POINTER_ATTRIBUTE_HOST_POINTER => Long(self.host_pointer),
            CU_POINTER_ATTRIBUTE_BUFFER_ID | CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID => Long(self.buffer_id),
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => Word(self.ordinal as u32),
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => Long(self.start),
            CU_POINTER_ATTRIBUTE_RANGE_SIZE => Long(self.len_bytes),
            CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR => Long(mapping_start),
            CU_POINTER_ATTRIBUTE_MAPPING_SIZE => Long(mapping_end - mapping_start),
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES => Word(self.handle_types),
            CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => Word(self.access),
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => Long(self.pool.map_or(0, TypedId::bits)),
            CU_POINTER_ATTRIBUTE_IS_MANAGED => Word(self.is_managed.into()),
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => Flag(self.has_ipc_handle),
            CU_POINTER_ATTRIBUTE_MAPPED => Flag(self.len_bytes > 0),
            CU_POINTER_ATTRIBUTE_SYNC_MEMOPS => Flag(self.has_sync_memops),
            CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE | CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE => {
                Flag(false)
            }
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        })
    }
}

/// Does the work of `cuPointerGetAttribute`.
pub fn attribute(which: CUpointer_attribute, address: u64) -> Outcome<AttributeValue> {
    let info = find(&mut lock()?, address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    require(which != CU_POINTER_ATTRIBUTE_HOST_POINTER || info.host_pointer != 0)?;
    info.attribute(which)
}

/// Does the work of `cuPointerGetAttributes`, which also succeeds for ordinary host memory.
pub fn all_attributes(address: u64) -> Outcome<PointerInfo> {
    let unknown = PointerInfo { ordinal: NO_DEVICE, host_pointer: address, ..Default::default() };
    Ok(find(&mut lock()?, address).unwrap_or(unknown))
}

/// Sets `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`. While any allocation has it, all blocking copies and memsets really wait.
pub fn set_sync_memops(address: u64, is_wanted: bool) -> Outcome {
    let client = &mut lock()?;
    let buffer_id = find(client, address).ok_or(CUDA_ERROR_INVALID_VALUE)?.buffer_id;
    if is_wanted {
        client.allocations.sync_memops.insert(buffer_id);
    } else {
        client.allocations.sync_memops.remove(&buffer_id);
    }
    Ok(())
}

/// Handles `cuMemGetAddressRange`.
pub fn address_range(start: Option<&mut u64>, len_bytes: Option<&mut usize>, address: u64) -> Outcome {
    let info = find(&mut lock()?, address).ok_or(CUDA_ERROR_NOT_FOUND)?;
    set_optional(start, info.start);
    set_optional(len_bytes, info.len_bytes as usize);
    Ok(())
}
