//! Reads a list of blocks from the card, several frames ahead of their use.

use std::collections::VecDeque;
use std::ops::Range;

use outboard_blocks::{BLOCK_BYTES, Block};
use outboard_protocol::calls::{BLOCK_LEN, BLOCKS_IN_FRAME};

use super::copier::{Copier, DOWN_SLOTS, Slot};
use crate::driver::CudaResult;

/// How carefully blocks are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Care {
    /// Nothing is expected to write the blocks meanwhile.
    Once,
    /// Kernels may be writing. Each block is read twice, and only after the blocks before it in the list.
    Twice,
}

/// Blocks that have been read.
pub struct Batch<'a> {
    /// Their positions in the reader's list.
    pub positions: Range<usize>,
    /// Their addresses.
    pub addresses: &'a [u64],
    /// Their contents.
    pub blocks: &'a [Block],
}

/// The state of reading one list.
pub struct Reader {
    addresses: Vec<u64>,
    care: Care,
    /// How many blocks the driver has been asked for.
    asked_count: usize,
    batch_count: usize,
    /// The batches in the driver, oldest first, each with its positions in the list.
    batches: VecDeque<(Slot, Range<usize>)>,
}

impl Reader {
    /// Starts to read the blocks at some addresses, in that order.
    pub fn new(addresses: Vec<u64>, care: Care) -> Reader {
        Reader { addresses, care, asked_count: 0, batch_count: 0, batches: VecDeque::new() }
    }

    /// Whether all blocks have been handed out.
    pub fn is_finished(&self) -> bool {
        self.asked_count == self.addresses.len() && self.batches.is_empty()
    }

    /// Returns the next batch, if it has arrived.
    pub fn poll<'a>(&'a mut self, copier: &'a mut Copier) -> CudaResult<Option<Batch<'a>>> {
        while self.batches.len() < DOWN_SLOTS && self.asked_count < self.addresses.len() {
            self.ask_for_batch(copier)?;
        }
        let Some((slot, positions)) = self.batches.front().cloned() else { return Ok(None) };
        if !copier.has_passed(slot)? {
            return Ok(None);
        }
        self.batches.pop_front();
        let (blocks, first_readings) = copier.blocks(slot).split_at_mut(positions.len());
        if self.care == Care::Twice {
            for (block, first) in blocks.iter_mut().zip(first_readings) {
                outboard_blocks::settle(first, block);
            }
        }
        Ok(Some(Batch { addresses: &self.addresses[positions.clone()], positions, blocks }))
    }

    fn ask_for_batch(&mut self, copier: &mut Copier) -> CudaResult {
        let max_count = if self.care == Care::Twice { BLOCKS_IN_FRAME / 2 } else { BLOCKS_IN_FRAME };
        let positions = self.asked_count..self.addresses.len().min(self.asked_count + max_count);
        let addresses = &self.addresses[positions.clone()];
        let slot = Slot::down(self.batch_count);
        let mut index = 0;
        for run in addresses.chunk_by(|address, next| self.care == Care::Once && address + BLOCK_LEN == *next) {
            let bytes_at = |index: usize| index * BLOCK_BYTES..(index + run.len()) * BLOCK_BYTES;
            if self.care == Care::Twice {
                copier.download(slot, bytes_at(addresses.len() + index), run[0])?;
            }
            copier.download(slot, bytes_at(index), run[0])?;
            index += run.len();
        }
        copier.mark(slot)?;
        self.asked_count = positions.end;
        self.batch_count += 1;
        self.batches.push_back((slot, positions));
        Ok(())
    }
}
