//! Sends notices to the client.

use std::collections::VecDeque;
use std::time::Duration;

use outboard_link::Writer;
use outboard_protocol::calls::Notice;
use outboard_protocol::calls::compression::Compressor;
use outboard_protocol::calls::frame::{self, PIECE_BYTES};

/// A client that reads nothing for this long may be stopped, and must not keep the dispatcher from giving up the GPU.
const PATIENCE: Duration = Duration::from_millis(250);

pub struct Outbox {
    writer: Writer,
    scratch: Vec<u8>,
    squeezer: Compressor,
    over_network: bool,
    /// Frames that found no room in the link. No new work starts while there are any, which bounds them.
    backlog: VecDeque<Vec<u8>>,
}

impl Outbox {
    pub fn new(writer: Writer, over_network: bool) -> Outbox {
        Outbox { writer, scratch: Vec::new(), squeezer: Compressor::default(), over_network, backlog: VecDeque::new() }
    }

    fn send_frame(&mut self, notice: &Notice, bulk: &[u8]) {
        // No notice is too long: lists of tickets are cut to fit.
        let _ = frame::begin(notice, &mut self.scratch);
        let parts = [&self.scratch, bulk];
        let send = || match self.writer.wait_for_room(parts[0].len() + bulk.len(), PATIENCE) {
            true => self.writer.send(&parts).map(|()| true),
            false => Ok(false),
        };
        if !self.backlog.is_empty() || matches!(self.squeezer.time_sending(bulk.len(), send), Ok(false)) {
            self.backlog.push_back(parts.concat());
        }
    }

    pub fn is_backed_up(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Sends as much of the backlog as there is room for. Returns whether any went.
    pub fn flush(&mut self) -> bool {
        let before = self.backlog.len();
        while let Some(frame) =
            self.backlog.pop_front_if(|frame| self.writer.wait_for_room(frame.len(), Duration::ZERO))
        {
            let _ = self.writer.send(&[&frame]);
        }
        self.backlog.len() < before
    }

    /// Waits only for the client to read, and not for long. If the link has ended, the dispatcher learns it from its reader.
    pub fn send(&mut self, notice: &Notice, bulk: &[u8]) {
        let mut pieces = bulk.chunks(PIECE_BYTES).peekable();
        while let Some(piece) = pieces.next() {
            match self.over_network.then(|| self.squeezer.compress(piece)).flatten() {
                Some(packed) => self.send_frame(&Notice::CompressedPiece { len_bytes: piece.len() as u32 }, &packed),
                None if pieces.peek().is_some() => self.send_frame(&Notice::Piece, piece),
                None => return self.send_frame(notice, piece),
            }
        }
        self.send_frame(notice, &[]);
    }
}
