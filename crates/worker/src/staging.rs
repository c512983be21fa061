//! Pinned buffers through which copies pass, so that the driver never has to wait to take or deliver their bytes.

use outboard_abi::cuda::*;
use outboard_wire::Id;
use outboard_wire::frame::PIECE_BYTES;

use crate::Driver;
use crate::worker::{Outcome, Worker};

/// Each is carved from blocks of [`PIECE_BYTES`], since pinning costs much more than a small copy.
const SIZES: [usize; 4] = [1 << 10, 16 << 10, 128 << 10, PIECE_BYTES];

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

/// One context's buffers. The bounds on each stream's work bound it too.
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
        }
        let start = self.context(context)?.staging.free[size].pop().ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(Slot { start, len_bytes, size })
    }
}
