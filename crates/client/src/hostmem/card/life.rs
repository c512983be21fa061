//! Chooses the allocations that get card mirrors, and opens and closes those mirrors.

use std::ops::Range;
use std::sync::LazyLock;

use outboard_abi::cuda::*;
use outboard_protocol::calls::polling::SMALL_BYTES;
use outboard_protocol::calls::{self, BLOCK_LEN, CardMessage, MirrorMemory};

use crate::errors::{Outcome, warn_once};
use crate::hostmem::card::mirror::CardMirror;
use crate::hostmem::card::pager;
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::regions::{GpuAccess, Region, RegionSource};
use crate::hostmem::table::{Memory, SessionMirrors};
use crate::stats::WaitCost;
use crate::sys::os;
use crate::sys::pages::Backing;
use crate::sys::paging::{PAGING, Paging};
use crate::sys::write_watch::{self, WriteWatch};
use crate::transport::session::Session;

/// Pinned memory of less than this is mirrored in the server's host memory. Comparing it takes under half a
/// millisecond, and keeps the order of all its stores.
const MIN_PINNED_BYTES: u64 = 4 << 20;

/// Pinned memory of up to this size is mostly a buffer for copies. As private memory it can have huge pages, which make
/// up for the search of each upload for pointers. Larger memory would take too long to watch that way.
const MAX_BUFFER_BYTES: u64 = 128 << 20;

/// Where the user wants large managed and pinned memory to be on the server.
#[derive(Clone, Copy, PartialEq)]
enum Preference {
    Unstated,
    Card,
    Host,
}

static PREFERENCE: LazyLock<Preference> = LazyLock::new(|| {
    const SETTING: &str = "OUTBOARD_MANAGED_MEMORY";
    match std::env::var(SETTING).unwrap_or_default().trim().to_lowercase().as_str() {
        "" => Preference::Unstated,
        "card" => Preference::Card,
        "host" => Preference::Host,
        other => {
            warn_once(format_args!("{SETTING}={other:?} is ignored; set it to card or host"));
            Preference::Unstated
        }
    }
});

/// Whether a new allocation should get a card mirror.
///
/// Small managed allocations are where flags and counters live, which work best in host memory.
pub fn suits(session: &Session, source: RegionSource, len_bytes: u64) -> bool {
    let is_suited = match source {
        // Unless it is paged, all that a kernel changes is copied back at each wait. That takes far longer than a kernel
        // needs to reach shared pages over the bus.
        RegionSource::Managed if session.shares_pages() && *PREFERENCE != Preference::Card => {
            len_bytes > SMALL_BYTES as u64 && paging_for(source).is_some()
        }
        RegionSource::Managed | RegionSource::Variables(_) => len_bytes > SMALL_BYTES as u64,
        RegionSource::Allocated => len_bytes >= MIN_PINNED_BYTES && !session.shares_pages(),
        RegionSource::Registered | RegionSource::Mapping => false,
    };
    // Any of the session's GPUs may be given the address.
    let mut devices = session.welcome.devices.iter().enumerate();
    is_suited
        && *PREFERENCE != Preference::Host
        && devices.all(|(own, device)| device.peers.iter().enumerate().all(|(other, is_peer)| *is_peer || other == own))
}

/// Returns the means to page a new allocation, if it is to be paged.
///
/// A debugger could not read a page that is away, since it stops the pager along with the program.
pub fn paging_for(source: RegionSource) -> Option<&'static Paging> {
    if source.is_managed() && !os::is_traced() { PAGING.as_ref() } else { None }
}

/// Returns how to back an allocation that will be paged, or not.
pub fn backing_for(source: RegionSource, is_paged: bool, len_bytes: u64) -> Backing {
    let is_buffer = source == RegionSource::Allocated && len_bytes <= MAX_BUFFER_BYTES;
    if is_paged || (is_buffer && write_watch::can_protect()) {
        Backing::Private
    } else {
        write_watch::watchable_backing()
    }
}

/// Has the worker open a region's card mirror, and starts to track the program's stores to it.
pub fn open(lock: &mut impl HasHostMemory, region: Region) -> Outcome {
    let context = region.context;
    let mirrors = lock.host().of(context.session).mirrors;
    let paging = PAGING.as_ref().filter(|_| region.is_paged);
    if let Some(paging) = paging {
        pager::serve(paging, mirrors)?;
        region.pages.set_huge(true);
    }
    let range = blocks_of(&region.range());
    let mut mirror = CardMirror::new(region.pages.clone(), range.clone(), paging);
    let watch = if paging.is_none() { WriteWatch::new(&region.pages) } else { None };
    let mut ask_worker = |memory| {
        let request = calls::OpenCardMirror {
            range: range.clone(),
            device: context.device.index,
            memory,
            is_held: paging.is_none(),
        };
        // The lock stays held during the wait, so that no other thread finds the region half made.
        let reply = lock.queue().send(context.target().replying(), request)?.reply(WaitCost::RoundTrip)?;
        let seed = reply.into_answer::<calls::OpenCardMirror>()?;
        mirrors.table.lock().log.set_key(&seed);
        Outcome::Ok(())
    };
    if let RegionSource::Variables(_) = region.source {
        mirror.is_new = false;
        mirror.start_paging().or(Err(CUDA_ERROR_OUT_OF_MEMORY))?;
        // The variable's contents come before the reply.
        mirrors.table.lock().insert(range.start, Memory::Card(mirror), watch);
        ask_worker(MirrorMemory::Variable).inspect_err(|_| _ = mirrors.table.lock().remove(range.start))?;
    } else {
        // Blocks of an earlier mirror at these addresses may come before the reply.
        ask_worker(MirrorMemory::Chunks { max_bytes: context.device.max_chunk_bytes() })?;
        mirrors.table.lock().insert(range.start, Memory::Card(mirror), watch);
    }
    let own = lock.host().of(context.session);
    own.mirror_count += 1;
    own.card_mirror_count += 1;
    lock.host().regions.insert(Region { access: GpuAccess::OnCard, ..region });
    Ok(())
}

/// Ends the card mirror at an address. No work may be using it.
pub fn close(mirrors: SessionMirrors, region: &Region) -> Outcome {
    // The pager must not ask for a block after the worker has been told.
    let _scratch = region.is_paged.then(|| PAGING.as_ref().map(|paging| paging.scratch.lock()));
    mirrors.table.lock().remove(region.address);
    mirrors.session.send_card_message(&CardMessage::Close(region.address), &[])
}

/// Returns the whole blocks that hold a range.
pub fn blocks_of(range: &Range<u64>) -> Range<u64> {
    range.start / BLOCK_LEN * BLOCK_LEN..range.end.next_multiple_of(BLOCK_LEN)
}
