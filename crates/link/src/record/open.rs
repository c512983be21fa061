//! Checking and decrypting records.
//!
//! The opener accepts what rustls accepts, with two exceptions. It refuses a record whose header has been altered, and
//! a session ticket, which no worker issues.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aws_lc_rs::aead::Aad;

use super::format::{
    ALERT, APPLICATION_DATA, BUFFER_BYTES, HANDSHAKE, KEY_UPDATE, KEY_UPDATE_WITH_REQUEST, MAX_BODY_BYTES,
    RECORD_HEADER_BYTES, TAG_BYTES, body_bytes,
};
use super::keys::KeyChain;

/// The one alert that does not end a connection: the warning `user_canceled`.
const USER_CANCELED: [u8; 2] = [1, 90];

// Bounds on records that carry no data, with which a peer could keep a reader busy for ever. They are rustls's.
const MAX_EMPTY_RECORDS_IN_A_ROW: u32 = 32;
const MAX_KEY_UPDATES_IN_A_ROW: u32 = 32;
const MAX_WARNINGS: u32 = 4;

/// The receiving direction of a connection. After an error it must be dropped.
///
/// An alert, a message that is out of place and the end of the source all give `UnexpectedEof`. A record that is not
/// authentic gives `InvalidData`.
pub struct Opener {
    keys: KeyChain,
    messages: Messages,
    buffer: Box<[u8]>,
    /// The bytes of `buffer` that are received and not yet decrypted.
    sealed: Range<usize>,
    /// The bytes of `buffer` that are decrypted and not yet read.
    plain: Range<usize>,
}

impl Opener {
    pub(super) fn new(keys: KeyChain, is_update_requested: Arc<AtomicBool>) -> Self {
        Self {
            keys,
            messages: Messages { is_update_requested, ..Messages::default() },
            buffer: vec![0; BUFFER_BYTES].into(),
            sealed: 0..0,
            plain: 0..0,
        }
    }

    /// Fills `out` with data from the records in `source`. After an error, `out` may hold bytes that are not authentic.
    pub fn read_exact(&mut self, mut out: &mut [u8], source: &mut impl Read) -> io::Result<()> {
        while !out.is_empty() {
            let count = self.read(out, source)?;
            out = &mut out[count..];
        }
        Ok(())
    }

    /// Reads at least one byte of data, unless `out` is empty, and returns how many. The rest of `out` is scratch
    /// space.
    pub fn read(&mut self, out: &mut [u8], source: &mut impl Read) -> io::Result<usize> {
        while self.plain.is_empty() && !out.is_empty() {
            let count = self.open_record(out, source)?;
            if count > 0 {
                return Ok(count);
            }
        }
        let count = self.plain.len().min(out.len());
        out[..count].copy_from_slice(&self.buffer[self.plain.start..][..count]);
        self.plain.start += count;
        Ok(count)
    }

    /// Opens the next record, and returns how many bytes of data went straight into `out`. If the record does not fit
    /// there with its content type and padding, it is decrypted in place and its data becomes `self.plain`.
    fn open_record(&mut self, out: &mut [u8], source: &mut impl Read) -> io::Result<usize> {
        self.receive_at_least(RECORD_HEADER_BYTES, source)?;
        let mut header = [0; RECORD_HEADER_BYTES];
        header.copy_from_slice(&self.buffer[self.sealed.start..][..RECORD_HEADER_BYTES]);
        let body_bytes = body_bytes(&header);
        if header[0] != APPLICATION_DATA || !(TAG_BYTES + 1..=MAX_BODY_BYTES).contains(&body_bytes) {
            return Err(damaged());
        }
        self.receive_at_least(RECORD_HEADER_BYTES + body_bytes, source)?;
        let body_start = self.sealed.start + RECORD_HEADER_BYTES;
        self.sealed.start = body_start + body_bytes;

        let (ciphertext, tag) = self.buffer[body_start..][..body_bytes].split_at_mut(body_bytes - TAG_BYTES);
        let key = &mut self.keys.current;
        let nonce = key.next_nonce();
        let aad = Aad::from(header);
        let fits_in_out = ciphertext.len() <= out.len();
        let plaintext: &[u8] = if fits_in_out {
            let plaintext = &mut out[..ciphertext.len()];
            key.cipher.open_separate_gather(nonce, aad, ciphertext, tag, plaintext).map_err(|_| damaged())?;
            plaintext
        } else {
            key.cipher.open_in_place_separate_tag(nonce, aad, tag, ciphertext).map_err(|_| damaged())?
        };

        // The content type is the last byte that is not padding.
        let content_bytes = plaintext.iter().rposition(|&byte| byte != 0).ok_or_else(damaged)?;
        match self.messages.interpret(plaintext[content_bytes], &plaintext[..content_bytes])? {
            Meaning::Data if fits_in_out => return Ok(content_bytes),
            Meaning::Data => self.plain = body_start..body_start + content_bytes,
            Meaning::KeyUpdate => self.keys.advance()?,
            Meaning::Nothing => {}
        }
        Ok(0)
    }

    /// Reads from `source` until `self.sealed` has `wanted_bytes`.
    fn receive_at_least(&mut self, wanted_bytes: usize, source: &mut impl Read) -> io::Result<()> {
        if self.sealed.is_empty() || self.sealed.start + wanted_bytes > self.buffer.len() {
            self.buffer.copy_within(self.sealed.clone(), 0);
            self.sealed = 0..self.sealed.len();
        }
        while self.sealed.len() < wanted_bytes {
            match source.read(&mut self.buffer[self.sealed.end..])? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => self.sealed.end += count,
            }
        }
        Ok(())
    }
}

fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a TLS record was damaged on the way")
}

/// What an authentic record asks of the opener.
enum Meaning {
    Data,
    KeyUpdate,
    Nothing,
}

/// The rules on which records may follow which.
#[derive(Default)]
struct Messages {
    /// Tells the connection's [`super::Sealer`] that the peer has asked for a key update.
    is_update_requested: Arc<AtomicBool>,
    /// The start of a key update that is split over several records.
    partial_key_update: Vec<u8>,
    empty_records_in_a_row: u32,
    key_updates_in_a_row: u32,
    warnings: u32,
}

impl Messages {
    fn interpret(&mut self, content_type: u8, content: &[u8]) -> io::Result<Meaning> {
        require(content_type == HANDSHAKE || self.partial_key_update.is_empty())?;
        self.empty_records_in_a_row = if content.is_empty() { self.empty_records_in_a_row + 1 } else { 0 };
        require(self.empty_records_in_a_row <= MAX_EMPTY_RECORDS_IN_A_ROW)?;
        match content_type {
            APPLICATION_DATA => {
                self.key_updates_in_a_row = 0;
                Ok(Meaning::Data)
            }
            HANDSHAKE => self.interpret_handshake(content),
            ALERT => {
                self.warnings += 1;
                require(content == USER_CANCELED && self.warnings <= MAX_WARNINGS)?;
                Ok(Meaning::Nothing)
            }
            _ => Err(ErrorKind::UnexpectedEof.into()),
        }
    }

    /// Accepts a key update or a part of one. Nothing may follow a key update in its record, as the key changes there.
    #[cold]
    fn interpret_handshake(&mut self, content: &[u8]) -> io::Result<Meaning> {
        let message = &mut self.partial_key_update;
        message.extend_from_slice(content);
        require(KEY_UPDATE.starts_with(message) || *message == KEY_UPDATE_WITH_REQUEST)?;
        if message.len() < KEY_UPDATE.len() {
            return Ok(Meaning::Nothing);
        }
        if *message == KEY_UPDATE_WITH_REQUEST {
            self.is_update_requested.store(true, Relaxed);
        }
        message.clear();
        self.key_updates_in_a_row += 1;
        require(self.key_updates_in_a_row <= MAX_KEY_UPDATES_IN_A_ROW)?;
        Ok(Meaning::KeyUpdate)
    }
}

/// Ends the connection unless the peer's record `is_in_order`.
fn require(is_in_order: bool) -> io::Result<()> {
    if is_in_order { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
}
