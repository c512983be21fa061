//! The patches that keep host memory and its mirror in step while the program and the GPU both write.
//!
//! Each end holds a shadow copy of the memory: the bytes as that end last sent or received them. An end sends only the
//! bytes that differ from its shadow copy, so neither end overwrites the other's stores, even within one word.
//!
//! One side may store data and then a flag, while the other side polls that flag. Nothing tells which word is the flag,
//! so an end first collects its changes in one order, and then sends them in the reverse order. Small memory is read
//! first, and each memory is read from its end. A flag that has been read therefore follows all data that was stored
//! before it, if the flag is in smaller memory than the data, or at a higher address in the same memory.
//!
//! NCCL's threads and kernels store some data above its flag. Those flags are counters, so its memory has
//! [another order](ShadowCopy::with_counters_last).
//!
//! A patch is a run of records. All numbers are little-endian.
//!
//! | Bytes | Content |
//! |---|---|
//! | 8 | the index of the record's first word in the memory |
//! | 2 | how many words the record has |
//! | 9 for each word | a mask with a bit for each changed byte, and then the word's value |

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::frame::Malformed;

const RECORD_HEAD_BYTES: usize = 10;
const WORD_ENTRY_BYTES: usize = 9;
/// How many words are compared together, which lets the processor run ahead through unchanged memory.
const BLOCK_WORDS: usize = 64;
/// How many words are first compared as a whole. They stay in the processor's cache for a second reading.
const PIECE_WORDS: usize = 16 << 10;
/// The most words in one patch, so that the patch always fits a frame.
const PATCH_WORDS: usize = 32 << 10;
/// A word that has grown by at most this much may be a counter.
const MAX_COUNTER_STEP: u64 = 1024;
const MISFIT: Malformed = Malformed("a patch does not fit its memory");

/// Returns the key by which mirrors are sorted for [`ShadowCopy::collect`]. Their patches go in the reverse order.
pub fn reading_order(address: u64, len_bytes: usize) -> (usize, Reverse<u64>) {
    (len_bytes, Reverse(address))
}

/// Cuts a range of words into ranges that take only microseconds to compare, in the order for [`ShadowCopy::collect`].
pub fn pieces_of(words: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = words.end;
    words.step_by(PIECE_WORDS).rev().map(move |start| start..end.min(start + PIECE_WORDS))
}

/// Returns the values of the words that a patch changes. The patch must come from [`ShadowCopy::take_patch`].
pub fn changed_words(mut patch: &[u8]) -> impl Iterator<Item = u64> {
    let records = std::iter::from_fn(move || split_record(&mut patch));
    let entries = records.flat_map(|record| record.entries);
    entries.filter(|[mask, ..]| *mask != 0).map(|[_, value @ ..]| u64::from_le_bytes(*value))
}

/// One end's memory, and the shadow copy that tells which of its bytes the other end lacks.
pub struct ShadowCopy {
    memory: &'static [AtomicU64],
    /// The words as they were last collected or received.
    shadow: Vec<u64>,
    /// The changes that have been collected and not sent: a mask for each word of a block, by the block's number.
    unsent: BTreeMap<usize, [u8; BLOCK_WORDS]>,
    /// If counters go last: their changes that have been collected and not sent, as a mask by the word's number.
    unsent_counters: Option<BTreeMap<usize, u8>>,
}

/// Which changes one reading of memory with counters collects.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    All,
    ExceptCounters,
}

impl ShadowCopy {
    /// Starts to track `memory`. Both ends start from zeros, so the first patch carries all that the memory holds.
    pub fn new(memory: &'static [AtomicU64]) -> ShadowCopy {
        ShadowCopy { memory, shadow: vec![0; memory.len()], unsent: BTreeMap::new(), unsent_counters: None }
    }

    /// Makes a word that grows by a small step arrive after all that was stored before it, at whatever address. Among
    /// such words the usual order holds. Only [`ShadowCopy::collect_all`] may then collect.
    pub fn with_counters_last(self) -> ShadowCopy {
        ShadowCopy { unsent_counters: Some(BTreeMap::new()), ..self }
    }

    /// Whether [`ShadowCopy::with_counters_last`] applies.
    pub fn has_counters(&self) -> bool {
        self.unsent_counters.is_some()
    }

    /// Starts from some bytes in place of zeros. The other end must start from the same.
    pub fn start_from(&mut self, bytes: &[u8]) {
        for (shadow, word) in self.shadow.iter_mut().zip(bytes.as_chunks().0) {
            *shadow = u64::from_le_bytes(*word);
        }
    }

    /// Returns a part of the bytes as both ends know them. The range is of whole words.
    pub fn known_bytes(&self, part: Range<usize>) -> Vec<u8> {
        let words = self.shadow.get(part.start / 8..part.end / 8).unwrap_or_default();
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    /// Stores whole words at an offset, which the other end has already. Returns `None` if they do not fit.
    pub fn overwrite(&mut self, offset: usize, bytes: &[u8]) -> Option<()> {
        let words = offset / 8..(offset / 8).checked_add(bytes.len() / 8)?;
        let places = self.memory.get(words.clone())?.iter().zip(&mut self.shadow[words]);
        for ((memory, shadow), word) in places.zip(bytes.as_chunks().0) {
            *shadow = u64::from_le_bytes(*word);
            memory.store(*shadow, std::sync::atomic::Ordering::Relaxed);
        }
        Some(())
    }

    /// Returns the size of the memory.
    pub fn len_bytes(&self) -> usize {
        size_of_val(self.memory)
    }

    /// Collects this end's changes in the blocks that hold a range of words. Returns whether there were any.
    pub fn collect(&mut self, words: Range<usize>) -> bool {
        let mut has_changes = false;
        for piece in pieces_of(words) {
            // Reading upwards is faster, and the order matters only among changes.
            if differs(&self.memory[piece.clone()], &self.shadow[piece.clone()]) {
                self.collect_downwards(piece);
                has_changes = true;
            }
        }
        has_changes
    }

    fn collect_downwards(&mut self, words: Range<usize>) {
        for block in (words.start / BLOCK_WORDS..words.end.div_ceil(BLOCK_WORDS)).rev() {
            let words = self.words_of(block);
            let memory = &self.memory[words.clone()];
            let shadow = &mut self.shadow[words];
            if differs(memory, shadow) {
                collect_block(memory, shadow, self.unsent.entry(block).or_insert([0; BLOCK_WORDS]));
            }
        }
    }

    /// Collects all of this end's changes. Returns whether there were any.
    pub fn collect_all(&mut self) -> bool {
        if !self.has_counters() {
            return self.collect(0..self.shadow.len());
        }
        let has_changes = self.collect_apart(Reading::All);
        if has_changes {
            // Data above a counter may have been stored after it was read, and before the counter was.
            self.collect_apart(Reading::ExceptCounters);
        }
        has_changes
    }

    /// Reads all words downwards, and keeps the changes of counters apart. Returns whether it has collected any change.
    fn collect_apart(&mut self, reading: Reading) -> bool {
        let mut has_changes = false;
        for piece in pieces_of(0..self.shadow.len()) {
            if !differs(&self.memory[piece.clone()], &self.shadow[piece.clone()]) {
                continue;
            }
            for index in piece.rev() {
                let (value, old) = (self.memory[index].load(Acquire), self.shadow[index]);
                let is_counter = value.wrapping_sub(old) <= MAX_COUNTER_STEP;
                if value == old || (is_counter && reading == Reading::ExceptCounters) {
                    continue;
                }
                let mask = match self.unsent_counters.as_mut().filter(|_| is_counter) {
                    Some(counters) => counters.entry(index).or_default(),
                    None => {
                        &mut self.unsent.entry(index / BLOCK_WORDS).or_insert([0; BLOCK_WORDS])[index % BLOCK_WORDS]
                    }
                };
                *mask |= nonzero_bytes(value ^ old);
                self.shadow[index] = value;
                has_changes = true;
            }
        }
        has_changes
    }

    /// Whether some collected changes have not been taken as a patch.
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty() || self.unsent_counters.as_ref().is_some_and(|counters| !counters.is_empty())
    }

    /// Takes the collected changes at the lowest addresses, as a patch that fits a frame.
    pub fn take_patch(&mut self) -> Option<Vec<u8>> {
        let block_count = self.unsent.len().min(PATCH_WORDS / BLOCK_WORDS);
        let mut patch = Vec::with_capacity(block_count * (RECORD_HEAD_BYTES + BLOCK_WORDS * WORD_ENTRY_BYTES));
        for _ in 0..block_count {
            let (block, masks) = self.unsent.pop_first()?;
            let words = self.words_of(block);
            patch.extend_from_slice(&(words.start as u64).to_le_bytes());
            patch.extend_from_slice(&(words.len() as u16).to_le_bytes());
            let mut entries = [[0; WORD_ENTRY_BYTES]; BLOCK_WORDS];
            for ((entry, value), mask) in entries.iter_mut().zip(&self.shadow[words.clone()]).zip(masks) {
                entry[0] = mask;
                entry[1..].copy_from_slice(&value.to_le_bytes());
            }
            patch.extend_from_slice(entries[..words.len()].as_flattened());
        }
        if let Some(counters) = self.unsent_counters.as_mut().filter(|_| self.unsent.is_empty()) {
            for (index, mask) in std::iter::from_fn(|| counters.pop_first()).take(PATCH_WORDS) {
                patch.extend_from_slice(&(index as u64).to_le_bytes());
                patch.extend_from_slice(&1u16.to_le_bytes());
                patch.push(mask);
                patch.extend_from_slice(&self.shadow[index].to_le_bytes());
            }
        }
        (!patch.is_empty()).then_some(patch)
    }

    fn words_of(&self, block: usize) -> Range<usize> {
        block * BLOCK_WORDS..self.shadow.len().min((block + 1) * BLOCK_WORDS)
    }

    /// Stores what the other end has changed.
    pub fn apply(&mut self, mut patch: &[u8]) -> Result<(), Malformed> {
        while !patch.is_empty() {
            let Record { first_word, entries } = split_record(&mut patch).ok_or(MISFIT)?;
            let memory = self.memory.get(first_word..).and_then(|memory| memory.get(..entries.len())).ok_or(MISFIT)?;
            for ((word, shadow), entry) in memory.iter().zip(&mut self.shadow[first_word..]).zip(entries) {
                store_changed_bytes(word, shadow, entry);
            }
        }
        Ok(())
    }
}

/// One record of a patch.
struct Record<'a> {
    first_word: usize,
    entries: &'a [[u8; WORD_ENTRY_BYTES]],
}

/// Takes the first record off a patch, unless that record is cut short.
fn split_record<'a>(patch: &mut &'a [u8]) -> Option<Record<'a>> {
    let (head, rest) = patch.split_first_chunk::<RECORD_HEAD_BYTES>()?;
    let [first_word @ .., count_low, count_high] = *head;
    let count = usize::from(u16::from_le_bytes([count_low, count_high]));
    let (entries, rest) = rest.split_at_checked(count * WORD_ENTRY_BYTES)?;
    *patch = rest;
    Some(Record { first_word: u64::from_le_bytes(first_word) as usize, entries: entries.as_chunks().0 })
}

/// Whether any word differs from its shadow. The loop has no early exit, which makes it faster.
fn differs(memory: &[AtomicU64], shadow: &[u64]) -> bool {
    let differences = memory.iter().zip(shadow).map(|(word, shadow)| word.load(Relaxed) ^ shadow);
    differences.fold(0, |all, difference| all | difference) != 0
}

/// Brings a block's shadow up to date, and marks the bytes that have changed in `masks`.
fn collect_block(memory: &[AtomicU64], shadow: &mut [u64], masks: &mut [u8]) {
    for ((word, shadow), mask) in memory.iter().zip(shadow).zip(masks).rev() {
        let value = word.load(Acquire);
        *mask |= nonzero_bytes(value ^ *shadow);
        *shadow = value;
    }
}

/// Returns a mask with a bit for each byte of a word that is not zero.
fn nonzero_bytes(word: u64) -> u8 {
    const LOW_BITS: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    // The sum carries into a byte's top bit if any other bit is set. The product then gathers the top bits in one byte.
    let top_bits = (word | ((word & LOW_BITS) + LOW_BITS)) & !LOW_BITS;
    (top_bits.wrapping_mul(0x0002_0408_1020_4081) >> 56) as u8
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
        0xff => word.store(*shadow, Release),
        // This end may be storing to the word's other bytes at this very moment.
        _ => {
            let _ = word.fetch_update(Release, Relaxed, |old| Some(merged(old)));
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
        end.collect_all();
        std::iter::from_fn(|| end.take_patch()).flatten().collect()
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
    fn a_flag_never_arrives_before_the_data_below_it() {
        const WORDS: usize = 3 * PATCH_WORDS;
        const ROUNDS: u64 = 30;
        let mut sender = end(WORDS);
        let mut receiver = end(WORDS);
        let memory = sender.memory;
        // Each round's number goes to every word, and last of all to the flag at the end.
        let writer = std::thread::spawn(move || {
            for round in 1..=ROUNDS {
                memory.iter().for_each(|word| word.store(round, Release));
            }
        });
        let mut flag = 0;
        while flag < ROUNDS {
            sender.collect_all();
            while let Some(patch) = sender.take_patch() {
                receiver.apply(&patch).unwrap();
                flag = receiver.memory[WORDS - 1].load(Relaxed);
                assert!(receiver.memory.iter().all(|word| word.load(Relaxed) >= flag));
            }
        }
        writer.join().unwrap();
    }

    #[test]
    fn a_counter_never_arrives_before_the_data_on_either_side_of_it() {
        const WORDS: usize = 3 * BLOCK_WORDS;
        const COUNTER: usize = BLOCK_WORDS + 5;
        const ROUNDS: u64 = MAX_COUNTER_STEP;
        let mut sender = end(WORDS).with_counters_last();
        let mut receiver = end(WORDS);
        let memory = sender.memory;
        let writer = std::thread::spawn(move || {
            for round in 1..=ROUNDS {
                (0..WORDS)
                    .filter(|index| *index != COUNTER)
                    .for_each(|index| memory[index].store(round << 32, Release));
                memory[COUNTER].store(round, Release);
                std::thread::yield_now();
            }
        });
        let mut counter = 0;
        while counter < ROUNDS {
            let patch = changes(&mut sender);
            let mut rest = &patch[..];
            // The other end may look between any two records.
            while let (before, Some(_)) = (rest, split_record(&mut rest)) {
                receiver.apply(&before[..before.len() - rest.len()]).unwrap();
                counter = receiver.memory[COUNTER].load(Relaxed);
                assert!([0, WORDS - 1].iter().all(|index| receiver.memory[*index].load(Relaxed) >> 32 >= counter));
            }
        }
        writer.join().unwrap();
    }

    #[test]
    fn a_word_that_is_collected_twice_is_sent_once_with_all_its_changes() {
        let mut sender = end(70);
        let mut receiver = end(70);
        for value in [0x11, 0x2211] {
            sender.memory[69].store(value, Relaxed);
            assert!(sender.collect(69..70));
        }
        assert!(!sender.collect_all());
        let patch = sender.take_patch().unwrap();
        assert_eq!(Vec::from_iter(changed_words(&patch)), [0x2211]);
        assert_eq!(sender.take_patch(), None);
        receiver.apply(&patch).unwrap();
        assert_eq!(receiver.memory[69].load(Relaxed), 0x2211);
    }

    #[test]
    fn each_changed_byte_has_its_bit() {
        for mask in 0..=u8::MAX {
            for value in [0x01, 0x7f, 0x80, 0xff] {
                let bytes = std::array::from_fn(|byte| (mask >> byte & 1) * value);
                assert_eq!(nonzero_bytes(u64::from_le_bytes(bytes)), mask);
            }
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
