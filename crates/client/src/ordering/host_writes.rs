//! Unfinished work that may write the program's memory, or that holds its stream back.

use std::ops::Range;

use crate::ordering::progress::Progress;

/// Every address, for work that may write any.
pub const ANY_ADDRESS: Range<u64> = 0..u64::MAX;
/// No address.
pub const NO_ADDRESS: Range<u64> = 0..0;

/// The fences after unfinished downloads, host functions and waits for values.
pub struct HostWrites<F> {
    /// Each fence, with the host addresses that the work before it may write.
    writes: Vec<(F, Range<u64>)>,
    /// The fence after each call at which the worker holds a stream back.
    holds: Vec<F>,
}

impl<F> Default for HostWrites<F> {
    fn default() -> HostWrites<F> {
        HostWrites { writes: Vec::new(), holds: Vec::new() }
    }
}

/// Appends to a list. Finished items are dropped only when the list is full, so the cost for each item is constant.
fn push_pruning<T>(list: &mut Vec<T>, item: T, is_unfinished: impl Fn(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_unfinished);
        list.reserve(list.len());
    }
    list.push(item);
}

impl<F: Progress> HostWrites<F> {
    /// Notes that the work before a fence may write some host addresses.
    pub fn add_write(&mut self, fence: F, addresses: Range<u64>) {
        push_pruning(&mut self.writes, (fence, addresses), |(fence, _)| !fence.is_done());
    }

    /// Notes that the worker holds a stream back somewhere before a fence.
    pub fn add_hold(&mut self, fence: F) {
        push_pruning(&mut self.holds, fence, |fence| !fence.is_done());
    }

    /// Returns the unfinished work that may write some of `range`, with all the addresses that each may write.
    pub fn find_writers(&mut self, range: &Range<u64>) -> impl Iterator<Item = &(F, Range<u64>)> {
        self.writes.retain(|(fence, _)| !fence.is_done());
        self.writes.iter().filter(|(_, written)| written.start < range.end && range.start < written.end)
    }

    /// Whether the worker may be holding a stream back for as long as the program likes.
    ///
    /// A caller must then not wait for a call to be made, since the program may be waiting for that caller.
    pub fn may_hold_a_stream(&mut self) -> bool {
        self.holds.retain(|fence| !fence.is_done());
        !self.holds.is_empty()
    }
}
