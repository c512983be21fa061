//! The patches that keep host memory and its mirror in step while the program and the GPU both write.
//!
//! Each end holds a shadow copy of the memory: the bytes as that end last sent or received them. An end sends only the
//! bytes that differ from its shadow copy, so neither end overwrites the other's stores, even within one word.
//!
//! A patch is a run of records. All numbers are little-endian.
//!
//! | Bytes | Content |
//! |---|---|
//! | 8 | the index of the record's first word in the memory |
//! | 2 | how many words the record has |
//! | 9 for each word | a mask with a bit for each changed byte, and then the word's value |

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::frame::Malformed;

const RECORD_HEAD_BYTES: usize = 10;
const WORD_ENTRY_BYTES: usize = 9;
/// How many words are compared together, which lets the processor run ahead through unchanged memory.
const BLOCK_WORDS: usize = 64;
/// The most words that are compared for one patch, so that the patch always fits a frame.
pub const PATCH_WORDS: usize = 32 << 10;
/// Memory up to this size is kept in step even while kernels run, since programs and kernels poll such memory.
pub const POLLED_BYTES: usize = 64 << 10;

/// Cuts a range of words into ranges that are short enough for [`ShadowCopy::diff`].
pub fn pieces_of(words: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = words.end;
    words.step_by(PATCH_WORDS).map(move |start| start..end.min(start + PATCH_WORDS))
}

/// One end's memory, and the shadow copy that tells which of its bytes the other end lacks.
pub struct ShadowCopy {
    memory: &'static [AtomicU64],
    /// The words as they were last sent or received.
    shadow: Vec<u64>,
}

impl ShadowCopy {
    /// Starts to track `memory`. Both ends start from zeros, so the first patch carries all that the memory holds.
    pub fn new(memory: &'static [AtomicU64]) -> ShadowCopy {
        ShadowCopy { memory, shadow: vec![0; memory.len()] }
    }

    /// Returns the size of the memory.
    pub fn len_bytes(&self) -> usize {
        size_of_val(self.memory)
    }

    /// Returns ranges of words for [`ShadowCopy::diff`] that cover the memory.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces_of(0..self.shadow.len())
    }

    /// Appends to `patch` what has changed at this end in a range of words, and takes those changes as sent.
    pub fn diff(&mut self, words: Range<usize>, patch: &mut Vec<u8>) {
        let memory_blocks = self.memory[words.clone()].chunks(BLOCK_WORDS);
        let shadow_blocks = self.shadow[words.clone()].chunks_mut(BLOCK_WORDS);
        for (index, (memory, shadow)) in memory_blocks.zip(shadow_blocks).enumerate() {
            if differs(memory, shadow) {
                append_record(words.start + index * BLOCK_WORDS, memory, shadow, patch);
            }
        }
    }

    /// Stores what the other end has changed.
    pub fn apply(&mut self, mut patch: &[u8]) -> Result<(), Malformed> {
        const MISFIT: Malformed = Malformed("a patch does not fit its memory");
        while !patch.is_empty() {
            let (head, rest) = patch.split_first_chunk::<RECORD_HEAD_BYTES>().ok_or(MISFIT)?;
            let [first_word @ .., count_low, count_high] = *head;
            let first_word = u64::from_le_bytes(first_word) as usize;
            let count = usize::from(u16::from_le_bytes([count_low, count_high]));
            let (entries, rest) = rest.split_at_checked(count * WORD_ENTRY_BYTES).ok_or(MISFIT)?;
            let memory = self.memory.get(first_word..).and_then(|memory| memory.get(..count)).ok_or(MISFIT)?;
            let (entries, _) = entries.as_chunks::<WORD_ENTRY_BYTES>();
            for ((word, shadow), entry) in memory.iter().zip(&mut self.shadow[first_word..]).zip(entries) {
                store_changed_bytes(word, shadow, entry);
            }
            patch = rest;
        }
        Ok(())
    }
}

/// Whether any word of a block differs from its shadow. The loop has no early exit, which makes it faster.
fn differs(memory: &[AtomicU64], shadow: &[u64]) -> bool {
    let differences = memory.iter().zip(shadow).map(|(word, shadow)| word.load(Relaxed) ^ shadow);
    differences.fold(0, |all, difference| all | difference) != 0
}

/// Appends the record for one block to `patch`, and brings the block's shadow up to date.
fn append_record(first_word: usize, memory: &[AtomicU64], shadow: &mut [u64], patch: &mut Vec<u8>) {
    patch.extend_from_slice(&(first_word as u64).to_le_bytes());
    patch.extend_from_slice(&(shadow.len() as u16).to_le_bytes());
    for (word, shadow) in memory.iter().zip(shadow) {
        let value = word.load(Relaxed);
        let difference = (value ^ *shadow).to_le_bytes();
        let mask = (0..8).fold(0, |mask, byte| mask | u8::from(difference[byte] != 0) << byte);
        patch.push(mask);
        patch.extend_from_slice(&value.to_le_bytes());
        *shadow = value;
    }
}

/// Stores the bytes that an entry of a record marks as changed, in a word and in its shadow.
#[inline]
fn store_changed_bytes(word: &AtomicU64, shadow: &mut u64, entry: &[u8; WORD_ENTRY_BYTES]) {
    let [mask, value @ ..] = *entry;
    let changed_bits = u64::from_le_bytes(std::array::from_fn(|byte| (mask >> byte & 1) * 0xff));
    let merged = |old: u64| old & !changed_bits | u64::from_le_bytes(value) & changed_bits;
    *shadow = merged(*shadow);
    match mask {
        0 => {}
        0xff => word.store(*shadow, Relaxed),
        // This end may be storing to the word's other bytes at this very moment.
        _ => {
            let _ = word.fetch_update(Relaxed, Relaxed, |old| Some(merged(old)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(words: usize) -> ShadowCopy {
        ShadowCopy::new(Vec::from_iter((0..words).map(|_| AtomicU64::new(0))).leak())
    }

    fn changes(end: &mut ShadowCopy) -> Vec<u8> {
        let mut patch = Vec::new();
        for words in end.pieces() {
            end.diff(words, &mut patch);
        }
        patch
    }

    #[test]
    fn crossing_stores_to_one_word_both_survive() {
        let mut host = end(100_001);
        let mut device = end(100_001);
        host.memory[100_000].store(0x11, Relaxed);
        device.memory[100_000].store(0x2200, Relaxed);
        let up = changes(&mut host);
        let down = changes(&mut device);
        device.apply(&up).unwrap();
        host.apply(&down).unwrap();
        for end in [&mut host, &mut device] {
            assert_eq!(end.memory[100_000].load(Relaxed), 0x2211);
            assert_eq!(changes(end), b"", "nothing is echoed");
        }
    }

    #[test]
    fn a_patch_beyond_the_memory_or_cut_short_is_refused() {
        let mut large = end(200);
        large.memory[199].store(1, Relaxed);
        let patch = changes(&mut large);
        assert!(end(199).apply(&patch).is_err());
        assert!(end(200).apply(&patch[..patch.len() - 1]).is_err());
        assert!(end(200).apply(&patch).is_ok());
    }
}
