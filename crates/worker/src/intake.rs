//! Turns frames into calls. A call's bulk may come in pieces, each of them plain, compressed, or named by its hash.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

use outboard_cache::PieceCache;
use outboard_link::Frame;
use outboard_protocol::calls::frame::{self, MAX_PAYLOAD_BYTES, PIECE_BYTES};
use outboard_protocol::calls::{ClientMessage, Malformed, Mode, Notice, Payload, Piece, Ticket, compression};

use crate::id::Id;
use crate::worker::{Call, Worker};

/// Pieces that may wait for the disk before the dispatcher does.
const KEEPER_PIECES: usize = 128;

/// The tenant's cache, and the thread that writes to it.
pub struct Cache {
    pub pieces: Arc<PieceCache>,
    keeper: Option<(SyncSender<Vec<u8>>, JoinHandle<()>)>,
}

impl Cache {
    pub fn new(file: File, capacity_bytes: u64) -> Cache {
        Cache { pieces: Arc::new(PieceCache::new(file, capacity_bytes)), keeper: None }
    }

    fn keep(&mut self, piece: &[u8]) {
        if self.keeper.is_none() {
            let ((sender, queue), pieces) = (mpsc::sync_channel::<Vec<u8>>(KEEPER_PIECES), self.pieces.clone());
            let thread = std::thread::Builder::new()
                .name("cache".into())
                .spawn(move || queue.iter().for_each(|piece| pieces.put(&piece)));
            self.keeper = thread.ok().map(|thread| (sender, thread));
        }
        self.keeper.as_ref().map(|(sender, _)| sender.send(piece.to_vec()));
    }

    /// Waits until all is written.
    pub fn flush(&mut self) {
        self.keeper.take().map(|(_, thread)| thread).map(JoinHandle::join);
    }
}

#[derive(Default)]
pub struct Intake {
    tickets: u64,
    bulk: Vec<u8>,
    scratch: Vec<u8>,
    /// Pieces that the cache lacked, oldest first: the call, and where in its bulk.
    missing: VecDeque<(Ticket, Range<usize>)>,
}

impl Intake {
    /// Whether a call is still waiting for pieces.
    pub fn lacks(&self, call: &Call) -> bool {
        self.missing.front().is_some_and(|(ticket, _)| *ticket <= call.ticket)
    }

    fn extend(&mut self, len_bytes: usize) -> Result<Range<usize>, Malformed> {
        let range = self.bulk.len()..self.bulk.len() + len_bytes;
        if len_bytes > PIECE_BYTES || range.end > MAX_PAYLOAD_BYTES {
            return Err(Malformed("a call is longer than the limit of 2 GiB"));
        }
        self.bulk.resize(range.end, 0);
        Ok(range)
    }

    /// `held` are the calls that have not been admitted, among which a supplied piece finds its own.
    pub fn take(
        &mut self,
        frame: &Frame<'_>,
        worker: &mut Worker,
        held: &mut VecDeque<Call>,
    ) -> Result<Option<Call>, Malformed> {
        let read = |offset, out: &mut [u8]| frame.read(offset, out);
        let bulk_at = frame::read_message(frame.len_bytes(), read, &mut self.scratch)?;
        let bulk_bytes = frame.len_bytes() - bulk_at;
        let piece = match ClientMessage::decode(&self.scratch)? {
            ClientMessage::Piece(piece) => piece,
            ClientMessage::Call { route, request } => {
                let properties = request.properties();
                let (context, stream) = (Id::of_optional(route.context), Id::of_optional(route.stream));
                let direct = properties.payload == Payload::Rows
                    && self.bulk.is_empty()
                    && route.mode != Mode::DryRun
                    && !worker.limits.is_tight();
                let mut staged = direct.then(|| worker.stage(context, bulk_bytes).ok()).flatten();
                match &mut staged {
                    Some(slot) => frame.read(bulk_at, slot.bytes_mut()),
                    None => self.extend(bulk_bytes).map(|range| frame.read(bulk_at, &mut self.bulk[range]))?,
                }
                self.tickets += 1;
                let (ticket, bulk) = (Ticket(self.tickets), std::mem::take(&mut self.bulk));
                return Ok(Some(Call { ticket, route, context, stream, request, properties, bulk, staged }));
            }
        };
        let kept = match piece {
            Piece::Plain { keep_in_cache: keep } => {
                let range = self.extend(bulk_bytes)?;
                frame.read(bulk_at, &mut self.bulk[range.clone()]);
                keep.then(|| &self.bulk[range])
            }
            Piece::Compressed { len_bytes, keep_in_cache: keep } => {
                let range = self.extend(len_bytes as usize)?;
                self.scratch.resize(bulk_bytes, 0);
                frame.read(bulk_at, &mut self.scratch);
                compression::decompress(&self.scratch, &mut self.bulk[range.clone()])?;
                keep.then(|| &self.bulk[range])
            }
            Piece::FromCache { len_bytes, hash } => {
                let range = self.extend(len_bytes as usize)?;
                let found =
                    worker.cache.as_ref().is_some_and(|cache| cache.pieces.get(&hash, &mut self.bulk[range.clone()]));
                self.missing.extend((!found).then_some((Ticket(self.tickets + 1), range)));
                worker.outbox.send(&Notice::CacheLookup { found }, &[]);
                None
            }
            Piece::AfterCacheMiss => {
                let (ticket, range) = self.missing.pop_front().ok_or(Malformed("a piece that nobody asked for"))?;
                let call =
                    held.binary_search_by_key(&ticket, |call| call.ticket).ok().and_then(|index| held.get_mut(index));
                let place = call.and_then(|call| call.bulk.get_mut(range)).filter(|place| place.len() == bulk_bytes);
                let place = place.ok_or(Malformed("a piece does not fit its call"))?;
                frame.read(bulk_at, place);
                Some(&*place)
            }
        };
        if let (Some(piece), Some(cache)) = (kept, &mut worker.cache) {
            cache.keep(piece);
        }
        Ok(None)
    }
}
