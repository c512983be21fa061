//! The calls on managed memory.
//!
//! It stays in host memory, which kernels reach over the bus, so it can never oversubscribe the card. Advice and
//! prefetches are hints by definition: they are checked and remembered, and move nothing.

use outboard_abi::cuda::*;

use crate::client::root::lock;
use crate::errors::{Outcome, require};
use crate::hostmem::pinning;
use crate::hostmem::regions::RegionSource;
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::process::connected::device;
use crate::process::current;

/// Stands for the host, where a device's ordinal is wanted.
const CPU: i32 = -1;
/// Stands for no location.
pub const NO_LOCATION: i32 = -2;

/// Handles `cuMemAllocManaged`.
pub fn allocate(out: &mut u64, len_bytes: usize, flags: u32) -> Outcome {
    let context = current::context()?;
    let client = &mut lock()?;
    require(len_bytes > 0 && matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST))?;
    client.captures.forbid_unsafe_call()?;
    *out = pinning::allocate(client, context, RegionSource::Managed, len_bytes as u64, flags)?;
    Ok(())
}

fn processor_at(location: CUmemLocation) -> Outcome<i32> {
    match location.type_ {
        CU_MEM_LOCATION_TYPE_DEVICE => Ok(location.id()),
        CU_MEM_LOCATION_TYPE_HOST..=CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT => Ok(CPU),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

fn check_processor(processor: i32) -> Outcome<i32> {
    if processor == CPU { Ok(CPU) } else { Ok(device(processor)?.ordinal) }
}

/// An error in `processor` counts only for advice that names a processor.
fn record_advice(address: u64, len_bytes: usize, what: CUmem_advise, processor: Outcome<i32>) -> Outcome {
    let client = &mut lock()?;
    let processor = processor.and_then(check_processor);
    let advice = client.host.regions.advice(address, len_bytes)?;
    match what {
        CU_MEM_ADVISE_SET_READ_MOSTLY => advice.is_read_mostly = true,
        CU_MEM_ADVISE_UNSET_READ_MOSTLY => advice.is_read_mostly = false,
        CU_MEM_ADVISE_SET_PREFERRED_LOCATION => advice.preferred = Some(processor?),
        CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION => advice.preferred = None,
        CU_MEM_ADVISE_SET_ACCESSED_BY | CU_MEM_ADVISE_UNSET_ACCESSED_BY => {
            let processor = processor?;
            advice.accessed_by.retain(|other| *other != processor);
            if what == CU_MEM_ADVISE_SET_ACCESSED_BY {
                advice.accessed_by.push(processor);
            }
        }
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    }
    Ok(())
}

/// Handles `cuMemAdvise`.
pub fn advise_v1(address: u64, len_bytes: usize, what: CUmem_advise, processor: CUdevice) -> Outcome {
    record_advice(address, len_bytes, what, Ok(processor))
}

/// Handles `cuMemAdvise_v2`.
pub fn advise(address: u64, len_bytes: usize, what: CUmem_advise, location: CUmemLocation) -> Outcome {
    record_advice(address, len_bytes, what, processor_at(location))
}

/// Handles `cuMemPrefetchAsync`.
pub fn prefetch_v1(address: u64, len_bytes: usize, processor: CUdevice, stream: StreamHandle) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, stream)?;
    client.host.regions.advice(address, len_bytes)?.prefetched_to = Some(check_processor(processor)?);
    client.queue.keep_implicit_order(stream)
}

/// Handles `cuMemPrefetchAsync_v2`.
pub fn prefetch(address: u64, len_bytes: usize, location: CUmemLocation, flags: u32, stream: StreamHandle) -> Outcome {
    require(flags == 0)?;
    prefetch_v1(address, len_bytes, processor_at(location)?, stream)
}

/// Does the work of `cuMemDiscardBatchAsync`. Discarding only allows the bytes to be lost, so they stay.
pub fn discard(addresses: &[u64], lens: &[usize], flags: u64, stream: StreamHandle) -> Outcome {
    let client = &mut lock()?;
    stream_life::resolve(client, stream)?;
    require(!addresses.is_empty() && flags == 0)?;
    for (address, len_bytes) in addresses.iter().zip(lens) {
        client.host.regions.advice(*address, *len_bytes)?;
    }
    Ok(())
}

/// Handles `cuStreamAttachMemAsync`. Attaching only narrows who may touch the memory, so it is only checked.
pub fn attach(stream: StreamHandle, address: u64, len_bytes: usize, flags: u32) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, stream)?;
    let is_for_one_stream = flags == CU_MEM_ATTACH_SINGLE && !stream.is_legacy();
    require(is_for_one_stream || matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST))?;
    client.host.regions.advice(address, len_bytes.max(1))?;
    Ok(())
}

/// Does the work of `cuMemRangeGetAttribute`, for a program that has `out_bytes` of room for the values.
pub fn attribute(out_bytes: usize, which: CUmem_range_attribute, address: u64, len_bytes: usize) -> Outcome<Vec<i32>> {
    let client = &mut lock()?;
    let advice = client.host.regions.advice(address, len_bytes)?;
    let type_of = |processor| match processor {
        None => CU_MEM_LOCATION_TYPE_INVALID as i32,
        Some(CPU) => CU_MEM_LOCATION_TYPE_HOST as i32,
        Some(_) => CU_MEM_LOCATION_TYPE_DEVICE as i32,
    };
    let value = match which {
        CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY if out_bytes > 0 && out_bytes.is_multiple_of(4) => {
            return Ok(advice.accessed_by.clone());
        }
        CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY => advice.is_read_mostly.into(),
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION | CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID => {
            advice.preferred.unwrap_or(NO_LOCATION)
        }
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE => type_of(advice.preferred),
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION | CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID => {
            advice.prefetched_to.unwrap_or(NO_LOCATION)
        }
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE => type_of(advice.prefetched_to),
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    require(out_bytes == 4)?;
    Ok(vec![value])
}
