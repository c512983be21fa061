//! Which bytes of a block have changed, and the records that carry only those bytes.

use std::ops::Range;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{BLOCK_BYTES, Block};

const LINE_BYTES: usize = 512;
const LINE_WORDS: usize = LINE_BYTES / 8;
const LINES: usize = BLOCK_BYTES / LINE_BYTES;

/// The size of a [`LineRecord`].
pub const LINE_RECORD_BYTES: usize = size_of::<LineRecord>();

/// The changes in one line of 512 bytes. The worker's `scatter.ptx` reads this layout.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct LineRecord {
    address: U64,
    /// For each word of the line, a bit for each byte that is to be stored.
    masks: [u8; LINE_WORDS],
    bytes: [u8; LINE_BYTES],
}

impl LineRecord {
    /// Where a record's line begins in the record.
    pub const BYTES_OFFSET: usize = std::mem::offset_of!(LineRecord, bytes);

    /// Returns the line's first address.
    pub fn address(&self) -> u64 {
        self.address.get()
    }

    /// Whether the record names a whole line.
    pub fn is_aligned(&self) -> bool {
        self.address().is_multiple_of(LINE_BYTES as u64)
    }

    /// Returns the runs of bytes that are to be stored, as ascending offsets in the line.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let is_changed = |at: &usize| self.masks[at / 8] >> (at % 8) & 1 != 0;
        let mut next = 0;
        std::iter::from_fn(move || {
            let start = (next..LINE_BYTES).find(is_changed)?;
            next = (start..LINE_BYTES).find(|at| !is_changed(at)).unwrap_or(LINE_BYTES);
            Some(start..next)
        })
    }
}

/// A bit for each byte of a block.
#[derive(Clone)]
pub struct ChangeMask([[u8; LINE_WORDS]; LINES]);

impl ChangeMask {
    /// Makes a mask in which no byte is marked.
    pub fn empty() -> Box<ChangeMask> {
        Box::new(ChangeMask([[0; LINE_WORDS]; LINES]))
    }

    /// Marks the bytes in which two blocks differ.
    pub fn add_differences(&mut self, old: &Block, new: &Block) {
        for ((masks, old), new) in self.0.iter_mut().zip(lines_of(old)).zip(lines_of(new)) {
            if old == new {
                continue;
            }
            for ((mask, old), new) in masks.iter_mut().zip(old.as_chunks().0).zip(new.as_chunks().0) {
                *mask |= nonzero_bytes(u64::from_le_bytes(*old) ^ u64::from_le_bytes(*new));
            }
        }
    }

    /// Marks the bytes that another mask marks.
    pub fn add(&mut self, other: &ChangeMask) {
        for (mask, other) in self.0.as_flattened_mut().iter_mut().zip(other.words()) {
            *mask |= other;
        }
    }

    /// Returns the bits for each word of the block.
    pub(crate) fn words(&self) -> &[u8] {
        self.0.as_flattened()
    }

    /// Returns how many lines have a marked byte.
    pub fn line_count(&self) -> usize {
        self.0.iter().filter(|masks| **masks != [0; LINE_WORDS]).count()
    }

    /// Appends the records that store the marked bytes of a block at an address.
    pub fn write_records(&self, address: u64, block: &Block, out: &mut Vec<u8>) {
        for (index, (masks, bytes)) in self.0.iter().zip(lines_of(block)).enumerate() {
            if *masks != [0; LINE_WORDS] {
                let address = U64::new(address + (index * LINE_BYTES) as u64);
                out.extend_from_slice(LineRecord { address, masks: *masks, bytes: *bytes }.as_bytes());
            }
        }
    }
}

fn lines_of(block: &Block) -> &[[u8; LINE_BYTES]] {
    block.as_chunks().0
}

/// Whether two blocks differ in more than `count` lines.
pub fn differs_in_more_lines(old: &Block, new: &Block, count: usize) -> bool {
    lines_of(old).iter().zip(lines_of(new)).filter(|(old, new)| old != new).nth(count).is_some()
}

/// Returns a mask with a bit for each byte of a word that is not zero.
pub(crate) fn nonzero_bytes(word: u64) -> u8 {
    const LOW_BITS: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    // The sum carries into a byte's top bit if any other bit is set. The product then gathers the top bits in one byte.
    let top_bits = (word | ((word & LOW_BITS) + LOW_BITS)) & !LOW_BITS;
    (top_bits.wrapping_mul(0x0002_0408_1020_4081) >> 56) as u8
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ZEROS, boxed};

    #[test]
    fn records_hold_exactly_the_changed_bytes() {
        let mut block = boxed(&ZEROS);
        for at in [0, 5, 6, 7, 8, 511, BLOCK_BYTES - 1] {
            block[at] = 0x80;
        }
        let mut mask = ChangeMask::empty();
        mask.add_differences(&ZEROS, &block);
        assert_eq!(mask.line_count(), 2);
        assert!(differs_in_more_lines(&ZEROS, &block, 1) && !differs_in_more_lines(&ZEROS, &block, 2));
        let mut bytes = Vec::new();
        mask.write_records(0x10000, &block, &mut bytes);
        let [first, last] = <[LineRecord]>::ref_from_bytes(&bytes).unwrap() else { panic!("two records") };
        assert_eq!((first.address(), Vec::from_iter(first.runs())), (0x10000, vec![0..1, 5..9, 511..512]));
        assert_eq!((last.address(), last.runs().next()), (0x1fe00, Some(511..512)));
        assert_eq!(bytes[LineRecord::BYTES_OFFSET..][..LINE_BYTES], block[..LINE_BYTES]);
    }
}
