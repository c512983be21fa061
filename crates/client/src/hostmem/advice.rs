//! What the program has advised about each page of a region of managed memory.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

/// The advice for one region. Each number is a device or the CPU, and each range is whole pages.
#[derive(Clone, Default)]
pub struct Advice {
    /// The pages that are mostly read.
    pub read_mostly: RangeSet<u64>,
    /// The preferred locations.
    pub preferred: RangeMap<u64, i32>,
    /// The pages that each processor will access.
    pub accessed_by: BTreeMap<i32, RangeSet<u64>>,
    /// The destinations of the last prefetches.
    pub prefetched_to: RangeMap<u64, i32>,
}

/// Whether a set has all pages of a range.
pub fn holds_for_all(set: &RangeSet<u64>, pages: &Range<u64>) -> bool {
    set.gaps(pages).next().is_none()
}

/// Returns the location that all pages of a range have, if they have the same.
pub fn common_location(locations: &RangeMap<u64, i32>, pages: &Range<u64>) -> Option<i32> {
    locations.get_key_value(&pages.start).filter(|(range, _)| pages.end <= range.end).map(|(_, location)| *location)
}
