//! The streams in which swapping copies, and the copies that are under way in them.
//!
//! These streams are the worker's own, so a stream of the program that is being captured is not disturbed.
//!
//! The GPU digests an allocation before it leaves the card, and slots that still hold the same contents are not copied.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_blocks::{BLOCK_BYTES, Digest};
use outboard_protocol::calls::ContextId;

use super::allocations::{Allocation, AllocationId};
use super::swap_store::{Direction, HostSlot, SLOT_BYTES, SwapStore};
use crate::driver::{ContextHandle, CudaResult, DigestBuffer, Driver, EventHandle, OwnKernels, StreamHandle};
use crate::objects::{Contexts, Devices};

/// The most blocks in an allocation that is digested. The other moves that are under way have fewer than this together,
/// so the entries of the buffer can be used in a ring.
const MAX_DIGESTED_BLOCKS: usize = DigestBuffer::ENTRIES / 4;
const BLOCKS_IN_SLOT: usize = SLOT_BYTES as usize / BLOCK_BYTES;

/// The copying of one allocation's contents.
pub struct Move {
    /// The allocation's id.
    pub id: AllocationId,
    /// The allocation, which is on the card for as long as the move takes.
    pub allocation: Allocation,
    /// Which way the contents go.
    pub direction: Direction,
    /// The host side of the copy.
    pub slots: Vec<HostSlot>,
    /// The digests of what the slots hold, if they are known.
    pub digests: Option<Vec<Digest>>,
    /// Whether the allocation differed from the copy that its slots held, once that has been compared.
    pub has_changed: Option<bool>,
}

/// What makes a move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Means {
    /// A copy engine copies everything.
    CopyEngine,
    /// The worker's kernels help: they digest what leaves the card, and copy half of what comes back.
    WithKernels,
}

/// A move that is in the driver.
struct StartedMove {
    what: Move,
    /// The event after the move's digests, and later after its copies.
    event: EventHandle,
    /// Where the allocation is. The program's own may have no readable and writable address, and so get an alias.
    address: CUdeviceptr,
}

/// The state of digesting.
struct Digesting {
    buffer: DigestBuffer,
    next_entry: usize,
    /// The moves that are being digested, oldest first, each with its entries in the buffer.
    moves: VecDeque<(StartedMove, Range<usize>)>,
}

/// The context that a copy stream is in.
#[derive(Clone, Copy)]
enum CopyContext {
    Session(ContextId),
    /// The device's primary context, to which the worker holds a reference while the session has no context there.
    Borrowed(ContextHandle),
}

/// One device's stream. It exists only while there are copies.
struct CopyStream {
    context: CopyContext,
    handle: StreamHandle,
    moves: VecDeque<StartedMove>,
    /// The stream for kernels. It is apart from the copies, which would otherwise stop for each kernel.
    kernel_stream: StreamHandle,
    digesting: Option<Digesting>,
    last_used: Instant,
    /// How much has been copied off the card, and how much has left it without a copy.
    copied_bytes: u64,
    unchanged_bytes: u64,
}

impl CopyStream {
    fn all_moves(&self) -> impl Iterator<Item = &Move> {
        let digested = self.digesting.iter().flat_map(|digesting| &digesting.moves).map(|(started, _)| started);
        self.moves.iter().chain(digested).map(|started| &started.what)
    }

    fn has_moves(&self) -> bool {
        self.all_moves().next().is_some()
    }

    /// Copies the slots of a move for which `is_needed` holds, by their positions.
    fn copy(
        &mut self,
        driver: &Driver,
        started: StartedMove,
        store: &mut SwapStore,
        is_needed: impl Fn(usize) -> bool,
    ) -> CudaResult {
        let Move { slots, direction, allocation, .. } = &started.what;
        let positions = Vec::from_iter((0..slots.len()).filter(|position| is_needed(*position)));
        for run in positions.chunk_by(|position, next| position + 1 == *next) {
            let device = started.address + run[0] as u64 * SLOT_BYTES..started.address + allocation.len_bytes;
            store.copy(self.handle, &slots[run[0]..][..run.len()], device, *direction, None)?;
        }
        if *direction == Direction::Out {
            self.copied_bytes += positions.len() as u64 * SLOT_BYTES;
            self.unchanged_bytes += (slots.len() - positions.len()) as u64 * SLOT_BYTES;
        }
        driver.record_event(started.event, self.handle)?;
        self.moves.push_back(started);
        Ok(())
    }

    /// Copies half of a move to the card with a kernel, and the other half with the copy engine.
    ///
    /// The driver clears the memory that another session has just freed, and takes half of the copy engine's time for
    /// that. The kernel keeps the bus full meanwhile.
    fn copy_in_halves(
        &mut self,
        driver: &Driver,
        started: StartedMove,
        store: &mut SwapStore,
        kernels: OwnKernels,
    ) -> CudaResult {
        let (first, second) = started.what.slots.split_at(started.what.slots.len() / 2);
        let middle = started.address + first.len() as u64 * SLOT_BYTES;
        let end = started.address + started.what.allocation.len_bytes;
        store.copy(self.kernel_stream, first, started.address..middle, Direction::In, Some(kernels))?;
        driver.record_event(started.event, self.kernel_stream)?;
        store.copy(self.handle, second, middle..end, Direction::In, None)?;
        driver.wait_for_event(self.handle, started.event)?;
        driver.record_event(started.event, self.handle)?;
        self.moves.push_back(started);
        Ok(())
    }

    /// Has the GPU digest the allocation of a move.
    fn digest(&mut self, driver: &Driver, started: StartedMove, kernels: OwnKernels) -> CudaResult {
        let digesting = match &mut self.digesting {
            Some(digesting) => digesting,
            None => {
                let buffer = DigestBuffer::new()?;
                buffer.memory().pin(driver)?;
                self.digesting.insert(Digesting { buffer, next_entry: 0, moves: VecDeque::new() })
            }
        };
        let range = started.address..started.address + started.what.allocation.len_bytes;
        let addresses = Vec::from_iter(range.step_by(BLOCK_BYTES));
        if digesting.next_entry + addresses.len() > DigestBuffer::ENTRIES {
            digesting.next_entry = 0;
        }
        let entries = digesting.next_entry..digesting.next_entry + addresses.len();
        digesting.next_entry = entries.end;
        driver.digest_blocks(self.kernel_stream, kernels, &addresses, &mut digesting.buffer, entries.start)?;
        driver.record_event(started.event, self.kernel_stream)?;
        digesting.moves.push_back((started, entries));
        Ok(())
    }

    /// Starts the copies of the moves whose digests have come.
    fn copy_digested(&mut self, driver: &Driver, store: &mut SwapStore) -> CudaResult {
        while let Some(digesting) = &mut self.digesting
            && let Some((oldest, _)) = digesting.moves.front()
            && driver.is_event_done(oldest.event)?
            && let Some((mut started, entries)) = digesting.moves.pop_front()
        {
            let digests = digesting.buffer.digests(entries).to_vec();
            let changed = started.what.digests.as_ref().map(|old| {
                let pairs = old.chunks(BLOCKS_IN_SLOT).zip(digests.chunks(BLOCKS_IN_SLOT));
                Vec::from_iter(pairs.map(|(old, new)| old != new))
            });
            started.what.digests = Some(digests);
            started.what.has_changed = changed.as_ref().map(|changed| changed.contains(&true));
            self.copy(driver, started, store, |position| changed.as_ref().is_none_or(|changed| changed[position]))?;
        }
        Ok(())
    }
}

/// The copy streams of all devices.
pub struct CopyStreams {
    driver: &'static Driver,
    devices: Devices,
    streams: BTreeMap<u32, CopyStream>,
}

impl CopyStreams {
    /// Starts with no streams.
    pub fn new(driver: &'static Driver, devices: Devices) -> CopyStreams {
        CopyStreams { driver, devices, streams: BTreeMap::new() }
    }

    /// Whether no device has a stream.
    pub fn is_empty(&self) -> bool {
        self.streams.is_empty()
    }

    /// Returns the moves that are under way on a device.
    pub fn moves(&self, device: u32) -> impl Iterator<Item = &Move> {
        self.streams.get(&device).into_iter().flat_map(CopyStream::all_moves)
    }

    /// Returns the size of the moves that are under way on a device.
    pub fn moving_bytes(&self, device: u32) -> u64 {
        self.moves(device).map(|moving| moving.allocation.len_bytes).sum()
    }

    /// If a device has a stream with no moves, returns how long ago its last move started.
    pub fn unused_for(&self, device: u32) -> Option<Duration> {
        let stream = self.streams.get(&device)?;
        (!stream.has_moves()).then(|| stream.last_used.elapsed())
    }

    /// Makes the context of a device's stream current, and returns the stream, which is made if there is none.
    pub fn enter(&mut self, device: u32, contexts: &mut Contexts) -> CudaResult<StreamHandle> {
        if let Some(stream) = self.streams.get(&device) {
            enter_context(stream.context, contexts)?;
            return Ok(stream.handle);
        }
        let context = match contexts.first_on(device) {
            Some(id) => CopyContext::Session(id),
            None => CopyContext::Borrowed(self.driver.retain_primary_context(self.devices.ordinal(device)?)?),
        };
        enter_context(context, contexts)?;
        let handle = self.driver.create_private_stream()?;
        let stream = CopyStream {
            context,
            handle,
            moves: VecDeque::new(),
            kernel_stream: self.driver.create_private_stream()?,
            digesting: None,
            last_used: Instant::now(),
            copied_bytes: 0,
            unchanged_bytes: 0,
        };
        self.streams.insert(device, stream);
        Ok(handle)
    }

    /// Destroys a device's stream, which has no moves, unless that has to wait for other devices.
    pub fn close(&mut self, device: u32, store: &mut SwapStore, contexts: &mut Contexts) -> CudaResult {
        let context = self.streams.get(&device).map(|stream| stream.context);
        let is_borrowed = matches!(context, Some(CopyContext::Borrowed(_)));
        // A borrowed context may have pinned blocks that the streams of other devices are using.
        if is_borrowed && self.streams.values().any(CopyStream::has_moves) {
            return Ok(());
        }
        let handle = self.enter(device, contexts)?;
        let CopyStream { kernel_stream, digesting, copied_bytes, unchanged_bytes, .. } =
            self.streams.remove(&device).ok_or(CUDA_ERROR_UNKNOWN)?;
        if copied_bytes + unchanged_bytes > 0 {
            log::debug!("swapping has copied {copied_bytes} bytes off the card, and {unchanged_bytes} were unchanged");
        }
        self.driver.destroy_stream(kernel_stream)?;
        if let Some(digesting) = digesting {
            digesting.buffer.memory().unpin(self.driver)?;
        }
        self.driver.destroy_stream(handle)?;
        if is_borrowed {
            store.unpin_all();
            self.driver.release_primary_context(self.devices.ordinal(device)?)?;
        }
        Ok(())
    }

    /// Starts a move on a device. Kernels may help only while the session has no work.
    pub fn start(
        &mut self,
        device: u32,
        mut what: Move,
        means: Means,
        store: &mut SwapStore,
        contexts: &mut Contexts,
    ) -> CudaResult {
        self.enter(device, contexts)?;
        let len_bytes = what.allocation.len_bytes;
        let address = match what.id {
            AllocationId::Chunk(address) => address,
            AllocationId::Created(_) => {
                self.driver.map_alias(what.allocation.resident_handle()?, len_bytes, self.devices.ordinal(device)?)?
            }
        };
        let uses_kernels = means == Means::WithKernels && len_bytes as usize / BLOCK_BYTES <= MAX_DIGESTED_BLOCKS;
        let kernels = if uses_kernels { contexts.own_kernels() } else { None };
        let event = self.driver.create_untimed_event()?;
        let stream = self.streams.get_mut(&device).ok_or(CUDA_ERROR_UNKNOWN)?;
        stream.last_used = Instant::now();
        match (kernels, what.direction) {
            (Some(kernels), Direction::Out) => {
                stream.digest(self.driver, StartedMove { what, event, address }, kernels)
            }
            (Some(kernels), Direction::In) => {
                stream.copy_in_halves(self.driver, StartedMove { what, event, address }, store, kernels)
            }
            (None, _) => {
                what.digests = None;
                stream.copy(self.driver, StartedMove { what, event, address }, store, |_| true)
            }
        }
    }

    /// Takes a device's oldest move, if its copies have finished.
    pub fn take_finished(
        &mut self,
        device: u32,
        store: &mut SwapStore,
        contexts: &mut Contexts,
    ) -> CudaResult<Option<Move>> {
        let Some(stream) = self.streams.get_mut(&device).filter(|stream| stream.has_moves()) else { return Ok(None) };
        enter_context(stream.context, contexts)?;
        stream.copy_digested(self.driver, store)?;
        let Some(oldest) = stream.moves.front() else { return Ok(None) };
        if !self.driver.is_event_done(oldest.event)? {
            return Ok(None);
        }
        self.driver.destroy_event(oldest.event)?;
        let StartedMove { what, address, .. } = stream.moves.pop_front().ok_or(CUDA_ERROR_UNKNOWN)?;
        if let AllocationId::Created(_) = what.id {
            self.driver.unmap_alias(address, what.allocation.len_bytes)?;
        }
        Ok(Some(what))
    }
}

fn enter_context(context: CopyContext, contexts: &mut Contexts) -> CudaResult {
    match context {
        CopyContext::Session(id) => contexts.enter(id),
        CopyContext::Borrowed(handle) => contexts.enter_foreign(handle),
    }
}
