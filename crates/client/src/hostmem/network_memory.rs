//! The pinned memory through which NCCL's kernels and its network thread work together, where the worker is remote.
//!
//! Such memory holds counters, and the buffers of a connection. The plugin is told of those buffers before any kernel
//! is. They get no mirror, so their bytes go only from server to server. The rest is mirrored with its counters last.
//!
//! For small messages, NCCL's thread polls flags inside a buffer before it sends that. It tells the plugin nothing of
//! this. So a buffer's pages are discarded here, and it gets a mirror once the page tables show that it has been read.

use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, PeerRole, PinnedPages};

use crate::errors::{Outcome, require};
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::regions::{GpuAccess, Region};
use crate::hostmem::table::Memory;
use crate::stats::WaitCost;
use crate::sys::pages::ShadowedPages;
use crate::threads::SENDER_THREAD;
use crate::transport::session::Session;

/// How often the page tables are asked. Only the first small message of a connection waits for that.
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Notes that the plugin will send a part of some pinned memory, or receive there, through a session's worker.
pub fn register<L: HasHostMemory>(lock: &mut L, session: &Session, buffer: Range<u64>, role: PeerRole) -> Outcome {
    let (region, _) = lock.host().regions.find(buffer.start).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let region = region.clone();
    require(region.context.session.number == session.number && buffer.end <= region.range().end)?;
    if region.access == GpuAccess::Shared {
        return Ok(());
    }
    let buffers = lock.host().network_memory.get_mut(&region.address).ok_or(CUDA_ERROR_NOT_SUPPORTED)?;
    let page_bytes = rustix::param::page_size() as u64;
    let pages = buffer.start.next_multiple_of(page_bytes)..buffer.end / page_bytes * page_bytes;
    let is_known = buffers.all.iter().any(|known| known.start < pages.end && pages.start < known.end);
    // A buffer that is mirrored already works too, but its bytes also come here.
    if pages.is_empty() || is_known || region.access != GpuAccess::None {
        return Ok(());
    }
    region.pages.discard(&pages)?;
    buffers.all.push(pages.clone());
    if role == PeerRole::Sender {
        buffers.unread.push(pages);
    }
    Ok(())
}

/// Lets the GPU reach a region, and mirrors all of it but its buffers.
pub fn expose<L: HasHostMemory>(lock: &mut L, region: Region) -> Outcome {
    let words = region.device_words();
    let pin = calls::Pin { address: words.start, len_bytes: words.end - words.start, pages: PinnedPages::Private };
    // The lock stays held during the waits, so that no other thread finds the region half made.
    lock.queue().send(region.context.target().replying(), pin)?.reply(WaitCost::RoundTrip)?.result?;
    lock.host().of(region.context.session).mirror_count += 1;
    lock.host().regions.insert(Region { access: GpuAccess::Mirrored, ..region.clone() });

    let mut buffers = lock.host().network_memory.get(&region.address).map(|it| it.all.clone()).unwrap_or_default();
    buffers.sort_by_key(|buffer| buffer.start);
    let mut start = words.start;
    for buffer in buffers.into_iter().chain(std::iter::once(words.end..words.end)) {
        if start < buffer.start {
            mirror_part(lock, &region, start..buffer.start)?;
        }
        start = buffer.end;
    }
    look_later::<L>(region.address, region.buffer_id);
    Ok(())
}

fn mirror_part(lock: &mut impl HasHostMemory, region: &Region, part: Range<u64>) -> Outcome {
    let memory = ShadowedPages::new(region.pages.clone(), part.clone()).with_counters_last();
    // What the part holds on the server comes before the reply.
    lock.host().of(region.context.session).mirrors.table.lock().insert(part.start, Memory::Host(memory), None);
    let request = calls::MirrorPart { pinned: region.address, part };
    lock.queue().send(region.context.target().replying(), request)?.reply(WaitCost::RoundTrip)?.result
}

fn look_later<L: HasHostMemory>(address: u64, buffer_id: u64) {
    SENDER_THREAD.post_later(LOOK_EVERY, move || _ = mirror_read_buffers::<L>(address, buffer_id));
}

/// Mirrors those of a region's buffers that the program has read, and looks again later while there are others.
fn mirror_read_buffers<L: HasHostMemory>(address: u64, buffer_id: u64) -> Outcome {
    let lock = &mut L::acquire()?;
    let region = lock.host().regions.at(address).filter(|region| region.buffer_id == buffer_id).cloned();
    let (Some(region), Some(buffers)) = (region, lock.host().network_memory.get_mut(&address)) else { return Ok(()) };
    let read = Vec::from_iter(buffers.unread.extract_if(.., |buffer| region.pages.is_populated_in(buffer)));
    if !buffers.unread.is_empty() {
        look_later::<L>(address, buffer_id);
    }
    for buffer in read {
        log::debug!("NCCL has read its buffer of {} bytes at {:#x}", buffer.end - buffer.start, buffer.start);
        // NCCL would wait for ever, so a server that has no room for the mirror fails the context.
        mirror_part(lock, &region, buffer).inspect_err(|error| region.context.failure.store(*error, Release))?;
    }
    Ok(())
}
