//! Pools of pinned buffers through which copies pass, so that the driver never waits to take or deliver their bytes.
//!
//! A slot's bytes are reached only through its pool, so no reference to them outlives the pool.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use outboard_abi::cuda::*;
use outboard_protocol::calls::Side;
use outboard_protocol::calls::frame::PIECE_BYTES;

use super::copy::CheckedSide;
use super::result::{CudaResult, output};
use super::table::Driver;

/// The size of the blocks that slots are cut from. Pinning costs much more than a small copy, so small slots share one.
const BLOCK_BYTES: usize = PIECE_BYTES;
/// The sizes of slots. The index of a size is its class.
const SLOT_BYTES: [usize; 4] = [1 << 10, 16 << 10, 128 << 10, BLOCK_BYTES];
/// The class of the slots that are a whole block. Only their blocks are freed before the pool is.
const WHOLE_BLOCK: usize = SLOT_BYTES.len() - 1;

/// A number that no other pool of the process has had.
#[derive(Clone, Copy, PartialEq, Eq)]
struct PoolId(u64);

/// The right to use one buffer of a pool. A slot that is dropped is lost to its pool.
pub struct StagingSlot {
    pool: PoolId,
    start: *mut u8,
    len_bytes: usize,
    class: usize,
}

impl StagingSlot {
    /// Returns how much pinned memory the slot takes.
    pub fn capacity_bytes(&self) -> usize {
        SLOT_BYTES[self.class]
    }

    /// Returns the slot as one side of a copy. The slot must hold exactly the rows of `extent`.
    pub fn as_side(&self, extent: [u64; 3]) -> CudaResult<CheckedSide> {
        if StagingSlot::bytes_for(extent)? != self.len_bytes {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        Ok(CheckedSide { side: Side::packed(self.start as u64, extent), extent })
    }

    /// Returns the size of the rows of `extent`, with no gaps between them.
    pub fn bytes_for(extent: [u64; 3]) -> CudaResult<usize> {
        let bytes = extent.into_iter().try_fold(1usize, |bytes, length| bytes.checked_mul(length as usize));
        bytes.ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Names the slot's first word, unless the slot is a whole block.
    pub fn first_word(&self) -> Option<StagingWord> {
        (self.class != WHOLE_BLOCK).then_some(StagingWord { pool: self.pool, start: self.start.cast() })
    }
}

/// The name of a word in a pool, which stays mapped for as long as that pool lives.
#[derive(Clone, Copy)]
pub struct StagingWord {
    pool: PoolId,
    start: *mut u32,
}

impl StagingWord {
    /// Returns the address at which the GPU reaches the word.
    pub fn address(self) -> CUdeviceptr {
        self.start as CUdeviceptr
    }
}

/// The staging buffers of one context.
pub struct StagingPool {
    id: PoolId,
    blocks: Vec<*mut u8>,
    /// The starts of the free slots, by class.
    free: [Vec<*mut u8>; SLOT_BYTES.len()],
}

impl StagingPool {
    /// How many sizes of slots there are.
    pub const CLASSES: usize = SLOT_BYTES.len();
    /// The size of one block.
    pub const BLOCK_BYTES: usize = BLOCK_BYTES;

    /// Makes a pool with no blocks.
    pub fn new() -> StagingPool {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        StagingPool { id: PoolId(NEXT_ID.fetch_add(1, Relaxed)), blocks: Vec::new(), free: Default::default() }
    }

    fn class_for(len_bytes: usize) -> CudaResult<usize> {
        SLOT_BYTES.iter().position(|size| len_bytes <= *size).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Takes a free slot for `len_bytes`, or returns `None` if the pool must grow first.
    pub fn take(&mut self, len_bytes: usize) -> CudaResult<Option<StagingSlot>> {
        let class = StagingPool::class_for(len_bytes)?;
        Ok(self.free[class].pop().map(|start| StagingSlot { pool: self.id, start, len_bytes, class }))
    }

    /// Pins one more block in the current context, and cuts it into slots that hold `len_bytes`.
    pub fn grow(&mut self, driver: &Driver, len_bytes: usize) -> CudaResult {
        let class = StagingPool::class_for(len_bytes)?;
        // SAFETY: the only pointer is the output.
        let block = output(|block| unsafe { (driver.cuMemHostAlloc)(block, BLOCK_BYTES, 0) })?.cast::<u8>();
        self.blocks.push(block);
        let offsets = (0..BLOCK_BYTES).step_by(SLOT_BYTES[class]);
        self.free[class].extend(offsets.map(|offset| block.wrapping_add(offset)));
        Ok(())
    }

    /// Makes a slot free again. The GPU must have finished with it.
    pub fn give_back(&mut self, slot: StagingSlot) {
        if slot.pool == self.id {
            self.free[slot.class].push(slot.start);
        }
    }

    /// Returns a slot's bytes, or none if the slot is of another pool. The GPU must have finished writing them.
    pub fn bytes<'a>(&'a self, slot: &'a StagingSlot) -> &'a [u8] {
        if slot.pool != self.id {
            return &[];
        }
        // SAFETY: the slot lies in a block of this pool, which frees no block that has a slot out.
        unsafe { std::slice::from_raw_parts(slot.start, slot.len_bytes) }
    }

    /// As [`StagingPool::bytes`], for filling a slot before the driver is given it.
    pub fn bytes_mut<'a>(&'a mut self, slot: &'a mut StagingSlot) -> &'a mut [u8] {
        if slot.pool != self.id {
            return &mut [];
        }
        // SAFETY: as in `bytes`, and every other reference into the pool has ended with the borrow of `self`.
        unsafe { std::slice::from_raw_parts_mut(slot.start, slot.len_bytes) }
    }

    /// Returns a word that the GPU may be writing, or `None` if the word is of another pool.
    pub fn word(&self, word: StagingWord) -> Option<&AtomicU32> {
        if word.pool != self.id {
            return None;
        }
        // SAFETY: slots are aligned, and a block that was cut into small slots lives as long as the pool.
        Some(unsafe { AtomicU32::from_ptr(word.start) })
    }

    /// Returns how many blocks the pool has pinned.
    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    /// Whether [`StagingPool::free_unused_block`] would free anything.
    pub fn has_unused_block(&self) -> bool {
        !self.free[WHOLE_BLOCK].is_empty()
    }

    /// Frees one block that is a single free slot. The driver waits for the GPU to do so.
    pub fn free_unused_block(&mut self, driver: &Driver) {
        let Some(block) = self.free[WHOLE_BLOCK].pop() else { return };
        self.blocks.retain(|other| *other != block);
        // SAFETY: the driver allocated the block, and its only slot was free.
        unsafe { (driver.cuMemFreeHost)(block.cast()) };
    }

    /// Frees all blocks. This must come before the pool's context is destroyed.
    pub fn free(self, driver: &Driver) {
        for block in self.blocks {
            // SAFETY: the driver allocated the block, and slots give no access to it without this pool.
            unsafe { (driver.cuMemFreeHost)(block.cast()) };
        }
    }
}

impl Driver {
    /// Pins one page that the GPU can reach, to show that the driver can. The page lasts until the process exits.
    pub(crate) fn try_pinning(&self) -> CudaResult {
        // SAFETY: the only pointer is the output.
        output(|page| unsafe { (self.cuMemHostAlloc)(page, 4096, CU_MEMHOSTALLOC_DEVICEMAP) })?;
        Ok(())
    }
}
