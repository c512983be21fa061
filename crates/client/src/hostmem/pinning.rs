//! Makes and frees the regions of host memory.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::polling::SMALL_BYTES;
use outboard_protocol::calls::{self, CodeId, Global, PinnedPages, Raw};
use rustix::fs::FallocateFlags;

use crate::errors::{Outcome, refuse};
use crate::hostmem::card::staging::{STAGING_BYTES, Staging};
use crate::hostmem::card::{fork, life};
use crate::hostmem::mirrors::{BLOCK_BYTES, HasHostMemory, HostMemory, NetworkBuffers};
use crate::hostmem::regions::{GpuAccess, Region, RegionSource};
use crate::hostmem::{exposure, patches};
use crate::process::context::Context;
use crate::queue::send::HasQueue;
use crate::sys::os;
use crate::sys::pages::{Backing, HostPages};
use crate::transport::session::Session;

/// Pinning the staging for card mirrors takes about as long as it saves on this much.
const MIN_STAGED_BYTES: u64 = 32 << 20;

/// Takes unused host addresses of a session.
fn take_blocks(host: &mut HostMemory, session: &Session, len_bytes: u64) -> Outcome<Range<u64>> {
    let len = len_bytes.checked_next_multiple_of(BLOCK_BYTES).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    // Pinning more than the machine has would end with the kernel killing some process.
    if len >= os::physical_memory_bytes() {
        return Err(CUDA_ERROR_OUT_OF_MEMORY);
    }
    host.of(session).free_addresses.take(len, BLOCK_BYTES).ok_or(CUDA_ERROR_OUT_OF_MEMORY)
}

/// Allocates pages among a session's host addresses. On one host, the worker pins the same pages.
pub fn allocate_pages(
    lock: &mut impl HasHostMemory,
    context: &'static Context,
    len_bytes: u64,
) -> Outcome<Arc<HostPages>> {
    let session = context.session;
    let blocks = take_blocks(lock.host(), session, len_bytes)?;
    let claim = &session.addresses.claim;
    let mapped = match &session.shared_file {
        Some(file) => {
            HostPages::map_shared(claim, blocks.clone(), file.as_fd(), blocks.start - session.addresses.host.start)
        }
        None => HostPages::map_in(claim, blocks.clone(), Backing::Private),
    };
    let pages = match mapped {
        Ok(pages) => pages,
        Err(error) => {
            lock.host().of(session).free_addresses.give(blocks);
            return Err(error);
        }
    };
    if session.shares_pages() {
        let len_bytes = len_bytes.next_multiple_of(8);
        let request = calls::Pin { address: blocks.start, len_bytes, pages: PinnedPages::Shared };
        if let Err(error) = lock.ask(context.target(), request) {
            let _ = free_pages(lock.host(), session, &pages);
            return Err(error);
        }
    }
    Ok(pages)
}

/// Has the worker unpin memory. This is waited for, so that no patch of an old mirror arrives for a new one.
fn unpin(lock: &mut impl HasQueue, context: &Context, address: u64) -> Outcome {
    lock.ask(context.target(), calls::Unpin { address })
}

/// Frees what [`allocate_pages`] gave, once the worker has no use for it.
fn free_pages(host: &mut HostMemory, session: &Session, pages: &HostPages) -> Outcome {
    let blocks = pages.range();
    let released = pages.release();
    if let Some(file) = &session.shared_file {
        let offset = blocks.start - session.addresses.host.start;
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(file, flags, offset, blocks.end - blocks.start);
    }
    host.of(session).free_addresses.give(blocks);
    released
}

/// Allocates pinned or managed memory, and returns its address.
pub fn allocate(
    lock: &mut impl HasHostMemory,
    context: &'static Context,
    source: RegionSource,
    len_bytes: u64,
    flags: u32,
) -> Outcome<u64> {
    context.check()?;
    let region = match allocate_for_card(lock.host(), context, source, len_bytes) {
        Some(region) => region,
        None => {
            let pages = allocate_pages(lock, context, len_bytes)?;
            let access = if context.session.shares_pages() { GpuAccess::Shared } else { GpuAccess::None };
            Region { access, ..Region::new(context, source, pages, len_bytes) }
        }
    };
    let address = region.address;
    let wants_staging = region.is_paged && context.session.shares_pages() && len_bytes >= MIN_STAGED_BYTES;
    add_region(lock, Region { flags, ..region })?;
    if wants_staging && lock.host().of(context.session).staging.is_none() {
        add_staging(lock, context)?;
    }
    Ok(address)
}

/// As [`allocate`], for [NCCL's network memory](super::network_memory) on a remote worker.
pub fn allocate_network_memory(
    lock: &mut impl HasHostMemory,
    context: &'static Context,
    len_bytes: u64,
    flags: u32,
) -> Outcome<u64> {
    context.check()?;
    let pages = allocate_pages(lock, context, len_bytes)?;
    // A huge page would show a read of one buffer as a read of its neighbour.
    pages.set_huge(false);
    let region = Region { flags, ..Region::new(context, RegionSource::Allocated, pages, len_bytes) };
    let address = region.address;
    lock.host().network_memory.insert(address, NetworkBuffers::default());
    add_region(lock, region).map(|()| address)
}

/// As [`allocate_pages`], for pages that only the worker uses. It pins them over either link.
pub fn allocate_for_worker(
    lock: &mut impl HasHostMemory,
    context: &'static Context,
    len_bytes: u64,
) -> Outcome<Arc<HostPages>> {
    let pages = allocate_pages(lock, context, len_bytes)?;
    if !context.session.shares_pages() {
        let request = calls::Pin { address: pages.range().start, len_bytes, pages: PinnedPages::Private };
        lock.ask(context.target(), request).inspect_err(|_| _ = free_pages(lock.host(), context.session, &pages))?;
    }
    Ok(pages)
}

/// Gives a session its staging for card mirrors, unless there is no memory for that.
fn add_staging(lock: &mut impl HasHostMemory, context: &'static Context) -> Outcome {
    let Ok(pages) = allocate_pages(lock, context, STAGING_BYTES) else { return Ok(()) };
    // Another thread may have done the same while this one waited.
    if lock.host().of(context.session).staging.is_some() {
        return unpin_and_free(lock, context, &pages);
    }
    lock.host().of(context.session).staging = Some(Staging::new(pages, context.id));
    Ok(())
}

/// Frees a session's staging for card mirrors, if a context that is about to be destroyed has pinned it.
pub fn free_staging(lock: &mut impl HasHostMemory, context: &Context) -> Outcome {
    let staging = lock.host().of(context.session).staging.take_if(|staging| staging.context == context.id);
    staging.map_or(Ok(()), |staging| unpin_and_free(lock, context, &staging.pages))
}

/// Undoes [`allocate_for_worker`], or [`allocate_pages`] on one host.
pub fn unpin_and_free(lock: &mut impl HasHostMemory, context: &Context, pages: &HostPages) -> Outcome {
    let unpinned = unpin(lock, context, pages.range().start);
    free_pages(lock.host(), context.session, pages).and(unpinned)
}

/// Makes a region whose mirror will be device memory, if that suits the allocation and there are addresses for it.
fn allocate_for_card(
    host: &mut HostMemory,
    context: &'static Context,
    source: RegionSource,
    len_bytes: u64,
) -> Option<Region> {
    let session = context.session;
    if !life::suits(session, source, len_bytes) {
        return None;
    }
    let is_paged = life::paging_for(source).is_some();
    // Paged memory need never be here all at once.
    if !is_paged && len_bytes >= os::physical_memory_bytes() {
        return None;
    }
    let addresses = host.of(session).take_card_addresses(len_bytes)?;
    let backing = life::backing_for(source, is_paged, len_bytes);
    let Ok(pages) = HostPages::map_in(&session.addresses.claim, addresses.clone(), backing) else {
        host.of(session).give_card_addresses(addresses);
        return None;
    };
    if source == RegionSource::Allocated && backing == Backing::Private {
        pages.set_huge(true);
    }
    let region = Region { is_paged, ..Region::new(context, source, pages, len_bytes) };
    fork::note_region(&region);
    Some(region)
}

/// Registers the program's own memory, which gets a device address among the session's host addresses.
pub fn register(
    lock: &mut impl HasHostMemory,
    context: &'static Context,
    pages: Arc<HostPages>,
    flags: u32,
) -> Outcome {
    let Range { start, end } = pages.range();
    // The offset in a block is kept, so that the device address is as well aligned as the host address.
    let offset = start % BLOCK_BYTES;
    let device_address = take_blocks(lock.host(), context.session, offset + (end - start))?.start + offset;
    let region = Region::new(context, RegionSource::Registered, pages, end - start);
    add_region(lock, Region { device_address, flags, ..region })
}

fn add_region(lock: &mut impl HasHostMemory, region: Region) -> Outcome {
    // Kernels find flags, such as NCCL's for aborting, through stored pointers.
    let is_flag = region.source == RegionSource::Allocated
        && region.flags & CU_MEMHOSTALLOC_DEVICEMAP != 0
        && region.len_bytes <= SMALL_BYTES as u64;
    let is_exposed_at_once = region.is_managed() || is_flag || exposure::is_wanted_for_all();
    let Region { address, context, .. } = region;
    lock.host().regions.insert(region);
    if is_exposed_at_once && let Err(error) = exposure::expose(lock, context.session, address) {
        let _ = free(lock, address);
        return Err(error);
    }
    Ok(())
}

/// Gives a managed variable pages in this process, at the address that the driver chose, and mirrors them.
pub fn add_managed_variable(
    lock: &mut impl HasHostMemory,
    context: &'static Context,
    code: CodeId,
    variable: &Global,
) -> Outcome {
    let page_bytes = rustix::param::page_size() as u64;
    let regions = &lock.host().regions;
    let mut missing = variable.pages.clone();
    // A neighbouring variable may have the first page and the last one already.
    while !missing.is_empty()
        && let Some((known, _)) = regions.find(missing.start)
    {
        missing.start = known.range().end;
    }
    while !missing.is_empty()
        && let Some((known, _)) = regions.find(missing.end.saturating_sub(page_bytes))
    {
        missing.end = known.address;
    }
    // The whole blocks of a large variable get a card mirror.
    let source = RegionSource::Variables(code);
    let mut blocks = missing.start.next_multiple_of(BLOCK_BYTES)..missing.end / BLOCK_BYTES * BLOCK_BYTES;
    if !life::suits(context.session, source, blocks.end.saturating_sub(blocks.start)) {
        blocks = missing.end..missing.end;
    }
    for pages in [missing.start..blocks.start, blocks.end..missing.end].into_iter().filter(|pages| !pages.is_empty()) {
        let region = variable_region(context, source, pages.clone())?;
        lock.host().add_mirrored(region, &[]);
        lock.ask(context.target(), calls::MirrorVariable { variable: variable.address, pages })?;
    }
    if blocks.is_empty() {
        return Ok(());
    }
    let region = Region { is_paged: life::paging_for(source).is_some(), ..variable_region(context, source, blocks)? };
    let pages = region.pages.clone();
    fork::note_region(&region);
    life::open(lock, region).inspect_err(|_| _ = pages.release())
}

/// Maps pages for a part of a managed variable.
fn variable_region(context: &'static Context, source: RegionSource, range: Range<u64>) -> Outcome<Region> {
    let Some(pages) = HostPages::map_at(range.clone()) else {
        return refuse(
            "a managed variable whose address on the server is taken in this process (a new run gets another)",
        );
    };
    Ok(Region::new(context, source, pages, range.end - range.start))
}

/// Gives the program access to a mapping of host memory from `cuMemCreate`.
///
/// That memory is the server's. So over either link, the program gets pages of its own at the mapping's address, which
/// are mirrored. `context` only names the server, and the mapping does not die with it.
pub fn open_mapping(
    lock: &mut impl HasHostMemory,
    context: &'static Context,
    range: Range<u64>,
    location: flat::CUmemLocation,
) -> Outcome {
    let address = range.start;
    if lock.host().regions.at(address).is_some() {
        return Ok(());
    }
    let pages = HostPages::map_in(&context.session.addresses.claim, range.clone(), Backing::Private)?;
    lock.host().add_mirrored(Region::new(context, RegionSource::Mapping, pages, range.end - address), &[]);
    let opened = lock.ask(context.session.target(), calls::MirrorMapping { address, location: Raw(location) });
    if opened.is_err() {
        let _ = free(lock, address);
    }
    opened
}

/// Undoes [`open_mapping`], if it was done. The memory outlives the mapping, so it first gets the program's last
/// stores.
pub fn close_mapping(lock: &mut impl HasHostMemory, address: u64) -> Outcome {
    let Some(&Region { context, .. }) = lock.host().regions.at(address) else { return Ok(()) };
    let flushed = patches::flush(lock, context.session);
    flushed.and(free(lock, address))
}

/// Frees the region that begins at a host address. No work may be using it.
pub fn free(lock: &mut impl HasHostMemory, address: u64) -> Outcome {
    let region = lock.host().remove(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let session = region.context.session;
    let told_worker = match region.source {
        _ if region.access == GpuAccess::OnCard => life::close(lock.host().of(session).mirrors, &region),
        RegionSource::Variables(_) => Ok(()),
        // This is waited for, so that no patch of an old mirror arrives for a new one.
        RegionSource::Mapping => lock.ask(session.target(), calls::UnmirrorMapping { address }),
        _ if region.access == GpuAccess::None => Ok(()),
        _ => unpin(lock, region.context, region.device_words().start),
    };
    let released = match region.source {
        _ if region.belongs_on_card() => {
            lock.host().of(session).give_card_addresses(region.pages.range());
            region.pages.release()
        }
        RegionSource::Allocated | RegionSource::Managed => free_pages(lock.host(), session, &region.pages),
        RegionSource::Variables(_) | RegionSource::Mapping => region.pages.release(),
        RegionSource::Registered => {
            lock.host().free_alias(&region);
            region.pages.release()
        }
    };
    released.and(told_worker)
}
