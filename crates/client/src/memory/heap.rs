//! Each device's heap: addresses, with chunks of memory behind those in use.
//!
//! Chunks are cut to the allocation that first needs them, in whole pages of the GPU, so that freeing an allocation
//! frees its memory whatever its neighbours do. A few chunks stay when they are empty, for the next allocation.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::credit::{Credit, Patience};
use super::ranges::Ranges;
use super::{Allocation, GRANULE_BYTES, Origin};
use crate::prelude::*;

/// As NVIDIA's driver aligns allocations, for textures.
const ALIGNMENT_BYTES: u64 = 512;

/// How an allocation may use the memory that is there already.
#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    /// It takes whole pages if it is large, and keeps no chunk that is larger than it needs.
    Exact,
    /// It is cut from any chunk, as a stream-ordered pool's memory is.
    Pooled,
}

impl Fit {
    /// The length and alignment to take for a request.
    pub fn shape(self, len_bytes: u64) -> Outcome<(u64, u64)> {
        let alignment = if len_bytes >= GRANULE_BYTES { GRANULE_BYTES } else { ALIGNMENT_BYTES };
        let step = if self == Fit::Exact { alignment } else { ALIGNMENT_BYTES };
        Ok((len_bytes.checked_next_multiple_of(step).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?, alignment))
    }
}

/// The addresses that an allocation takes from its heap.
pub fn extent(allocation: &Allocation) -> Range<u64> {
    let fit = if matches!(allocation.origin, Origin::Pool(_)) { Fit::Pooled } else { Fit::Exact };
    let (len, _) = fit.shape(allocation.len_bytes).unwrap_or_default();
    allocation.address..allocation.address + len
}

fn pages_of(range: &Range<u64>) -> Range<u64> {
    range.start / GRANULE_BYTES * GRANULE_BYTES..range.end.next_multiple_of(GRANULE_BYTES)
}

struct Chunk {
    len_bytes: u64,
    used_bytes: u64,
}

pub struct Heap {
    pub credit: Credit,
    free: Ranges,
    /// How many addresses it takes from its session at a time.
    growth_bytes: u64,
    /// The largest chunk. Making or swapping one costs about the same whatever its size, but a small card cannot spare
    /// large ones.
    pub chunk_bytes: u64,
    /// By address.
    chunks: BTreeMap<u64, Chunk>,
    empty: BTreeSet<u64>,
    empty_bytes: u64,
}

impl Heap {
    pub fn new(session: &'static Session, index: u32, memory_bytes: u64) -> Heap {
        let small_bytes = (1u64 << (memory_bytes / 512).max(1).ilog2()).max(GRANULE_BYTES);
        let chunk_bytes = if memory_bytes >= 6 << 30 { 64 << 20 } else { small_bytes };
        Heap {
            credit: Credit::new(session, index, (memory_bytes / 32).clamp(2 * chunk_bytes, 1 << 30)),
            free: Ranges::default(),
            growth_bytes: memory_bytes.next_multiple_of(GRANULE_BYTES),
            chunk_bytes,
            chunks: BTreeMap::new(),
            empty: BTreeSet::new(),
            empty_bytes: 0,
        }
    }

    /// The chunks that a range touches, in order.
    pub fn chunks_under(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let chunks = self.chunks.range(..range.end).rev().map(|(start, chunk)| *start..start + chunk.len_bytes);
        let mut touched = Vec::from_iter(chunks.take_while(|chunk| range.start < chunk.end));
        touched.reverse();
        touched
    }

    /// The pages of a range that have no memory.
    fn gaps(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let pages = pages_of(range);
        let mut gaps = Vec::new();
        let mut next = pages.start;
        for chunk in self.chunks_under(&pages).into_iter().chain(std::iter::once(pages.end..pages.end)) {
            gaps.extend((next < chunk.start).then_some(next..chunk.start));
            next = chunk.end;
        }
        gaps
    }

    /// The empty chunks that a range would keep alive without using all their pages.
    fn oversized(&self, range: &Range<u64>) -> Vec<u64> {
        let pages = pages_of(range);
        let sticking_out =
            self.chunks_under(&pages).into_iter().filter(|it| it.start < pages.start || pages.end < it.end);
        sticking_out.map(|chunk| chunk.start).filter(|start| self.empty.contains(start)).collect()
    }

    /// Counts a range as used, or as no longer used.
    fn mark(&mut self, range: &Range<u64>, used: bool) {
        for span in self.chunks_under(range) {
            let Some(chunk) = self.chunks.get_mut(&span.start) else { continue };
            let bytes = span.end.min(range.end) - span.start.max(range.start);
            chunk.used_bytes = if used { chunk.used_bytes + bytes } else { chunk.used_bytes - bytes };
            if chunk.used_bytes == 0 {
                self.empty.insert(span.start);
                self.empty_bytes += chunk.len_bytes;
            } else if self.empty.remove(&span.start) {
                self.empty_bytes -= chunk.len_bytes;
            }
        }
    }

    /// What one allocation could still get without asking the server.
    pub fn spare_bytes(&self) -> u64 {
        self.credit.bytes + self.empty_bytes
    }
}

impl Client {
    pub fn heap(&mut self, ordinal: CUdevice) -> Outcome<&mut Heap> {
        self.memory.heaps.get_mut(ordinal as usize).ok_or(CUDA_ERROR_INVALID_DEVICE)
    }

    /// Addresses cost nothing, so a heap takes more from its session whenever it has no hole that is large enough.
    fn take_addresses(&mut self, ordinal: CUdevice, len: u64, alignment: u64) -> Option<Range<u64>> {
        let memory = &mut self.memory;
        let heap = memory.heaps.get_mut(ordinal as usize)?;
        if let Some(range) = heap.free.take(len, alignment) {
            return Some(range);
        }
        let space = &mut memory.spaces[heap.credit.session.number];
        let least = len.checked_next_multiple_of(GRANULE_BYTES)?;
        let more = space.take(least.max(heap.growth_bytes), GRANULE_BYTES).or_else(|| space.take(least, GRANULE_BYTES));
        heap.free.give(more?);
        heap.free.take(len, alignment)
    }

    /// Gives the address of `len_bytes` of memory, which later work on any stream may use.
    pub fn take_from_heap(&mut self, ordinal: CUdevice, len_bytes: u64, fit: Fit, patience: Patience) -> Outcome<u64> {
        let (len, alignment) = fit.shape(len_bytes)?;
        if len > self.heap(ordinal)?.growth_bytes {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        let mut swept = false;
        loop {
            let Some(range) = self.take_addresses(ordinal, len, alignment) else {
                self.reclaim(ordinal, patience)?;
                continue;
            };
            if fit == Fit::Exact {
                let oversized = self.heap(ordinal)?.oversized(&range);
                self.release_chunks(ordinal, &oversized)?;
            }
            let heap = self.heap(ordinal)?;
            let gaps = heap.gaps(&range);
            let price = gaps.iter().map(|gap| gap.end - gap.start).sum();
            if price == 0 || (swept && price <= heap.credit.bytes) {
                return self.occupy(ordinal, &range, &gaps).map(|()| range.start);
            }
            heap.free.give(range);
            if swept {
                self.raise_credit(ordinal, price, patience)?;
            } else {
                // Memory that streams have freed comes before new memory.
                self.sweep_freed()?;
                swept = true;
            }
        }
    }

    /// Fills the gaps of a range with chunks, which the credit covers.
    fn occupy(&mut self, ordinal: CUdevice, range: &Range<u64>, gaps: &[Range<u64>]) -> Outcome {
        for gap in gaps {
            let largest = self.heap(ordinal)?.chunk_bytes;
            let len = gap.end - gap.start;
            self.make_chunks(ordinal, gap.start, largest, len / largest)?;
            self.make_chunks(ordinal, gap.end - len % largest, len % largest, 1)?;
        }
        self.heap(ordinal)?.mark(range, true);
        if gaps.is_empty() { Ok(()) } else { self.refill_credit(ordinal) }
    }

    fn make_chunks(&mut self, ordinal: CUdevice, address: u64, chunk_bytes: u64, count: u64) -> Outcome {
        if chunk_bytes * count == 0 {
            return Ok(());
        }
        let heap = self.heap(ordinal)?;
        for index in 0..count {
            heap.chunks.insert(address + index * chunk_bytes, Chunk { len_bytes: chunk_bytes, used_bytes: 0 });
        }
        heap.credit.bytes -= chunk_bytes * count;
        let request = calls::CreateChunks { device: heap.credit.index, address, chunk_bytes, count: count as u32 };
        let target = heap.credit.session.target();
        self.send(target, &request.into(), &[])
    }

    /// Gives up empty chunks, by their ascending addresses.
    fn release_chunks(&mut self, ordinal: CUdevice, starts: &[u64]) -> Outcome {
        let heap = self.heap(ordinal)?;
        let target = heap.credit.session.target();
        let mut runs = Vec::<Range<u64>>::new();
        for &start in starts {
            let len_bytes = heap.chunks.remove(&start).map_or(0, |chunk| chunk.len_bytes);
            heap.empty.remove(&start);
            heap.empty_bytes -= len_bytes;
            match runs.last_mut().filter(|run| run.end == start) {
                Some(run) => run.end += len_bytes,
                None => runs.push(start..start + len_bytes),
            }
        }
        for run in runs {
            self.send(
                target,
                &calls::ReleaseChunks { address: run.start, len_bytes: run.end - run.start }.into(),
                &[],
            )?;
            self.refund(ordinal, run.end - run.start)?;
        }
        Ok(())
    }

    /// No unfinished work may use the range, unless a barrier has been put after it.
    pub fn give_to_heap(&mut self, ordinal: CUdevice, range: Range<u64>) {
        if let Ok(heap) = self.heap(ordinal) {
            heap.mark(&range, false);
            heap.free.give(range);
        }
    }

    /// Gives up empty chunks beyond `keep_bytes`, and credit beyond need. Returns whether any chunk went.
    pub fn trim_heap(&mut self, ordinal: CUdevice, keep_bytes: u64) -> Outcome<bool> {
        let heap = self.heap(ordinal)?;
        let mut left_bytes = heap.empty_bytes;
        let mut surplus = Vec::new();
        for start in heap.empty.iter().rev() {
            if left_bytes <= keep_bytes {
                break;
            }
            left_bytes -= heap.chunks.get(start).map_or(0, |chunk| chunk.len_bytes);
            surplus.push(*start);
        }
        surplus.reverse();
        self.release_chunks(ordinal, &surplus).map(|()| !surplus.is_empty())
    }

    /// After a free. A few empty chunks stay, so that allocating and freeing in turn makes none.
    pub fn tidy_heap(&mut self, ordinal: CUdevice) -> Outcome {
        let keep_bytes =
            (2 * self.heap(ordinal)?.chunk_bytes).saturating_add(self.memory.pools.retained_bytes(ordinal));
        self.trim_heap(ordinal, keep_bytes).map(drop)
    }
}
