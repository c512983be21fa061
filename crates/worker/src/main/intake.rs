//! Turns frames into calls.
//!
//! A call's payload may come ahead of the call in pieces, each of which is plain, compressed, or named by its hash. If
//! the cache lacks a named piece, the call waits in admission's backlog until the client has supplied the bytes.

use std::collections::VecDeque;
use std::ops::Range;

use outboard_link::Frame;
use outboard_protocol::calls::frame::{self, MAX_PAYLOAD_BYTES, PIECE_BYTES};
use outboard_protocol::calls::{
    ClientMessage, Malformed, Mode, Notice, Payload, Piece, Request, Route, Ticket, compression,
};

use super::piece_cache::TenantCache;
use crate::admission::Admission;
use crate::card_mirrors::CardMirrors;
use crate::connection::{Call, ClientLink};
use crate::driver::StagingSlot;
use crate::hostmem::HostMemory;
use crate::objects::Contexts;

/// The bytes of a frame that follow its message.
struct FrameBody<'a> {
    frame: &'a Frame<'a>,
    offset: usize,
}

impl FrameBody<'_> {
    fn len_bytes(&self) -> usize {
        self.frame.len_bytes() - self.offset
    }

    fn read_into(&self, out: &mut [u8]) {
        self.frame.read(self.offset, out);
    }
}

/// A piece that the cache lacked.
struct MissingPiece {
    call: Ticket,
    /// Where the piece belongs in the call's payload.
    range: Range<usize>,
}

/// The state of decoding between two frames.
pub struct Intake {
    cache: Option<TenantCache>,
    /// How many calls have been read.
    pub call_count: u64,
    /// The pieces of the next call's payload so far.
    payload: Vec<u8>,
    /// A frame's message, or a compressed piece, copied out of the memory that the client can still write.
    scratch: Vec<u8>,
    /// The pieces that the client still has to supply, oldest first.
    missing: VecDeque<MissingPiece>,
    /// Whether the last call has asked to time the next.
    is_next_timed: bool,
}

impl Intake {
    /// Starts before the session's first frame.
    pub fn new(cache: Option<TenantCache>) -> Intake {
        Intake {
            cache,
            call_count: 0,
            payload: Vec::new(),
            scratch: Vec::new(),
            missing: VecDeque::new(),
            is_next_timed: false,
        }
    }

    /// Whether all pieces of a call's payload, and of the calls before it, have arrived.
    pub fn has_whole_payload(&self, call: Ticket) -> bool {
        self.missing.front().is_none_or(|oldest| oldest.call > call)
    }

    /// Whether no call has been announced, or is waiting for the rest of its payload.
    pub fn is_between_calls(&self) -> bool {
        self.payload.is_empty() && self.missing.is_empty() && !self.is_next_timed
    }

    /// Returns a sample of each piece in the tenant's cache, if there is a cache.
    pub fn cache_samples(&self) -> Option<Vec<u32>> {
        Some(self.cache.as_ref()?.pieces().samples())
    }

    /// Waits until all pieces that are to be kept are in the cache.
    pub fn flush_cache(&mut self) {
        if let Some(cache) = &mut self.cache {
            cache.flush();
        }
    }

    /// Takes one frame. Returns its call, or `None` if the frame is no call.
    pub fn take(
        &mut self,
        frame: &Frame<'_>,
        admission: &mut Admission,
        host_memory: &mut HostMemory,
        card_mirrors: &mut CardMirrors,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) -> Result<Option<Box<Call>>, Malformed> {
        let read = |offset, out: &mut [u8]| frame.read(offset, out);
        let body = FrameBody { frame, offset: frame::read_message(frame.len_bytes(), read, &mut self.scratch)? };
        let (route, request) = match ClientMessage::decode(&self.scratch)? {
            ClientMessage::Call { route, request } => (route, request),
            ClientMessage::Piece(piece) => {
                self.take_piece(piece, &body, admission, client)?;
                return Ok(None);
            }
            ClientMessage::Card(message) => {
                card_mirrors.receive(message, body.len_bytes(), |out| body.read_into(out))?;
                // The message may be about to give the client blocks.
                client.gate.has_holder = true;
                return Ok(None);
            }
        };
        let properties = request.properties();
        let mut staged_payload = None;
        if properties.payload == Payload::Rows && self.payload.is_empty() {
            staged_payload = receive_into_staging(&body, &route, host_memory, contexts);
        }
        if staged_payload.is_none() {
            let range = self.extend_payload(body.len_bytes())?;
            body.read_into(&mut self.payload[range]);
        }
        self.call_count += 1;
        let ticket = Ticket(self.call_count);
        let is_timed = self.is_next_timed && route.mode == Mode::Run && request.can_be_timed();
        self.is_next_timed = matches!(request, Request::TimeNextCall(_));
        Ok(Some(Box::new(Call {
            ticket,
            route,
            request,
            properties,
            payload: std::mem::take(&mut self.payload),
            staged_payload,
            is_timed,
        })))
    }

    /// Makes room for one more piece of the next call's payload, and returns where that room is.
    fn extend_payload(&mut self, len_bytes: usize) -> Result<Range<usize>, Malformed> {
        let range = self.payload.len()..self.payload.len() + len_bytes;
        if len_bytes > PIECE_BYTES || range.end > MAX_PAYLOAD_BYTES {
            return Err(Malformed("a call is longer than the limit of 2 GiB"));
        }
        self.payload.resize(range.end, 0);
        Ok(range)
    }

    fn take_piece(
        &mut self,
        piece: Piece,
        body: &FrameBody<'_>,
        admission: &mut Admission,
        client: &mut ClientLink,
    ) -> Result<(), Malformed> {
        let to_keep = match piece {
            Piece::Plain { keep_in_cache } => {
                let range = self.extend_payload(body.len_bytes())?;
                let bytes = &mut self.payload[range];
                body.read_into(bytes);
                keep_in_cache.then_some(bytes)
            }
            Piece::Compressed { len_bytes, keep_in_cache } => {
                let range = self.extend_payload(len_bytes as usize)?;
                let bytes = &mut self.payload[range];
                self.scratch.resize(body.len_bytes(), 0);
                body.read_into(&mut self.scratch);
                compression::decompress(&self.scratch, bytes)?;
                keep_in_cache.then_some(bytes)
            }
            Piece::FromCache { len_bytes, hash } => {
                let range = self.extend_payload(len_bytes as usize)?;
                let found = match &self.cache {
                    Some(cache) => cache.pieces().get(&hash, &mut self.payload[range.clone()]),
                    None => false,
                };
                if !found {
                    self.missing.push_back(MissingPiece { call: Ticket(self.call_count + 1), range });
                }
                client.send(&Notice::CacheLookup { found }, &[]);
                None
            }
            Piece::AfterCacheMiss => {
                let missing = self.missing.pop_front().ok_or(Malformed("a piece that nobody asked for"))?;
                let bytes =
                    admission.payload_in_backlog(missing.call).and_then(|payload| payload.get_mut(missing.range));
                let bytes = bytes.filter(|bytes| bytes.len() == body.len_bytes());
                let bytes = bytes.ok_or(Malformed("a piece does not fit its call"))?;
                body.read_into(bytes);
                Some(bytes)
            }
        };
        if let (Some(bytes), Some(cache)) = (to_keep, &mut self.cache) {
            cache.keep(bytes);
        }
        Ok(())
    }
}

/// Reads the rows of an upload straight into pinned memory, which saves a copy. Returns `None` if there is no slot.
fn receive_into_staging(
    body: &FrameBody<'_>,
    route: &Route,
    host_memory: &mut HostMemory,
    contexts: &mut Contexts,
) -> Option<StagingSlot> {
    if route.mode == Mode::DryRun || host_memory.is_staging_over_limit() {
        return None;
    }
    let context = route.context?;
    let mut slot = host_memory.take_slot(context, body.len_bytes(), contexts).ok()?;
    body.read_into(host_memory.staging.pool_mut(context).ok()?.bytes_mut(&mut slot));
    Some(slot)
}
