//! The calls that allocate, register and free pinned memory.

use std::sync::Arc;

use outboard_abi::cuda::*;

use crate::api::wait;
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, refuse, require};
use crate::hostmem::regions::RegionSource;
use crate::hostmem::{exposure, pinning};
use crate::memory::host_pools;
use crate::nccl;
use crate::process::connected::process;
use crate::process::current;
use crate::queue::stream_ref::Scope;
use crate::sys::pages::HostPages;

/// Handles `cuMemHostAlloc`.
pub fn allocate(out: &mut u64, len_bytes: usize, flags: u32) -> Outcome {
    let context = current::context()?;
    require(flags < 8)?;
    let is_network_memory = !context.session.shares_pages() && nccl::may_be_network_memory(len_bytes, flags);
    let client = &mut lock()?;
    client.captures.forbid_unsafe_call()?;
    *out = match len_bytes {
        0 => 0,
        _ if is_network_memory => pinning::allocate_network_memory(client, context, len_bytes as u64, flags)?,
        _ => pinning::allocate(client, context, RegionSource::Allocated, len_bytes as u64, flags)?,
    };
    Ok(())
}

/// Handles `cuMemAllocHost`.
pub fn allocate_plain(out: &mut u64, len_bytes: usize) -> Outcome {
    allocate(out, len_bytes, 0)
}

/// Waits for all work that may use a region, and then frees the region.
pub fn free_after_all_work(client: &mut Client, address: u64) -> Outcome {
    let mut sessions = process()?.sessions.iter();
    let waited = sessions.try_for_each(|session| wait::wait_or_skip(client, Scope::Session(session)));
    // A failed context is no reason to keep the memory, since its work has ended.
    host_pools::free_region(client, address).and(waited)
}

/// Handles `cuMemFreeHost`.
pub fn free(address: u64) -> Outcome {
    let client = &mut lock()?;
    if address == 0 {
        return Ok(());
    }
    require(client.host.regions.has(address, RegionSource::Allocated))?;
    client.captures.forbid_unsafe_call()?;
    free_after_all_work(client, address)
}

/// Does the work of `cuMemHostRegister`.
pub fn register(pages: Arc<HostPages>, flags: u32) -> Outcome {
    let context = current::context()?;
    let client = &mut lock()?;
    let range = pages.range();
    require(range.start != 0 && !range.is_empty() && flags < 16)?;
    if flags & CU_MEMHOSTREGISTER_IOMEMORY != 0 {
        return refuse("registering a device's I/O memory");
    }
    match client.host.regions.find_overlap(&range).map(|region| region.source) {
        Some(RegionSource::Registered) => return Err(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
        Some(_) => return Err(CUDA_ERROR_INVALID_VALUE),
        None => require(!process()?.is_reserved(range.start))?,
    }
    nccl::check_registration(range.start)?;
    pinning::register(client, context, pages, flags)
}

/// Handles `cuMemHostUnregister`.
pub fn unregister(address: u64) -> Outcome {
    let client = &mut lock()?;
    require(address != 0)?;
    if !client.host.regions.has(address, RegionSource::Registered) {
        return Err(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    }
    free_after_all_work(client, address)
}

/// Handles `cuMemHostGetDevicePointer`. A kernel may be told that pointer in any way, so the memory is exposed now.
pub fn device_pointer(out: &mut u64, address: u64, flags: u32) -> Outcome {
    let client = &mut lock()?;
    require(flags == 0)?;
    let (region, offset) = client.host.regions.find(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    *out = region.device_address + offset;
    let session = region.context.session;
    exposure::expose(client, session, address)
}

/// Handles `cuMemHostGetFlags`.
pub fn flags(out: &mut u32, address: u64) -> Outcome {
    let client = lock()?;
    let (region, _) = client.host.regions.find(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    require(!region.is_managed())?;
    *out = region.flags | CU_MEMHOSTALLOC_DEVICEMAP;
    Ok(())
}
