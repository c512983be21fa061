//! The server's cache of pieces of uploads and of code.

use std::fs::File;

use crate::cipher::apply_keystream;
use crate::hashing::{Hash, hash, sample};
use crate::ring::RingFile;

const MAGIC: [u8; 8] = *b"OBCACHE2";
/// A key encrypts only the one piece that it comes from, so the nonce need not vary.
const NONCE: u64 = 0;

/// A cache of pieces of data, by the hash of their content.
///
/// Each piece is encrypted under a key that is derived from its hash, and is filed under a second derivation. The hash
/// is stored nowhere, so only somebody who has had a piece can read it.
pub struct PieceCache(RingFile);

impl PieceCache {
    /// A cache in `file` that holds up to `capacity_bytes` of pieces.
    pub fn new(file: File, capacity_bytes: u64) -> PieceCache {
        PieceCache(RingFile::new(file, MAGIC, capacity_bytes))
    }

    /// Keeps a piece, if the file takes it.
    pub fn put(&self, piece: &[u8]) {
        let hash = hash(piece);
        let mut encrypted = piece.to_vec();
        if apply_keystream(&key_of(&hash), NONCE, &mut encrypted).is_ok() {
            let _ = self.0.put(&name_of(&hash), sample(piece), &encrypted);
        }
    }

    /// Fills `out` with the piece whose hash is `wanted`, and returns whether it was there with that length.
    /// After a miss, `out` may hold anything.
    pub fn get(&self, wanted: &Hash, out: &mut [u8]) -> bool {
        let Some(entry) = self.0.find(&name_of(wanted)) else { return false };
        if entry.len_bytes() != out.len() {
            return false;
        }
        if self.0.read(&entry, out).is_err() {
            return false;
        }
        if apply_keystream(&key_of(wanted), NONCE, out).is_err() {
            return false;
        }
        hash(out) == *wanted
    }

    /// The [`sample`] of each piece that is probably there.
    pub fn samples(&self) -> Vec<u32> {
        self.0.entries().map(|entry| entry.tag()).collect()
    }
}

/// The name under which the piece with this hash is filed.
fn name_of(hash: &Hash) -> Hash {
    blake3::derive_key("Outboard cache 2: the name of a piece", hash)
}

/// The key that encrypts the piece with this hash.
pub(crate) fn key_of(hash: &Hash) -> [u8; 32] {
    blake3::derive_key("Outboard cache 2: the key of a piece", hash)
}
