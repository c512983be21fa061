//! The streams and the pinned memory through which jobs reach the card.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_blocks::{BLOCK_BYTES, Block, Digest};
use outboard_protocol::calls::ContextId;
use outboard_protocol::calls::frame::PIECE_BYTES;

use super::step::Situation;
use crate::driver::{CheckedSide, CudaResult, DigestBuffer, Driver, EventHandle, HostBlock, OwnKernels, StreamHandle};
use crate::hostmem::GpuActivity;
use crate::objects::Contexts;

/// How many frames can be on their way to the card.
const UP_SLOTS: usize = 8;
/// How many frames can be on their way from the card.
pub const DOWN_SLOTS: usize = 4;
/// The two words by which a kernel that stores bytes can be cancelled follow the slots.
const CONTROL_OFFSET: usize = (UP_SLOTS + DOWN_SLOTS) * PIECE_BYTES;
/// A kernel of the worker's that has not finished after this long has found no room beside the program's.
const KERNEL_TIMEOUT: Duration = Duration::from_millis(50);

/// A frame's room in pinned memory.
#[derive(Clone, Copy)]
pub struct Slot(usize);

impl Slot {
    /// Returns one of the slots for reading from the card.
    pub fn down(index: usize) -> Slot {
        Slot(UP_SLOTS + index % DOWN_SLOTS)
    }

    fn bytes(self, part: Range<usize>) -> Range<usize> {
        self.0 * PIECE_BYTES + part.start..self.0 * PIECE_BYTES + part.end
    }
}

/// How a kernel of the worker's has fared.
#[derive(PartialEq, Eq)]
pub enum KernelState {
    /// It may yet finish in time.
    Running,
    /// It has finished.
    Finished,
    /// It seems to be waiting for the program's kernels.
    Late,
}

/// What the copier has in one context.
struct Attachment {
    context: ContextId,
    copy_stream: StreamHandle,
    kernel_stream: StreamHandle,
    /// For each slot, the event after its last copy.
    events: Vec<EventHandle>,
}

/// The means of copying, digesting and storing.
pub struct Copier {
    driver: &'static Driver,
    memory: HostBlock,
    digests: DigestBuffer,
    attachment: Option<Attachment>,
    kernels: Option<OwnKernels>,
    /// When the last kernel was launched, until it is seen to have finished.
    kernel_start: Option<Instant>,
    free_slots: Vec<Slot>,
    /// The slots that are free once their copies to the card have finished, oldest first.
    uploading: VecDeque<Slot>,
}

// Being in a context.
impl Copier {
    /// Makes a copier that is in no context yet.
    pub fn new(driver: &'static Driver) -> CudaResult<Copier> {
        let memory = HostBlock::new(CONTROL_OFFSET + BLOCK_BYTES).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(Copier {
            driver,
            memory,
            digests: DigestBuffer::new()?,
            attachment: None,
            kernels: None,
            kernel_start: None,
            free_slots: (0..UP_SLOTS).map(Slot).collect(),
            uploading: VecDeque::new(),
        })
    }

    /// Returns the context that the copier is in.
    pub fn context(&self) -> Option<ContextId> {
        self.attachment.as_ref().map(|attachment| attachment.context)
    }

    /// Makes the copier's context current. A copier that has none takes one, on `device` if it can.
    pub fn enter(&mut self, device: u32, situation: &mut Situation) -> CudaResult {
        let contexts = &mut *situation.parts.contexts;
        let context = self.context().or_else(|| contexts.first_on(device)).or_else(|| contexts.ids().next());
        let context = context.ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        contexts.enter(context)?;
        if self.attachment.is_none() {
            self.attach(context)?;
        }
        if self.kernels.is_none() && situation.gpu == GpuActivity::Idle {
            self.kernels = contexts.own_kernels();
        }
        Ok(())
    }

    fn attach(&mut self, context: ContextId) -> CudaResult {
        // A kernel of this priority gets the first room that the program's kernels leave.
        let priority = self.driver.stream_priority_range()?.greatest;
        self.attachment = Some(Attachment {
            context,
            copy_stream: self.driver.create_stream(CU_STREAM_NON_BLOCKING, priority)?,
            kernel_stream: self.driver.create_stream(CU_STREAM_NON_BLOCKING, priority)?,
            events: (0..UP_SLOTS + DOWN_SLOTS)
                .map(|_| self.driver.create_untimed_event())
                .collect::<CudaResult<_>>()?,
        });
        self.memory.pin(self.driver)?;
        self.digests.memory().pin(self.driver)
    }

    /// Leaves the context, which must have failed or have no work.
    pub fn detach(&mut self, contexts: &mut Contexts) {
        let _ = self.wait(contexts);
        let Some(attachment) = self.attachment.take() else { return };
        // The context may have failed, and then fails these calls too.
        let _ = self.driver.destroy_stream(attachment.copy_stream);
        let _ = self.driver.destroy_stream(attachment.kernel_stream);
        for event in attachment.events {
            let _ = self.driver.destroy_event(event);
        }
        let _ = self.memory.unpin(self.driver);
        let _ = self.digests.memory().unpin(self.driver);
        self.kernels = None;
        self.kernel_start = None;
        self.free_slots.extend(self.uploading.drain(..));
    }

    /// Waits for the copier's own work. The program must have none, or this might never return.
    pub fn wait(&self, contexts: &mut Contexts) -> CudaResult {
        let Some(attachment) = &self.attachment else { return Ok(()) };
        contexts.enter(attachment.context)?;
        self.driver.synchronize_stream(attachment.copy_stream)?;
        self.driver.synchronize_stream(attachment.kernel_stream)
    }

    /// Whether some of the copier's work may be touching device memory.
    pub fn is_busy(&self, contexts: &mut Contexts) -> bool {
        let Some(attachment) = &self.attachment else { return false };
        let is_running = |stream| self.driver.is_stream_done(stream) == Ok(false);
        contexts.enter(attachment.context).is_ok()
            && (is_running(attachment.copy_stream) || is_running(attachment.kernel_stream))
    }

    fn attachment(&self) -> CudaResult<&Attachment> {
        self.attachment.as_ref().ok_or(CUDA_ERROR_INVALID_CONTEXT)
    }
}

// Slots and copies. The copier's context must be current.
impl Copier {
    /// Whether [`Copier::take_slot`] would give a slot.
    pub fn has_free_slot(&self) -> bool {
        !self.free_slots.is_empty()
    }

    /// Takes a slot for a frame that is to go to the card.
    pub fn take_slot(&mut self) -> Option<Slot> {
        self.free_slots.pop()
    }

    /// Makes a slot free that no copy is using.
    pub fn give_back(&mut self, slot: Slot) {
        self.free_slots.push(slot);
    }

    /// Makes a slot free once the copies so far have finished.
    pub fn give_back_later(&mut self, slot: Slot) -> CudaResult {
        self.mark(slot)?;
        self.uploading.push_back(slot);
        Ok(())
    }

    /// Whether copies to the card may be unfinished.
    pub fn is_uploading(&self) -> bool {
        !self.uploading.is_empty()
    }

    /// Frees the slots whose copies to the card have finished. Returns whether there were any.
    pub fn collect_slots(&mut self) -> CudaResult<bool> {
        let count_before = self.uploading.len();
        while let Some(&slot) = self.uploading.front()
            && self.has_passed(slot)?
        {
            self.uploading.pop_front();
            self.free_slots.push(slot);
        }
        Ok(self.uploading.len() < count_before)
    }

    /// Returns a slot's bytes.
    pub fn bytes(&mut self, slot: Slot) -> &mut [u8] {
        &mut self.memory.bytes_mut()[slot.bytes(0..PIECE_BYTES)]
    }

    /// Returns a slot's bytes as blocks.
    pub fn blocks(&mut self, slot: Slot) -> &mut [Block] {
        self.bytes(slot).as_chunks_mut().0
    }

    /// Copies a part of a slot to the card, after the copies so far.
    pub fn upload(&self, slot: Slot, part: Range<usize>, target: u64) -> CudaResult {
        self.memory.copy_to_device(self.driver, self.attachment()?.copy_stream, slot.bytes(part), target)
    }

    /// Copies the program's pinned memory to the card, after the copies so far.
    pub fn upload_pinned(&self, source: CheckedSide, target: u64) -> CudaResult {
        self.driver.upload_row(self.attachment()?.copy_stream, source, target)
    }

    /// Fills a part of a slot from the card, after the copies so far.
    pub fn download(&mut self, slot: Slot, part: Range<usize>, source: u64) -> CudaResult {
        let stream = self.attachment()?.copy_stream;
        self.memory.copy_from_device(self.driver, stream, slot.bytes(part), source)
    }

    /// Fills device memory with zeros, after the copies so far. The driver may use a kernel for this.
    pub fn zero(&self, range: &Range<u64>) -> CudaResult {
        self.driver.zero(self.attachment()?.copy_stream, range)
    }

    /// Records a slot's event after the copies so far.
    pub fn mark(&self, slot: Slot) -> CudaResult {
        let attachment = self.attachment()?;
        self.driver.record_event(attachment.events[slot.0], attachment.copy_stream)
    }

    /// Whether the copies before a slot's event have finished.
    pub fn has_passed(&self, slot: Slot) -> CudaResult<bool> {
        self.driver.is_event_done(self.attachment()?.events[slot.0])
    }
}

// Kernels. The copier's context must be current.
impl Copier {
    /// Whether a kernel may be launched: the kernels are loaded, and none that was late is still waiting.
    pub fn can_launch(&mut self) -> CudaResult<bool> {
        Ok(self.kernels.is_some() && self.kernel_state(GpuActivity::Idle)? == KernelState::Finished)
    }

    /// Returns how the last kernel has fared.
    pub fn kernel_state(&mut self, gpu: GpuActivity) -> CudaResult<KernelState> {
        let Some(start) = self.kernel_start else { return Ok(KernelState::Finished) };
        if self.driver.is_stream_done(self.attachment()?.kernel_stream)? {
            self.kernel_start = None;
            return Ok(KernelState::Finished);
        }
        let is_late = gpu == GpuActivity::Busy && start.elapsed() > KERNEL_TIMEOUT;
        Ok(if is_late { KernelState::Late } else { KernelState::Running })
    }

    fn prepare_launch(&mut self) -> CudaResult<(StreamHandle, OwnKernels)> {
        self.kernel_start = Some(Instant::now());
        Ok((self.attachment()?.kernel_stream, self.kernels.ok_or(CUDA_ERROR_NOT_FOUND)?))
    }

    /// Launches the kernel that digests blocks, for at most [`DigestBuffer::ENTRIES`] of them.
    pub fn launch_digest(&mut self, addresses: &[u64]) -> CudaResult {
        let (stream, kernels) = self.prepare_launch()?;
        self.driver.digest_blocks(stream, kernels, addresses, &mut self.digests, 0)
    }

    /// Returns the results of [`Copier::launch_digest`], once its kernel has finished.
    pub fn digests(&mut self, count: usize) -> &[Digest] {
        self.digests.digests(0..count)
    }

    /// Launches the kernel that stores the line records in the first `len_bytes` of a slot.
    pub fn launch_scatter(&mut self, slot: Slot, len_bytes: usize) -> CudaResult {
        let (stream, kernels) = self.prepare_launch()?;
        for word in self.memory.words(CONTROL_OFFSET, 2) {
            word.store(0, SeqCst);
        }
        self.driver.scatter_lines(stream, kernels, &self.memory, slot.bytes(0..len_bytes), CONTROL_OFFSET)
    }

    /// Whether the kernel that stores lines has been cancelled, so that it may have left some out.
    pub fn is_scatter_cancelled(&self) -> bool {
        self.memory.words(CONTROL_OFFSET, 2).last().is_some_and(|is_cancelled| is_cancelled.load(SeqCst) != 0)
    }

    /// Tells the kernel that stores lines to store no more. Returns whether it is sure to store nothing at all.
    pub fn cancel_scatter(&self) -> bool {
        let [has_started, is_cancelled] = self.memory.words(CONTROL_OFFSET, 2) else { return false };
        is_cancelled.store(1, SeqCst);
        has_started.load(SeqCst) == 0
    }
}
