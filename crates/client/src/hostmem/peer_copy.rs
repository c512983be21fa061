//! Copies between the GPUs of two servers that go straight from one server to the other.
//!
//! Each part goes to a pinned buffer of the source's worker, over a peer connection to one of the target's worker, and
//! from there to the GPU. If any step fails, the caller makes the copy through this process instead.

use std::sync::Arc;

use outboard_base::Map;
use outboard_protocol::calls::{self, ContextId, PeerUse, Side, Transfer};

use crate::errors::{Outcome, warn_once};
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::pinning;
use crate::process::context::Context;
use crate::queue::peers::{PeerEnd, PeerOutcome, cause_of};
use crate::queue::send::HasQueue;
use crate::queue::stream_ref::StreamRef;
use crate::sys::pages::HostPages;
use crate::sys::rows;

/// The size of a buffer. Each part takes three round trips.
const PART_BYTES: u64 = 32 << 20;
/// A smaller copy is quicker through this process, which takes two round trips.
pub const MIN_BYTES: u64 = 256 << 10;

/// The connection from one session's worker to another's.
struct Route {
    sender: PeerEnd,
    receiver: PeerEnd,
}

/// What copies between servers have set up. An entry is `None` while a copy has it, or if making it has failed.
#[derive(Default)]
pub struct PeerCopies {
    buffers: Map<ContextId, Option<Arc<HostPages>>>,
    /// By the numbers of the two sessions.
    routes: Map<[usize; 2], Option<Route>>,
}

/// The client's lock, held, with access to the [`PeerCopies`].
pub trait HasPeerCopies: HasHostMemory {
    /// Returns what has been set up.
    fn peer_copies(&mut self) -> &mut PeerCopies;
}

/// Copies rows, and waits for that. Each side is in the session of its stream. Returns whether the copy has been made.
pub fn run(lock: &mut impl HasPeerCopies, transfer: Transfer, streams: [StreamRef; 2]) -> bool {
    let sessions = streams.map(|stream| stream.session().number);
    let Some(mut route) = take_route(lock, streams) else { return false };
    let buffers = streams.map(|stream| take_buffer(lock, stream.context));
    let copied = match &buffers {
        [Some(from), Some(to)] => Some(route.copy(lock, transfer, streams, [from.range().start, to.range().start])),
        _ => None,
    };
    for (stream, buffer) in streams.into_iter().zip(buffers).filter(|(_, buffer)| buffer.is_some()) {
        lock.peer_copies().buffers.insert(stream.context.id, buffer);
    }
    if let Some(Err(cause)) = &copied {
        log::debug!("a copy from server to server has failed: {cause}");
        route.close(lock);
        lock.peer_copies().routes.remove(&sessions);
    } else {
        lock.peer_copies().routes.insert(sessions, Some(route));
    }
    copied == Some(Ok(()))
}

/// Frees the buffer of a context whose work has finished.
pub fn free(lock: &mut impl HasPeerCopies, context: &'static Context) -> Outcome {
    let Some(Some(buffer)) = lock.peer_copies().buffers.remove(&context.id) else { return Ok(()) };
    pinning::unpin_and_free(lock, context, &buffer)
}

fn take_buffer(lock: &mut impl HasPeerCopies, context: &'static Context) -> Option<Arc<HostPages>> {
    let known = lock.peer_copies().buffers.insert(context.id, None);
    known.unwrap_or_else(|| pinning::allocate_for_worker(lock, context, PART_BYTES).ok())
}

fn take_route(lock: &mut impl HasPeerCopies, streams: [StreamRef; 2]) -> Option<Route> {
    match lock.peer_copies().routes.insert(streams.map(|stream| stream.session().number), None) {
        Some(Some(route)) if route.check().is_ok() => return Some(route),
        Some(Some(ended)) => ended.close(lock),
        Some(None) => return None,
        None => {}
    }
    let warn = |cause: &String| warn_once(format_args!("copies between two GPUs pass through this machine: {cause}"));
    Route::open(lock, streams).inspect_err(warn).ok()
}

impl Route {
    fn open(lock: &mut impl HasQueue, [from, to]: [StreamRef; 2]) -> PeerOutcome<Route> {
        let (receiver, rendezvous) = PeerEnd::listen(lock, to.session(), PeerUse::Copies)?;
        match PeerEnd::connect(lock, from.session(), &rendezvous, PeerUse::Copies) {
            Ok(sender) => Ok(Route { sender, receiver }),
            Err(cause) => {
                receiver.close(lock.queue());
                Err(cause)
            }
        }
    }

    fn check(&self) -> PeerOutcome {
        self.sender.check().and(self.receiver.check())
    }

    fn close(self, lock: &mut impl HasQueue) {
        self.sender.close(lock.queue());
        self.receiver.close(lock.queue());
    }

    /// Copies rows by way of the buffers at two addresses.
    fn copy(
        &mut self,
        lock: &mut impl HasQueue,
        Transfer { from, to, extent }: Transfer,
        [source, target]: [StreamRef; 2],
        [sent, received]: [u64; 2],
    ) -> PeerOutcome {
        for (at, extent) in rows::split_extent(extent, PART_BYTES) {
            let len_bytes = extent.into_iter().product::<u64>();
            copy_on_server(
                lock,
                source,
                Transfer { from: rows::shift(from, at), to: Side::packed(sent, extent), extent },
            )?;
            let receiving = self.receiver.pass(lock.queue(), received..received + len_bytes)?;
            let sending = self.sender.pass(lock.queue(), sent..sent + len_bytes)?;
            lock.unlocked(|| sending.wait().and_then(|_| receiving.wait()))?;
            copy_on_server(
                lock,
                target,
                Transfer { from: Side::packed(received, extent), to: rows::shift(to, at), extent },
            )?;
            // A move loses what a buffer holds. The client has heard of one by the time that a later copy is done.
            self.check()?;
        }
        Ok(())
    }
}

/// Copies between a GPU and its worker's buffer, and waits for that.
fn copy_on_server(lock: &mut impl HasQueue, stream: StreamRef, transfer: Transfer) -> PeerOutcome {
    let mut copy = || {
        let call = lock.queue().send(stream.target().replying(), calls::CopyMemory { transfer })?;
        let fence = lock.queue().fence(stream.id)?;
        lock.reply_to(call)?.result?;
        lock.wait_for(fence.as_slice())?;
        stream.context.check()
    };
    copy().map_err(cause_of(stream.session()))
}
