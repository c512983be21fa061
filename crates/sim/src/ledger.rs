//! What the processes of one simulated machine share: how much memory each holds, and interprocess events.
//!
//! A process claims a slot of the file by locking it, and writes there what it holds on each device. The kernel
//! drops the lock however the process ends, and a slot with no lock counts for nothing.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use outboard_abi::cuda::*;

use crate::space::{PAGE_BYTES, Pages};
use crate::{MAX_DEVICES, Result, config};

/// The format's version. The first slot holds it, then the number of slots and of events ever used.
const VERSION: u64 = 2;
const SLOTS_USED_AT: u64 = 8;
const EVENTS_USED_AT: u64 = 16;
const SLOT_BYTES: u64 = 8 * MAX_DEVICES as u64;
const SLOTS: u64 = 4096;
/// A word for each slot: the id of its process.
const PIDS_AT: u64 = SLOTS * SLOT_BYTES;
const EVENTS_AT: u64 = (PIDS_AT + SLOTS * 8).next_multiple_of(PAGE_BYTES);
const EVENT_BYTES: u64 = 16;

struct Ledger {
    file: File,
    slot: u64,
    held: [u64; MAX_DEVICES],
}

/// An anonymous file that is closed on `exec`.
pub fn memory_file() -> io::Result<File> {
    // SAFETY: the name is a C string. The call is made by number, as glibc has a function for it only from 2.27.
    let fd = unsafe { libc::syscall(libc::SYS_memfd_create, c"simulated-gpu".as_ptr(), libc::MFD_CLOEXEC) } as i32;
    // SAFETY: nothing else owns a new descriptor.
    if fd < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { File::from_raw_fd(fd) }) }
}

impl Ledger {
    fn open() -> io::Result<Ledger> {
        let file = match &config().ledger {
            Some(path) => File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?,
            None => memory_file()?,
        };
        let mut ledger = Ledger { file, slot: 0, held: [0; MAX_DEVICES] };
        ledger.alone(|ledger| {
            if ![0, VERSION].contains(&ledger.word(0)?) {
                return Err(io::Error::other("it is in another format; stop the server and delete it"));
            }
            ledger.set_word(0, VERSION)?;
            let slot = (1..SLOTS).find(|&slot| ledger.lock(libc::F_OFD_SETLK, libc::F_WRLCK, slot).is_ok());
            ledger.slot = slot.ok_or_else(|| io::Error::other("too many processes use it"))?;
            ledger.file.write_all_at(&[0; SLOT_BYTES as usize], ledger.slot * SLOT_BYTES)?;
            ledger.set_word(PIDS_AT + ledger.slot * 8, std::process::id().into())?;
            ledger.set_word(SLOTS_USED_AT, ledger.word(SLOTS_USED_AT)?.max(ledger.slot))
        })?;
        Ok(ledger)
    }

    /// Runs a locking command on a slot, and gives the kind of lock that it reports.
    fn lock(&self, command: i32, kind: i32, slot: u64) -> io::Result<i32> {
        let l_start = (slot * SLOT_BYTES) as libc::off_t;
        let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
        // SAFETY: the descriptor is open, and these commands take a `flock`.
        while unsafe { libc::fcntl(self.file.as_raw_fd(), command, &mut lock) } < 0 {
            if io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(lock.l_type.into())
    }

    fn alone<T>(&mut self, action: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        self.lock(libc::F_OFD_SETLKW, libc::F_WRLCK, 0)?;
        let result = action(self);
        self.lock(libc::F_OFD_SETLK, libc::F_UNLCK, 0).and(result)
    }

    fn word(&self, at: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.file.read_at(&mut bytes, at).map(|_| u64::from_le_bytes(bytes))
    }

    fn set_word(&self, at: u64, value: u64) -> io::Result<()> {
        self.file.write_all_at(&value.to_le_bytes(), at)
    }

    fn free_bytes(&self, device: usize) -> io::Result<u64> {
        let mut free = config().memory_bytes.saturating_sub(self.held[device]);
        for slot in 1..=self.word(SLOTS_USED_AT)?.min(SLOTS) {
            // Our own lock is no obstacle to us, so our own slot is not counted twice.
            if self.lock(libc::F_OFD_GETLK, libc::F_WRLCK, slot)? != libc::F_UNLCK {
                free = free.saturating_sub(self.word(slot * SLOT_BYTES + 8 * device as u64)?);
            }
        }
        Ok(free)
    }

    fn hold(&mut self, device: usize, len_bytes: u64) -> io::Result<()> {
        self.set_word(self.slot * SLOT_BYTES + 8 * device as u64, len_bytes).map(|()| self.held[device] = len_bytes)
    }
}

/// Each process that uses the ledger in `file`, and what it holds of a device: what NVML tells of a real one. It takes no
/// lock, so a stopped process cannot hold it up.
pub fn holders(file: &File, device: usize) -> io::Result<Vec<(u32, u64)>> {
    let ledger = Ledger { file: file.try_clone()?, slot: 0, held: [0; MAX_DEVICES] };
    let mut holders = Vec::new();
    for slot in 1..=ledger.word(SLOTS_USED_AT)?.min(SLOTS) {
        if ledger.lock(libc::F_OFD_GETLK, libc::F_WRLCK, slot)? != libc::F_UNLCK {
            holders
                .push((ledger.word(PIDS_AT + slot * 8)? as u32, ledger.word(slot * SLOT_BYTES + 8 * device as u64)?));
        }
    }
    Ok(holders)
}

fn complain(error: io::Error) -> CUresult {
    log::error!("cannot use the simulated GPU's ledger {:?}: {error}", config().ledger.clone().unwrap_or_default());
    CUDA_ERROR_OPERATING_SYSTEM
}

fn ledger() -> Result<MutexGuard<'static, Ledger>> {
    static LEDGER: OnceLock<Result<Mutex<Ledger>>> = OnceLock::new();
    let ledger = LEDGER.get_or_init(|| Ledger::open().map(Mutex::new).map_err(complain));
    Ok(ledger.as_ref().map_err(|code| *code)?.lock().unwrap_or_else(PoisonError::into_inner))
}

pub fn open() -> Result {
    ledger().map(drop)
}

pub fn free_bytes(device: usize) -> Result<u64> {
    ledger()?.alone(|ledger| ledger.free_bytes(device)).map_err(complain)
}

/// Part of a device's memory, given back when dropped.
pub struct Share {
    device: usize,
    len_bytes: u64,
}

impl Share {
    pub fn take(device: usize, len_bytes: u64) -> Result<Share> {
        let take = |ledger: &mut Ledger| {
            if ledger.free_bytes(device)? < len_bytes {
                return Ok(false);
            }
            ledger.hold(device, ledger.held[device] + len_bytes).map(|()| true)
        };
        let taken = ledger()?.alone(take).map_err(complain)?;
        if taken { Ok(Share { device, len_bytes }) } else { Err(CUDA_ERROR_OUT_OF_MEMORY) }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if let Ok(mut ledger) = ledger() {
            let left = ledger.held[self.device] - self.len_bytes;
            let _ = ledger.alone(|ledger| ledger.hold(self.device, left)).map_err(complain);
        }
    }
}

/// How often an interprocess event has been recorded, and which of those records have been reached.
pub struct SharedEvent {
    pub number: u64,
    pages: Pages,
}

impl SharedEvent {
    pub fn create() -> Result<SharedEvent> {
        let create = |ledger: &mut Ledger| {
            let number = ledger.word(EVENTS_USED_AT)?;
            ledger.file.write_all_at(&[0; EVENT_BYTES as usize], EVENTS_AT + number * EVENT_BYTES)?;
            ledger.set_word(EVENTS_USED_AT, number + 1).map(|()| number)
        };
        let number = ledger()?.alone(create).map_err(complain)?;
        SharedEvent::open(number)
    }

    pub fn open(number: u64) -> Result<SharedEvent> {
        let ledger = ledger()?;
        if number >= ledger.word(EVENTS_USED_AT).map_err(complain)? {
            return Err(CUDA_ERROR_INVALID_HANDLE);
        }
        let page = EVENTS_AT + number * EVENT_BYTES / PAGE_BYTES * PAGE_BYTES;
        Ok(SharedEvent { number, pages: Pages::of_file(ledger.file.as_fd(), page, PAGE_BYTES)? })
    }

    fn counters(&self) -> &[AtomicU64; 2] {
        // SAFETY: the place is aligned, lies in our pages and inside the file, and is only used atomically.
        unsafe { &*((self.pages.address + self.number * EVENT_BYTES % PAGE_BYTES) as *const [AtomicU64; 2]) }
    }

    pub fn recorded(&self) -> &AtomicU64 {
        &self.counters()[0]
    }

    pub fn reached(&self) -> &AtomicU64 {
        &self.counters()[1]
    }
}
