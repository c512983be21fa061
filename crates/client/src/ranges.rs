//! A set of free address ranges, from which the tightest fit is taken. Every operation takes logarithmic time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A set of free addresses.
#[derive(Default)]
pub struct Ranges {
    /// The end of each range, by its start. No two ranges touch.
    by_start: BTreeMap<u64, u64>,
    /// The length and the start of each range.
    by_length: BTreeSet<(u64, u64)>,
}

impl Ranges {
    /// Makes a set of one range.
    pub fn of(range: Range<u64>) -> Ranges {
        let mut ranges = Ranges::default();
        ranges.give(range);
        ranges
    }

    /// Returns the ranges in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.by_start.iter().map(|(start, end)| *start..*end)
    }

    fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.by_length.insert((range.end - range.start, range.start));
            self.by_start.insert(range.start, range.end);
        }
    }

    /// Removes the range that begins at `start`, if there is one, and returns its end.
    fn remove(&mut self, start: u64) -> Option<u64> {
        let end = self.by_start.remove(&start)?;
        self.by_length.remove(&(end - start, start));
        Some(end)
    }

    /// Adds a range, and joins it with its neighbours.
    pub fn give(&mut self, range: Range<u64>) {
        let before = self.by_start.range(..range.start).next_back().filter(|(_, end)| **end == range.start);
        let start = before.map_or(range.start, |(start, _)| *start);
        self.remove(start);
        let end = self.remove(range.end).unwrap_or(range.end);
        self.insert(start..end);
    }

    /// Takes exactly this range, if it is all free.
    pub fn take_at(&mut self, address: u64, len: u64) -> Option<Range<u64>> {
        let wanted = address..address.checked_add(len)?;
        let (&start, &end) = self.by_start.range(..=address).next_back().filter(|(_, end)| **end >= wanted.end)?;
        self.remove(start);
        self.insert(start..wanted.start);
        self.insert(wanted.end..end);
        Some(wanted)
    }

    /// Takes an aligned range from the smallest free range that can hold it.
    pub fn take(&mut self, len: u64, alignment: u64) -> Option<Range<u64>> {
        // The tightest range may lose too much to alignment. A range with room for the worst case cannot.
        let address = [len, len.checked_add(alignment)?].into_iter().find_map(|least| {
            let &(length, start) = self.by_length.range((least, 0)..).next()?;
            start.checked_next_multiple_of(alignment).filter(|address| address - start <= length - len)
        })?;
        self.take_at(address, len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_all_come_back() {
        let (mut ranges, mut taken, mut seed) = (Ranges::of(4096..1 << 24), Vec::<Range<u64>>::new(), 7u64);
        for _ in 0..5000 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            let (len, alignment) = (1 + (seed >> 40) % 9000, 1 << ((seed >> 20) % 13));
            if seed >> 62 == 0 && !taken.is_empty() {
                ranges.give(taken.swap_remove((seed >> 8) as usize % taken.len()));
            } else if let Some(new) = ranges.take(len, alignment) {
                assert!(new.start % alignment == 0 && new.end - new.start == len);
                assert!(taken.iter().all(|old| old.end <= new.start || new.end <= old.start));
                taken.push(new);
            }
        }
        taken.into_iter().for_each(|range| ranges.give(range));
        assert!(ranges.iter().eq(std::iter::once(4096..1 << 24)));
        assert_eq!(ranges.take(u64::MAX - 1, 512), None);
    }
}
