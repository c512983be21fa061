//! The calls on managed memory.
//!
//! Advice and prefetches are hints by definition. They are checked and remembered for each page. For a card mirror they
//! also move memory: between the card and the server's host memory, and to or from this process.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_protocol::calls::CardMessage;

use crate::client::root::{Client, lock};
use crate::errors::{Outcome, require};
use crate::hostmem::card::{life, pager};
use crate::hostmem::regions::{GpuAccess, RegionSource};
use crate::hostmem::table::SessionMirrors;
use crate::hostmem::{advice, patches, pinning};
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::ordering::host_writes::NO_ADDRESS;
use crate::process::connected::device;
use crate::process::current;
use crate::threads::SENDER_THREAD;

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
    let (region, pages) = client.host.regions.managed(address, len_bytes)?;
    let advice = &mut region.advice;
    match what {
        CU_MEM_ADVISE_SET_READ_MOSTLY => advice.read_mostly.insert(pages.clone()),
        CU_MEM_ADVISE_UNSET_READ_MOSTLY => advice.read_mostly.remove(pages.clone()),
        CU_MEM_ADVISE_SET_PREFERRED_LOCATION => advice.preferred.insert(pages.clone(), processor?),
        CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION => advice.preferred.remove(pages.clone()),
        CU_MEM_ADVISE_SET_ACCESSED_BY => advice.accessed_by.entry(processor?).or_default().insert(pages.clone()),
        CU_MEM_ADVISE_UNSET_ACCESSED_BY => advice.accessed_by.entry(processor?).or_default().remove(pages.clone()),
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    }
    let own_device = region.context.ordinal();
    let pages = pages.start..pages.end.min(region.range().end);
    let Some(mirrors) = card_mirrors_of(client, address) else { return Ok(()) };
    match what {
        CU_MEM_ADVISE_SET_READ_MOSTLY => set_worth_keeping(mirrors, &pages, true),
        CU_MEM_ADVISE_UNSET_READ_MOSTLY => set_worth_keeping(mirrors, &pages, false),
        CU_MEM_ADVISE_SET_PREFERRED_LOCATION => {
            set_worth_keeping(mirrors, &pages, processor == Ok(CPU));
            place(mirrors, &pages, processor?)?;
        }
        CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION => place(mirrors, &pages, own_device)?,
        _ => {}
    }
    Ok(())
}

/// Returns the mirrors of the session that has a card mirror at an address, if one has.
fn card_mirrors_of(client: &mut Client, address: u64) -> Option<SessionMirrors> {
    let (region, _) = client.host.regions.find(address).filter(|(region, _)| region.access == GpuAccess::OnCard)?;
    let session = region.context.session;
    Some(client.host.of(session).mirrors)
}

/// Has the worker move some pages of a card mirror to a device of its own, or to its host memory.
fn place(mirrors: SessionMirrors, pages: &Range<u64>, processor: i32) -> Outcome {
    let target = if processor == CPU { None } else { Some(device(processor)?) };
    if target.is_some_and(|device| device.session.number != mirrors.session.number) {
        return Ok(());
    }
    let message = CardMessage::Place { range: life::blocks_of(pages), device: target.map(|device| device.index) };
    mirrors.session.send_card_message(&message, &[])
}

/// Says whether this process should keep some pages of a paged mirror while the GPU works.
fn set_worth_keeping(mirrors: SessionMirrors, pages: &Range<u64>, is_worth_keeping: bool) {
    let mut table = mirrors.table.lock();
    if let Some(paged) = table.find_card_mirror(pages.start).and_then(|(mirror, _)| mirror.paged.as_mut()) {
        paged.residence.set_worth_keeping(life::blocks_of(pages), is_worth_keeping);
    }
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
    let (region, pages) = client.host.regions.managed(address, len_bytes)?;
    region.advice.prefetched_to.insert(pages.clone(), check_processor(processor)?);
    let is_paged = region.is_paged;
    let pages = pages.start..pages.end.min(region.range().end);
    let mirrors = card_mirrors_of(client, address).filter(|_| !stream.is_captured());
    match mirrors.filter(|mirrors| mirrors.session.number == stream.session().number) {
        Some(mirrors) if processor != CPU => {
            place(mirrors, &pages, processor)?;
            set_worth_keeping(mirrors, &pages, false);
            patches::sync_before(client, stream)?;
        }
        Some(mirrors) if is_paged => {
            // A hint that fails is no error. The program meets that failure if it touches the memory.
            let fetch = move || _ = pager::prefetch(mirrors, &life::blocks_of(&pages));
            patches::run_in_stream(client, stream, &SENDER_THREAD, NO_ADDRESS, fetch)?;
        }
        _ => {}
    }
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
        client.host.regions.managed(*address, *len_bytes)?;
    }
    Ok(())
}

/// Handles `cuStreamAttachMemAsync`. Attaching only narrows who may touch the memory, so it is only checked.
pub fn attach(stream: StreamHandle, address: u64, len_bytes: usize, flags: u32) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, stream)?;
    let is_for_one_stream = flags == CU_MEM_ATTACH_SINGLE && !stream.is_legacy();
    require(is_for_one_stream || matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST))?;
    client.host.regions.managed(address, len_bytes.max(1))?;
    Ok(())
}

/// Does the work of `cuMemRangeGetAttribute`, for a program that has `out_bytes` of room for the values.
pub fn attribute(out_bytes: usize, which: CUmem_range_attribute, address: u64, len_bytes: usize) -> Outcome<Vec<i32>> {
    let client = &mut lock()?;
    let (region, pages) = client.host.regions.managed(address, len_bytes)?;
    let preferred = advice::common_location(&region.advice.preferred, &pages);
    let prefetched_to = advice::common_location(&region.advice.prefetched_to, &pages);
    let type_of = |processor| match processor {
        None => CU_MEM_LOCATION_TYPE_INVALID as i32,
        Some(CPU) => CU_MEM_LOCATION_TYPE_HOST as i32,
        Some(_) => CU_MEM_LOCATION_TYPE_DEVICE as i32,
    };
    let value = match which {
        CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY if out_bytes > 0 && out_bytes.is_multiple_of(4) => {
            let users = region.advice.accessed_by.iter().filter(|(_, set)| advice::holds_for_all(set, &pages));
            return Ok(users.map(|(processor, _)| *processor).collect());
        }
        CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY => advice::holds_for_all(&region.advice.read_mostly, &pages).into(),
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION | CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID => {
            preferred.unwrap_or(NO_LOCATION)
        }
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE => type_of(preferred),
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION | CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID => {
            prefetched_to.unwrap_or(NO_LOCATION)
        }
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE => type_of(prefetched_to),
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    require(out_bytes == 4)?;
    Ok(vec![value])
}
