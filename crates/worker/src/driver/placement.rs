//! Decides where the driver reserves addresses, so that another worker can give a module's variables the same ones.
//!
//! The driver takes device addresses from ranges that it reserves with `mmap`, and lets the kernel choose where. This
//! executable defines `mmap` itself, which the loader prefers to the C library's. In a worker, that function puts each
//! such range into an *arena* whose start the server has chosen at random. Every other call goes to the kernel as it is.
//!
//! The arena has two halves. Ranges for calls that load code go into the lower one, where a replay can ask for them
//! again. All other ranges go into the upper one, so that they take no address that a replay will need.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_NONE};
use serde::{Deserialize, Serialize};

/// Ranges start at multiples of this. The driver aligns most of its own to 32 MiB, within a range of twice that.
const STEP_BYTES: u64 = 64 << 20;
const STEPS_PER_HALF: u64 = 4096;

/// The arena's first address, or 0 in a process that is no worker.
static ARENA_START: AtomicU64 = AtomicU64::new(0);
/// Whether the worker is still starting. Every worker makes the same calls then, so their ranges go in the lower half.
static IS_STARTING: AtomicBool = AtomicBool::new(true);
/// The step of the last recorded range. The next goes after it, as a replay may free a range later than the source did.
static LAST_STEP: AtomicU64 = AtomicU64::new(0);

/// A range of addresses that the driver has reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    address: u64,
    len_bytes: usize,
}

/// The ranges of one call.
struct Recording {
    /// In a replay, the ranges that the call had at the source and has not reserved yet.
    wanted: Option<Vec<Placement>>,
    placed: Vec<Placement>,
}

thread_local! {
    static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) };
    /// How many ranges this thread has reserved, in the arena or not.
    static RANGE_COUNT: Cell<u64> = const { Cell::new(0) };
}

/// Puts the driver's ranges into the arena at `start`. This must come before the driver is initialised.
pub fn use_arena(start: u64) {
    ARENA_START.store(start, Relaxed);
}

/// Notes that the worker has started, and is about to make a session's calls.
pub fn finish_starting() {
    IS_STARTING.store(false, Relaxed);
}

/// Makes a call, and returns where its ranges are. In a replay, `wanted` is where they were at the source.
pub(super) fn record<T>(wanted: Option<&[Placement]>, call: impl FnOnce() -> T) -> (T, Vec<Placement>) {
    RECORDING.set(Some(Recording { wanted: wanted.map(Vec::from), placed: Vec::new() }));
    let result = call();
    (result, RECORDING.take().map(|recording| recording.placed).unwrap_or_default())
}

/// Returns how many ranges this thread has reserved.
pub(super) fn range_count() -> u64 {
    RANGE_COUNT.get()
}

/// Reserves a range at the first free one of some addresses.
fn reserve_at_first_free(addresses: impl Iterator<Item = u64>, len: usize) -> Option<u64> {
    for address in addresses {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
        // SAFETY: nothing is replaced.
        let mapped = unsafe { map_in_kernel(address as _, len, PROT_NONE, flags, -1, 0) };
        if mapped != MAP_FAILED {
            return Some(mapped as u64);
        }
        if std::io::Error::last_os_error().raw_os_error() != Some(libc::EEXIST) {
            break;
        }
    }
    None
}

/// Reserves a range in the arena, if there is an arena and it has room.
fn reserve_in_arena(len: usize) -> Option<u64> {
    let start = Some(ARENA_START.load(Relaxed)).filter(|start| *start != 0)?;
    let address_of = move |step| start + step * STEP_BYTES;
    let lower_half = |first: u64| (first..STEPS_PER_HALF).chain(0..first).map(address_of);
    let upper_half = || (STEPS_PER_HALF..2 * STEPS_PER_HALF).map(address_of);
    let reserve = |recording: &RefCell<Option<Recording>>| match &mut *recording.borrow_mut() {
        Some(Recording { wanted, placed }) => {
            let address = match wanted {
                None => reserve_at_first_free(lower_half((LAST_STEP.load(Relaxed) + 1) % STEPS_PER_HALF), len)?,
                Some(wanted) => {
                    let alike = wanted.iter().position(|range| range.len_bytes == len).map(|at| wanted.remove(at));
                    reserve_at_first_free(alike.map(|range| range.address).into_iter().chain(upper_half()), len)?
                }
            };
            if let step @ ..STEPS_PER_HALF = address.wrapping_sub(start) / STEP_BYTES {
                LAST_STEP.store(step, Relaxed);
            }
            placed.push(Placement { address, len_bytes: len });
            Some(address)
        }
        None if IS_STARTING.load(Relaxed) => reserve_at_first_free(lower_half(0), len),
        None => reserve_at_first_free(upper_half(), len),
    };
    RECORDING.try_with(reserve).ok()?
}

/// Makes the system call, as the C library's `mmap` does on a 64-bit machine.
///
/// # Safety
/// As for `mmap`.
unsafe fn map_in_kernel(
    at: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    let [access, flags, fd] = [access, flags, fd].map(libc::c_long::from);
    // SAFETY: the caller vouches for the arguments.
    unsafe { libc::syscall(libc::SYS_mmap, at, len, access, flags, fd, offset) as *mut c_void }
}

/// Stands in for the C library's `mmap`.
///
/// # Safety
/// As for `mmap`.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    at: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    if access == PROT_NONE {
        RANGE_COUNT.set(RANGE_COUNT.get() + 1);
    }
    let is_reservation = at.is_null() && access == PROT_NONE && flags == MAP_PRIVATE | MAP_ANONYMOUS;
    if is_reservation && let Some(address) = reserve_in_arena(len) {
        return address as *mut c_void;
    }
    // SAFETY: the caller vouches for the arguments.
    unsafe { map_in_kernel(at, len, access, flags, fd, offset) }
}

/// Stands in for the C library's other name for `mmap`.
///
/// # Safety
/// As for `mmap`.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    at: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    // SAFETY: the caller vouches for the arguments.
    unsafe { mmap(at, len, access, flags, fd, offset) }
}
