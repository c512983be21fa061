//! The streams in which swapping copies, and the copies that are under way in them.
//!
//! These streams are the worker's own, so a stream of the program that is being captured is not disturbed.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_protocol::calls::ContextId;

use super::allocations::{Allocation, AllocationId};
use super::swap_store::{Direction, HostSlot, SwapStore};
use crate::driver::{ContextHandle, CudaResult, Driver, EventHandle, StreamHandle};
use crate::objects::{Contexts, Devices};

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
}

/// A move that is in the driver.
struct StartedMove {
    what: Move,
    /// The event after the move's copies.
    event: EventHandle,
    /// Where the allocation is mapped for the move, if it has no address that is known to be readable and writable.
    alias: Option<CUdeviceptr>,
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
    last_used: Instant,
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
        self.streams.get(&device).into_iter().flat_map(|stream| &stream.moves).map(|started| &started.what)
    }

    /// Returns the size of the moves that are under way on a device.
    pub fn moving_bytes(&self, device: u32) -> u64 {
        self.moves(device).map(|moving| moving.allocation.len_bytes).sum()
    }

    /// If a device has a stream with no moves, returns how long ago its last move started.
    pub fn unused_for(&self, device: u32) -> Option<Duration> {
        let stream = self.streams.get(&device)?;
        stream.moves.is_empty().then(|| stream.last_used.elapsed())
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
        self.streams.insert(device, CopyStream { context, handle, moves: VecDeque::new(), last_used: Instant::now() });
        Ok(handle)
    }

    /// Destroys a device's stream, which has no moves, unless that has to wait for other devices.
    pub fn close(&mut self, device: u32, store: &mut SwapStore, contexts: &mut Contexts) -> CudaResult {
        let context = self.streams.get(&device).map(|stream| stream.context);
        let is_borrowed = matches!(context, Some(CopyContext::Borrowed(_)));
        // A borrowed context may have pinned blocks that the streams of other devices are using.
        if is_borrowed && self.streams.values().any(|stream| !stream.moves.is_empty()) {
            return Ok(());
        }
        let handle = self.enter(device, contexts)?;
        self.streams.remove(&device);
        self.driver.destroy_stream(handle)?;
        if is_borrowed {
            store.unpin_all();
            self.driver.release_primary_context(self.devices.ordinal(device)?)?;
        }
        Ok(())
    }

    /// Puts the copies of a move into a device's stream.
    pub fn start(&mut self, device: u32, what: Move, store: &mut SwapStore, contexts: &mut Contexts) -> CudaResult {
        let handle = self.enter(device, contexts)?;
        let mut alias = None;
        let address = match what.id {
            AllocationId::Chunk(address) => address,
            AllocationId::Created(_) => *alias.insert(self.map_alias(device, &what.allocation)?),
        };
        store.copy(handle, &what.slots, address..address + what.allocation.len_bytes, what.direction)?;
        let event = self.driver.create_untimed_event()?;
        self.driver.record_event(event, handle)?;
        let stream = self.streams.get_mut(&device).ok_or(CUDA_ERROR_UNKNOWN)?;
        stream.last_used = Instant::now();
        stream.moves.push_back(StartedMove { what, event, alias });
        Ok(())
    }

    /// Maps an allocation at addresses of the driver's choice, where its device can read and write it.
    fn map_alias(&self, device: u32, allocation: &Allocation) -> CudaResult<CUdeviceptr> {
        let location = CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, self.devices.ordinal(device)?);
        let access = CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        let address = self.driver.reserve_addresses(0, allocation.len_bytes)?;
        self.driver.map_memory(address, allocation.len_bytes, allocation.resident_handle()?)?;
        self.driver.set_device_access(address, allocation.len_bytes, &[access])?;
        Ok(address)
    }

    /// Takes a device's oldest move, if its copies have finished.
    pub fn take_finished(&mut self, device: u32, contexts: &mut Contexts) -> CudaResult<Option<Move>> {
        let Some(stream) = self.streams.get_mut(&device) else { return Ok(None) };
        let Some(oldest) = stream.moves.front() else { return Ok(None) };
        enter_context(stream.context, contexts)?;
        if !self.driver.is_event_done(oldest.event)? {
            return Ok(None);
        }
        self.driver.destroy_event(oldest.event)?;
        let StartedMove { what, alias, .. } = stream.moves.pop_front().ok_or(CUDA_ERROR_UNKNOWN)?;
        if let Some(address) = alias {
            self.driver.unmap_memory(address, what.allocation.len_bytes)?;
            self.driver.free_addresses(address, what.allocation.len_bytes)?;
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
