//! Each device's heap: one range of addresses, with equal chunks of memory behind those in use. Chunks are paid for
//! from a credit that the server grants ahead, so an allocation seldom waits, yet reports out-of-memory itself.

use std::collections::BTreeSet;
use std::ops::Range;

use super::ranges::Ranges;
use super::{Allocation, GRANULE_BYTES};
use crate::client::decode;
use crate::prelude::*;
use crate::session::Fence;

/// As NVIDIA's driver aligns allocations, for textures.
const ALIGNMENT_BYTES: u64 = 512;

pub struct Heap {
    session: &'static Session,
    index: u32,
    free: Ranges,
    /// Making or swapping a chunk costs about the same whatever its size, but a small card cannot spare large ones.
    pub chunk_bytes: u64,
    /// The bytes in use of each chunk that has memory.
    chunks: Map<u64, u64>,
    empty: BTreeSet<u64>,
    used_bytes: u64,
    credit_bytes: u64,
    /// How much credit is kept at hand.
    slack_bytes: u64,
    refill: Option<Ticket>,
}

/// The addresses that an allocation takes from its heap.
pub fn extent(allocation: &Allocation) -> Range<u64> {
    allocation.address..allocation.end().next_multiple_of(ALIGNMENT_BYTES)
}

/// The length and alignment to take for a request.
pub fn shape(len_bytes: u64) -> Outcome<(u64, u64)> {
    let len = len_bytes.checked_next_multiple_of(ALIGNMENT_BYTES).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    Ok((len, if len >= GRANULE_BYTES { GRANULE_BYTES } else { ALIGNMENT_BYTES }))
}

impl Heap {
    pub fn new(session: &'static Session, index: u32, memory_bytes: u64, space: &mut Ranges) -> Heap {
        let small_bytes = (1u64 << (memory_bytes / 512).max(1).ilog2()).max(GRANULE_BYTES);
        let chunk_bytes = if memory_bytes >= 6 << 30 { 64 << 20 } else { small_bytes };
        // Gaps cost only addresses, so there are more of them than memory, as far as the session's range allows.
        let range = [4, 2, 1]
            .into_iter()
            .find_map(|times| space.take((memory_bytes * times).next_multiple_of(chunk_bytes), chunk_bytes));
        Heap {
            session,
            index,
            free: Ranges::of(range.unwrap_or_default()),
            chunk_bytes,
            chunks: Map::default(),
            empty: BTreeSet::new(),
            used_bytes: 0,
            credit_bytes: 0,
            slack_bytes: (memory_bytes / 32).clamp(2 * chunk_bytes, 1 << 30),
            refill: None,
        }
    }

    /// Each chunk that a range touches, with the bytes that it takes of it.
    pub fn parts(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> + use<> {
        let size = self.chunk_bytes;
        let chunks = (range.start / size * size..range.end).step_by(size as usize);
        chunks.map(move |chunk| (chunk, range.end.min(chunk + size) - range.start.max(chunk)))
    }

    /// The chunks that a range lacks, and their price.
    fn missing(&self, range: Range<u64>) -> (Vec<u64>, u64) {
        let missing =
            Vec::from_iter(self.parts(range).map(|part| part.0).filter(|chunk| !self.chunks.contains_key(chunk)));
        let price = missing.len() as u64 * self.chunk_bytes;
        (missing, price)
    }

    /// What the program could still allocate without asking the server.
    pub fn spare_bytes(&self) -> u64 {
        self.credit_bytes + self.chunks.len() as u64 * self.chunk_bytes - self.used_bytes
    }

    /// Groups ascending chunks into runs: each one's start, and how many.
    fn runs(&self, chunks: &[u64]) -> Vec<(u64, u32)> {
        chunks.chunk_by(|a, b| a + self.chunk_bytes == *b).map(|run| (run[0], run.len() as u32)).collect()
    }
}

impl Client {
    pub(super) fn heap(&mut self, ordinal: CUdevice) -> Outcome<&mut Heap> {
        self.memory.heaps.get_mut(ordinal as usize).ok_or(CUDA_ERROR_INVALID_DEVICE)
    }

    /// Gives the address of `len_bytes` of memory, which later work on any stream may use.
    pub fn take_from_heap(&mut self, ordinal: CUdevice, len_bytes: u64) -> Outcome<u64> {
        let (len, alignment) = shape(len_bytes)?;
        let mut swept = false;
        loop {
            let heap = self.heap(ordinal)?;
            let Some(range) = heap.free.take(len, alignment) else {
                self.reclaim(ordinal)?;
                continue;
            };
            let (missing, price) = heap.missing(range.clone());
            if price == 0 || (swept && price <= heap.credit_bytes) {
                return self.occupy(ordinal, range.clone(), &missing).map(|()| range.start);
            }
            heap.free.give(range);
            // Memory that streams have freed comes before new memory.
            if !std::mem::replace(&mut swept, true) {
                self.sweep_freed()?;
            } else if !self.earn(ordinal, price)? {
                self.reclaim(ordinal)?;
            }
        }
    }

    fn occupy(&mut self, ordinal: CUdevice, range: Range<u64>, missing: &[u64]) -> Outcome {
        let heap = self.heap(ordinal)?;
        for (chunk, bytes) in heap.parts(range) {
            *heap.chunks.entry(chunk).or_default() += bytes;
            heap.used_bytes += bytes;
            heap.empty.remove(&chunk);
        }
        heap.credit_bytes -= missing.len() as u64 * heap.chunk_bytes;
        let (target, device, chunk_bytes) = (heap.session.target(), heap.index, heap.chunk_bytes);
        for (address, count) in heap.runs(missing) {
            self.send(target, &Request::Back { device, address, chunk_bytes, count }, &[])?;
        }
        if missing.is_empty() { Ok(()) } else { self.refill_credit(ordinal) }
    }

    /// No unfinished work may use the range, unless a barrier has been put after it.
    pub fn give_to_heap(&mut self, ordinal: CUdevice, range: Range<u64>) {
        self.vacate(ordinal, range.clone());
        self.give_addresses(ordinal, range);
    }

    /// For a range that has been vacated.
    pub fn give_addresses(&mut self, ordinal: CUdevice, range: Range<u64>) {
        self.heap(ordinal).into_iter().for_each(|heap| heap.free.give(range.clone()));
    }

    /// Puts memory behind a range again that was vacated.
    pub fn reoccupy(&mut self, ordinal: CUdevice, range: Range<u64>) -> Outcome {
        loop {
            let heap = self.heap(ordinal)?;
            let (missing, price) = heap.missing(range.clone());
            if price <= heap.credit_bytes {
                return self.occupy(ordinal, range, &missing);
            }
            if !self.earn(ordinal, price)? {
                self.reclaim(ordinal)?;
            }
        }
    }

    /// Gives up a range's memory, and keeps its addresses.
    pub fn vacate(&mut self, ordinal: CUdevice, range: Range<u64>) {
        let Ok(heap) = self.heap(ordinal) else { return };
        for (chunk, bytes) in heap.parts(range) {
            let used = heap.chunks.entry(chunk).or_default();
            *used -= bytes;
            heap.used_bytes -= bytes;
            heap.empty.extend((*used == 0).then_some(chunk));
        }
    }

    /// Gives up empty chunks beyond `keep_bytes`, and credit beyond need. Returns whether any chunk went.
    pub fn trim_heap(&mut self, ordinal: CUdevice, keep_bytes: u64) -> Outcome<bool> {
        let heap = self.heap(ordinal)?;
        let Some(&first) = heap.empty.iter().nth((keep_bytes / heap.chunk_bytes) as usize) else { return Ok(false) };
        let surplus = Vec::from_iter(heap.empty.split_off(&first));
        surplus.iter().for_each(|chunk| _ = heap.chunks.remove(chunk));
        let (target, bytes) = (heap.session.target(), surplus.len() as u64 * heap.chunk_bytes);
        for (address, count) in heap.runs(&surplus) {
            self.send(target, &Request::Unback { address, count }, &[])?;
        }
        self.refund(ordinal, bytes).map(|()| true)
    }

    /// After a free. A few empty chunks stay, so that allocating and freeing in turn makes none.
    pub fn tidy_heap(&mut self, ordinal: CUdevice) -> Outcome {
        let keep_bytes =
            (2 * self.heap(ordinal)?.chunk_bytes).saturating_add(self.memory.pools.retained_bytes(ordinal));
        self.trim_heap(ordinal, keep_bytes).map(drop)
    }

    /// The last resort before out-of-memory, which it reports if it finds nothing.
    fn reclaim(&mut self, ordinal: CUdevice) -> Outcome {
        if self.await_freed()? || self.trim_heap(ordinal, 0)? { Ok(()) } else { Err(CUDA_ERROR_OUT_OF_MEMORY) }
    }

    /// Takes credit for memory outside the heap.
    pub fn spend(&mut self, ordinal: CUdevice, bytes: u64) -> Outcome {
        while self.heap(ordinal)?.credit_bytes < bytes {
            if !self.earn(ordinal, bytes)? {
                self.reclaim(ordinal)?;
            }
        }
        self.heap(ordinal)?.credit_bytes -= bytes;
        Ok(())
    }

    /// For memory that the worker has been told to release.
    pub fn refund(&mut self, ordinal: CUdevice, bytes: u64) -> Outcome {
        let heap = self.heap(ordinal)?;
        heap.credit_bytes += bytes;
        if heap.credit_bytes <= 2 * heap.slack_bytes {
            return Ok(());
        }
        let bytes = heap.credit_bytes - heap.slack_bytes;
        heap.credit_bytes -= bytes;
        let (target, device) = (heap.session.target(), heap.index);
        self.send(target, &Request::ReturnCredit { device, bytes }, &[])
    }

    /// Asks for more credit if it is running low, without waiting for the answer.
    pub fn refill_credit(&mut self, ordinal: CUdevice) -> Outcome {
        if self.heap(ordinal)?.refill.is_some_and(|refill| refill.is_answered()) {
            self.collect_refill(ordinal, false)?;
        }
        let heap = self.heap(ordinal)?;
        if heap.refill.is_none() && heap.credit_bytes < heap.slack_bytes {
            let request =
                Request::AskCredit { device: heap.index, need_bytes: heap.chunk_bytes, want_bytes: heap.slack_bytes };
            let target = heap.session.target().replying();
            let ticket = self.post(target, &request, &[], Fence::Plain)?;
            self.heap(ordinal)?.refill = Some(ticket);
        }
        Ok(())
    }

    /// Returns whether that brought any credit. With `waits`, the caller has not just waited for another reply.
    pub fn collect_refill(&mut self, ordinal: CUdevice, waits: bool) -> Outcome<bool> {
        let Some(ticket) = self.heap(ordinal)?.refill.take() else { return Ok(false) };
        let reply = self.unlocked(|| ticket.reply_costing(waits && !ticket.is_answered()))?;
        let granted: u64 = reply.result.and_then(|()| decode(&mut &reply.answer[..]))?;
        self.heap(ordinal)?.credit_bytes += granted;
        Ok(granted > 0)
    }

    /// Tries to bring the credit up to `bytes`. Returns whether it is worth looking again.
    fn earn(&mut self, ordinal: CUdevice, bytes: u64) -> Outcome<bool> {
        if self.collect_refill(ordinal, true)? {
            return Ok(true);
        }
        let heap = self.heap(ordinal)?;
        let need_bytes = bytes.saturating_sub(heap.credit_bytes).max(1);
        let request = Request::AskCredit {
            device: heap.index,
            need_bytes,
            want_bytes: need_bytes.saturating_add(heap.slack_bytes),
        };
        let target = heap.session.target();
        let granted: u64 = self.ask(target, &request)?;
        self.heap(ordinal)?.credit_bytes += granted;
        Ok(granted > 0)
    }
}
