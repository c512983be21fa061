//! A quick test of whether a word of data could be a pointer to host memory that CUDA knows.

use std::ops::Range;

use outboard_protocol::calls::Side;

/// How much data is tested together, with no branch.
const BLOCK_BYTES: usize = 4 << 10;

/// The upper halves of some addresses, from the least to the greatest.
#[derive(Clone, Copy, Default)]
struct UpperHalves {
    first: u32,
    count: u32,
}

impl UpperHalves {
    fn include(&mut self, addresses: Range<u64>) {
        let mut first = upper_half(addresses.start);
        let mut end = upper_half(addresses.end).saturating_add(1);
        if self.count > 0 {
            first = first.min(self.first);
            end = end.max(self.first + self.count);
        }
        *self = UpperHalves { first, count: end - first };
    }

    fn covers(self, word: u64) -> bool {
        upper_half(word).wrapping_sub(self.first) < self.count
    }

    /// Whether any half of any word in a block is one of these.
    ///
    /// This reads every upload, so it is written for vector instructions. Those of every x86-64 CPU compare only signed
    /// 32-bit numbers, so the range is shifted to start at the least of them.
    fn may_be_in(self, block: &[u8]) -> bool {
        if self.count == 0 {
            return false;
        }
        let shift = i32::MIN.wrapping_sub_unsigned(self.first);
        let end = i32::MIN.wrapping_add_unsigned(self.count);
        let halves = block.as_chunks().0.iter().map(|half| i32::from_ne_bytes(*half));
        halves.fold(0, |found, half| found | -i32::from(half.wrapping_add(shift) < end)) != 0
    }
}

fn upper_half(word: u64) -> u32 {
    (word >> 32) as u32
}

/// Lets through every address that has been added, and few other values.
///
/// A session's addresses are far from the program's own, so each kind has a range of its own.
#[derive(Clone, Copy, Default)]
pub struct PointerFilter {
    of_sessions: UpperHalves,
    of_program: UpperHalves,
}

impl PointerFilter {
    /// Adds some of a session's host addresses.
    pub fn add_session_addresses(&mut self, addresses: Range<u64>) {
        self.of_sessions.include(addresses);
    }

    /// Adds addresses of the program's own memory.
    pub fn add_program_addresses(&mut self, addresses: Range<u64>) {
        self.of_program.include(addresses);
    }

    /// Whether a word could be one of the addresses.
    pub fn passes(&self, word: u64) -> bool {
        self.of_sessions.covers(word) | self.of_program.covers(word)
    }

    /// As [`PointerFilter::search`], for the words that will be aligned once the data is at `destination`.
    pub fn search_upload(&self, data: &[u8], destination: Side) -> Vec<u64> {
        let address = destination.span([1, 1, 1]).map_or(0, |span| span.start);
        self.search(data.get((address.wrapping_neg() % 8) as usize..).unwrap_or_default())
    }

    /// Returns the words of some data that pass. The first word starts with the data.
    pub fn search(&self, data: &[u8]) -> Vec<u64> {
        let mut found = Vec::new();
        for block in data.chunks(BLOCK_BYTES) {
            if self.of_sessions.may_be_in(block) || self.of_program.may_be_in(block) {
                let words = block.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
                found.extend(words.filter(|word| self.passes(*word)));
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_of_both_kinds_are_found_among_other_data() {
        let mut filter = PointerFilter::default();
        let mut words = Vec::from_iter(0..1000_u64);
        words[0] = 0x2400_ffff_fff8;
        words[500] = 0x5000_0000_0000;
        words[640] = 0x2401_0000_0010;
        words[999] = 0x7f00_0000_1000;
        let data = Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));
        assert!(filter.search(&data).is_empty());
        filter.add_session_addresses(0x2400_ffff_0000..0x2401_0001_0000);
        filter.add_program_addresses(0x7f00_0000_1000..0x7f00_0000_2000);
        assert_eq!(filter.search(&data), [words[0], words[640], words[999]]);
    }
}
