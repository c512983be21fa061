//! Pinned buffers through which copies pass, so that the driver never has to wait to take or deliver their bytes.

use outboard_abi::cuda::*;
use outboard_protocol::calls::frame::PIECE_BYTES;

use crate::Driver;
use crate::context::Context;
use crate::id::Id;
use crate::worker::{Outcome, Worker};

/// Each is carved from blocks of [`PIECE_BYTES`], since pinning costs much more than a small copy.
const SIZES: [usize; 4] = [1 << 10, 16 << 10, 128 << 10, PIECE_BYTES];
const WHOLE_BLOCK: usize = SIZES.len() - 1;
/// A context may always have one block of each size, so that a tenant at its limit can still copy.
const UNCOUNTED_BLOCKS: usize = SIZES.len();

/// The only way to its part of a block. It must go back to its pool, or be forgotten, before the pool is freed.
pub struct Slot {
    start: *mut u8,
    len_bytes: usize,
    size: usize,
}

impl Slot {
    pub fn address(&self) -> u64 {
        self.start as u64
    }

    pub fn capacity_bytes(&self) -> usize {
        SIZES[self.size]
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the slot owns these bytes, and callers look only when the driver has finished with them.
        unsafe { std::slice::from_raw_parts(self.start, self.len_bytes) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the slot owns these bytes, and the driver has not been given them yet.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len_bytes) }
    }
}

/// One context's buffers.
#[derive(Default)]
pub struct Staging {
    blocks: Vec<*mut std::ffi::c_void>,
    free: [Vec<*mut u8>; SIZES.len()],
}

impl Staging {
    pub fn give_back(&mut self, slot: Slot) {
        self.free[slot.size].push(slot.start);
    }

    pub fn free(self, driver: &Driver) {
        self.blocks.into_iter().for_each(|block| _ = cu!(driver, cuMemFreeHost(block)));
    }

    /// The bytes that count against the tenant's limit on host memory.
    fn counted_bytes(&self) -> u64 {
        (self.blocks.len().saturating_sub(UNCOUNTED_BLOCKS) * PIECE_BYTES) as u64
    }

    /// Whether some block could be freed. Only slots that are a whole block are given back.
    fn has_spare(&self) -> bool {
        self.counted_bytes() > 0 && !self.free[WHOLE_BLOCK].is_empty()
    }
}

impl Worker {
    pub fn stage(&mut self, context: Id, len_bytes: usize) -> Outcome<Slot> {
        let size = SIZES.iter().position(|size| len_bytes <= *size).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        if self.context(context)?.staging.free[size].is_empty() {
            self.enter(context)?;
            let block = made!(self.driver, cuMemHostAlloc(_, PIECE_BYTES, 0))?;
            let staging = &mut self.context(context)?.staging;
            staging.blocks.push(block);
            let slots = (0..PIECE_BYTES).step_by(SIZES[size]).map(|offset| block.cast::<u8>().wrapping_add(offset));
            staging.free[size].extend(slots);
            self.count_staging();
        }
        let start = self.context(context)?.staging.free[size].pop().ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(Slot { start, len_bytes, size })
    }

    pub fn has_spare_staging(&self) -> bool {
        self.contexts.values().any(|context| context.staging.has_spare())
    }

    /// Only while the GPU is idle, since freeing pinned memory waits for it.
    pub fn free_spare_staging(&mut self) {
        for id in Vec::from_iter(self.contexts.keys().copied()) {
            let entered = self.enter(id);
            let (Ok(()), Some(Context { staging, .. })) = (entered, self.contexts.get_mut(&id)) else { continue };
            while staging.has_spare() {
                let Some(block) = staging.free[WHOLE_BLOCK].pop() else { break };
                staging.blocks.retain(|other| other.cast() != block);
                let _ = cu!(self.driver, cuMemFreeHost(block.cast()));
            }
        }
        // SAFETY: always safe to call. It gives the kernel the pages of uploads that had waited on the heap.
        unsafe { libc::malloc_trim(0) };
        self.count_staging();
    }

    /// Tells the server how much staging there is now.
    pub fn count_staging(&mut self) {
        self.hold_staging_memory(self.contexts.values().map(|context| context.staging.counted_bytes()).sum());
    }
}
