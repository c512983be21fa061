//! Decides which blocks of a paged mirror to fetch, and which to keep when the GPU gets work. It does no I/O.

use std::ops::Range;
use std::time::Duration;

use outboard_base::Map;
use outboard_blocks::Digest;
use outboard_protocol::calls::{BLOCK_LEN, MAX_FETCH_BYTES};
use rangemap::RangeSet;

/// After each so many scattered faults, a fault fetches twice as much around itself.
const FAULTS_PER_DOUBLING: u64 = 32;
/// The most that a scattered fault fetches, which is also the most that NVIDIA's driver moves for one.
const MAX_SCATTERED_BYTES: u64 = 2 << 20;
/// A fetch that takes no longer than this costs less than keeping its blocks would.
const CHEAP_FETCH: Duration = Duration::from_micros(400);
/// What held blocks cost each launch, besides comparing them: the worker has to look for changes in them.
const COST_OF_HOLDING: Duration = Duration::from_micros(50);

/// Which blocks of one mirror are here or on their way, and what the program's habits have been.
#[derive(Default)]
pub struct Residence {
    /// The blocks that are held, or have been asked for.
    present: RangeSet<u64>,
    /// How many faults have continued no run since blocks were last given up.
    scattered_faults: u64,
    /// A part of the digest that each block had when it was last fetched.
    last_digests: Map<u64, u32>,
    /// The blocks that the program is likely to read again before the GPU changes them.
    worth_keeping: RangeSet<u64>,
}

impl Residence {
    /// Counts blocks as present.
    pub fn add(&mut self, range: Range<u64>) {
        self.present.insert(range);
    }

    /// Counts blocks as absent.
    pub fn remove(&mut self, range: Range<u64>) {
        self.present.remove(range);
        self.scattered_faults = 0;
    }

    /// Returns the first absent blocks in a range, as many as one fetch may have. They count as present from now on.
    pub fn take_first_absent(&mut self, range: &Range<u64>) -> Option<Range<u64>> {
        let gap = self.present.gaps(range).next()?;
        let wanted = gap.start..gap.end.min(gap.start + MAX_FETCH_BYTES);
        self.add(wanted.clone());
        Some(wanted)
    }

    /// Returns what to fetch for a fault in a block of the mirror at `bounds`. That counts as present from now on.
    ///
    /// A program that has gone through some blocks in a row is likely to go through as many again.
    pub fn plan_fetch(&mut self, block: u64, bounds: &Range<u64>) -> Option<Range<u64>> {
        let run = self.present.get(&block).or_else(|| self.present.get(&block.checked_sub(BLOCK_LEN)?));
        let Some(run) = run.cloned() else {
            let len_bytes = MAX_SCATTERED_BYTES.min(BLOCK_LEN << (self.scattered_faults / FAULTS_PER_DOUBLING).min(8));
            self.scattered_faults += 1;
            let start = block / len_bytes * len_bytes;
            let around = start.max(bounds.start)..(start + len_bytes).min(bounds.end);
            let gap = self.present.gaps(&around).find(|gap| gap.contains(&block))?;
            self.add(gap.clone());
            return Some(gap);
        };
        let ahead_bytes = (block - run.start).clamp(BLOCK_LEN, MAX_FETCH_BYTES);
        if run.end - block > ahead_bytes / 2 || run.end == bounds.end {
            return None;
        }
        self.take_first_absent(&(run.end..bounds.end.min(block + ahead_bytes)))
    }

    /// Notes a block that has been fetched. If it is the same as last time, giving it up was a waste.
    pub fn note_fetched(&mut self, block: u64, Digest([digest, ..]): Digest) {
        if let Some(last) = self.last_digests.insert(block, digest) {
            self.set_worth_keeping(block..block + BLOCK_LEN, last == digest);
        }
    }

    /// Says whether some blocks should stay here while the GPU works.
    pub fn set_worth_keeping(&mut self, range: Range<u64>, is_worth_keeping: bool) {
        if is_worth_keeping { self.worth_keeping.insert(range) } else { self.worth_keeping.remove(range) }
    }

    /// Whether a block should stay here while the GPU works.
    pub fn is_worth_keeping(&self, block: u64) -> bool {
        self.worth_keeping.contains(&block)
    }
}

/// How long a session may go on keeping blocks: until that has cost as much as fetching them did.
#[derive(Default)]
pub struct KeepingBudget(Duration);

impl KeepingBudget {
    /// Adds the time that the program has waited for a fetch.
    pub fn earn(&mut self, waited: Duration) {
        self.0 += waited.saturating_sub(CHEAP_FETCH);
    }

    /// Pays for one launch, for which comparing took some time.
    pub fn spend(&mut self, compared_for: Duration) {
        self.0 = self.0.saturating_sub(compared_for + COST_OF_HOLDING);
    }

    /// Whether blocks may still be kept.
    pub fn allows_keeping(&self) -> bool {
        !self.0.is_zero()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOUNDS: Range<u64> = 1 << 40..(1 << 40) + (1 << 30);

    /// Touches blocks by their numbers, and returns the size of each fetch.
    fn fetches(numbers: impl Iterator<Item = u64>) -> Vec<u64> {
        let mut residence = Residence::default();
        let mut sizes = Vec::new();
        for block in numbers.map(|number| BOUNDS.start + number * BLOCK_LEN) {
            if !residence.present.contains(&block) {
                let wanted = residence.plan_fetch(block, &BOUNDS).unwrap();
                assert!(wanted.contains(&block) && BOUNDS.start <= wanted.start && wanted.end <= BOUNDS.end);
                sizes.push(wanted.end - wanted.start);
            }
        }
        sizes
    }

    #[test]
    fn a_few_touches_fetch_one_block_each() {
        assert_eq!(fetches((0..32).map(|index| index * 500)), [BLOCK_LEN; 32]);
    }

    #[test]
    fn a_whole_mirror_takes_few_fetches_in_any_order() {
        let count = (BOUNDS.end - BOUNDS.start) / BLOCK_LEN;
        let upwards = fetches(0..count);
        let downwards = fetches((0..count).rev());
        let scattered = fetches((0..count).map(|index| index * 7919 % count));
        for (sizes, most) in [(upwards, 80), (downwards, 700), (scattered, 1000)] {
            assert_eq!(sizes.iter().sum::<u64>(), 1 << 30);
            assert!(sizes.len() <= most, "{} fetches", sizes.len());
        }
    }
}
