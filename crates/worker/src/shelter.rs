//! Where evicted memory is kept: pinned blocks of this process's own, and behind them perhaps a file. No other
//! session ever has these pages.
//!
//! Getting pinned memory takes ten times as long as filling it, so blocks are made ahead, by other threads, and kept
//! for as long as they may be needed again.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use outboard_abi::cuda::*;
use outboard_cache::ScratchFile;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::Driver;

/// Device memory comes in multiples of this.
pub const SLOT_BYTES: u64 = 2 << 20;
/// Small enough that pinning one holds up the dispatcher for only a millisecond or two.
const BLOCK_SLOTS: u64 = 16;
const BLOCK_BYTES: usize = (BLOCK_SLOTS * SLOT_BYTES) as usize;
const MAKERS: usize = 8;

static SPILL: OnceLock<Mutex<ScratchFile>> = OnceLock::new();

/// Gives the session its file for what host memory may not hold. The server sets the space in it aside.
pub fn post_spill_file(file: File) {
    match ScratchFile::new(file) {
        Ok(file) => _ = SPILL.set(Mutex::new(file)),
        Err(error) => log::warn!("cannot spill: {error}"),
    }
}

fn spill_file() -> Option<MutexGuard<'static, ScratchFile>> {
    Some(SPILL.get()?.lock().unwrap_or_else(PoisonError::into_inner))
}

/// The numbers of the slots that hold one piece of memory, in order.
pub enum Place {
    Host(Vec<u64>),
    Disk(Vec<u64>),
}

struct Block {
    address: usize,
    /// Whether the driver has been asked to pin it, and whether it did. Copies are right either way.
    pinned: Option<bool>,
}

fn make_block() -> Option<usize> {
    // SAFETY: a new mapping, at an address of the kernel's choice.
    let start = unsafe {
        mm::mmap_anonymous(std::ptr::null_mut(), BLOCK_BYTES, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
    };
    let start = start.ok()?;
    // SAFETY: the advice changes no contents, and the writes are inside the mapping, which nothing else knows of.
    unsafe {
        let _ = mm::madvise(start, BLOCK_BYTES, Advice::LinuxHugepage);
        (0..BLOCK_BYTES).step_by(4096).for_each(|offset| start.cast::<u8>().add(offset).write_volatile(0));
    }
    Some(start as usize)
}

pub struct Shelter {
    /// A slot's number gives its block's place here.
    blocks: Vec<Option<Block>>,
    block_count: u64,
    unpinned_count: u64,
    free: BTreeSet<u64>,
    ordered: usize,
    made: (Sender<Option<usize>>, Receiver<Option<usize>>),
    /// What a move that had to wait asked for.
    lacking_slots: u64,
    free_on_disk: BTreeSet<u64>,
    disk_slots: u64,
}

impl Shelter {
    pub fn new() -> Shelter {
        let (blocks, block_count, unpinned_count, free, ordered, lacking_slots, free_on_disk, disk_slots) =
            Default::default();
        Shelter {
            blocks,
            block_count,
            unpinned_count,
            free,
            ordered,
            made: mpsc::channel(),
            lacking_slots,
            free_on_disk,
            disk_slots,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.block_count == 0 && self.ordered == 0 && self.lacking_slots == 0
    }

    pub fn used_bytes(&self) -> u64 {
        (self.block_count * BLOCK_SLOTS - self.free.len() as u64) * SLOT_BYTES
    }

    fn wanted_blocks(&self, ready_bytes: u64) -> u64 {
        ready_bytes.max(self.used_bytes() + self.lacking_slots * SLOT_BYTES).div_ceil(BLOCK_BYTES as u64)
    }

    /// Has blocks made until there is room for `ready_bytes`. Returns whether any arrived.
    pub fn grow(&mut self, ready_bytes: u64) -> bool {
        let before = self.block_count;
        while let Ok(made) = self.made.1.try_recv() {
            self.ordered -= 1;
            let Some(address) = made else { return false };
            let index = self.blocks.iter().position(Option::is_none).unwrap_or(self.blocks.len());
            self.blocks.resize_with(self.blocks.len().max(index + 1), || None);
            self.blocks[index] = Some(Block { address, pinned: None });
            self.free.extend(index as u64 * BLOCK_SLOTS..(index as u64 + 1) * BLOCK_SLOTS);
            (self.block_count, self.unpinned_count) = (self.block_count + 1, self.unpinned_count + 1);
        }
        while self.ordered < MAKERS && self.block_count + (self.ordered as u64) < self.wanted_blocks(ready_bytes) {
            let made = self.made.0.clone();
            let make = move || {
                let block = make_block();
                let _ = made.send(block);
                block.inspect(|_| crate::callback::wake());
            };
            let Ok(_) = std::thread::Builder::new().name("shelter".into()).spawn(make) else { break };
            self.ordered += 1;
        }
        self.block_count > before
    }

    pub fn has_surplus(&self, ready_bytes: u64) -> bool {
        self.block_count > self.wanted_blocks(ready_bytes)
    }

    /// Gives back empty blocks beyond `ready_bytes`. A context is current if any is pinned.
    pub fn shrink(&mut self, driver: &Driver, ready_bytes: u64) {
        for index in (0..self.blocks.len()).rev() {
            let slots = index as u64 * BLOCK_SLOTS..(index as u64 + 1) * BLOCK_SLOTS;
            if !self.has_surplus(ready_bytes) || self.free.range(slots.clone()).count() as u64 != BLOCK_SLOTS {
                continue;
            }
            self.unpin(driver, index);
            let Some(block) = self.blocks[index].take() else { continue };
            slots.for_each(|slot| _ = self.free.remove(&slot));
            (self.block_count, self.unpinned_count) = (self.block_count - 1, self.unpinned_count - 1);
            // SAFETY: the block is ours, and none of its slots is in use.
            let _ = unsafe { mm::munmap(block.address as _, BLOCK_BYTES) };
        }
    }

    pub fn is_all_pinned(&self) -> bool {
        self.unpinned_count == 0
    }

    /// Pins one more block in the current context.
    pub fn pin_next(&mut self, driver: &Driver) {
        let next = self.blocks.iter().position(|block| block.as_ref().is_some_and(|block| block.pinned.is_none()));
        next.into_iter().for_each(|index| self.pin(driver, index));
    }

    fn pin(&mut self, driver: &Driver, index: usize) {
        let Some(block) = self.blocks[index].as_mut().filter(|block| block.pinned.is_none()) else { return };
        let pinned = cu!(driver, cuMemHostRegister_v2(block.address as _, BLOCK_BYTES, CU_MEMHOSTREGISTER_PORTABLE));
        block.pinned =
            Some(pinned.inspect_err(|error| log::debug!("cannot pin memory for swapping: error {error}")).is_ok());
        self.unpinned_count -= 1;
    }

    fn unpin(&mut self, driver: &Driver, index: usize) {
        let Some(block) = &mut self.blocks[index] else { return };
        let Some(pinned) = block.pinned.take() else { return };
        let _ = pinned.then(|| cu!(driver, cuMemHostUnregister(block.address as _)));
        self.unpinned_count += 1;
    }

    /// Pinning ends with the context that did it. The contents stay.
    pub fn unpin_all(&mut self, driver: &Driver) {
        (0..self.blocks.len()).for_each(|index| self.unpin(driver, index));
    }

    /// Slots for `len_bytes`, if they are there yet.
    pub fn take(&mut self, len_bytes: u64) -> Option<Vec<u64>> {
        let count = len_bytes.div_ceil(SLOT_BYTES);
        self.lacking_slots = if (self.free.len() as u64) < count { count } else { 0 };
        (self.lacking_slots == 0).then(|| (0..count).filter_map(|_| self.free.pop_first()).collect())
    }

    pub fn want_nothing(&mut self) {
        self.lacking_slots = 0;
    }

    pub fn give_back(&mut self, place: Place) {
        match place {
            Place::Host(slots) => self.free.extend(slots),
            Place::Disk(slots) => self.free_on_disk.extend(slots),
        }
    }

    fn address(&self, slot: u64) -> usize {
        let block = self.blocks[(slot / BLOCK_SLOTS) as usize].as_ref().expect("a slot in use keeps its block");
        block.address + (slot % BLOCK_SLOTS * SLOT_BYTES) as usize
    }

    /// The addresses and lengths that one copy each can cover, pinned in the current context if they were not.
    pub fn extents(&mut self, driver: &Driver, slots: &[u64]) -> Vec<(usize, u64)> {
        let runs = slots.chunk_by(|a, b| a + 1 == *b && b % BLOCK_SLOTS != 0);
        let extent = |run: &[u64]| {
            self.pin(driver, (run[0] / BLOCK_SLOTS) as usize);
            (self.address(run[0]), run.len() as u64 * SLOT_BYTES)
        };
        runs.map(extent).collect()
    }

    /// No copy may be using the slot.
    fn bytes(&mut self, slot: u64) -> &mut [u8] {
        // SAFETY: the slot lies in a block of ours, and only the driver's copies reach it otherwise.
        unsafe { std::slice::from_raw_parts_mut(self.address(slot) as *mut u8, SLOT_BYTES as usize) }
    }

    /// Moves filled slots to the file. If it takes no more, they stay where they are: nothing is lost.
    pub fn spill(&mut self, slots: Vec<u64>) -> Place {
        let Some(mut file) = spill_file() else { return Place::Host(slots) };
        let mut next = || self.free_on_disk.pop_first().unwrap_or_else(|| (self.disk_slots, self.disk_slots += 1).0);
        let on_disk = Vec::from_iter(slots.iter().map(|_| next()));
        let written =
            slots.iter().zip(&on_disk).try_for_each(|(from, to)| file.write_block(self.bytes(*from), to * SLOT_BYTES));
        let (kept, spare) = match written.inspect_err(|error| log::debug!("cannot spill: {error}")) {
            Ok(()) => (Place::Disk(on_disk), Place::Host(slots)),
            Err(_) => (Place::Host(slots), Place::Disk(on_disk)),
        };
        self.give_back(spare);
        kept
    }

    /// Brings what is on disk back to host memory. False if it has to wait for slots.
    pub fn fetch(&mut self, place: &mut Place) -> std::io::Result<bool> {
        let (Place::Disk(on_disk), Some(file)) = (&*place, spill_file()) else { return Ok(true) };
        let Some(slots) = self.take(on_disk.len() as u64 * SLOT_BYTES) else { return Ok(false) };
        slots.iter().zip(on_disk).try_for_each(|(to, from)| file.read_block(self.bytes(*to), from * SLOT_BYTES))?;
        let on_disk = std::mem::replace(place, Place::Host(slots));
        self.give_back(on_disk);
        Ok(true)
    }
}
