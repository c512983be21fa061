//! Where swapped-out memory is kept: pinned blocks of this process's own, and behind them perhaps a file. No other
//! session ever has these pages.
//!
//! Getting pinned memory takes ten times as long as filling it. So other threads make blocks ahead of time, and the
//! store keeps them for as long as they may be needed again.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use outboard_cache::ScratchFile;

use crate::connection::wake_dispatcher;
use crate::driver::{CudaResult, Driver, HostBlock, OwnKernels, StreamHandle};

/// The unit in which the store counts. Device memory comes in multiples of this.
pub const SLOT_BYTES: u64 = 2 << 20;
/// A block is small enough that pinning one holds up the dispatcher for only a millisecond or two.
const BLOCK_SLOTS: u64 = 16;
const BLOCK_BYTES: u64 = BLOCK_SLOTS * SLOT_BYTES;
/// The most threads that make blocks at one time.
const MAX_THREADS: u64 = 8;

static SPILL_FILE: OnceLock<Mutex<ScratchFile>> = OnceLock::new();

/// Gives the store its file for what may not stay in host memory. The server sets the space in the file aside.
pub fn post_spill_file(file: File) {
    match ScratchFile::new(file) {
        Ok(file) => {
            let _ = SPILL_FILE.set(Mutex::new(file));
        }
        Err(error) => log::warn!("cannot spill: {error}"),
    }
}

fn spill_file() -> Option<MutexGuard<'static, ScratchFile>> {
    Some(SPILL_FILE.get()?.lock().unwrap_or_else(PoisonError::into_inner))
}

/// The number of a slot in host memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostSlot(u64);

impl HostSlot {
    fn block_index(self) -> usize {
        (self.0 / BLOCK_SLOTS) as usize
    }

    fn offset_in_block(self) -> usize {
        (self.0 % BLOCK_SLOTS * SLOT_BYTES) as usize
    }

    fn all_of_block(index: usize) -> impl Iterator<Item = HostSlot> {
        let first = index as u64 * BLOCK_SLOTS;
        (first..first + BLOCK_SLOTS).map(HostSlot)
    }
}

/// The number of a slot in the file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskSlot(u64);

/// The slots that hold the contents of one allocation, in order.
pub enum SavedContents {
    /// The contents are in host memory.
    InMemory(Vec<HostSlot>),
    /// The contents are in the file.
    OnDisk(Vec<DiskSlot>),
}

/// Which way an allocation's contents go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the card to the store.
    Out,
    /// From the store to the card.
    In,
}

/// Whether the driver has pinned a block. Copies are right either way.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pinning {
    NotAsked,
    Pinned,
    Refused,
}

struct Block {
    memory: HostBlock,
    pinning: Pinning,
}

/// The host memory and the file that hold what is swapped out.
pub struct SwapStore {
    driver: &'static Driver,
    /// A block that has been given back leaves a gap, so that the numbers of slots stay.
    blocks: Vec<Option<Block>>,
    block_count: u64,
    /// How many blocks the driver has not been asked to pin.
    unpinned_count: u64,
    free_slots: BTreeSet<HostSlot>,
    /// How many blocks threads are making.
    ordered_count: u64,
    new_block_sender: Sender<Option<HostBlock>>,
    new_blocks: Receiver<Option<HostBlock>>,
    /// How many slots a move has asked for in vain.
    lacking_slots: u64,
    free_disk_slots: BTreeSet<DiskSlot>,
    disk_slot_count: u64,
}

impl SwapStore {
    /// Makes a store with no blocks.
    pub fn new(driver: &'static Driver) -> SwapStore {
        let (new_block_sender, new_blocks) = mpsc::channel();
        SwapStore {
            driver,
            blocks: Vec::new(),
            block_count: 0,
            unpinned_count: 0,
            free_slots: BTreeSet::new(),
            ordered_count: 0,
            new_block_sender,
            new_blocks,
            lacking_slots: 0,
            free_disk_slots: BTreeSet::new(),
            disk_slot_count: 0,
        }
    }

    /// Whether the store has no blocks, and wants none.
    pub fn is_empty(&self) -> bool {
        self.block_count == 0 && self.ordered_count == 0 && self.lacking_slots == 0
    }

    /// Returns how much of the store's host memory is in use.
    pub fn used_bytes(&self) -> u64 {
        (self.block_count * BLOCK_SLOTS - self.free_slots.len() as u64) * SLOT_BYTES
    }

    fn wanted_blocks(&self, ready_bytes: u64) -> u64 {
        let needed_bytes = self.used_bytes() + self.lacking_slots * SLOT_BYTES;
        ready_bytes.max(needed_bytes).div_ceil(BLOCK_BYTES)
    }

    /// Has blocks made until there is room for `ready_bytes`. Returns whether any have arrived.
    pub fn grow(&mut self, ready_bytes: u64) -> bool {
        let count_before = self.block_count;
        while let Ok(made) = self.new_blocks.try_recv() {
            self.ordered_count -= 1;
            let Some(memory) = made else { return false };
            self.add_block(memory);
        }
        while self.ordered_count < MAX_THREADS
            && self.block_count + self.ordered_count < self.wanted_blocks(ready_bytes)
        {
            let sender = self.new_block_sender.clone();
            if std::thread::Builder::new().name("swap-store".into()).spawn(move || make_block(&sender)).is_err() {
                break;
            }
            self.ordered_count += 1;
        }
        self.block_count > count_before
    }

    fn add_block(&mut self, memory: HostBlock) {
        let index = self.blocks.iter().position(Option::is_none).unwrap_or(self.blocks.len());
        if index == self.blocks.len() {
            self.blocks.push(None);
        }
        self.blocks[index] = Some(Block { memory, pinning: Pinning::NotAsked });
        self.free_slots.extend(HostSlot::all_of_block(index));
        self.block_count += 1;
        self.unpinned_count += 1;
    }

    /// Whether the store has more blocks than it needs for `ready_bytes`.
    pub fn has_surplus(&self, ready_bytes: u64) -> bool {
        self.block_count > self.wanted_blocks(ready_bytes)
    }

    /// Gives back the empty blocks beyond `ready_bytes`. If any block is pinned, a context must be current.
    pub fn shrink(&mut self, ready_bytes: u64) {
        for index in (0..self.blocks.len()).rev() {
            let is_empty = HostSlot::all_of_block(index).all(|slot| self.free_slots.contains(&slot));
            if !is_empty || !self.has_surplus(ready_bytes) {
                continue;
            }
            self.unpin(index);
            self.blocks[index] = None;
            for slot in HostSlot::all_of_block(index) {
                self.free_slots.remove(&slot);
            }
            self.block_count -= 1;
            self.unpinned_count -= 1;
        }
    }

    /// Whether there is a block that the driver has not been asked to pin.
    pub fn has_unpinned_block(&self) -> bool {
        self.unpinned_count > 0
    }

    /// Pins one more block in the current context.
    pub fn pin_next(&mut self) {
        let is_unpinned =
            |block: &Option<Block>| block.as_ref().is_some_and(|block| block.pinning == Pinning::NotAsked);
        if let Some(index) = self.blocks.iter().position(is_unpinned) {
            self.pin(index);
        }
    }

    fn pin(&mut self, index: usize) {
        let Some(block) = &mut self.blocks[index] else { return };
        if block.pinning != Pinning::NotAsked {
            return;
        }
        block.pinning = match block.memory.pin(self.driver) {
            Ok(()) => Pinning::Pinned,
            Err(error) => {
                log::debug!("cannot pin memory for swapping: error {error}");
                Pinning::Refused
            }
        };
        self.unpinned_count -= 1;
    }

    fn unpin(&mut self, index: usize) {
        let Some(block) = &mut self.blocks[index] else { return };
        match block.pinning {
            Pinning::NotAsked => return,
            Pinning::Pinned => {
                let _ = block.memory.unpin(self.driver);
            }
            Pinning::Refused => {}
        }
        block.pinning = Pinning::NotAsked;
        self.unpinned_count += 1;
    }

    /// Unpins all blocks, since pinning ends with the context that did it. Their contents stay.
    pub fn unpin_all(&mut self) {
        for index in 0..self.blocks.len() {
            self.unpin(index);
        }
    }

    /// Takes slots for `len_bytes`. If there are too few, the store grows until there are enough.
    pub fn take_slots(&mut self, len_bytes: u64) -> Option<Vec<HostSlot>> {
        let count = len_bytes.div_ceil(SLOT_BYTES);
        if (self.free_slots.len() as u64) < count {
            self.lacking_slots = count;
            return None;
        }
        self.lacking_slots = 0;
        Some((0..count).filter_map(|_| self.free_slots.pop_first()).collect())
    }

    /// Stops growing for a move that found too few slots.
    pub fn forget_lack(&mut self) {
        self.lacking_slots = 0;
    }

    /// Makes slots free again.
    pub fn give_back(&mut self, contents: SavedContents) {
        match contents {
            SavedContents::InMemory(slots) => self.free_slots.extend(slots),
            SavedContents::OnDisk(slots) => self.free_disk_slots.extend(slots),
        }
    }

    fn block_of(&mut self, slot: HostSlot) -> &mut HostBlock {
        &mut self.blocks[slot.block_index()].as_mut().expect("a slot in use keeps its block").memory
    }

    /// Has a stream copy between slots and a range of device memory. This first pins their blocks, if they are not.
    ///
    /// With `kernels`, a copy to the card is made by a kernel and not by a copy engine.
    pub fn copy(
        &mut self,
        stream: StreamHandle,
        slots: &[HostSlot],
        device: Range<u64>,
        direction: Direction,
        kernels: Option<OwnKernels>,
    ) -> CudaResult {
        let driver = self.driver;
        for slot in slots {
            self.pin(slot.block_index());
        }
        let mut address = device.start;
        // One copy covers each run of neighbours within a block.
        for run in slots.chunk_by(|slot, next| slot.0 + 1 == next.0 && slot.block_index() == next.block_index()) {
            let run_bytes = run.len() as u64 * SLOT_BYTES;
            let start = run[0].offset_in_block();
            let part = start..start + run_bytes.min(device.end - address) as usize;
            let is_pinned = self.blocks[run[0].block_index()].as_ref().is_some_and(|it| it.pinning == Pinning::Pinned);
            let block = self.block_of(run[0]);
            match (direction, kernels.filter(|_| is_pinned)) {
                (Direction::Out, _) => block.copy_from_device(driver, stream, part, address)?,
                (Direction::In, None) => block.copy_to_device(driver, stream, part, address)?,
                (Direction::In, Some(kernels)) => driver.copy_by_kernel(stream, kernels, block, part, address)?,
            }
            address += run_bytes;
        }
        Ok(())
    }

    /// Returns the bytes of a slot that no copy is using.
    fn bytes_of(&mut self, slot: HostSlot) -> &mut [u8] {
        &mut self.block_of(slot).bytes_mut()[slot.offset_in_block()..][..SLOT_BYTES as usize]
    }

    fn take_disk_slot(&mut self) -> DiskSlot {
        if let Some(slot) = self.free_disk_slots.pop_first() {
            return slot;
        }
        self.disk_slot_count += 1;
        DiskSlot(self.disk_slot_count - 1)
    }

    /// Moves the contents of slots to the file. If the file takes no more, they stay where they are.
    pub fn spill(&mut self, slots: Vec<HostSlot>) -> SavedContents {
        let Some(mut file) = spill_file() else { return SavedContents::InMemory(slots) };
        let disk_slots = Vec::from_iter(slots.iter().map(|_| self.take_disk_slot()));
        for (from, to) in slots.iter().zip(&disk_slots) {
            if let Err(error) = file.write_block(self.bytes_of(*from), to.0 * SLOT_BYTES) {
                log::debug!("cannot spill: {error}");
                self.give_back(SavedContents::OnDisk(disk_slots));
                return SavedContents::InMemory(slots);
            }
        }
        self.give_back(SavedContents::InMemory(slots));
        SavedContents::OnDisk(disk_slots)
    }

    /// Brings contents that are on disk back to host memory. Returns false if that has to wait for slots.
    pub fn read_back(&mut self, contents: &mut SavedContents) -> io::Result<bool> {
        let SavedContents::OnDisk(disk_slots) = &*contents else { return Ok(true) };
        let Some(file) = spill_file() else { return Ok(true) };
        let Some(slots) = self.take_slots(disk_slots.len() as u64 * SLOT_BYTES) else { return Ok(false) };
        for (to, from) in slots.iter().zip(disk_slots) {
            file.read_block(self.bytes_of(*to), from.0 * SLOT_BYTES)?;
        }
        let on_disk = std::mem::replace(contents, SavedContents::InMemory(slots));
        self.give_back(on_disk);
        Ok(true)
    }
}

/// Makes one block, on a thread of its own. A failure wakes nobody, so that the dispatcher does not retry at once.
fn make_block(sender: &Sender<Option<HostBlock>>) {
    let block = HostBlock::new(BLOCK_BYTES as usize);
    let has_succeeded = block.is_some();
    let _ = sender.send(block);
    if has_succeeded {
        wake_dispatcher();
    }
}
