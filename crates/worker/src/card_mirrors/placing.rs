//! The jobs that give a mirror its memory, and that move that memory between card and host.

use std::ops::Range;

use outboard_protocol::calls::frame::PIECE_BYTES;

use super::copier::{Copier, Slot};
use super::step::{Situation, Step};
use crate::driver::CudaResult;
use crate::hostmem::GpuActivity;
use crate::vram::{MirrorChunks, PlannedChunk};

/// How much is filled with zeros in one step, if that is done by copies.
const COPIED_ZEROS_BYTES: u64 = 128 << 20;

/// The job that makes a new mirror's chunks, and fills the mirror with zeros.
pub struct Clear {
    /// What has not been filled yet.
    rest: Range<u64>,
}

impl Clear {
    /// Makes the job for a mirror's range.
    pub fn new(range: Range<u64>) -> Clear {
        Clear { rest: range }
    }

    /// Takes the job one step further.
    pub fn step(
        &mut self,
        chunks: &mut MirrorChunks,
        copier: &mut Copier,
        situation: &mut Situation,
    ) -> CudaResult<Step> {
        let slot = Slot::down(0);
        if !copier.has_passed(slot)? {
            return Ok(Step::Waiting);
        }
        if self.rest.is_empty() {
            return Ok(Step::Done);
        }
        let part = self.rest.start..self.rest.end.min(self.rest.start + COPIED_ZEROS_BYTES);
        if let Some(planned) = chunks.next_planned(&part) {
            if !situation.allows(planned) {
                return Ok(Step::NeedsRoom(planned));
            }
            chunks.make(planned, &mut situation.parts)?;
            return Ok(Step::Advanced);
        }
        if situation.gpu == GpuActivity::Idle {
            copier.zero(&part)?;
        } else {
            copier.bytes(slot).fill(0);
            for address in part.clone().step_by(PIECE_BYTES) {
                copier.upload(slot, 0..PIECE_BYTES.min((part.end - address) as usize), address)?;
            }
        }
        copier.mark(slot)?;
        self.rest.start = part.end;
        Ok(Step::Advanced)
    }
}

/// The job that moves one chunk where the program has said it should be.
pub struct Move {
    /// The chunk's address.
    pub address: u64,
    /// The device to move it to, or `None` for the host.
    pub device: Option<u32>,
    /// Is set once the credit for the move has been granted.
    planned: Option<PlannedChunk>,
}

impl Move {
    /// Makes the job.
    pub fn new(address: u64, device: Option<u32>) -> Move {
        Move { address, device, planned: None }
    }

    /// Takes the job one step further. The program must have no work. A chunk that finds no room stays where it is.
    pub fn step(&mut self, chunks: &mut MirrorChunks, copier: &Copier, situation: &mut Situation) -> CudaResult<Step> {
        if !chunks.is_elsewhere(self.address, self.device) {
            return Ok(Step::Done);
        }
        copier.wait(situation.parts.contexts)?;
        let Some(device) = self.device else {
            chunks.move_to_host(self.address, &mut situation.parts)?;
            return Ok(Step::Done);
        };
        if self.planned.is_none() {
            self.planned = chunks.plan_move(self.address, device, &mut situation.parts)?;
        }
        let Some(planned) = self.planned else { return Ok(Step::Done) };
        if !situation.allows(planned) {
            return Ok(Step::NeedsRoom(planned));
        }
        self.planned = None;
        chunks.move_to_card(planned, &mut situation.parts)?;
        Ok(Step::Done)
    }

    /// Gives back the credit for a move that is not to be made now.
    pub fn drop_plan(&mut self, situation: &mut Situation) -> CudaResult {
        let Some(planned) = self.planned.take() else { return Ok(()) };
        situation.parts.vram.accounts.return_credit(planned.device, planned.len_bytes)
    }
}
