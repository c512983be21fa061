//! Sends notices to the client.

use outboard_link::Writer;
use outboard_wire::frame::{self, PIECE_BYTES};
use outboard_wire::notice::Notice;

pub struct Outbox {
    writer: Writer,
    scratch: Vec<u8>,
}

impl Outbox {
    pub fn new(writer: Writer) -> Outbox {
        Outbox { writer, scratch: Vec::new() }
    }

    /// Waits only for the client to read. If the link has ended, the dispatcher learns it from its reader.
    pub fn send(&mut self, notice: &Notice, mut bulk: &[u8]) {
        while let Some((piece, rest)) = bulk.split_at_checked(PIECE_BYTES).filter(|(_, rest)| !rest.is_empty()) {
            self.send(&Notice::More, piece);
            bulk = rest;
        }
        frame::begin(notice, &mut self.scratch);
        let _ = self.writer.send(&[&self.scratch, bulk]);
    }
}
