//! Lets the GPU reach host memory, once a kernel may have been told of it.

use std::os::fd::AsFd;
use std::sync::LazyLock;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, PinnedPages};

use crate::errors::{Outcome, refuse, warn_once};
use crate::hostmem::card::life;
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::network_memory;
use crate::hostmem::regions::{self, GpuAccess, Region};
use crate::ordering::host_writes::ANY_ADDRESS;
use crate::stats::WaitCost;
use crate::transport::inbox::FenceAction;
use crate::transport::session::Session;

/// The environment variable with which the user has all host memory exposed from the start.
const SETTING: &str = "OUTBOARD_HOST_MEMORY";

/// Whether the user wants all host memory exposed from the start.
pub fn is_wanted_for_all() -> bool {
    static IS_WANTED: LazyLock<bool> = LazyLock::new(|| std::env::var(SETTING).is_ok_and(|value| value == "all"));
    *IS_WANTED
}

/// Tells the user what may have caused an illegal address.
pub fn explain_fault() {
    if regions::any_is_unexposed() {
        warn_once(format_args!(
            "a kernel used an address that the GPU cannot reach; if that was registered host memory, give the kernel \
             the pointer from cudaHostGetDevicePointer; if it was pinned memory whose pointer is stored unaligned \
             or encoded, set {SETTING}=all"
        ));
    }
}

/// If an address is in host memory of this session, lets the GPU reach that memory from now on.
pub fn expose(lock: &mut impl HasHostMemory, session: &Session, address: u64) -> Outcome {
    expose_at_device_address(lock, session, address).map(drop)
}

/// Does the work of [`expose`]. Returns the address of the mirror, if one has been started.
fn expose_at_device_address(lock: &mut impl HasHostMemory, session: &Session, address: u64) -> Outcome<Option<u64>> {
    let Some((region, _)) = lock.host().regions.find(address) else { return Ok(None) };
    let may_be_flag = region.access == GpuAccess::Shared && region.len_bytes <= calls::Unshare::MAX_BYTES;
    if !(region.access == GpuAccess::None || may_be_flag) || region.context.session.number != session.number {
        return Ok(None);
    }
    let start = region.address;
    if may_be_flag && lock.host().of(session).card_mirror_count == 0 {
        return Ok(None);
    }
    let region = lock.host().regions.at(start).ok_or(CUDA_ERROR_INVALID_VALUE)?.clone();
    if may_be_flag { unshare(lock, region).map(|()| None) } else { start_mirror(lock, region).map(Some) }
}

/// Makes a mirror of a tiny region that is shared with the worker.
///
/// The region may hold a flag for data in a card mirror. In shared pages, that flag would be seen before its data.
fn unshare(lock: &mut impl HasHostMemory, region: Region) -> Outcome {
    let session = region.context.session;
    let address = region.address;
    let file = session.shared_file.as_ref().ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let len_bytes = region.len_bytes.next_multiple_of(8) as usize;
    let bytes = region.pages.unshare_first_page(file.as_fd(), address - session.addresses.host.start, len_bytes)?;
    let target = region.context.target();
    lock.host().add_mirrored(region, &bytes);
    lock.queue().send_call(target, &calls::Unshare { address }.into(), &bytes, FenceAction::None).map(drop)
}

/// Has the worker mirror a region at its device address. Returns the address of the mirror.
fn start_mirror(lock: &mut impl HasHostMemory, region: Region) -> Outcome<u64> {
    let session = region.context.session;
    log::debug!("keeping {} bytes of host memory at {:#x} in step", region.len_bytes, region.address);
    let words = region.device_words();
    let range = region.range();
    if region.belongs_on_card() {
        life::open(lock, region)?;
    } else if lock.host().network_memory.contains_key(&region.address) {
        network_memory::expose(lock, region)?;
    } else {
        let request =
            calls::Pin { address: words.start, len_bytes: words.end - words.start, pages: PinnedPages::Mirrored };
        // A server that has no room must refuse this call, and not the context's later work. The lock stays held during
        // the wait, so that no other thread finds the region half made.
        lock.queue().send(region.context.target().replying(), request)?.reply(WaitCost::RoundTrip)?.result?;
        lock.host().add_mirrored(region, &[]);
    }

    let writers = lock.queue().host_writes.find_writers(&range);
    let downloads = Vec::from_iter(writers.filter(|(_, written)| *written != ANY_ADDRESS).map(|(fence, _)| *fence));
    lock.host().of(session).downloads.extend(downloads);
    Ok(words.start)
}

/// As [`expose`], for a word that kernels get as it is, and that may be no pointer at all. Returns the address of the
/// mirror, if one has been started.
pub fn expose_to_kernels(lock: &mut impl HasHostMemory, session: &Session, word: u64) -> Outcome<Option<u64>> {
    let Some((region, _)) = lock.host().regions.find(word) else { return Ok(None) };
    let is_own = region.context.session.number == session.number;
    if is_own && region.has_alias() && region.range().contains(&word) {
        let region = region.clone();
        return expose_without_alias(lock, region);
    }
    expose_at_device_address(lock, session, word)
}

/// Tries to mirror registered memory at its host address. If that cannot be, a kernel that uses the address will fault.
fn expose_without_alias(lock: &mut impl HasHostMemory, region: Region) -> Outcome<Option<u64>> {
    if lock.host().regions.has_unaliased_mirror_near(&region.range()) {
        // The kernel would not fault. It would find the neighbour's page, which lacks this region's bytes.
        return refuse(
            "giving kernels the host pointers of two registered ranges in one page \
             (use the pointers from cudaHostGetDevicePointer, or align the ranges to pages)",
        );
    }
    if region.access != GpuAccess::None || region.is_address_taken {
        return Ok(None);
    }
    let moved = Region { device_address: region.address, ..region.clone() };
    let Ok(address) = start_mirror(lock, moved) else {
        lock.host().regions.insert(Region { is_address_taken: true, ..region });
        return Ok(None);
    };
    lock.host().free_alias(&region);
    Ok(Some(address))
}

/// Lets the GPU reach the host memory whose addresses are among a kernel's parameters.
///
/// Returns whether the kernel gets pinned or registered memory, in which it could wait for the program.
pub fn expose_params(lock: &mut impl HasHostMemory, session: &Session, params: &[u8]) -> Outcome<bool> {
    let mut has_host_memory = false;
    let mut words = lock.host().regions.filter_for_params().search(params);
    // If a kernel gets both addresses of registered memory, the alias is the one that it will use.
    words.sort_by_key(|word| !session.addresses.host.contains(word));
    for word in words {
        expose_to_kernels(lock, session, word)?;
        let found = lock.host().regions.find(word);
        has_host_memory |= found.is_some_and(|(region, _)| region.access != GpuAccess::None && !region.is_managed());
    }
    Ok(has_host_memory)
}
