//! Allocating, registering and freeing host memory.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::LazyLock;

use outboard_protocol::calls::PinnedPages;
use outboard_protocol::calls::shadow::POLLED_BYTES;
use rustix::fs::FallocateFlags;
use rustix::mm;

use super::{Reach, Region, Source, mirror};
use crate::nccl;
use crate::order::Scope;
use crate::prelude::*;
use crate::session::addresses;

/// No smaller than a page at either end.
const BLOCK_BYTES: u64 = 64 << 10;

static KEEP_ALL_IN_STEP: LazyLock<bool> =
    LazyLock::new(|| std::env::var(mirror::SETTING).is_ok_and(|value| value == "all"));

/// The part of the session's host range that a region takes.
fn blocks(region: &Region) -> Range<u64> {
    region.device_address / BLOCK_BYTES * BLOCK_BYTES
        ..(region.device_address + region.len_bytes).next_multiple_of(BLOCK_BYTES)
}

/// Puts memory behind blocks of a session's host range.
fn map_blocks(session: &Session, blocks: &Range<u64>) -> Outcome {
    let file = session.shared_file.as_ref().map(|file| (file.as_fd(), blocks.start - session.host_range.start));
    // SAFETY: the program has not been given the blocks yet.
    unsafe { addresses::map_pages(blocks, file) }
}

fn unmap_blocks(session: &Session, blocks: &Range<u64>) -> Outcome {
    // SAFETY: the program has freed the blocks.
    let unmapped = unsafe { addresses::unmap_pages(blocks) };
    if let Some(file) = &session.shared_file {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(file, flags, blocks.start - session.host_range.start, blocks.end - blocks.start);
    }
    unmapped
}

/// Pinning more than the machine has would end with the kernel killing somebody.
fn fits_in_memory(len_bytes: u64) -> bool {
    // SAFETY: always safe to call.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    len_bytes / (rustix::param::page_size() as u64) < pages as u64
}

impl Client {
    pub(super) fn new_region(
        &mut self,
        context: &'static Context,
        source: Source,
        address: u64,
        len_bytes: u64,
        flags: u32,
    ) -> Region {
        let (buffer_id, advice) = (self.new_number(), Default::default());
        Region {
            address,
            device_address: address,
            len_bytes,
            context,
            source,
            reach: Reach::None,
            flags,
            buffer_id,
            advice,
        }
    }

    fn take_blocks(&mut self, session: &Session, len_bytes: u64) -> Outcome<Range<u64>> {
        let len = len_bytes.checked_next_multiple_of(BLOCK_BYTES).filter(|len| fits_in_memory(*len));
        len.and_then(|len| self.host.spaces[session.number].take(len, BLOCK_BYTES)).ok_or(CUDA_ERROR_OUT_OF_MEMORY)
    }

    /// Takes blocks and puts memory behind them, which on one host the worker pins too.
    pub fn allocate_blocks(&mut self, context: &'static Context, len_bytes: u64) -> Outcome<Range<u64>> {
        let (session, blocks) = (context.session, self.take_blocks(context.session, len_bytes)?);
        let mut made = map_blocks(session, &blocks);
        if made.is_ok() && session.shared_file.is_some() {
            let request = calls::Pin {
                address: blocks.start,
                len_bytes: len_bytes.next_multiple_of(8),
                pages: PinnedPages::Shared,
            };
            made = self.ask(context.target(), request);
        }
        made.inspect_err(|_| _ = self.free_blocks(context, blocks.clone(), None)).map(|()| blocks)
    }

    pub fn free_blocks(&mut self, context: &'static Context, blocks: Range<u64>, pinned_at: Option<u64>) -> Outcome {
        // Waited for, so that no patch of an old mirror arrives once the address has a new one.
        let unpinned = pinned_at.map_or(Ok(()), |address| self.ask(context.target(), calls::Unpin { address }));
        self.host.spaces[context.session.number].give(blocks.clone());
        unmap_blocks(context.session, &blocks).and(unpinned)
    }

    pub fn allocate_host_memory(
        &mut self,
        context: &'static Context,
        source: Source,
        len_bytes: u64,
        flags: u32,
    ) -> Outcome<u64> {
        context.check()?;
        let address = self.allocate_blocks(context, len_bytes)?.start;
        let reach = if context.session.shared_file.is_some() { Reach::Shared } else { Reach::None };
        let region = Region { reach, ..self.new_region(context, source, address, len_bytes, flags) };
        self.add_region(region).map(|()| address)
    }

    fn add_region(&mut self, region: Region) -> Outcome {
        // Kernels find flags, such as NCCL's for aborting, through stored pointers.
        let is_flag = region.source == Source::Allocated
            && region.flags & CU_MEMHOSTALLOC_DEVICEMAP != 0
            && region.len_bytes <= POLLED_BYTES as u64;
        let (address, session, wanted) =
            (region.address, region.context.session, region.is_managed() || is_flag || *KEEP_ALL_IN_STEP);
        match region.reach {
            Reach::None => mirror::note_unreached(1),
            _ => self.host.reached += 1,
        }
        self.host.regions.insert(address, region);
        let reached = if wanted { self.reach_address(session, address) } else { Ok(()) };
        reached.inspect_err(|_| _ = self.drop_region(address))
    }

    /// Waits for all work that may use a region, then drops it.
    pub fn free_host_memory(&mut self, address: u64) -> Outcome {
        let sessions = &process()?.sessions;
        // A failed context is no reason to keep the memory: its work has ended.
        let waited = sessions.iter().try_for_each(|session| self.wait_if_visible(Scope::Session(session)));
        self.drop_region(address).and(waited)
    }

    pub fn drop_region(&mut self, address: u64) -> Outcome {
        let region = self.host.regions.remove(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let (session, pinned_at) = (region.context.session, region.device_words().start);
        self.host.aliases.remove(&region.device_address);
        match region.reach {
            Reach::None => mirror::note_unreached(-1),
            _ => self.host.reached -= 1,
        }
        self.stop_mirror(session, pinned_at);
        self.memory.pools.forget_hosted(address);
        if region.source == Source::Mapping {
            return self.close_mapping(&region);
        }
        if let Source::Variables(_) = region.source {
            // SAFETY: we mapped this page, and its variables have gone.
            return unsafe { mm::munmap(address as _, region.len_bytes as usize) }
                .map_err(|_| CUDA_ERROR_OPERATING_SYSTEM);
        }
        self.free_blocks(region.context, blocks(&region), (region.reach != Reach::None).then_some(pinned_at))
    }

    pub fn drop_regions(&mut self, which: impl Fn(&Region) -> bool) -> Outcome {
        let doomed =
            Vec::from_iter(self.host.regions.values().filter(|region| which(region)).map(|region| region.address));
        doomed.into_iter().map(|address| self.drop_region(address)).fold(Ok(()), Result::and)
    }

    /// The context's work has finished.
    pub fn free_host_memory_of(&mut self, context: &Context) -> Outcome {
        self.drop_regions(|region| region.context.id == context.id && region.source != Source::Mapping)
    }

    fn region_at(&self, address: u64, source: Source) -> Option<&Region> {
        self.host.regions.get(&address).filter(|region| region.source == source)
    }
}

pub fn allocate(out: &mut u64, len_bytes: usize, flags: u32) -> Outcome {
    let context = current()?;
    require(flags < 8)?;
    nccl::check_allocation(context.session, len_bytes, flags)?;
    let mut client = lock()?;
    client.forbid_in_capture()?;
    *out = match len_bytes {
        0 => 0,
        _ => client.allocate_host_memory(context, Source::Allocated, len_bytes as u64, flags)?,
    };
    Ok(())
}

pub fn allocate_plain(out: &mut u64, len_bytes: usize) -> Outcome {
    allocate(out, len_bytes, 0)
}

pub fn free(address: u64) -> Outcome {
    let mut client = lock()?;
    if address == 0 {
        return Ok(());
    }
    client.region_at(address, Source::Allocated).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    client.forbid_in_capture()?;
    client.free_host_memory(address)
}

pub fn register(address: u64, len_bytes: usize, flags: u32) -> Outcome {
    let (context, mut client, len_bytes) = (current()?, lock()?, len_bytes as u64);
    let end = address.checked_add(len_bytes).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    require(address != 0 && len_bytes > 0 && flags < 16)?;
    if flags & CU_MEMHOSTREGISTER_IOMEMORY != 0 {
        return refuse("registering a device's I/O memory");
    }
    if let Some((_, before)) =
        client.host.regions.range(..end).next_back().filter(|(_, before)| before.range().end > address)
    {
        let registered = before.source == Source::Registered;
        return Err(if registered { CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED } else { CUDA_ERROR_INVALID_VALUE });
    }
    require(!process()?.is_reserved(address))?;
    nccl::check_registration(address)?;
    // At the same offset in a block, so that the device address is as well aligned as the host's.
    let offset = address % BLOCK_BYTES;
    let mut region = client.new_region(context, Source::Registered, address, len_bytes, flags);
    region.device_address = client.take_blocks(context.session, offset + len_bytes)?.start + offset;
    client.host.aliases.insert(region.device_address, address);
    client.add_region(region)
}

pub fn unregister(address: u64) -> Outcome {
    let mut client = lock()?;
    require(address != 0)?;
    client.region_at(address, Source::Registered).ok_or(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)?;
    client.free_host_memory(address)
}

pub fn device_pointer(out: &mut u64, address: u64, flags: u32) -> Outcome {
    let mut client = lock()?;
    let (region, offset) = client.host.find(address).filter(|_| flags == 0).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    *out = region.device_address + offset;
    let session = region.context.session;
    client.reach_address(session, address)
}

pub fn flags(out: &mut u32, address: u64) -> Outcome {
    let client = lock()?;
    let (region, _) =
        client.host.find(address).filter(|(region, _)| !region.is_managed()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    *out = region.flags | CU_MEMHOSTALLOC_DEVICEMAP;
    Ok(())
}
