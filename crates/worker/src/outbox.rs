//! Sends notices to the client.

use outboard_link::Writer;
use outboard_wire::frame::{self, PIECE_BYTES};
use outboard_wire::notice::Notice;
use outboard_wire::squeeze::Squeezer;

pub struct Outbox {
    writer: Writer,
    scratch: Vec<u8>,
    squeezer: Squeezer,
    over_network: bool,
}

impl Outbox {
    pub fn new(writer: Writer, over_network: bool) -> Outbox {
        Outbox { writer, scratch: Vec::new(), squeezer: Squeezer::default(), over_network }
    }

    fn send_frame(&mut self, notice: &Notice, bulk: &[u8]) {
        frame::begin(notice, &mut self.scratch);
        let _ = self.squeezer.time(bulk.len(), || self.writer.send(&[&self.scratch, bulk]));
    }

    /// Waits only for the client to read. If the link has ended, the dispatcher learns it from its reader.
    pub fn send(&mut self, notice: &Notice, bulk: &[u8]) {
        let mut pieces = bulk.chunks(PIECE_BYTES).peekable();
        while let Some(piece) = pieces.next() {
            match self.over_network.then(|| self.squeezer.pack(piece)).flatten() {
                Some(packed) => self.send_frame(&Notice::Packed { len_bytes: piece.len() as u32 }, &packed),
                None if pieces.peek().is_some() => self.send_frame(&Notice::More, piece),
                None => return self.send_frame(notice, piece),
            }
        }
        self.send_frame(notice, &[]);
    }
}
