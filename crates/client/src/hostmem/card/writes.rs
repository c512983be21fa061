//! The writes that a session sends to its card mirrors, and the record of those that the worker may not have made yet.
//!
//! A block from the worker may have been read before such a write. The bytes that the write stores must then be left
//! out when that block is merged.

use outboard_blocks::{Block, ChangeMask, Digest, DigestKey, Seed};
use outboard_protocol::calls::{CardWrite, WriteForm};

/// With more changed lines than this, a block is sent whole where that is allowed.
pub const MAX_LINES_OF_SPARSE_BLOCK: usize = 32;

/// A write that is ready to be sent.
pub struct CardPatch {
    /// The write's description.
    pub write: CardWrite,
    /// Its payload.
    pub payload: Vec<u8>,
}

/// A held block's part in a write.
struct Unconfirmed {
    address: u64,
    /// The write's number, once it has been sent.
    number: Option<u64>,
    /// The bytes that it stores, unless it stores all.
    mask: Option<Box<ChangeMask>>,
}

/// Which bytes of a block from the worker are older than the client's own.
pub enum Outdated {
    /// All are.
    All,
    /// These are.
    Bytes(Box<ChangeMask>),
}

/// One session's record.
#[derive(Default)]
pub struct WriteLog {
    /// Is there from the session's first card mirror on.
    key: Option<Box<DigestKey>>,
    write_count: u64,
    /// How many notices with blocks have arrived.
    pub notice_count: u64,
    unconfirmed: Vec<Unconfirmed>,
}

impl WriteLog {
    /// Takes the session's key, which is the same for all its mirrors.
    pub fn set_key(&mut self, seed: &Seed) {
        self.key.get_or_insert_with(|| DigestKey::new(seed));
    }

    /// Returns the description of a write that has no held blocks yet.
    pub fn describe(&self, form: WriteForm) -> CardWrite {
        CardWrite { form, unpacked_bytes: None, held: Vec::new(), seen_notices: self.notice_count }
    }

    /// Adds a held block to a write, with its shadow copy, and with the bytes that are stored unless all are.
    pub fn add_held(&mut self, write: &mut CardWrite, address: u64, shadow: &Block, mask: Option<Box<ChangeMask>>) {
        let digest: Option<Digest> = self.key.as_ref().map(|key| key.digest(shadow));
        write.held.extend(digest.map(|digest| (address, digest)));
        self.unconfirmed.push(Unconfirmed { address, number: None, mask });
    }

    /// Numbers the write that is about to be sent. Other writes may have been made ready since it was.
    pub fn note_sending(&mut self, write: &CardWrite) {
        self.write_count += 1;
        for entry in self.unconfirmed.iter_mut().filter(|entry| entry.number.is_none()) {
            if write.held.iter().any(|(address, _)| *address == entry.address) {
                entry.number = Some(self.write_count);
            }
        }
    }

    /// Forgets the writes that the worker has made.
    pub fn confirm(&mut self, applied_count: u64) {
        self.unconfirmed.retain(|entry| entry.number.is_none_or(|number| number > applied_count));
    }

    /// Returns the bytes of a block that unconfirmed writes store.
    pub fn outdated(&self, address: u64) -> Outdated {
        let mut outdated = ChangeMask::empty();
        for entry in self.unconfirmed.iter().filter(|entry| entry.address == address) {
            match &entry.mask {
                Some(mask) => outdated.add(mask),
                None => return Outdated::All,
            }
        }
        Outdated::Bytes(outdated)
    }
}
