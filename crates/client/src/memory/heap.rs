//! Each device's heap: addresses, with chunks of memory behind those that are in use.
//!
//! Chunks are cut to the allocation that first needs them, in whole pages of the GPU. So freeing an allocation frees
//! its memory, whatever its neighbours do. A few chunks stay when they are empty, for the next allocation.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_protocol::calls;

use crate::errors::Outcome;
use crate::memory::credit::{self, GRANULE_BYTES, HasCredits};
use crate::process::device::Device;
use crate::ranges::Ranges;
use crate::transport::session::Session;

/// NVIDIA's driver aligns every allocation so, for textures.
pub const ALIGNMENT_BYTES: u64 = 512;

/// How an allocation may use the chunks that are there already.
#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    /// It takes whole pages if it is large, and keeps no chunk that is larger than it needs.
    Exact,
    /// It is cut from any chunk, as a stream-ordered pool's memory is.
    Pooled,
}

impl Fit {
    /// Returns the length and the alignment to take for a request.
    pub fn shape(self, len_bytes: u64) -> Outcome<(u64, u64)> {
        let alignment = if len_bytes >= GRANULE_BYTES { GRANULE_BYTES } else { ALIGNMENT_BYTES };
        let step = if self == Fit::Exact { alignment } else { ALIGNMENT_BYTES };
        Ok((len_bytes.checked_next_multiple_of(step).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?, alignment))
    }
}

fn pages_of(range: &Range<u64>) -> Range<u64> {
    range.start / GRANULE_BYTES * GRANULE_BYTES..range.end.next_multiple_of(GRANULE_BYTES)
}

struct Chunk {
    len_bytes: u64,
    used_bytes: u64,
}

/// The heap of one device.
pub struct Heap {
    /// The size of the device in whole pages. The heap takes this many addresses from its session at a time.
    pub capacity_bytes: u64,
    /// The size of the empty chunks.
    pub empty_bytes: u64,
    /// The heap's unused addresses.
    pub free: Ranges,
    /// By address.
    chunks: BTreeMap<u64, Chunk>,
    /// The addresses of the chunks that no allocation uses.
    empty: BTreeSet<u64>,
}

impl Heap {
    fn new(memory_bytes: u64) -> Heap {
        Heap {
            capacity_bytes: memory_bytes.next_multiple_of(GRANULE_BYTES),
            empty_bytes: 0,
            free: Ranges::default(),
            chunks: BTreeMap::new(),
            empty: BTreeSet::new(),
        }
    }

    /// Returns the chunks that a range touches, in order.
    pub fn chunks_under(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let before_end = self.chunks.range(..range.end).rev().map(|(start, chunk)| *start..start + chunk.len_bytes);
        let mut touched = Vec::from_iter(before_end.take_while(|chunk| range.start < chunk.end));
        touched.reverse();
        touched
    }

    /// Returns the pages of a range that have no chunk.
    pub fn gaps(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let pages = pages_of(range);
        let mut gaps = Vec::new();
        let mut next = pages.start;
        for chunk in self.chunks_under(&pages).into_iter().chain(std::iter::once(pages.end..pages.end)) {
            if next < chunk.start {
                gaps.push(next..chunk.start);
            }
            next = chunk.end;
        }
        gaps
    }

    /// Returns the empty chunks that a range would keep alive without using all their pages.
    pub fn oversized_chunks(&self, range: &Range<u64>) -> Vec<u64> {
        let pages = pages_of(range);
        let sticks_out = |chunk: &Range<u64>| chunk.start < pages.start || pages.end < chunk.end;
        let starts = self.chunks_under(&pages).into_iter().filter(sticks_out).map(|chunk| chunk.start);
        starts.filter(|start| self.empty.contains(start)).collect()
    }

    /// Takes back an allocation's addresses. No unfinished work may use them, unless a barrier follows that work.
    pub fn give(&mut self, range: Range<u64>) {
        self.change_use(&range, |used_bytes, bytes| used_bytes - bytes);
        self.free.give(range);
    }

    /// Changes how much of each chunk under a range is used. `change` takes the old amount and the range's share.
    fn change_use(&mut self, range: &Range<u64>, change: impl Fn(u64, u64) -> u64) {
        for span in self.chunks_under(range) {
            let Some(chunk) = self.chunks.get_mut(&span.start) else { continue };
            chunk.used_bytes = change(chunk.used_bytes, span.end.min(range.end) - span.start.max(range.start));
            if chunk.used_bytes == 0 {
                self.empty.insert(span.start);
                self.empty_bytes += chunk.len_bytes;
            } else if self.empty.remove(&span.start) {
                self.empty_bytes -= chunk.len_bytes;
            }
        }
    }

    /// Forgets empty chunks, given by their ascending addresses. Returns the runs of addresses that they made up.
    fn remove_chunks(&mut self, starts: &[u64]) -> Vec<Range<u64>> {
        let mut runs = Vec::<Range<u64>>::new();
        for &start in starts {
            let len_bytes = self.chunks.remove(&start).map_or(0, |chunk| chunk.len_bytes);
            self.empty.remove(&start);
            self.empty_bytes -= len_bytes;
            match runs.last_mut().filter(|run| run.end == start) {
                Some(run) => run.end += len_bytes,
                None => runs.push(start..start + len_bytes),
            }
        }
        runs
    }

    /// Returns the highest empty chunks, as many as leave at most `keep_bytes`, by their ascending addresses.
    fn surplus_chunks(&self, keep_bytes: u64) -> Vec<u64> {
        let mut left_bytes = self.empty_bytes;
        let mut surplus = Vec::new();
        for start in self.empty.iter().rev() {
            if left_bytes <= keep_bytes {
                break;
            }
            left_bytes -= self.chunks.get(start).map_or(0, |chunk| chunk.len_bytes);
            surplus.push(*start);
        }
        surplus.reverse();
        surplus
    }
}

/// The heaps of all devices, and the addresses from which they grow.
#[derive(Default)]
pub struct Heaps {
    /// By the device's ordinal.
    heaps: Vec<Heap>,
    /// Each session's device addresses that no heap, reservation or import has.
    unused_addresses: Vec<Ranges>,
}

/// The client's lock, held, with access to the [`Heaps`].
pub trait HasHeaps: HasCredits {
    /// Returns the heaps.
    fn heaps(&mut self) -> &mut Heaps;
}

impl Heaps {
    /// Adds the next session.
    pub fn add_session(&mut self, session: &Session) {
        self.unused_addresses.push(Ranges::of(session.addresses.device.clone()));
    }

    /// Adds the next device.
    pub fn add_device(&mut self, device: &Device) {
        self.heaps.push(Heap::new(device.info.memory_bytes));
    }

    /// Returns a device's heap.
    pub fn of(&mut self, device: &Device) -> &mut Heap {
        &mut self.heaps[device.ordinal as usize]
    }

    /// Returns a session's device addresses that nothing has taken.
    pub fn unused_addresses(&mut self, session: &Session) -> &mut Ranges {
        &mut self.unused_addresses[session.number]
    }

    /// Takes addresses from a heap. They cost nothing, so a heap takes more from its session whenever it has no hole
    /// that is large enough.
    pub fn take_addresses(&mut self, device: &Device, len: u64, alignment: u64) -> Option<Range<u64>> {
        if let Some(range) = self.of(device).free.take(len, alignment) {
            return Some(range);
        }
        let least = len.checked_next_multiple_of(GRANULE_BYTES)?;
        let wanted = least.max(self.of(device).capacity_bytes);
        let unused = self.unused_addresses(device.session);
        let more = unused.take(wanted, GRANULE_BYTES).or_else(|| unused.take(least, GRANULE_BYTES))?;
        self.of(device).free.give(more);
        self.of(device).free.take(len, alignment)
    }
}

/// Fills the gaps of a range with chunks, which the credit must cover, and counts the range as used.
pub fn occupy(lock: &mut impl HasHeaps, device: &Device, range: &Range<u64>, gaps: &[Range<u64>]) -> Outcome {
    let largest = device.max_chunk_bytes();
    for gap in gaps {
        let len = gap.end - gap.start;
        create_chunks(lock, device, gap.start, largest, len / largest)?;
        create_chunks(lock, device, gap.end - len % largest, len % largest, 1)?;
    }
    lock.heaps().of(device).change_use(range, |used_bytes, bytes| used_bytes + bytes);
    if gaps.is_empty() { Ok(()) } else { credit::refill(lock, device) }
}

fn create_chunks(lock: &mut impl HasHeaps, device: &Device, address: u64, chunk_bytes: u64, count: u64) -> Outcome {
    if chunk_bytes * count == 0 {
        return Ok(());
    }
    let heap = lock.heaps().of(device);
    for index in 0..count {
        heap.chunks.insert(address + index * chunk_bytes, Chunk { len_bytes: chunk_bytes, used_bytes: 0 });
    }
    lock.credits().of(device).bytes -= chunk_bytes * count;
    let request = calls::CreateChunks { device: device.index, address, chunk_bytes, count: count as u32 };
    lock.queue().send(device.session.target(), request)?;
    Ok(())
}

/// Releases empty chunks, given by their ascending addresses.
pub fn release_chunks(lock: &mut impl HasHeaps, device: &Device, starts: &[u64]) -> Outcome {
    for run in lock.heaps().of(device).remove_chunks(starts) {
        let len_bytes = run.end - run.start;
        lock.queue().send(device.session.target(), calls::ReleaseChunks { address: run.start, len_bytes })?;
        credit::refund(lock, device, len_bytes)?;
    }
    Ok(())
}

/// Releases the empty chunks beyond `keep_bytes`. Returns whether there were any.
pub fn trim(lock: &mut impl HasHeaps, device: &Device, keep_bytes: u64) -> Outcome<bool> {
    let surplus = lock.heaps().of(device).surplus_chunks(keep_bytes);
    release_chunks(lock, device, &surplus)?;
    Ok(!surplus.is_empty())
}
