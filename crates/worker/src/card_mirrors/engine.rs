//! The part of the worker that owns the card mirrors, and runs their jobs in order.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_blocks::Seed;
use outboard_protocol::calls::{
    CardMessage, CardWrite, ContextId, MAX_FETCH_BYTES, MakeRoom, Malformed, MirrorMemory, Notice, OpenCardMirror,
    Room, compression, polling,
};
use serde::{Deserialize, Serialize};

use super::copier::Copier;
use super::placing::{Clear, Move};
use super::refresh::Refresh;
use super::step::{Demand, Situation, Step};
use super::table::{Table, is_whole_blocks};
use super::writes::Write;
use crate::connection::ClientLink;
use crate::driver::{CudaResult, Driver, SESSION_KEY};
use crate::hostmem::GpuActivity;
use crate::objects::{Contexts, Devices};
use crate::vram::{ChunkParts, ChunkTable, MirrorChunks};

/// With this many jobs waiting, no more frames are read.
const MAX_JOBS: usize = 256;
/// The most steps in one round of the dispatcher.
const STEPS_PER_ROUND: usize = 16;
/// The most that one [`MakeRoom`] moves, since the dispatcher waits for it.
const MAX_MOVED_BYTES: u64 = 512 << 20;

enum Job {
    Clear(Clear),
    Write(Write),
    Forget(Range<u64>),
    Refresh(Refresh),
    Move(Move),
    Close(u64),
}

impl Job {
    /// Whether later calls must follow the job.
    fn holds_calls_back(&self) -> bool {
        !matches!(self, Job::Forget(_) | Job::Refresh(_))
    }
}

/// A session's card mirrors.
pub struct CardMirrors {
    driver: &'static Driver,
    table: Table,
    chunks: MirrorChunks,
    /// Is made with the first mirror.
    copier: Option<Copier>,
    /// The device of the first mirror, on which the copier should be.
    device: u32,
    jobs: VecDeque<Job>,
    /// Where chunks are to go once the program has no work, by their addresses.
    postponed_moves: BTreeMap<u64, Option<u32>>,
    demand: Demand,
    /// When to refresh although nothing waits for it, since the program may be polling.
    poll_due: Option<Instant>,
    /// When the first job of the queue began, and how long the last refresh took.
    job_start: Option<Instant>,
    refresh_time: Duration,
}

/// What another worker needs to keep the card mirrors in step, once it has their chunks.
#[derive(Serialize, Deserialize)]
pub struct CardMirrorsState {
    table: Table,
    chunks: ChunkTable,
    device: u32,
    is_used: bool,
}

// Moving to another worker.
impl CardMirrors {
    /// Whether no job is under way or waiting.
    pub fn is_at_rest(&self) -> bool {
        self.jobs.is_empty() && self.postponed_moves.is_empty() && !self.holds_calls_back()
    }

    /// Returns the state of mirrors that are at rest.
    pub fn state(&self) -> CardMirrorsState {
        let is_used = self.copier.is_some();
        CardMirrorsState { table: self.table.clone(), chunks: self.chunks.chunks.clone(), device: self.device, is_used }
    }

    /// Goes on from another worker's state.
    pub fn restore(&mut self, state: CardMirrorsState, client: &mut ClientLink) -> CudaResult {
        self.table = state.table;
        self.chunks.chunks = state.chunks;
        self.device = state.device;
        self.copier = state.is_used.then(|| Copier::new(self.driver)).transpose()?;
        // The client may lack the GPU's last stores.
        client.gate.count_work();
        Ok(())
    }
}

// Taking requests and messages.
impl CardMirrors {
    /// Starts with no mirrors.
    pub fn new(driver: &'static Driver, devices: Devices) -> CardMirrors {
        CardMirrors {
            driver,
            table: Table::default(),
            chunks: MirrorChunks::new(driver, devices),
            copier: None,
            device: 0,
            jobs: VecDeque::new(),
            postponed_moves: BTreeMap::new(),
            demand: Demand::Nothing,
            poll_due: None,
            job_start: None,
            refresh_time: Duration::ZERO,
        }
    }

    /// Whether there are no mirrors.
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Whether there is room for another message.
    #[inline]
    pub fn can_receive(&self) -> bool {
        self.copier.as_ref().is_none_or(|copier| copier.has_free_slot() && self.jobs.len() < MAX_JOBS)
    }

    /// Whether a call that arrives now has to wait for earlier messages.
    #[inline]
    pub fn holds_calls_back(&self) -> bool {
        self.copier.as_ref().is_some_and(|copier| copier.is_uploading() || self.jobs.iter().any(Job::holds_calls_back))
    }

    /// Starts a mirror. `is_variable` tells whether a range lies in a managed variable.
    pub fn open(
        &mut self,
        request: &OpenCardMirror,
        is_variable: impl Fn(&Range<u64>) -> bool,
        parts: &mut ChunkParts,
    ) -> CudaResult<Seed> {
        let OpenCardMirror { range, device, memory, is_held } = request.clone();
        if !is_whole_blocks(&range) || self.table.overlaps(&range) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        if self.copier.is_none() {
            self.copier = Some(Copier::new(self.driver)?);
        }
        parts.client.gate.has_holder |= is_held;
        if let MirrorMemory::Chunks { max_bytes } = memory {
            parts.vram.allocations.check_range(range.start, range.end - range.start)?;
            if let Err(error) = self.chunks.plan(&range, device, max_bytes, parts) {
                self.release_unused_chunks(&range, parts)?;
                return Err(error);
            }
            self.jobs.push_back(Job::Clear(Clear::new(range.clone())));
        } else if is_variable(&range) {
            // To a client that holds zeros, the variable's contents are like stores by a kernel.
            parts.client.gate.count_work();
            parts.client.gate.await_refresh();
        } else {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        if self.table.is_empty() {
            self.device = device;
        }
        self.table.insert(range, is_held);
        Ok(SESSION_KEY.seed)
    }

    fn release_unused_chunks(&mut self, range: &Range<u64>, parts: &mut ChunkParts) -> CudaResult {
        for chunk in self.chunks.under(range) {
            if !self.table.overlaps(&chunk) {
                self.postponed_moves.remove(&chunk.start);
                self.chunks.release(chunk.start, parts)?;
            }
        }
        Ok(())
    }

    /// Queues a message's job. `read` fills a buffer of `payload_bytes` with the message's payload.
    pub fn receive(
        &mut self,
        message: CardMessage,
        payload_bytes: usize,
        read: impl FnOnce(&mut [u8]),
    ) -> Result<(), Malformed> {
        const MISFIT: Malformed = Malformed("a message does not fit its card mirror");
        let names_blocks = |range: &Range<u64>| is_whole_blocks(range) && self.table.covers(range);
        match message {
            CardMessage::Write(description) => {
                let write = receive_write(self.copier.as_mut().ok_or(MISFIT)?, description, payload_bytes, read);
                self.jobs.push_back(Job::Write(write.ok_or(MISFIT)?));
            }
            CardMessage::Forget(range) if names_blocks(&range) => self.jobs.push_back(Job::Forget(range)),
            CardMessage::Fetch(range) if names_blocks(&range) && range.end - range.start <= MAX_FETCH_BYTES => {
                self.jobs.push_back(Job::Refresh(Refresh::new(range)));
            }
            CardMessage::Place { range, device } if names_blocks(&range) => {
                for chunk in self.chunks.under(&range) {
                    self.postponed_moves.remove(&chunk.start);
                    if self.chunks.is_elsewhere(chunk.start, device) {
                        self.jobs.push_back(Job::Move(Move::new(chunk.start, device)));
                    }
                }
            }
            CardMessage::Close(address) if self.copier.is_some() => self.jobs.push_back(Job::Close(address)),
            _ => return Err(MISFIT),
        }
        Ok(())
    }

    /// Moves chunks to the host, if that is what an allocation lacks.
    pub fn make_room(&mut self, request: &MakeRoom, gpu: GpuActivity, parts: &mut ChunkParts) -> CudaResult<Room> {
        let chunks = Vec::from_iter(self.chunks.on_device(request.device));
        let available_bytes = parts.vram.accounts.available_bytes(request.device, parts.contexts)?;
        let lacking_bytes = request.need_bytes.saturating_sub(available_bytes).max(1);
        let movable_bytes: u64 = chunks.iter().map(|(_, len_bytes)| len_bytes).sum();
        let Some(copier) = self.copier.as_ref().filter(|_| lacking_bytes <= movable_bytes) else {
            return Ok(Room::Lacking);
        };
        if gpu == GpuActivity::Busy {
            return Ok(Room::InUse);
        }
        copier.wait(parts.contexts)?;
        let mut moved_bytes = 0;
        for (address, len_bytes) in chunks {
            match self.chunks.move_to_host(address, parts) {
                Ok(true) => moved_bytes += len_bytes,
                Ok(false) => return Ok(Room::Lacking),
                Err(error) => {
                    self.fail(error, parts);
                    return Err(error);
                }
            }
            if moved_bytes >= lacking_bytes.min(MAX_MOVED_BYTES) {
                break;
            }
        }
        Ok(Room::Made)
    }

    /// Whether jobs are using a context.
    pub fn has_work_in(&self, context: ContextId) -> bool {
        !self.jobs.is_empty() && self.copier.as_ref().is_some_and(|copier| copier.context() == Some(context))
    }

    /// Leaves a context that is about to be destroyed, and in which no job has work.
    pub fn leave_context(&mut self, context: ContextId, contexts: &mut Contexts) {
        if let Some(copier) = self.copier.as_mut().filter(|copier| copier.context() == Some(context)) {
            copier.detach(contexts);
        }
    }
}

/// Reads a write's payload into a slot.
fn receive_write(
    copier: &mut Copier,
    description: CardWrite,
    payload_bytes: usize,
    read: impl FnOnce(&mut [u8]),
) -> Option<Write> {
    let slot = copier.take_slot()?;
    let len_bytes = description.unpacked_bytes.map_or(payload_bytes, |bytes| bytes as usize);
    let payload = copier.bytes(slot).get_mut(..len_bytes)?;
    if description.unpacked_bytes.is_some() {
        let mut packed = vec![0; payload_bytes];
        read(&mut packed);
        compression::decompress(&packed, payload).ok()?;
    } else {
        read(payload);
    }
    Some(Write::new(description, slot, len_bytes))
}

// Running the jobs.
impl CardMirrors {
    /// Whether [`CardMirrors::advance`] has nothing to do, as in a session that has never had a mirror.
    #[inline]
    pub fn is_unneeded(&self) -> bool {
        self.copier.is_none()
    }

    /// Returns what the jobs wanted of the scheduler in the last round.
    pub fn demand(&self) -> Demand {
        self.demand
    }

    /// Whether some job's work may be touching device memory.
    pub fn is_using_card(&self, contexts: &mut Contexts) -> bool {
        self.copier.as_ref().is_some_and(|copier| copier.is_busy(contexts))
    }

    /// Returns how soon a refresh is due that nothing waits for, if one is.
    pub fn poll_timeout(&self) -> Option<Duration> {
        Some(self.poll_due?.saturating_duration_since(Instant::now()))
    }

    /// Takes the jobs further. Returns whether anything happened.
    pub fn advance(&mut self, situation: &mut Situation) -> bool {
        self.queue_own_jobs(situation);
        let has_advanced = self.take_steps(situation).unwrap_or_else(|error| {
            self.fail(error, &mut situation.parts);
            true
        });
        // Any job may be about to give the client blocks.
        situation.parts.client.gate.has_holder = self.table.held_bytes() > 0 || !self.jobs.is_empty();
        has_advanced
    }

    /// Queues the jobs that no message asks for.
    fn queue_own_jobs(&mut self, situation: &Situation) {
        if situation.is_handed_over {
            self.poll_due = None;
            return;
        }
        if situation.gpu == GpuActivity::Idle && self.jobs.is_empty() {
            let moves = std::mem::take(&mut self.postponed_moves).into_iter();
            self.jobs.extend(moves.map(|(address, device)| Job::Move(Move::new(address, device))));
        }
        if self.jobs.iter().any(|job| matches!(job, Job::Refresh(_))) {
            self.poll_due = None;
            return;
        }
        let gate = &situation.parts.client.gate;
        let mut is_due = gate.wants_refresh();
        if gate.is_stale() && self.table.held_bytes() > 0 {
            let now = Instant::now();
            let pause = polling::pause_for_large(self.table.held_bytes() as usize, self.refresh_time);
            is_due |= now >= *self.poll_due.get_or_insert(now + pause);
        } else {
            self.poll_due = None;
        }
        if is_due {
            self.jobs.push_back(Job::Refresh(Refresh::new(0..0)));
        }
    }

    fn take_steps(&mut self, situation: &mut Situation) -> CudaResult<bool> {
        let mut has_advanced = false;
        self.demand = Demand::Nothing;
        if let Some(copier) = self.copier.as_mut().filter(|copier| copier.is_uploading()) {
            copier.enter(self.device, situation)?;
            has_advanced = copier.collect_slots()?;
            self.demand = Demand::Working;
        }
        for _ in 0..STEPS_PER_ROUND {
            let Some(job) = self.jobs.front() else { break };
            let needs_card = !matches!(job, Job::Forget(_) | Job::Close(_));
            if needs_card && !situation.may_use_card() {
                self.demand = Demand::HeldBack(None);
                break;
            }
            self.demand = Demand::Working;
            let start = *self.job_start.get_or_insert_with(Instant::now);
            match self.step(situation)? {
                Step::Done => {
                    self.job_start = None;
                    if let Some(Job::Refresh(_)) = self.jobs.pop_front() {
                        self.refresh_time = start.elapsed();
                    }
                }
                Step::Advanced => {}
                Step::Waiting => break,
                Step::NeedsRoom(chunk) => {
                    self.demand = Demand::HeldBack(Some(chunk));
                    break;
                }
            }
            has_advanced = true;
        }
        Ok(has_advanced)
    }

    /// Takes the first job one step further.
    fn step(&mut self, situation: &mut Situation) -> CudaResult<Step> {
        let (Some(job), Some(copier)) = (self.jobs.front_mut(), &mut self.copier) else { return Ok(Step::Done) };
        match job {
            Job::Forget(range) => {
                self.table.forget(range);
                Ok(Step::Done)
            }
            Job::Close(_) if situation.parts.vram.swap.is_moving() || copier.is_busy(situation.parts.contexts) => {
                Ok(Step::Waiting)
            }
            Job::Close(address) => {
                if let Some(range) = self.table.remove(*address) {
                    self.release_unused_chunks(&range, &mut situation.parts)?;
                }
                Ok(Step::Done)
            }
            Job::Write(write) => {
                copier.enter(self.device, situation)?;
                let step = write.step(&self.table, copier, situation)?;
                if let Step::Done = step {
                    copier.give_back_later(write.slot)?;
                    self.table.note_write(&write.description, situation.parts.client);
                }
                Ok(step)
            }
            Job::Move(wanted) if situation.gpu == GpuActivity::Busy => {
                wanted.drop_plan(situation)?;
                self.postponed_moves.insert(wanted.address, wanted.device);
                Ok(Step::Done)
            }
            Job::Move(wanted) => wanted.step(&mut self.chunks, copier, situation),
            _ if copier.is_uploading() => Ok(Step::Waiting),
            Job::Clear(clear) => {
                copier.enter(self.device, situation)?;
                clear.step(&mut self.chunks, copier, situation)
            }
            Job::Refresh(refresh) => {
                copier.enter(self.device, situation)?;
                refresh.step(&mut self.table, copier, situation)
            }
        }
    }

    /// Gives up the first job. The mirrors are out of step then, so no context may report success any more.
    fn fail(&mut self, error: CUresult, parts: &mut ChunkParts) {
        log::debug!("a job on card mirrors has failed with error {error}");
        parts.contexts.poison_all(error, None, parts.client);
        for context in parts.contexts.ids() {
            let result = parts.contexts.get(context).ok().and_then(|context| context.failure).unwrap_or(error);
            // The gate may be holding back the end of a wait, which must not come first.
            parts.client.send_past_gate(&Notice::ContextFailed { context, result, refused: None }, &[]);
        }
        self.job_start = None;
        let Some(copier) = &mut self.copier else { return };
        copier.detach(parts.contexts);
        match self.jobs.pop_front() {
            Some(Job::Write(write)) => {
                copier.give_back(write.slot);
                self.table.note_write(&write.description, parts.client);
            }
            Some(Job::Refresh(refresh)) => {
                if refresh.has_wanted() {
                    parts.client.send_past_gate(&Notice::CardBlocksLost { result: error }, &[]);
                }
                parts.client.gate.begin_refresh(true);
                parts.client.finish_refresh();
            }
            // These need no context, so they can still be done.
            Some(job @ (Job::Forget(_) | Job::Close(_))) => self.jobs.push_front(job),
            Some(Job::Clear(_) | Job::Move(_)) | None => {}
        }
    }
}
