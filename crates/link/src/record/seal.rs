//! Encrypting bytes into records.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aws_lc_rs::aead::Aad;

use super::format::{
    APPLICATION_DATA, BUFFER_BYTES, HANDSHAKE, KEY_UPDATE, MAX_CONTENT_BYTES, RECORD_HEADER_BYTES, TAG_BYTES, header,
};
use super::keys::KeyChain;

/// How many records of data are sealed under one key. AES-GCM is safe for 2^24.5.
pub const RECORDS_PER_KEY: u64 = 1 << 23;
/// Parts that have at most this many bytes together are copied into one record. The copy costs less than a second
/// record does (`benches/records`).
const MAX_GATHERED_BYTES: usize = 1024;

/// The sending direction of a connection. After an error it must be dropped.
pub struct Sealer {
    keys: KeyChain,
    records_per_key: u64,
    /// Set by the connection's [`super::Opener`] when the peer asks for a key update.
    is_update_requested: Arc<AtomicBool>,
    /// Sealed records that have not been written yet, in its first `filled` bytes.
    buffer: Box<[u8]>,
    filled: usize,
}

impl Sealer {
    pub(super) fn new(keys: KeyChain, is_update_requested: Arc<AtomicBool>) -> Self {
        let buffer = vec![0; BUFFER_BYTES].into();
        Self { keys, records_per_key: RECORDS_PER_KEY, is_update_requested, buffer, filled: 0 }
    }

    /// Updates the key after every `records` records, if that is sooner than [`RECORDS_PER_KEY`].
    pub fn limit_records_per_key(&mut self, records: u64) {
        self.records_per_key = records.min(RECORDS_PER_KEY);
    }

    /// How many records have been sealed under the current key.
    pub fn records_under_key(&self) -> u64 {
        self.keys.current.records_used()
    }

    /// Encrypts the bytes of `parts`, in order, and writes all their records to `sink`.
    pub fn send(&mut self, parts: &[&[u8]], sink: &mut impl Write) -> io::Result<()> {
        let total_bytes = parts.iter().map(|part| part.len()).fold(0, usize::saturating_add);
        if total_bytes <= MAX_GATHERED_BYTES {
            let mut gathered = [0; MAX_GATHERED_BYTES];
            let mut unfilled = &mut gathered[..];
            for part in parts {
                unfilled.write_all(part)?;
            }
            self.seal_data(&gathered[..total_bytes], sink)?;
        } else {
            for part in parts {
                self.seal_data(part, sink)?;
            }
        }
        self.flush(sink)
    }

    fn seal_data(&mut self, data: &[u8], sink: &mut impl Write) -> io::Result<()> {
        for content in data.chunks(MAX_CONTENT_BYTES) {
            if self.records_under_key() >= self.records_per_key || self.is_update_requested.load(Relaxed) {
                self.update_key(sink)?;
            }
            self.seal_record(APPLICATION_DATA, content, sink)?;
        }
        Ok(())
    }

    #[cold]
    fn update_key(&mut self, sink: &mut impl Write) -> io::Result<()> {
        self.is_update_requested.store(false, Relaxed);
        self.seal_record(HANDSHAKE, &KEY_UPDATE, sink)?;
        self.keys.advance()
    }

    /// Appends one record to the buffer.
    fn seal_record(&mut self, content_type: u8, content: &[u8], sink: &mut impl Write) -> io::Result<()> {
        let body_bytes = content.len() + 1 + TAG_BYTES;
        let record_bytes = RECORD_HEADER_BYTES + body_bytes;
        if self.filled + record_bytes > self.buffer.len() {
            self.flush(sink)?;
        }
        let header = header(body_bytes);
        let record = &mut self.buffer[self.filled..][..record_bytes];
        let (header_room, body) = record.split_at_mut(RECORD_HEADER_BYTES);
        let (ciphertext, type_and_tag) = body.split_at_mut(content.len());
        header_room.copy_from_slice(&header);

        let key = &mut self.keys.current;
        let nonce = key.next_nonce();
        key.cipher
            .seal_out_of_place_scatter(nonce, Aad::from(header), content, ciphertext, &[content_type], type_and_tag)
            .map_err(io::Error::other)?;
        self.filled += record_bytes;
        Ok(())
    }

    fn flush(&mut self, sink: &mut impl Write) -> io::Result<()> {
        let filled = std::mem::take(&mut self.filled);
        sink.write_all(&self.buffer[..filled])
    }
}
