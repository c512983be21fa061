//! The writing end of a session's link.
//!
//! It has a lock of its own, so that a page of managed memory can be asked for while the thread that touched the page
//! holds the client's lock.

use outboard_link::{Closed, Writer};
use outboard_protocol::calls::compression::Compressor;

use crate::stats;

/// Writes frames, and judges the link's rate.
pub struct Sender {
    writer: Writer,
    /// Says whether compressing pays.
    pub compressor: Compressor,
}

impl Sender {
    /// Takes over a link's writer.
    pub fn new(writer: Writer) -> Sender {
        Sender { writer, compressor: Compressor::default() }
    }

    /// Writes one frame. Its payload must not lie in paged memory.
    #[inline]
    pub fn send(&mut self, message: &[u8], payload: &[u8]) -> Result<(), Closed> {
        stats::count_sent(message.len() + payload.len());
        self.compressor.time_sending(payload.len(), || self.writer.send(&[message, payload]))
    }
}
