//! The client's cache of the driver's answers.
//!
//! A stored value is a checksum, which covers the question too, and then the answer.

use std::fs::File;

use crate::hashing::{Hash, hash};
use crate::ring::RingFile;

const MAGIC: [u8; 8] = *b"OBCACHE1";

/// A cache of answers, by their question. Both are just bytes.
pub struct AnswerCache(RingFile);

impl AnswerCache {
    /// A cache in `file` that holds up to `capacity_bytes` of answers.
    pub fn new(file: File, capacity_bytes: u64) -> AnswerCache {
        AnswerCache(RingFile::new(file, MAGIC, capacity_bytes))
    }

    /// Keeps the answer to `question`, if the file takes it.
    pub fn put(&self, question: &[u8], answer: &[u8]) {
        let key = hash(question);
        let value = [&checksum(&key, answer), answer].concat();
        let _ = self.0.put(&key, 0, &value);
    }

    /// The answer to `question`, if it is there and intact.
    pub fn get(&self, question: &[u8]) -> Option<Vec<u8>> {
        let key = hash(question);
        let entry = self.0.find(&key)?;
        let mut value = vec![0; entry.len_bytes()];
        self.0.read(&entry, &mut value).ok()?;
        let (stored_checksum, answer) = value.split_first_chunk()?;
        if *stored_checksum != checksum(&key, answer) {
            return None;
        }
        Some(answer.to_vec())
    }
}

fn checksum(key: &Hash, answer: &[u8]) -> Hash {
    blake3::keyed_hash(key, answer).into()
}
