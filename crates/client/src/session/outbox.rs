//! Sends calls. Bulk bytes go in pieces, and across a network each piece takes the cheapest form that it can.

use outboard_base::Set;
use outboard_link::Writer;
use outboard_protocol::calls::compression::Compressor;
use outboard_protocol::calls::frame::{self, PIECE_BYTES};
use outboard_protocol::calls::{OutgoingPiece, Piece};

use crate::prelude::*;

/// A piece that is offered by its hash is held until the worker has found it. This many bytes fill a link of 1 GB/s at
/// 10 ms.
const MAX_OFFERED_BYTES: usize = 10 << 20;
/// Below this, a piece's entry in the cache is worth more than the piece.
pub const MIN_CACHED_BYTES: usize = 4 << 10;

pub struct Outbox {
    session: &'static Session,
    writer: Writer,
    /// The number of the last call.
    pub calls: u64,
    pub sent_bytes: u64,
    /// Of the pieces that the worker's cache probably has. `None` if it has no cache.
    samples: Option<Set<u32>>,
    squeezer: Compressor,
    scratch: Vec<u8>,
}

impl Outbox {
    pub fn new(session: &'static Session, writer: Writer, calls: u64, samples: Option<Vec<u32>>) -> Outbox {
        let (samples, (squeezer, scratch)) = (samples.map(Set::from_iter), Default::default());
        Outbox { session, writer, calls, sent_bytes: 0, samples, squeezer, scratch }
    }

    fn send_frame(&mut self, message: &[u8], bulk: &[u8]) -> Outcome {
        self.sent_bytes += (message.len() + bulk.len()) as u64;
        let sent = self.squeezer.time_sending(bulk.len(), || self.writer.send(&[message, bulk]));
        sent.map_err(|closed| self.session.lose(&closed))
    }

    pub fn send_piece(&mut self, piece: Piece, bulk: &[u8]) -> Outcome {
        let mut message = std::mem::take(&mut self.scratch);
        // No piece has a message that is too long.
        let _ = frame::begin(&OutgoingPiece(piece), &mut message);
        let sent = self.send_frame(&message, bulk);
        self.scratch = message;
        sent
    }

    /// Sends an encoded message and its bulk. With `reusable`, the same bytes are likely to be sent by later runs.
    pub fn send(&mut self, message: &[u8], bulk: &[u8], reusable: bool) -> Outcome {
        if bulk.len() < MIN_CACHED_BYTES {
            return self.send_frame(message, bulk);
        }
        let keep = reusable && self.samples.is_some();
        let mut pieces = bulk.chunks(PIECE_BYTES).peekable();
        while let Some(piece) = pieces.next() {
            let len_bytes = piece.len() as u32;
            // A sample that is new means a piece that is new, which is then not even hashed.
            if keep && self.samples.as_mut().is_some_and(|samples| !samples.insert(outboard_cache::sample(piece))) {
                self.session.hold_offered(piece, MAX_OFFERED_BYTES)?;
                self.send_piece(Piece::FromCache { len_bytes, hash: outboard_cache::hash(piece) }, &[])?;
            } else if let Some(packed) = self.squeezer.compress(piece).filter(|_| self.session.shared_file.is_none()) {
                self.send_piece(Piece::Compressed { len_bytes, keep_in_cache: keep }, &packed)?;
            } else if keep || pieces.peek().is_some() {
                self.send_piece(Piece::Plain { keep_in_cache: keep }, piece)?;
            } else {
                return self.send_frame(message, piece);
            }
        }
        self.send_frame(message, &[])
    }
}
