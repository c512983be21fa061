//! Moves device memory off the card and back, one allocation at a time and at unchanged addresses.
//!
//! Like the rest of the dispatcher, swapping never waits on the GPU. An allocation is released, or counts as restored,
//! when a later round finds that its copies have finished. An allocation may be freed while it is swapped out.

use std::collections::BTreeMap;
use std::time::Duration;

use outboard_abi::cuda::*;
use outboard_protocol::supervisor::{Directive, RunState};

use super::accounts::Accounts;
use super::allocations::{AllocationId, Allocations};
use super::copy_streams::{CopyStreams, Means, Move};
use super::kept_copies::{KeptCopies, KeptCopy};
use super::swap_store::{Direction, SavedContents, SwapStore};
use crate::connection::ClientLink;
use crate::driver::{CudaResult, Driver};
use crate::objects::{Contexts, Devices};

/// How much may be on its way off a device. It is enough to cover the dispatcher's sleeps and its other calls.
const MAX_MOVING_BYTES: u64 = 256 << 20;
/// How much may be on its way back. While the driver takes time from the copy engine, a kernel's share runs far ahead.
const MAX_RETURNING_BYTES: u64 = 2 << 30;
/// The most moves that may be under way on a device. The driver would block its caller at about 1,000 calls.
const MAX_MOVES: usize = 128;
/// How much may pass through host memory at one time on its way to or from the disk.
const MAX_MOVING_BYTES_WITH_DISK: u64 = 32 << 20;
/// An eviction takes whole allocations, and so a little more than the scheduler expects. Copies are kept for that too.
const KEPT_BEYOND_READY_BYTES: u64 = 128 << 20;
/// Room comes one allocation at a time, so a stream that has run out of moves is likely to be needed again at once.
const KEEP_STREAM_FOR: Duration = Duration::from_millis(20);

/// What the session's work in the driver means for swapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GpuWork {
    /// There is no work.
    None,
    /// There is work, but it stands still and touches no memory. Memory may leave the card.
    Stopped,
    /// Work may be touching device memory.
    Running,
}

/// What is off the card, and what is on its way.
pub struct Swap {
    device_count: u32,
    store: SwapStore,
    streams: CopyStreams,
    /// The contents of the allocations that are off the card, by device and id.
    swapped_out: BTreeMap<(u32, AllocationId), SavedContents>,
    kept: KeptCopies,
    /// For each device, what the eviction under way will take, the next one last.
    eviction_order: BTreeMap<u32, Vec<AllocationId>>,
    is_stalled: bool,
    has_failed: bool,
}

impl Swap {
    /// Starts with nothing swapped out.
    pub fn new(driver: &'static Driver, devices: Devices) -> Swap {
        Swap {
            device_count: devices.all().len() as u32,
            store: SwapStore::new(driver),
            streams: CopyStreams::new(driver, devices),
            swapped_out: BTreeMap::new(),
            kept: KeptCopies::default(),
            eviction_order: BTreeMap::new(),
            is_stalled: false,
            has_failed: false,
        }
    }

    /// Whether all of the session's memory is on the card, with its contents.
    pub fn is_all_resident(&self) -> bool {
        self.swapped_out.is_empty() && self.streams.is_empty()
    }

    /// Whether memory is on its way to or from a card.
    pub fn is_moving(&self) -> bool {
        !self.streams.is_empty()
    }

    /// Whether a move is waiting for memory, and should be tried again soon.
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Whether memory could not be moved, so that the session has to end.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Whether [`Swap::advance`] has nothing to do, as in a session that has a card to itself.
    pub fn is_unneeded(&self, directive: &Directive) -> bool {
        self.is_all_resident()
            && self.store.is_empty()
            && directive.ready_bytes == 0
            && directive.run_state != RunState::Evicting
    }

    /// Drops whatever the host has of an allocation that is freed.
    pub fn discard(&mut self, device: u32, id: AllocationId) {
        self.kept.forget(id, &mut self.store);
        if let Some(contents) = self.swapped_out.remove(&(device, id)) {
            self.store.give_back(contents);
        }
    }

    /// Unpins the store. This must come before any context is destroyed, while a context is current.
    pub fn unpin_store(&mut self) {
        self.store.unpin_all();
    }

    /// Takes one step to bring what is on each card towards its allowance. Returns whether anything happened.
    pub fn advance(
        &mut self,
        directive: &Directive,
        work: GpuWork,
        allocations: &mut Allocations,
        accounts: &mut Accounts,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) -> bool {
        self.is_stalled = false;
        let mut has_moved = false;
        for device in 0..self.device_count {
            match self.advance_device(device, directive, work, allocations, accounts, contexts) {
                Ok(has_moved_here) => has_moved |= has_moved_here,
                Err(error) => {
                    log::warn!("a session ends, as its memory cannot be swapped: error {error}");
                    client.print_line(&format!(
                        "this program's GPU memory is needed by others and cannot be saved (error {error})"
                    ));
                    self.has_failed = true;
                    has_moved = true;
                    break;
                }
            }
        }
        let has_store_changed = self.resize_store(directive, work, contexts);
        has_moved || has_store_changed
    }

    /// Finishes one move and starts one. No more, so that the server hears of every allocation at once.
    fn advance_device(
        &mut self,
        device: u32,
        directive: &Directive,
        work: GpuWork,
        allocations: &mut Allocations,
        accounts: &mut Accounts,
        contexts: &mut Contexts,
    ) -> CudaResult<bool> {
        let has_finished = self.finish_move(device, directive, allocations, accounts, contexts)?;
        let max_moving_bytes = match (directive.host_bytes, directive.run_state) {
            (Some(_), _) => MAX_MOVING_BYTES_WITH_DISK,
            (None, RunState::Evicting) => MAX_MOVING_BYTES,
            (None, _) => MAX_RETURNING_BYTES,
        };
        let next_move = if self.streams.moving_bytes(device) >= max_moving_bytes
            || self.streams.moves(device).count() >= MAX_MOVES
        {
            None
        } else if directive.run_state != RunState::Evicting {
            self.eviction_order.clear();
            self.prepare_move_in(device, directive, allocations, accounts, contexts)?
        } else if work == GpuWork::Running {
            None
        } else {
            self.prepare_move_out(device, directive, allocations, accounts)?
        };
        let has_started = next_move.is_some();
        if let Some(next_move) = next_move {
            log::trace!("swapping starts to move {} bytes {:?}", next_move.allocation.len_bytes, next_move.direction);
            let wants_kernels = match next_move.direction {
                // With a spill file, host memory is too scarce for copies to be kept.
                Direction::Out => directive.host_bytes.is_none(),
                // Between programs that change their memory, the bus is full in both directions anyway.
                Direction::In => self.kept.was_unchanged(next_move.id),
            };
            let means = if wants_kernels && work == GpuWork::None { Means::WithKernels } else { Means::CopyEngine };
            self.streams.start(device, next_move, means, &mut self.store, contexts)?;
        }
        if let Some(unused_for) = self.streams.unused_for(device)
            && (self.swapped_out.is_empty() || unused_for > KEEP_STREAM_FOR)
        {
            self.streams.close(device, &mut self.store, contexts)?;
        }
        Ok(has_finished || has_started)
    }

    /// Chooses the next allocation to leave a device, if the session is over its allowance, and takes slots for it.
    fn prepare_move_out(
        &mut self,
        device: u32,
        directive: &Directive,
        allocations: &Allocations,
        accounts: &Accounts,
    ) -> CudaResult<Option<Move>> {
        if self.streams.moves(device).any(|moving| moving.direction == Direction::In) {
            return Ok(None);
        }
        let leaving_bytes = self.streams.moving_bytes(device);
        if accounts.resident_bytes(device) <= directive.allowed_bytes_on(device) + leaving_bytes {
            return Ok(None);
        }
        let order = self.eviction_order.entry(device).or_default();
        if order.is_empty() && self.streams.moves(device).next().is_none() {
            *order = allocations.evictable_from(device);
            order.sort_by_key(|id| self.kept.cheapness(*id));
        }
        // The program may have freed or shared an allocation since the order was made.
        let is_evictable = |id| allocations.get(id).is_ok_and(|allocation| allocation.is_evictable_from(device));
        while order.last().is_some_and(|id| !is_evictable(*id)) {
            order.pop();
        }
        let Some(&id) = order.last() else { return Ok(None) };
        let allocation = allocations.get(id)?;
        let (slots, digests) = match self.kept.take(id) {
            Some(KeptCopy { slots, digests }) => (slots, Some(digests)),
            None => loop {
                if let Some(slots) = self.store.take_slots(allocation.len_bytes) {
                    break (slots, None);
                }
                if !self.kept.give_up_one(&mut self.store) {
                    self.is_stalled = true;
                    return Ok(None);
                }
            },
        };
        order.pop();
        Ok(Some(Move { id, allocation, direction: Direction::Out, slots, digests, has_changed: None }))
    }

    /// Gives the next swapped-out allocation of a device new memory, if the allowance and the card have room for it.
    fn prepare_move_in(
        &mut self,
        device: u32,
        directive: &Directive,
        allocations: &mut Allocations,
        accounts: &mut Accounts,
        contexts: &mut Contexts,
    ) -> CudaResult<Option<Move>> {
        let of_device = (device, AllocationId::Chunk(0))..(device + 1, AllocationId::Chunk(0));
        let Some((&(_, id), contents)) = self.swapped_out.range_mut(of_device).next() else { return Ok(None) };
        let len_bytes = allocations.get(id)?.len_bytes;
        if accounts.resident_bytes(device) + len_bytes > directive.allowed_bytes_on(device) {
            accounts.note_shortage(device, 0);
            return Ok(None);
        }
        match self.store.read_back(contents) {
            Ok(true) => {}
            Ok(false) => {
                self.is_stalled = true;
                return Ok(None);
            }
            Err(error) => {
                log::warn!("cannot read the spill file: {error}");
                return Err(CUDA_ERROR_OPERATING_SYSTEM);
            }
        }
        self.streams.enter(device, contexts)?;
        let allocation = match allocations.put_back_on_card(id) {
            Ok(allocation) => allocation,
            // The contents are safe where they are, until the scheduler has made more room.
            Err(CUDA_ERROR_OUT_OF_MEMORY) => {
                accounts.note_shortage(device, len_bytes);
                self.is_stalled = true;
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        accounts.count_arriving(device, len_bytes)?;
        accounts.note_shortage(device, 0);
        let Some(SavedContents::InMemory(slots)) = self.swapped_out.remove(&(device, id)) else {
            return Err(CUDA_ERROR_UNKNOWN);
        };
        Ok(Some(Move { id, allocation, direction: Direction::In, slots, digests: None, has_changed: None }))
    }

    /// Completes a device's oldest move, if its copies have finished. Returns whether they had.
    fn finish_move(
        &mut self,
        device: u32,
        directive: &Directive,
        allocations: &mut Allocations,
        accounts: &mut Accounts,
        contexts: &mut Contexts,
    ) -> CudaResult<bool> {
        let Some(finished) = self.streams.take_finished(device, &mut self.store, contexts)? else { return Ok(false) };
        let Move { id, allocation, direction, slots, digests, has_changed } = finished;
        log::trace!("swapping has moved {} bytes {direction:?}", allocation.len_bytes);
        match direction {
            Direction::In => {
                self.kept.note_return(id, slots, &mut self.store);
                accounts.count_arrived(device, allocation.len_bytes)?;
            }
            Direction::Out => {
                allocations.take_off_card(id)?;
                self.kept.note_departure(id, digests, has_changed);
                accounts.count_swapped_out(device, allocation.len_bytes)?;
                let kept_bytes = self.store.used_bytes() - self.streams.moving_bytes(device);
                let contents = match directive.host_bytes {
                    Some(max_bytes) if kept_bytes > max_bytes => self.store.spill(slots),
                    _ => SavedContents::InMemory(slots),
                };
                self.swapped_out.insert((device, id), contents);
            }
        }
        Ok(true)
    }

    /// Grows, pins or shrinks the store towards what the scheduler wants ready. Returns whether it grew or pinned.
    fn resize_store(&mut self, directive: &Directive, work: GpuWork, contexts: &mut Contexts) -> bool {
        let max_bytes = directive.host_bytes.map_or(u64::MAX, |bytes| bytes + MAX_MOVING_BYTES_WITH_DISK);
        let ready_bytes = directive.ready_bytes.min(max_bytes);
        if !self.is_stalled {
            self.store.forget_lack();
        }
        let may_keep = ready_bytes > 0 && directive.host_bytes.is_none();
        let max_used_bytes = if may_keep { ready_bytes + KEPT_BEYOND_READY_BYTES } else { 0 };
        while self.store.used_bytes() > max_used_bytes && self.kept.give_up_one(&mut self.store) {}
        let mut has_changed = self.store.grow(ready_bytes);
        // Unpinning may wait for the GPU.
        let shrinks = self.store.has_surplus(ready_bytes) && !self.is_moving() && work == GpuWork::None;
        let any_context = contexts.ids().next();
        if (shrinks || self.store.has_unpinned_block())
            && let Some(context) = any_context
            && contexts.enter(context).is_ok()
            && self.store.has_unpinned_block()
        {
            self.store.pin_next();
            has_changed = true;
        }
        if shrinks {
            self.store.shrink(ready_bytes);
        }
        has_changed
    }
}
