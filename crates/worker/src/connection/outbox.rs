//! Cuts notices into frames, and sends them without ever waiting long for the client.

use std::collections::VecDeque;
use std::time::Duration;

use outboard_link::Writer;
use outboard_protocol::calls::Notice;
use outboard_protocol::calls::compression::Compressor;
use outboard_protocol::calls::frame::{self, PIECE_BYTES};

/// How long a frame waits for room. A client that reads nothing for this long may be stopped, and must not keep the
/// dispatcher from giving up the GPU.
const SEND_TIMEOUT: Duration = Duration::from_millis(250);

/// Where the client runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientLocation {
    /// On this host, so that the link is shared memory.
    ThisHost,
    /// Across a network, where compressing may pay.
    Remote,
}

/// The sending half of the link to the client.
pub struct Outbox {
    writer: Writer,
    location: ClientLocation,
    /// The encoded message of the frame being sent.
    message: Vec<u8>,
    compressor: Compressor,
    /// Frames that found no room in the link. No new work starts while there are any, which bounds them.
    backlog: VecDeque<Vec<u8>>,
}

impl Outbox {
    /// Makes an outbox with no backlog.
    pub fn new(writer: Writer, location: ClientLocation) -> Outbox {
        Outbox { writer, location, message: Vec::new(), compressor: Compressor::default(), backlog: VecDeque::new() }
    }

    /// Sends a notice and its payload. If the link has ended, the dispatcher learns that from its reader.
    pub fn send(&mut self, notice: &Notice, payload: &[u8]) {
        let mut pieces = payload.chunks(PIECE_BYTES).peekable();
        while let Some(piece) = pieces.next() {
            let compressed = match self.location {
                ClientLocation::ThisHost => None,
                ClientLocation::Remote => self.compressor.compress(piece),
            };
            match compressed {
                Some(bytes) => self.send_frame(&Notice::CompressedPiece { len_bytes: piece.len() as u32 }, &bytes),
                None if pieces.peek().is_some() => self.send_frame(&Notice::Piece, piece),
                None => return self.send_frame(notice, piece),
            }
        }
        self.send_frame(notice, &[]);
    }

    fn send_frame(&mut self, notice: &Notice, payload: &[u8]) {
        // No notice is too long for a frame, as lists of tickets are cut to fit.
        let _ = frame::begin(notice, &mut self.message);
        let parts = [&self.message, payload];
        if self.backlog.is_empty() {
            let found_room = self.compressor.time_sending(payload.len(), || {
                let has_room = self.writer.wait_for_room(self.message.len() + payload.len(), SEND_TIMEOUT);
                if has_room {
                    let _ = self.writer.send(&parts);
                }
                has_room
            });
            if found_room {
                return;
            }
        }
        self.backlog.push_back(parts.concat());
    }

    /// Returns the link's sending half.
    pub fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    /// Whether frames are waiting for the client to read.
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Sends as much of the backlog as there is room for. Returns whether any frame went.
    pub fn flush(&mut self) -> bool {
        let frames_before = self.backlog.len();
        while let Some(frame) = self.backlog.front() {
            if !self.writer.wait_for_room(frame.len(), Duration::ZERO) {
                break;
            }
            let _ = self.writer.send(&[frame]);
            self.backlog.pop_front();
        }
        self.backlog.len() < frames_before
    }
}
