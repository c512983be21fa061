//! Moves device memory off the card and back, a piece at a time and at unchanged addresses.
//!
//! Like the rest of the dispatcher it never waits on the GPU: copies go into a stream of their own, and a piece is
//! released, or counts as restored, when its event has passed. A stream that is being captured is not disturbed.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{Notice, OutputStream};
use outboard_protocol::supervisor::RunState;

use crate::id::Id;
use crate::memory::{Physical, Piece};
use crate::shelter::{Place, Shelter};
use crate::worker::{Outcome, Worker};

/// Enough copying under way to cover the dispatcher's naps and the driver's other calls.
const UNDER_WAY_BYTES: u64 = 256 << 20;
/// What passes through host memory on its way to or from the disk.
const THROUGH_HOST_BYTES: u64 = 32 << 20;
/// Room comes piece by piece, so a lane that has run dry is likely to be needed again at once.
const LANE_LINGER: Duration = Duration::from_millis(20);

struct Move {
    piece: Piece,
    len_bytes: u64,
    outward: bool,
    slots: Vec<u64>,
    event: CUevent,
    /// Where the piece is mapped for the copy, if it has no address that is sure to be readable and writable.
    alias: Option<u64>,
}

/// One device's copies. It exists only while there are some.
struct Lane {
    /// `Id::NONE` if the session has no context there, and the primary one is borrowed.
    context: Id,
    borrowed: CUcontext,
    stream: CUstream,
    moves: VecDeque<Move>,
    used: Instant,
}

pub struct Swap {
    shelter: Shelter,
    /// By device.
    away: BTreeMap<(u32, Piece), Place>,
    lanes: BTreeMap<u32, Lane>,
    /// What the eviction under way will take next, last first.
    next_out: BTreeMap<u32, Vec<Piece>>,
    stalled: bool,
    /// Memory could not be moved, so the session has to end.
    pub failed: bool,
}

impl Swap {
    pub fn new() -> Swap {
        let (away, lanes, next_out) = Default::default();
        Swap { shelter: Shelter::new(), away, lanes, next_out, stalled: false, failed: false }
    }

    pub fn is_whole(&self) -> bool {
        self.away.is_empty() && self.lanes.is_empty()
    }

    pub fn is_moving(&self) -> bool {
        !self.lanes.is_empty()
    }

    /// Whether a move is waiting for memory, and should be tried again.
    pub fn is_stalled(&self) -> bool {
        self.stalled
    }

    /// For a piece that is freed while it is away.
    pub fn forget(&mut self, device: u32, piece: Piece) {
        self.away.remove(&(device, piece)).into_iter().for_each(|place| self.shelter.give_back(place));
    }

    fn under_way_bytes(&self, device: u32) -> u64 {
        self.lanes.get(&device).map_or(0, |lane| lane.moves.iter().map(|it| it.len_bytes).sum())
    }
}

impl Worker {
    /// Brings what is on the card towards the allowance. Returns whether anything happened.
    pub fn tend_swap(&mut self) -> bool {
        let terms = &self.gate.terms;
        if self.swap.is_whole()
            && self.swap.shelter.is_empty()
            && terms.ready_bytes == 0
            && terms.run_state != RunState::Evicting
        {
            return false;
        }
        self.swap.stalled = false;
        let moved =
            (0..self.grant.devices.len() as u32).try_fold(false, |moved, device| Ok(self.tend_lane(device)? | moved));
        let moved = moved.unwrap_or_else(|error: CUresult| {
            log::warn!("a session ends, as its memory cannot be swapped: error {error}");
            let line = format!(
                "outboard: this program's GPU memory is needed by others and cannot be saved (error {error})\n"
            );
            self.outbox.send(&Notice::Output(OutputStream::Stderr), line.as_bytes());
            self.swap.failed = true;
            true
        });
        self.tend_shelter() | moved
    }

    fn tend_shelter(&mut self) -> bool {
        let terms = &self.gate.terms;
        let ready_bytes = terms.host_bytes.map_or(u64::MAX, |bytes| bytes + THROUGH_HOST_BYTES).min(terms.ready_bytes);
        if !self.swap.stalled {
            self.swap.shelter.want_nothing();
        }
        let mut active = self.swap.shelter.grow(ready_bytes);
        // Unpinning may wait for the GPU.
        let shrinks = self.swap.shelter.has_surplus(ready_bytes) && !self.swap.is_moving() && !self.progress.is_busy();
        if shrinks || !self.swap.shelter.is_all_pinned() {
            let context = self.contexts.keys().next().copied();
            if context.is_some_and(|context| self.enter(context).is_ok()) && !self.swap.shelter.is_all_pinned() {
                self.swap.shelter.pin_next(self.driver);
                active = true;
            }
        }
        if shrinks {
            self.swap.shelter.shrink(self.driver, ready_bytes);
        }
        active
    }

    /// To be called with a context current, before any context is destroyed.
    pub fn unpin_shelter(&mut self) {
        self.swap.shelter.unpin_all(self.driver);
    }

    fn tend_lane(&mut self, device: u32) -> Outcome<bool> {
        // One step of each kind, so that the server hears of every piece at once.
        let finished = self.finish_move(device)?;
        let most_bytes = if self.gate.terms.host_bytes.is_some() { THROUGH_HOST_BYTES } else { UNDER_WAY_BYTES };
        let started = match self.gate.terms.run_state {
            _ if self.swap.under_way_bytes(device) >= most_bytes => false,
            RunState::Evicting => !self.is_using_gpu() && self.start_out(device)?,
            _ => {
                self.swap.next_out.clear();
                self.start_in(device)?
            }
        };
        let unused =
            |lane: &Lane| lane.moves.is_empty() && (self.swap.away.is_empty() || lane.used.elapsed() > LANE_LINGER);
        if self.swap.lanes.get(&device).is_some_and(unused) {
            self.close_lane(device)?;
        }
        Ok(finished || started)
    }

    /// Makes the lane's context current, and gives its stream.
    fn enter_lane(&mut self, device: u32) -> Outcome<CUstream> {
        let (context, borrowed) = match (self.swap.lanes.get(&device), self.context_on(device)) {
            (Some(lane), _) => (lane.context, lane.borrowed),
            (None, Some(context)) => (context, std::ptr::null_mut()),
            (None, None) => (Id::NONE, made!(self.driver, cuDevicePrimaryCtxRetain(_, self.ordinal(device)?))?),
        };
        if context == Id::NONE {
            cu!(self.driver, cuCtxSetCurrent(borrowed))?;
            self.current = Id::NONE;
        } else {
            self.enter(context)?;
        }
        if let Some(lane) = self.swap.lanes.get(&device) {
            return Ok(lane.stream);
        }
        let stream = made!(self.driver, cuStreamCreate(_, CU_STREAM_NON_BLOCKING))?;
        self.swap
            .lanes
            .insert(device, Lane { context, borrowed, stream, moves: VecDeque::new(), used: Instant::now() });
        Ok(stream)
    }

    fn close_lane(&mut self, device: u32) -> Outcome {
        // A borrowed context may have pinned blocks that other lanes are using.
        let borrows = self.swap.lanes.get(&device).is_some_and(|lane| lane.context == Id::NONE);
        if borrows && self.swap.lanes.values().any(|lane| !lane.moves.is_empty()) {
            return Ok(());
        }
        let stream = self.enter_lane(device)?;
        self.swap.lanes.remove(&device);
        cu!(self.driver, cuStreamDestroy_v2(stream))?;
        if borrows {
            self.unpin_shelter();
            cu!(self.driver, cuDevicePrimaryCtxRelease_v2(self.ordinal(device)?))?;
        }
        Ok(())
    }

    fn start_out(&mut self, device: u32) -> Outcome<bool> {
        let moves = self.swap.lanes.get(&device).into_iter().flat_map(|lane| &lane.moves);
        let (leaving, arriving): (Vec<&Move>, Vec<&Move>) = moves.partition(|it| it.outward);
        let leaving_bytes: u64 = leaving.iter().map(|it| it.len_bytes).sum();
        if !arriving.is_empty() || self.memory.resident_bytes(device) <= self.gate.allowed_bytes(device) + leaving_bytes
        {
            return Ok(false);
        }
        let next_out = self.swap.next_out.entry(device).or_default();
        if next_out.is_empty() && leaving.is_empty() {
            *next_out = self.memory.movable(device);
        }
        while next_out.pop_if(|piece| !self.memory.physical(*piece).is_ok_and(|it| it.is_movable(device))).is_some() {}
        let Some(&piece) = next_out.last() else { return Ok(false) };
        let physical = self.memory.physical(piece)?;
        let Some(slots) = self.swap.shelter.take(physical.len_bytes) else {
            self.swap.stalled = true;
            return Ok(false);
        };
        next_out.pop();
        self.start_move(device, piece, physical, slots, true).map(|()| true)
    }

    fn start_in(&mut self, device: u32) -> Outcome<bool> {
        let ours = (device, Piece::Chunk(0))..(device + 1, Piece::Chunk(0));
        let Some((&(_, piece), place)) = self.swap.away.range_mut(ours).next() else { return Ok(false) };
        let len_bytes = self.memory.physical(piece)?.len_bytes;
        if self.memory.resident_bytes(device) + len_bytes > self.gate.allowed_bytes(device) {
            self.memory.note_shortage(device, 0);
            return Ok(false);
        }
        let fetched =
            self.swap.shelter.fetch(place).inspect_err(|error| log::warn!("cannot read the spill file: {error}"));
        if !fetched.or(Err(CUDA_ERROR_OPERATING_SYSTEM))? {
            self.swap.stalled = true;
            return Ok(false);
        }
        self.enter_lane(device)?;
        let physical = match self.put_back(piece) {
            // Its bytes are safe where they are, until the scheduler has made more room.
            Err(CUDA_ERROR_OUT_OF_MEMORY) => {
                self.memory.note_shortage(device, len_bytes);
                self.swap.stalled = true;
                return Ok(false);
            }
            physical => physical?,
        };
        self.memory.note_shortage(device, 0);
        let Some(Place::Host(slots)) = self.swap.away.remove(&(device, piece)) else { return Err(CUDA_ERROR_UNKNOWN) };
        self.start_move(device, piece, physical, slots, false).map(|()| true)
    }

    fn start_move(&mut self, device: u32, piece: Piece, physical: Physical, slots: Vec<u64>, outward: bool) -> Outcome {
        let (driver, stream, len_bytes) = (self.driver, self.enter_lane(device)?, physical.len_bytes);
        let (mut address, alias) = match piece {
            Piece::Chunk(address) => (address, None),
            Piece::Created(_) => self.map_alias(device, physical).map(|address| (address, Some(address)))?,
        };
        let end = address + len_bytes;
        for (host, bytes) in self.swap.shelter.extents(driver, &slots) {
            let len = bytes.min(end - address) as usize;
            match outward {
                true => cu!(driver, cuMemcpyDtoHAsync_v2(host as _, address, len, stream))?,
                false => cu!(driver, cuMemcpyHtoDAsync_v2(address, host as _, len, stream))?,
            }
            address += bytes;
        }
        let event = made!(driver, cuEventCreate(_, CU_EVENT_DISABLE_TIMING))?;
        cu!(driver, cuEventRecord(event, stream))?;
        let lane = self.swap.lanes.get_mut(&device).ok_or(CUDA_ERROR_UNKNOWN)?;
        lane.used = Instant::now();
        lane.moves.push_back(Move { piece, len_bytes, outward, slots, event, alias });
        Ok(())
    }

    fn map_alias(&mut self, device: u32, physical: Physical) -> Outcome<u64> {
        let (driver, len) = (self.driver, physical.len_bytes as usize);
        let location = CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, self.ordinal(device)?);
        let access = CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        let address = made!(driver, cuMemAddressReserve(_, len, 0, 0, 0))?;
        cu!(driver, cuMemMap(address, len, 0, physical.handle, 0))?;
        cu!(driver, cuMemSetAccess(address, len, &raw const access, 1)).map(|()| address)
    }

    fn finish_move(&mut self, device: u32) -> Outcome<bool> {
        let Some(&Move { event, .. }) = self.swap.lanes.get(&device).and_then(|lane| lane.moves.front()) else {
            return Ok(false);
        };
        self.enter_lane(device)?;
        match cu!(self.driver, cuEventQuery(event)) {
            Err(CUDA_ERROR_NOT_READY) => return Ok(false),
            passed => passed.and_then(|()| cu!(self.driver, cuEventDestroy_v2(event)))?,
        }
        let done = self.swap.lanes.get_mut(&device).and_then(|lane| lane.moves.pop_front());
        let Move { piece, len_bytes, outward, slots, alias, .. } = done.ok_or(CUDA_ERROR_UNKNOWN)?;
        if let Some(address) = alias {
            cu!(self.driver, cuMemUnmap(address, len_bytes as usize))?;
            cu!(self.driver, cuMemAddressFree(address, len_bytes as usize))?;
        }
        if !outward {
            self.swap.shelter.give_back(Place::Host(slots));
            self.memory.arrived(device, len_bytes);
            return Ok(true);
        }
        self.take_away(piece)?;
        let kept_bytes = self.swap.shelter.used_bytes() - self.swap.under_way_bytes(device);
        let place = match self.gate.terms.host_bytes {
            Some(most_bytes) if kept_bytes > most_bytes => self.swap.shelter.spill(slots),
            _ => Place::Host(slots),
        };
        self.swap.away.insert((device, piece), place);
        Ok(true)
    }
}
