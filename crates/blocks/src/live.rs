//! Reads and writes blocks that somebody else may be using at the same time.
//!
//! A flag usually follows its data. So a block is read from its end and written from its start, and a flag is then
//! never seen without the data below it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::Block;
use crate::lines::{ChangeMask, nonzero_bytes};

/// Copies a block's words out of live memory.
pub fn snapshot(memory: &[AtomicU64], out: &mut Block) {
    for (word, out) in memory.iter().zip(out.as_chunks_mut().0).rev() {
        *out = word.load(Acquire).to_le_bytes();
    }
}

/// Stores the bytes in which `new` differs from `shadow`, in live memory and in `shadow`.
///
/// The bytes in `own` are left alone: this end has written them since the other end read `new`.
pub fn merge(memory: &[AtomicU64], shadow: &mut Block, new: &Block, own: &ChangeMask) {
    #[cfg(target_arch = "x86_64")]
    if crate::x86::merge(memory, shadow, new, own) {
        return;
    }
    merge_words(memory, shadow, new, own);
}

fn merge_words(memory: &[AtomicU64], shadow: &mut Block, new: &Block, own: &ChangeMask) {
    let words = memory.iter().zip(shadow.as_chunks_mut().0).zip(new.as_chunks().0);
    for (((word, shadow), new), own) in words.zip(own.words()) {
        let old = u64::from_le_bytes(*shadow);
        let new = u64::from_le_bytes(*new);
        if old == new {
            continue;
        }
        let changed_bits = BITS_OF_BYTES[usize::from(nonzero_bytes(old ^ new) & !own)];
        let merged = |word: u64| word & !changed_bits | new & changed_bits;
        *shadow = merged(old).to_le_bytes();
        if changed_bits == u64::MAX {
            word.store(new, Release);
        } else {
            // This end may be storing to the word's other bytes at this very moment.
            let _ = word.fetch_update(Release, Relaxed, |word| Some(merged(word)));
        }
    }
}

/// For each mask of bytes, the bits of those bytes.
static BITS_OF_BYTES: [u64; 256] = {
    let mut table = [0; 256];
    let mut mask = 1_usize;
    while mask < 256 {
        table[mask] = table[mask & (mask - 1)] | 0xff << (8 * mask.trailing_zeros());
        mask += 1;
    }
    table
};

/// Makes the second of two readings of a block safe to pass on, where each reading went from the block's start.
///
/// A flag may have been set after the second reading had passed its data. So the highest word that differs keeps its
/// value from the first reading, and a later pass brings the new one.
pub fn settle(first: &Block, second: &mut Block) {
    if first == second {
        return;
    }
    let mut words = first.as_chunks::<8>().0.iter().zip(second.as_chunks_mut().0);
    if let Some((first, second)) = words.rfind(|(first, second)| first != second) {
        *second = *first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BLOCK_BYTES, ZEROS, boxed};

    #[test]
    fn a_merge_keeps_the_stores_of_both_ends() {
        check_merge(merge);
        check_merge(merge_words);
    }

    fn check_merge(merge: fn(&[AtomicU64], &mut Block, &Block, &ChangeMask)) {
        let memory = Vec::from_iter((0..BLOCK_BYTES / 8).map(|_| AtomicU64::new(0)));
        // This end has sent its store to byte 1, and has not noticed its store to byte 2.
        memory[0].store(0x33_2200, Relaxed);
        let mut shadow = boxed(&ZEROS);
        shadow[1] = 0x22;
        let mut sent = ChangeMask::empty();
        sent.add_differences(&ZEROS, &shadow);
        let mut other_end = boxed(&ZEROS);
        other_end[0] = 0x11;
        other_end[8..16].fill(0x44);

        merge(&memory, &mut shadow, &other_end, &sent);
        let mut merged = boxed(&ZEROS);
        snapshot(&memory, &mut merged);
        assert_eq!(merged[..4], [0x11, 0x22, 0x33, 0]);
        assert_eq!(shadow[..4], [0x11, 0x22, 0, 0]);
        assert_eq!(merged[8..], other_end[8..]);
    }

    #[test]
    fn a_flag_that_only_the_second_reading_saw_waits() {
        let mut second = boxed(&ZEROS);
        second[100] = 7;
        second[5000] = 1;
        settle(&ZEROS, &mut second);
        assert_eq!([second[100], second[5000]], [7, 0]);
    }
}
