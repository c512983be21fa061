//! [`Heap`]: the allocator behind `malloc` and `free` in kernels.

use std::collections::BTreeMap;

use crate::space::Allocation;

const ALIGNMENT: u64 = 16;

/// A context's heap.
pub struct Heap {
    memory: Allocation,
    len_bytes: u64,
    /// The end offset of each piece that is in use, by its start offset.
    used: BTreeMap<u64, u64>,
}

impl Heap {
    /// Allocates an empty heap.
    pub fn new(len_bytes: u64) -> crate::Result<Heap> {
        Ok(Heap { memory: Allocation::new(len_bytes)?, len_bytes, used: BTreeMap::new() })
    }

    /// Returns the address of a new piece, unless the heap has no gap that is large enough.
    pub fn allocate(&mut self, len_bytes: u64) -> Option<u64> {
        let len_bytes = len_bytes.max(1).checked_next_multiple_of(ALIGNMENT)?;
        // The gaps are searched from the top down, since that is where room usually is.
        let gap_starts = self.used.values().rev().copied().chain([0]);
        let gap_ends = [self.len_bytes].into_iter().chain(self.used.keys().rev().copied());
        let (start, _) = gap_starts.zip(gap_ends).find(|(start, end)| end - start >= len_bytes)?;
        self.used.insert(start, start + len_bytes);
        Some(self.memory.address() + start)
    }

    /// Frees the piece at an address, and returns whether there was one.
    pub fn free(&mut self, address: u64) -> bool {
        self.used.remove(&address.wrapping_sub(self.memory.address())).is_some()
    }
}
