//! The ledger: a file in which the processes of one simulated machine count their device memory, and keep their
//! interprocess events.
//!
//! A process claims a slot of the file by locking it, and writes there how much it holds of each device. The kernel
//! drops the lock however the process ends, and a slot with no lock counts for nothing.
//!
//! | Part of the file | Content, in little-endian words of 8 bytes |
//! |---|---|
//! | slot 0, the header | the format's version, the highest slot ever claimed, and the number of events ever made |
//! | each other slot | for each device, the bytes that the slot's process holds |
//! | from `PIDS_AT` | for each slot, the id of its process |
//! | from `EVENTS_AT` | for each event, the number of its latest record, and of the latest that has completed |

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use outboard_abi::cuda::*;
use rustix::fs::MemfdFlags;

use crate::raw::{Pages, system};
use crate::space::PAGE_BYTES;
use crate::{MAX_DEVICES, Result, config, lock, require};

const VERSION: u64 = 2;
const SLOTS: u64 = 4096;
const SLOT_BYTES: u64 = 8 * MAX_DEVICES as u64;
const EVENT_BYTES: u64 = 16;

const VERSION_AT: u64 = 0;
const HIGHEST_SLOT_AT: u64 = 8;
const EVENT_COUNT_AT: u64 = 16;
const PIDS_AT: u64 = SLOTS * SLOT_BYTES;
const EVENTS_AT: u64 = (PIDS_AT + SLOTS * 8).next_multiple_of(PAGE_BYTES);

/// Makes an anonymous file that is closed on `exec`.
pub fn memory_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create(c"simulated-gpu", MemfdFlags::CLOEXEC)?.into())
}

/// Reads one word. A word past the end of the file is 0.
fn read_word(file: &File, offset: u64) -> io::Result<u64> {
    let mut bytes = [0; 8];
    file.read_at(&mut bytes, offset)?;
    Ok(u64::from_le_bytes(bytes))
}

fn write_word(file: &File, offset: u64, value: u64) -> io::Result<()> {
    file.write_all_at(&value.to_le_bytes(), offset)
}

/// The offset of the word that counts what a slot's process holds of a device.
fn held_at(slot: u64, device: usize) -> u64 {
    slot * SLOT_BYTES + 8 * device as u64
}

/// Returns the slots of the live processes, apart from a slot that was claimed through `file` itself.
fn slots_of_others(file: &File) -> io::Result<Vec<u64>> {
    let mut slots = Vec::new();
    for slot in 1..=read_word(file, HIGHEST_SLOT_AT)?.min(SLOTS) {
        if system::is_locked_by_another(file, slot * SLOT_BYTES)? {
            slots.push(slot);
        }
    }
    Ok(slots)
}

/// Returns the id of each process that uses the ledger in `file`, with the bytes that it holds of a device. This is
/// what NVML reports of a real device.
///
/// It takes no lock, so a stopped process cannot hold it up.
pub fn holders(file: &File, device: usize) -> io::Result<Vec<(u32, u64)>> {
    let mut holders = Vec::new();
    for slot in slots_of_others(file)? {
        let pid = read_word(file, PIDS_AT + slot * 8)? as u32;
        holders.push((pid, read_word(file, held_at(slot, device))?));
    }
    Ok(holders)
}

/// This process's use of the file.
struct Ledger {
    file: File,
    slot: u64,
    /// A copy of the slot's content.
    held_bytes: [u64; MAX_DEVICES],
}

impl Ledger {
    fn open() -> io::Result<Ledger> {
        let file = match &config().ledger {
            Some(path) => File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?,
            None => memory_file()?,
        };
        let mut ledger = Ledger { file, slot: 0, held_bytes: [0; MAX_DEVICES] };
        ledger.exclusively(Ledger::claim_slot)?;
        Ok(ledger)
    }

    fn claim_slot(&mut self) -> io::Result<()> {
        let file = &self.file;
        if ![0, VERSION].contains(&read_word(file, VERSION_AT)?) {
            return Err(io::Error::other("it is in another format; stop the server and delete it"));
        }
        write_word(file, VERSION_AT, VERSION)?;
        for slot in 1..SLOTS {
            if system::try_lock_byte(file, slot * SLOT_BYTES).is_ok() {
                self.slot = slot;
                file.write_all_at(&[0; SLOT_BYTES as usize], slot * SLOT_BYTES)?;
                write_word(file, PIDS_AT + slot * 8, std::process::id().into())?;
                return write_word(file, HIGHEST_SLOT_AT, read_word(file, HIGHEST_SLOT_AT)?.max(slot));
            }
        }
        Err(io::Error::other("too many processes use it"))
    }

    /// Runs an action with the header locked, which keeps other processes from changing the file.
    fn exclusively<T>(&mut self, action: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        system::lock_byte(&self.file, 0)?;
        let result = action(self);
        system::unlock_byte(&self.file, 0)?;
        result
    }

    fn free_bytes(&self, device: usize) -> io::Result<u64> {
        Ok(self.left_by_others_bytes(device)?.saturating_sub(self.held_bytes[device]))
    }

    fn left_by_others_bytes(&self, device: usize) -> io::Result<u64> {
        let mut free_bytes = config().memory_bytes;
        for slot in slots_of_others(&self.file)? {
            free_bytes = free_bytes.saturating_sub(read_word(&self.file, held_at(slot, device))?);
        }
        Ok(free_bytes)
    }

    fn set_held(&mut self, device: usize, len_bytes: u64) -> io::Result<()> {
        write_word(&self.file, held_at(self.slot, device), len_bytes)?;
        self.held_bytes[device] = len_bytes;
        Ok(())
    }
}

/// Logs a failure to use the file, and returns the code that the driver call fails with.
fn log_failure(error: io::Error) -> CUresult {
    log::error!("cannot use the simulated GPU's ledger {:?}: {error}", config().ledger.clone().unwrap_or_default());
    CUDA_ERROR_OPERATING_SYSTEM
}

fn ledger() -> Result<MutexGuard<'static, Ledger>> {
    static LEDGER: OnceLock<Result<Mutex<Ledger>>> = OnceLock::new();
    match LEDGER.get_or_init(|| Ledger::open().map(Mutex::new).map_err(log_failure)) {
        Ok(ledger) => Ok(lock(ledger)),
        Err(code) => Err(*code),
    }
}

/// Runs an action on the ledger while no other thread or process can change it.
fn transaction<T>(action: impl FnOnce(&mut Ledger) -> io::Result<T>) -> Result<T> {
    ledger()?.exclusively(action).map_err(log_failure)
}

/// Opens the ledger and claims a slot. Later calls return the outcome of the first.
pub fn open() -> Result {
    ledger().map(drop)
}

/// Returns how much of a device's memory no process holds.
pub fn free_bytes(device: usize) -> Result<u64> {
    transaction(|ledger| ledger.free_bytes(device))
}

/// Counts none of this process's memory as held, until [`take_all_back`].
pub fn give_up_all() -> Result {
    transaction(|ledger| ledger.file.write_all_at(&[0; SLOT_BYTES as usize], held_at(ledger.slot, 0)))
}

/// Counts this process's memory as held again, or fails with `CUDA_ERROR_OUT_OF_MEMORY` if others have taken it.
pub fn take_all_back() -> Result {
    let fits = transaction(|ledger| {
        let devices = 0..config().devices.min(MAX_DEVICES);
        for device in devices.clone() {
            if ledger.held_bytes[device] > ledger.left_by_others_bytes(device)? {
                return Ok(false);
            }
        }
        devices.into_iter().try_for_each(|device| ledger.set_held(device, ledger.held_bytes[device]))?;
        Ok(true)
    })?;
    require(fits, CUDA_ERROR_OUT_OF_MEMORY)
}

/// An amount of a device's memory that counts as held by this process until the value is dropped.
pub struct Charge {
    device: usize,
    len_bytes: u64,
}

impl Charge {
    /// Counts memory as held, or fails with `CUDA_ERROR_OUT_OF_MEMORY` if the device has too little free.
    pub fn new(device: usize, len_bytes: u64) -> Result<Charge> {
        let fits = transaction(|ledger| {
            let fits = len_bytes <= ledger.free_bytes(device)?;
            if fits {
                ledger.set_held(device, ledger.held_bytes[device] + len_bytes)?;
            }
            Ok(fits)
        })?;
        require(fits, CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(Charge { device, len_bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        // A failure has been logged, and nothing more can be done about it.
        let _ = transaction(|ledger| ledger.set_held(self.device, ledger.held_bytes[self.device] - self.len_bytes));
    }
}

/// An interprocess event: two counters in the ledger, which every process that has the event maps.
pub struct SharedEvent {
    /// The event's position in the ledger, by which other processes open it.
    pub number: u64,
    page: Pages,
}

impl SharedEvent {
    /// Adds an event to the ledger.
    pub fn create() -> Result<SharedEvent> {
        let number = transaction(|ledger| {
            let number = read_word(&ledger.file, EVENT_COUNT_AT)?;
            ledger.file.write_all_at(&[0; EVENT_BYTES as usize], EVENTS_AT + number * EVENT_BYTES)?;
            write_word(&ledger.file, EVENT_COUNT_AT, number + 1)?;
            Ok(number)
        })?;
        SharedEvent::open(number)
    }

    /// Opens an event that any process has created.
    pub fn open(number: u64) -> Result<SharedEvent> {
        let ledger = ledger()?;
        let event_count = read_word(&ledger.file, EVENT_COUNT_AT).map_err(log_failure)?;
        require(number < event_count, CUDA_ERROR_INVALID_HANDLE)?;
        let page_offset = EVENTS_AT + number * EVENT_BYTES / PAGE_BYTES * PAGE_BYTES;
        Ok(SharedEvent { number, page: Pages::of_file(ledger.file.as_fd(), page_offset, PAGE_BYTES)? })
    }

    fn counters(&self) -> &[AtomicU64] {
        &self.page.words()[(self.number * EVENT_BYTES % PAGE_BYTES / 8) as usize..]
    }

    fn latest_recorded(&self) -> &AtomicU64 {
        &self.counters()[0]
    }

    fn latest_completed(&self) -> &AtomicU64 {
        &self.counters()[1]
    }

    /// Counts a new record of the event, and returns it.
    pub fn add_record(self: &Arc<Self>) -> SharedRecord {
        SharedRecord { event: self.clone(), number: self.latest_recorded().fetch_add(1, SeqCst) + 1 }
    }

    /// Returns the latest record by any process. If there has been none, the result counts as complete.
    pub fn latest_record(self: &Arc<Self>) -> SharedRecord {
        SharedRecord { event: self.clone(), number: self.latest_recorded().load(SeqCst) }
    }
}

/// One record of an interprocess event.
#[derive(Clone)]
pub struct SharedRecord {
    event: Arc<SharedEvent>,
    number: u64,
}

impl SharedRecord {
    /// Tells all processes that the stream has reached this record.
    pub fn complete(&self) {
        self.event.latest_completed().fetch_max(self.number, SeqCst);
    }

    /// Returns whether this record, or a later one, has completed.
    pub fn is_complete(&self) -> bool {
        self.event.latest_completed().load(SeqCst) >= self.number
    }
}
