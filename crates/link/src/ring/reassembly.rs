//! Which bytes of an inbound stream have arrived, when its segments come in any order. No I/O.
//!
//! The soundness of `segments.rs` rests on one promise: until a reserved range is completed or cancelled, no other
//! reservation overlaps it and [`Reassembly::received`] does not pass its start.

use std::ops::Range;

use super::violation::Violation;

/// A correct peer leaves gaps only between the segments of its secondary connections, and far fewer of those fit in
/// a ring.
const MAX_RANGES: usize = 4096;

/// The state of one inbound stream.
#[derive(Default)]
pub(super) struct Reassembly {
    received: u64,
    /// What is reserved or has arrived beyond `received`: in order, and disjoint.
    ranges: Vec<PendingRange>,
}

struct PendingRange {
    range: Range<u64>,
    has_arrived: bool,
}

impl Reassembly {
    /// A stream of which all bytes before `received` have arrived.
    pub fn starting_at(received: u64) -> Self {
        Self { received, ranges: Vec::new() }
    }

    /// The position before which every byte has arrived.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Gives the caller the sole right to write `range`, which is not empty.
    pub fn reserve(&mut self, range: Range<u64>) -> Result<(), Violation> {
        let index = self.ranges.partition_point(|pending| pending.range.end <= range.start);
        let overlaps_next = self.ranges.get(index).is_some_and(|next| next.range.start < range.end);
        if range.start < self.received || overlaps_next {
            return Err(Violation("the same bytes twice"));
        }
        if self.ranges.len() >= MAX_RANGES {
            return Err(Violation("too many scattered segments"));
        }
        self.ranges.insert(index, PendingRange { range, has_arrived: false });
        Ok(())
    }

    /// Notes that the reserved range which begins at `start` has been written.
    pub fn complete(&mut self, start: u64) {
        let Some(index) = self.ranges.iter().position(|pending| pending.range.start == start) else { return };
        self.ranges[index].has_arrived = true;
        self.merge_with_next(index);
        if index > 0 {
            self.merge_with_next(index - 1);
        }
        if self.ranges[0].has_arrived && self.ranges[0].range.start == self.received {
            self.received = self.ranges.remove(0).range.end;
        }
    }

    /// Gives up the reserved range that begins at `start`.
    pub fn cancel(&mut self, start: u64) {
        self.ranges.retain(|pending| pending.range.start != start);
    }

    /// Forgets the ranges that have arrived beyond a gap.
    pub fn discard_out_of_order(&mut self) {
        self.ranges.retain(|pending| !pending.has_arrived);
    }

    /// Joins the range at `index` and the next, if both have arrived and no gap lies between them.
    fn merge_with_next(&mut self, index: usize) {
        let [first, next, ..] = &mut self.ranges[index..] else { return };
        if first.has_arrived && next.has_arrived && first.range.end == next.range.start {
            first.range.end = next.range.end;
            self.ranges.remove(index + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_count_once_all_before_them_have_arrived() {
        let mut incoming = Reassembly::default();
        for range in [20..30, 0..10, 10..20, 40..50] {
            incoming.reserve(range).unwrap();
        }
        let mut after = Vec::new();
        for start in [20, 40, 0, 10] {
            incoming.complete(start);
            after.push(incoming.received());
        }
        assert_eq!(after, [0, 0, 10, 30]);
        for twice in [29..31, 39..41, 49..60, 35..55] {
            assert!(incoming.reserve(twice).is_err());
        }
        assert!((0..=MAX_RANGES as u64).any(|index| incoming.reserve(100 + 2 * index..101 + 2 * index).is_err()));
    }

    #[test]
    fn a_range_stays_reserved_until_it_is_completed_or_cancelled() {
        let mut incoming = Reassembly::default();
        incoming.reserve(0..10).unwrap();
        incoming.reserve(10..20).unwrap();
        incoming.complete(10);
        incoming.discard_out_of_order();
        assert!(incoming.reserve(0..10).is_err());
        incoming.cancel(0);
        incoming.reserve(0..20).unwrap();
        incoming.complete(0);
        assert_eq!(incoming.received(), 20);
    }
}
