//! The job that stores the program's changes on the card.
//!
//! Kernels may be storing to the bytes beside those changes, so no other byte may be written. A kernel of the worker's
//! does that quickly, but in no order. Copies do it in order, at a few microseconds for each run of bytes.

use std::collections::VecDeque;
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_blocks::{LINE_RECORD_BYTES, LineRecord};
use outboard_protocol::calls::{CardWrite, MemoryRef, Side, WriteForm};
use zerocopy::FromBytes;

use super::copier::{Copier, KernelState, Slot};
use super::step::{Situation, Step};
use super::table::{Table, is_whole_blocks};
use crate::driver::CudaResult;
use crate::hostmem::GpuActivity;

/// While kernels run, at least this many of a mirror's last runs are copied in order, since one may be a flag.
const ORDERED_RUNS: usize = 128;
/// Copying this many runs takes no longer than launching a kernel.
const FEW_RUNS: usize = 4;
/// The most copies in the driver at one time. It would block its caller at about 1,000.
const COPIES_PER_STEP: usize = 256;

/// One run of bytes to copy.
struct Run {
    in_slot: Range<usize>,
    target: u64,
}

enum Stage {
    Start,
    /// The kernel is storing the lines before this one.
    Scatter(usize),
    Copy(VecDeque<Run>),
}

/// The state of one write.
pub struct Write {
    /// The client's description.
    pub description: CardWrite,
    /// The slot that holds the payload.
    pub slot: Slot,
    len_bytes: usize,
    stage: Stage,
}

impl Write {
    /// Makes the job for a payload in a slot.
    pub fn new(description: CardWrite, slot: Slot, len_bytes: usize) -> Write {
        Write { description, slot, len_bytes, stage: Stage::Start }
    }

    fn records<'a>(&self, copier: &'a mut Copier) -> CudaResult<&'a [LineRecord]> {
        <[LineRecord]>::ref_from_bytes(&copier.bytes(self.slot)[..self.len_bytes]).or(Err(CUDA_ERROR_INVALID_VALUE))
    }

    /// Takes the write one step further. Once it is done, its last copies may still be using its slot.
    pub fn step(&mut self, table: &Table, copier: &mut Copier, situation: &Situation) -> CudaResult<Step> {
        let gpu = situation.gpu;
        let check_blocks = |address: u64, len_bytes: u64| {
            let range = address..address.saturating_add(len_bytes);
            if is_whole_blocks(&range) && table.covers(&range) { Ok(()) } else { Err(CUDA_ERROR_INVALID_VALUE) }
        };
        match (&mut self.stage, self.description.form) {
            (Stage::Start, WriteForm::Blocks { address }) => {
                check_blocks(address, self.len_bytes as u64)?;
                copier.upload(self.slot, 0..self.len_bytes, address)?;
                return Ok(Step::Done);
            }
            (Stage::Start, WriteForm::SharedBlocks { address, source, len_bytes }) => {
                check_blocks(address, len_bytes)?;
                let side = Side::linear(MemoryRef::Host(source));
                copier
                    .upload_pinned(situation.parts.host_memory.space.check_side(side, [len_bytes, 1, 1])?, address)?;
                return Ok(Step::Done);
            }
            // The kernel runs in another stream, and would overtake the copies of earlier writes.
            (Stage::Start, WriteForm::Lines { .. }) if copier.is_uploading() => return Ok(Step::Waiting),
            (Stage::Start, WriteForm::Lines { are_last }) => {
                self.start_lines(table, copier, are_last && gpu == GpuActivity::Busy)?;
            }
            (Stage::Scatter(end), _) => {
                let end = *end;
                match copier.kernel_state(gpu)? {
                    KernelState::Running => return Ok(Step::Waiting),
                    KernelState::Finished if copier.is_scatter_cancelled() => self.copy_from(0, copier)?,
                    KernelState::Finished => self.copy_from(end, copier)?,
                    KernelState::Late if copier.cancel_scatter() => self.copy_from(0, copier)?,
                    // The kernel has found room after all, and so will end.
                    KernelState::Late => return Ok(Step::Waiting),
                }
            }
            (Stage::Copy(runs), _) => {
                if !copier.has_passed(self.slot)? {
                    return Ok(Step::Waiting);
                }
                for Run { in_slot, target } in runs.drain(..runs.len().min(COPIES_PER_STEP)) {
                    copier.upload(self.slot, in_slot, target)?;
                }
                if runs.is_empty() {
                    return Ok(Step::Done);
                }
                copier.mark(self.slot)?;
            }
        }
        Ok(Step::Advanced)
    }

    /// Divides the lines between the kernel and copies.
    fn start_lines(&mut self, table: &Table, copier: &mut Copier, may_hold_flag: bool) -> CudaResult {
        let can_launch = copier.can_launch()?;
        let records = self.records(copier)?;
        let is_valid = |line: &LineRecord| line.is_aligned() && table.covers(&(line.address()..line.address() + 1));
        if !records.iter().all(is_valid) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let mut scattered_count = records.len();
        if may_hold_flag {
            let mut run_count = 0;
            while scattered_count > 0 && run_count < ORDERED_RUNS {
                scattered_count -= 1;
                run_count += records[scattered_count].runs().count();
            }
        }
        let has_many_runs = records[..scattered_count].iter().flat_map(LineRecord::runs).nth(FEW_RUNS).is_some();
        if !can_launch || !has_many_runs {
            return self.copy_from(0, copier);
        }
        self.stage = Stage::Scatter(scattered_count);
        copier.launch_scatter(self.slot, scattered_count * LINE_RECORD_BYTES)
    }

    /// Leaves the lines from `first` on to copies.
    fn copy_from(&mut self, first: usize, copier: &mut Copier) -> CudaResult {
        let mut runs = VecDeque::new();
        for (index, record) in self.records(copier)?.iter().enumerate().skip(first) {
            let offset = index * LINE_RECORD_BYTES + LineRecord::BYTES_OFFSET;
            for run in record.runs() {
                let target = record.address() + run.start as u64;
                runs.push_back(Run { in_slot: offset + run.start..offset + run.end, target });
            }
        }
        self.stage = Stage::Copy(runs);
        Ok(())
    }
}
