//! Keeps two copies of a piece of memory in step while both are written.
//!
//! Each end holds a twin: the bytes as it last sent or received them. It sends only the bytes that differ from the
//! twin, so neither end overwrites what the other stored, even in the same word.
//!
//! A patch is a run of records: the first word's index (u64) and a count (u16), then for each word a mask of its
//! changed bytes (u8) and its value (u64).

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::calls::frame::Malformed;

const RECORD_HEAD_BYTES: usize = 10;
const WORD_RECORD_BYTES: usize = 9;
/// Compared together, which lets the processor run ahead through clean memory.
const BLOCK_WORDS: usize = 64;
/// Words to compare for one patch, so that it always fits a frame.
pub const PATCH_WORDS: usize = 32 << 10;
/// Memory up to this size is also refreshed while kernels run, since programs poll it.
pub const POLLED_BYTES: usize = 64 << 10;

/// Cuts a range of words into ranges for [`ShadowCopy::diff`].
pub fn pieces_of(words: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    words.clone().step_by(PATCH_WORDS).map(move |start| start..words.end.min(start + PATCH_WORDS))
}

pub struct ShadowCopy {
    memory: &'static [AtomicU64],
    known: Vec<u64>,
}

impl ShadowCopy {
    /// Both ends start from zeros, so the first patch carries all that `memory` holds.
    pub fn new(memory: &'static [AtomicU64]) -> ShadowCopy {
        ShadowCopy { memory, known: vec![0; memory.len()] }
    }

    pub fn len_bytes(&self) -> usize {
        self.known.len() * 8
    }

    /// Ranges of words for [`ShadowCopy::diff`] that cover the memory.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces_of(0..self.known.len())
    }

    /// Appends to `patch` what changed here in a range of words, and takes it as sent.
    pub fn diff(&mut self, words: Range<usize>, patch: &mut Vec<u8>) {
        let blocks =
            self.memory[words.clone()].chunks(BLOCK_WORDS).zip(self.known[words.clone()].chunks_mut(BLOCK_WORDS));
        for (index, (memory, known)) in blocks.enumerate() {
            if memory.iter().zip(&*known).fold(0, |changed, (now, known)| changed | (now.load(Relaxed) ^ known)) == 0 {
                continue;
            }
            patch.extend_from_slice(&((words.start + index * BLOCK_WORDS) as u64).to_le_bytes());
            patch.extend_from_slice(&(known.len() as u16).to_le_bytes());
            for (now, known) in memory.iter().zip(known) {
                let now = now.load(Relaxed);
                let changed = (now ^ *known).to_le_bytes();
                patch.push((0..8).fold(0, |mask, byte| mask | u8::from(changed[byte] != 0) << byte));
                patch.extend_from_slice(&now.to_le_bytes());
                *known = now;
            }
        }
    }

    /// Stores what the other end changed.
    pub fn apply(&mut self, mut patch: &[u8]) -> Result<(), Malformed> {
        const BAD: Malformed = Malformed("a patch does not fit its memory");
        while let Some((&[start @ .., low, high], rest)) = patch.split_first_chunk::<RECORD_HEAD_BYTES>() {
            let (start, count) = (u64::from_le_bytes(start) as usize, usize::from(u16::from_le_bytes([low, high])));
            let (records, rest) = rest.split_at_checked(count * WORD_RECORD_BYTES).ok_or(BAD)?;
            let memory = self.memory.get(start..).and_then(|memory| memory.get(..count)).ok_or(BAD)?;
            let records = records.as_chunks::<WORD_RECORD_BYTES>().0;
            for ((word, known), &[mask, value @ ..]) in memory.iter().zip(&mut self.known[start..]).zip(records) {
                let bits = u64::from_le_bytes(std::array::from_fn(|byte| (mask >> byte & 1) * 0xff));
                let merged = |old: u64| old & !bits | u64::from_le_bytes(value) & bits;
                *known = merged(*known);
                match mask {
                    0 => {}
                    0xff => word.store(*known, Relaxed),
                    // The word's other bytes may be being stored to at this moment.
                    _ => drop(word.fetch_update(Relaxed, Relaxed, |old| Some(merged(old)))),
                }
            }
            patch = rest;
        }
        if patch.is_empty() { Ok(()) } else { Err(BAD) }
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
        end.pieces().for_each(|words| end.diff(words, &mut patch));
        patch
    }

    #[test]
    fn crossing_stores_to_one_word_both_survive() {
        let (mut host, mut device) = (end(100_001), end(100_001));
        host.memory[100_000].store(0x11, Relaxed);
        device.memory[100_000].store(0x2200, Relaxed);
        let (up, down) = (changes(&mut host), changes(&mut device));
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
