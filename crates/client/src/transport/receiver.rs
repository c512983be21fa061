//! Acts on a worker's notices.
//!
//! The worker names only tickets and ids. Where bytes go, and which function runs, is looked up in what the client
//! itself has recorded.

use std::ops::Range;
use std::sync::atomic::Ordering::Release;

use outboard_abi::cuda::*;
use outboard_link::{Closed, Frame, Reader};
use outboard_protocol::calls::{
    self, CallbackId, CardBlocks, ContextId, HostNodeRun, Malformed, Notice, PauseReason, PeerEvent, PeerId, Request,
    Tag, Timing, frame,
};

use crate::errors::{self, warn_once};
use crate::stats;
use crate::sys::os;
use crate::transport::inbox::{Awaited, Expected, FenceAction, Inbox, Reply};

/// What the layers above do about the notices that concern them.
///
/// The methods run on whichever thread is receiving. They must not wait, and must not take the client's lock.
pub trait NoticeHandler: Send {
    /// The worker's cache lacks a piece that was offered by its hash, so the piece itself must be sent.
    fn cache_miss(&self, piece: Vec<u8>);
    /// A kernel has used an address that the GPU cannot reach.
    fn illegal_address(&self);
    /// The GPU has changed a mirror.
    fn patch_mirror(&self, address: u64, patch: &[u8]) -> Result<(), Malformed>;
    /// Blocks of a card mirror have come.
    fn card_blocks(&self, description: &CardBlocks, payload: &[u8]) -> Result<(), Malformed>;
    /// The worker has made so many writes to card mirrors.
    fn card_writes_applied(&self, count: u64);
    /// Blocks that have been asked for cannot be read.
    fn card_blocks_lost(&self, error: CUresult);
    /// Kernels have been running for a while, or have stopped.
    fn gpu_activity(&self, is_busy: bool);
    /// A graph has reached a host node.
    fn host_node(&self, callback: CallbackId, run: HostNodeRun);
    /// A user object has lost its last reference.
    fn destructor(&self, callback: CallbackId);
    /// The session has moved to the place that `new_place` describes.
    fn moved(&self, new_place: &[u8]);
    /// Calls that were to be timed are over.
    fn timings(&self, timings: Vec<Timing>);
    /// The session's work has stood still.
    fn pause(&self, reason: PauseReason, span_ns: Range<u64>);
}

/// The receiving end of a session.
pub struct Receiver {
    reader: Reader,
    assembler: Assembler,
}

/// Puts each notice's payload together from its pieces, and acts on the notice.
struct Assembler {
    handler: Box<dyn NoticeHandler>,
    scratch: Vec<u8>,
    /// The pieces so far of the next notice's payload.
    payload: Vec<u8>,
    blocks: Vec<u8>,
}

/// Decodes a frame's notice, and returns it with the offset at which the frame's payload begins.
pub fn read_notice(frame: &Frame<'_>, scratch: &mut Vec<u8>) -> Result<(Notice, usize), Malformed> {
    stats::count_received(frame.len_bytes());
    let payload_at = frame::read_message(frame.len_bytes(), |offset, out| frame.read(offset, out), scratch)?;
    Ok((frame::decode(&mut &scratch[..])?, payload_at))
}

impl Receiver {
    /// Makes the receiver of a session that has been greeted.
    pub fn new(reader: Reader, handler: Box<dyn NoticeHandler>) -> Receiver {
        Receiver {
            reader,
            assembler: Assembler { handler, scratch: Vec::new(), payload: Vec::new(), blocks: Vec::new() },
        }
    }

    /// Acts on all frames that have arrived.
    pub fn drain(&mut self, inbox: &Inbox) {
        // Once a wait has ended with an error, the program may have freed the memory that a download was bound for.
        while inbox.check().is_ok() {
            let closed = match self.reader.try_next() {
                Ok(None) => return,
                Ok(Some(frame)) => match self.assembler.take(inbox, &frame) {
                    Ok(()) => continue,
                    Err(error) => Closed(format!("{error}; use the same release of Outboard at both ends").into()),
                },
                Err(closed) => closed,
            };
            inbox.lose(&closed);
        }
    }
}

impl Assembler {
    fn take(&mut self, inbox: &Inbox, frame: &Frame<'_>) -> Result<(), Malformed> {
        let (notice, payload_at) = read_notice(frame, &mut self.scratch)?;
        let sent_bytes = frame.len_bytes() - payload_at;
        let start = self.payload.len();
        let len_bytes = match notice {
            // A download that came in one frame goes straight to its destination.
            Notice::DownloadedRows { ticket } if start == 0 => {
                return deliver_download(inbox, ticket, sent_bytes, |offset, row| frame.read(payload_at + offset, row));
            }
            // Blocks come in long runs, so their buffer is used again.
            Notice::CardBlocks(description) if start == 0 && sent_bytes > 0 => {
                self.blocks.resize(sent_bytes.max(self.blocks.len()), 0);
                frame.read(payload_at, &mut self.blocks[..sent_bytes]);
                return self.handler.card_blocks(&description, &self.blocks[..sent_bytes]);
            }
            Notice::CompressedPiece { len_bytes } => len_bytes as usize,
            _ => sent_bytes,
        };
        if len_bytes > frame::PIECE_BYTES || start + len_bytes > frame::MAX_PAYLOAD_BYTES {
            return Err(Malformed("an answer is too long"));
        }
        self.payload.resize(start + len_bytes, 0);
        if let Notice::CompressedPiece { .. } = notice {
            self.scratch.resize(sent_bytes, 0);
            frame.read(payload_at, &mut self.scratch);
            return calls::compression::decompress(&self.scratch, &mut self.payload[start..]);
        }
        frame.read(payload_at, &mut self.payload[start..]);
        if let Notice::Piece = notice {
            return Ok(());
        }
        let payload = std::mem::take(&mut self.payload);
        self.act(inbox, notice, payload)
    }

    fn act(&self, inbox: &Inbox, notice: Notice, payload: Vec<u8>) -> Result<(), Malformed> {
        match notice {
            Notice::Piece | Notice::CompressedPiece { .. } => {}
            Notice::DownloadedRows { ticket } => {
                let fill = |offset: usize, row: &mut [u8]| row.copy_from_slice(&payload[offset..][..row.len()]);
                deliver_download(inbox, ticket, payload.len(), fill)?;
            }
            Notice::CacheLookup { found } => {
                if let Some(piece) = inbox.change(take_offered)
                    && !found
                {
                    self.handler.cache_miss(piece);
                }
            }
            Notice::Reply { ticket, result } => {
                let result = if result == CUDA_SUCCESS { Ok(()) } else { Err(result) };
                inbox.change(|expected| store_reply(expected, ticket, Reply { result, answer: payload }));
            }
            Notice::Done { tickets } => inbox.change(|expected| finish_fences(expected, tickets)),
            Notice::ContextFailed { context, result, refused } => self.fail_context(inbox, context, result, refused),
            Notice::Unsupported { tag } => {
                let call = Request::name_of(tag);
                let server = &inbox.server;
                warn_once(format_args!("{call} is not supported by the server at {server}; upgrade Outboard there"));
            }
            Notice::Output(stream) => os::print(&payload, stream),
            Notice::PatchMirror { address } => self.handler.patch_mirror(address, &payload)?,
            Notice::CardBlocks(description) => self.handler.card_blocks(&description, &payload)?,
            Notice::CardWritesApplied { count } => self.handler.card_writes_applied(count),
            Notice::CardBlocksLost { result } => self.handler.card_blocks_lost(result),
            Notice::GpuActivity { is_busy } => self.handler.gpu_activity(is_busy),
            Notice::HostNode { callback, run } => self.handler.host_node(callback, run),
            Notice::Destructor { callback } => self.handler.destructor(callback),
            Notice::Peer(id, event) => inbox.change(|expected| note_peer_event(expected, id, event)),
            Notice::Moved => {
                inbox.change(fail_peers_after_move);
                self.handler.moved(&payload);
            }
            Notice::Timings(timings) => self.handler.timings(timings),
            Notice::Pause { reason, span_ns } => self.handler.pause(reason, span_ns),
        }
        Ok(())
    }

    fn fail_context(&self, inbox: &Inbox, context: ContextId, result: CUresult, refused: Option<Tag>) {
        if let Some(failure) = inbox.expected.lock().failures.get(&context) {
            failure.store(result, Release);
        }
        if let Some(tag) = refused {
            let call = Request::name_of(tag);
            let server = &inbox.server;
            let result = errors::name_of(result);
            warn_once(format_args!(
                "the driver at {server} refused an earlier {call} with {result}, and its context is lost; \
                 set CUDA_LAUNCH_BLOCKING=1 to get the error at the call"
            ));
        } else if result == CUDA_ERROR_ILLEGAL_ADDRESS {
            self.handler.illegal_address();
        }
    }
}

/// Puts a download's rows in place. `fill` writes a row from an offset in the bytes that came.
fn deliver_download(
    inbox: &Inbox,
    ticket: calls::Ticket,
    len_bytes: usize,
    fill: impl Fn(usize, &mut [u8]),
) -> Result<(), Malformed> {
    let rows = match inbox.expected.lock().fences.get(&ticket) {
        Some(FenceAction::Download(rows)) => rows.clone(),
        _ => return Err(Malformed("data for no download")),
    };
    if rows.len_bytes() != len_bytes as u64 {
        return Err(Malformed("a download of the wrong length"));
    }
    rows.write(fill);
    Ok(())
}

fn take_offered(expected: &mut Expected) -> Option<Vec<u8>> {
    let piece = expected.offered.pop_front()?;
    expected.offered_bytes -= piece.len();
    expected.wake(Awaited::RoomToOffer);
    Some(piece)
}

fn store_reply(expected: &mut Expected, ticket: calls::Ticket, reply: Reply) {
    if let Some(slot) = expected.replies.get_mut(&ticket) {
        *slot = Some(reply);
    }
    expected.wake(Awaited::Call(ticket));
}

fn note_peer_event(expected: &mut Expected, id: PeerId, event: PeerEvent) {
    let Some(peer) = expected.peers.get_mut(&id) else { return };
    match event {
        PeerEvent::Connected => peer.is_connected = true,
        PeerEvent::Passed { len_bytes } => {
            peer.lengths.insert(peer.passed_count, len_bytes);
            peer.passed_count += 1;
        }
        PeerEvent::Failed(cause) => peer.failure = Some(outboard_base::text::printable(&cause)),
    }
    expected.wake(Awaited::Peer(id));
}

/// The new worker has none of the old one's ends, nor the messages that they have received.
fn fail_peers_after_move(expected: &mut Expected) {
    for id in Vec::from_iter(expected.peers.keys().copied()) {
        note_peer_event(expected, id, PeerEvent::Failed("the session has moved".into()));
    }
}

fn finish_fences(expected: &mut Expected, tickets: Vec<calls::Ticket>) {
    for ticket in tickets {
        if let Some(FenceAction::Run(job)) = expected.fences.remove(&ticket) {
            job();
        }
        expected.wake(Awaited::Call(ticket));
    }
}
