//! Memory of the GPU's that the worker itself may read and write.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use outboard_protocol::calls::shadow::ShadowCopy;

/// A range that the host can read and write: pinned pages, a managed variable, or a mapping of host memory.
///
/// This is a handle like any other. Whoever frees the memory first forgets the handle and its shadow copies.
#[derive(Clone)]
pub struct HostVisible(Range<u64>);

impl HostVisible {
    /// Names a range that has just been mapped.
    ///
    /// # Safety
    /// The range must be readable and writable, and the memory must be freed only by a wrapper whose description says
    /// that its mirrors must be forgotten first.
    pub(super) unsafe fn new(range: Range<u64>) -> HostVisible {
        HostVisible(range)
    }

    /// Returns the range's first address.
    pub fn start(&self) -> u64 {
        self.0.start
    }

    /// Returns a part of the range, unless `part` is empty, passes the range's ends or splits a word of 8 bytes.
    pub fn part(&self, part: Range<u64>) -> Option<HostVisible> {
        let is_inside = self.0.start <= part.start && part.start < part.end && part.end <= self.0.end;
        let has_whole_words = (part.start | part.end).is_multiple_of(8);
        (is_inside && has_whole_words).then_some(HostVisible(part))
    }

    /// Starts to track which bytes of the range change.
    pub fn shadow_copy(&self) -> ShadowCopy {
        let start = self.0.start.next_multiple_of(8);
        let word_count = self.0.end.saturating_sub(start) as usize / 8;
        // SAFETY: the words are aligned and lie in the range, for which the caller of `new` vouched. Atomics allow the
        // GPU to write them meanwhile.
        ShadowCopy::new(unsafe { std::slice::from_raw_parts(start as *const AtomicU64, word_count) })
    }
}
