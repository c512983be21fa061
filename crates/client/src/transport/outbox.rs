//! Writes calls to one worker's link. A payload goes in pieces, and across a network each piece takes the cheapest form
//! that it can.

use outboard_base::Set;
use outboard_protocol::calls::{self, OutgoingCall, OutgoingPiece, Piece, Properties, Request, frame};

use crate::errors::{Outcome, refuse};
use crate::sys::paging;
use crate::transport::inbox::{Awaited, Expected, FenceAction};
use crate::transport::session::{Session, Target, Ticket};

/// A piece that is offered by its hash is held until the worker has found it. This many bytes fill a link of 1 GB/s at
/// 10 ms.
const MAX_OFFERED_BYTES: usize = 10 << 20;

/// The smallest payload that is worth an entry in the server's cache.
pub const MIN_CACHED_BYTES: usize = 4 << 10;

/// The sending end of a session.
pub struct Outbox {
    /// The session.
    pub session: &'static Session,
    /// The number of the last call.
    call_count: u64,
    /// A sample of each piece that the worker's cache probably has. `None` if the worker has no cache.
    cached_samples: Option<Set<u32>>,
    /// The messages of the current call and of the current piece. They are kept so that sending allocates nothing.
    call_message: Vec<u8>,
    piece_message: Vec<u8>,
}

impl Outbox {
    /// Makes the outbox of a session whose greeting took `call_count` calls.
    pub fn new(session: &'static Session, call_count: u64, cached_samples: Option<Vec<u32>>) -> Outbox {
        Outbox {
            session,
            call_count,
            cached_samples: cached_samples.map(Set::from_iter),
            call_message: Vec::new(),
            piece_message: Vec::new(),
        }
    }

    /// Sends a call, and notes in the inbox what to expect of it. `action` matters only if the call is a fence.
    pub fn send_call(
        &mut self,
        target: Target,
        request: &Request,
        properties: &Properties,
        payload: &[u8],
        action: FenceAction,
    ) -> Outcome<Ticket> {
        // A page could not be asked for while a frame is half written.
        let copy = paging::may_be_paged(payload).then(|| payload.to_vec());
        let payload = copy.as_deref().unwrap_or(payload);
        let route = target.route;
        self.session.check()?;
        let encoded = frame::begin(&OutgoingCall { route, request }, &mut self.call_message);
        if encoded.is_err() || payload.len() > frame::MAX_PAYLOAD_BYTES {
            return refuse("a call with more than 1 MiB of arguments or 2 GiB of code");
        }
        self.call_count += 1;
        let number = calls::Ticket(self.call_count);
        if route.wants_reply {
            self.session.inbox.expected.lock().replies.insert(number, None);
        }
        if properties.is_fence() && route.mode != calls::Mode::DryRun {
            self.session.inbox.expected.lock().fences.insert(number, action);
        }
        let message = std::mem::take(&mut self.call_message);
        let sent = self.send_with_payload(&message, payload, target.is_payload_reusable);
        self.call_message = message;
        sent?;
        Ok(Ticket { session: self.session, number })
    }

    /// Sends one piece of a payload.
    pub fn send_piece(&mut self, piece: Piece, bytes: &[u8]) -> Outcome {
        let mut message = std::mem::take(&mut self.piece_message);
        // No piece has a message that is too long.
        let _ = frame::begin(&OutgoingPiece(piece), &mut message);
        let sent = self.session.send_frame(&message, bytes);
        self.piece_message = message;
        sent
    }

    fn send_with_payload(&mut self, message: &[u8], payload: &[u8], is_reusable: bool) -> Outcome {
        if payload.len() < MIN_CACHED_BYTES {
            return self.session.send_frame(message, payload);
        }
        let keep_in_cache = is_reusable && self.cached_samples.is_some();
        let mut pieces = payload.chunks(frame::PIECE_BYTES).peekable();
        while let Some(piece) = pieces.next() {
            let len_bytes = piece.len() as u32;
            // A new sample means a new piece, which is then not even hashed.
            if keep_in_cache && !self.add_sample_of(piece) {
                self.hold_offered(piece)?;
                self.send_piece(Piece::FromCache { len_bytes, hash: outboard_cache::hash(piece) }, &[])?;
            } else if let Some(packed) = self.session.compress(piece) {
                self.send_piece(Piece::Compressed { len_bytes, keep_in_cache }, &packed)?;
            } else if keep_in_cache || pieces.peek().is_some() {
                self.send_piece(Piece::Plain { keep_in_cache }, piece)?;
            } else {
                return self.session.send_frame(message, piece);
            }
        }
        self.session.send_frame(message, &[])
    }

    /// Notes that the worker's cache is about to have a piece. Returns whether the piece's sample is new.
    fn add_sample_of(&mut self, piece: &[u8]) -> bool {
        let Some(samples) = &mut self.cached_samples else { return true };
        samples.insert(outboard_cache::sample(piece))
    }

    /// Keeps a copy of a piece that is about to be offered by its hash, in case the worker lacks it after all.
    fn hold_offered(&self, piece: &[u8]) -> Outcome {
        let has_room = |expected: &mut Expected| (expected.offered_bytes < MAX_OFFERED_BYTES).then_some(());
        self.session.wait(Awaited::RoomToOffer, None, has_room)?;
        let piece = piece.to_vec();
        let mut expected = self.session.inbox.expected.lock();
        expected.offered_bytes += piece.len();
        expected.offered.push_back(piece);
        Ok(())
    }
}
