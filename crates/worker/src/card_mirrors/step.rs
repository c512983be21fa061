//! What a job is given for one step, and what it says of that step.

use outboard_protocol::supervisor::{Directive, RunState};

use crate::hostmem::GpuActivity;
use crate::vram::{ChunkParts, PlannedChunk};

/// The state of the rest of the worker.
pub struct Situation<'a> {
    /// The parts that jobs use.
    pub parts: ChunkParts<'a>,
    /// What the scheduler allows.
    pub directive: &'a Directive,
    /// Whether the program has work in the driver.
    pub gpu: GpuActivity,
    /// Whether the session is between two workers. What a refresh found then might reach neither the client nor the
    /// other worker, so none may begin.
    pub is_handed_over: bool,
}

impl Situation<'_> {
    /// Whether a job may touch device memory. An eviction goes first, unless it waits for the program's own work, which
    /// may in turn be waiting for the job.
    pub(super) fn may_use_card(&self) -> bool {
        let is_leaving = self.directive.run_state == RunState::Evicting && self.gpu == GpuActivity::Idle;
        self.parts.vram.swap.is_all_resident() && !is_leaving
    }

    /// Whether the scheduler has left room on the card for a chunk.
    pub(super) fn allows(&self, chunk: PlannedChunk) -> bool {
        let allowed_bytes = self.directive.allowed_bytes_on(chunk.device);
        let need_bytes = self.parts.vram.accounts.need_after_spending(chunk.device, chunk.len_bytes);
        need_bytes.is_none_or(|need_bytes| need_bytes <= allowed_bytes)
    }
}

/// The outcome of one step of a job.
pub enum Step {
    /// The job is finished.
    Done,
    /// The job has got further.
    Advanced,
    /// The job waits for the GPU, or for the client to read.
    Waiting,
    /// The job waits for the scheduler to leave room for a chunk.
    NeedsRoom(PlannedChunk),
}

/// What the jobs want of the scheduler.
#[derive(Clone, Copy, Default)]
pub enum Demand {
    /// There are no jobs.
    #[default]
    Nothing,
    /// A job is under way, and needs the session's memory to stay on the card.
    Working,
    /// A job waits for the session's memory, and perhaps for room for one more chunk.
    HeldBack(Option<PlannedChunk>),
}
