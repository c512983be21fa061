//! The range of addresses that a session hands out, which must be free in both the client and its worker.
//!
//! The range is kept inaccessible, so that nothing else is mapped there. Under a limit on address space (`ulimit -v`)
//! that would use the limit up, so the range is then only checked, and pages are mapped as they are needed.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::LazyLock;

use parking_lot::Mutex;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::prelude::*;

static IS_LIMITED: LazyLock<bool> = LazyLock::new(|| getrlimit(Resource::As).current.is_some());
/// The ranges of this process's sessions.
static CLAIMED: Mutex<Vec<Range<u64>>> = Mutex::new(Vec::new());

/// Each is a base and the length of the device range, which the host range follows. Far from where Linux puts things,
/// then smaller for many sessions or a driver with less room, then for kernels with 39-bit addresses, and last for a
/// worker that has a limit on address space.
pub fn candidates() -> impl Iterator<Item = (u64, u64)> {
    let row = |base: u64, len: u64, count: u64| (0..count).map(move |index| (base + index * 2 * len, len));
    let usual = row(0x2000_0000_0000, 1 << 43, 3).chain(row(0x0200_0000_0000, 1 << 39, 30));
    usual
        .chain(row(0x10_0000_0000, 1 << 36, 2))
        .chain((30..36).rev().map(|bits| (0x50_0000_0000 + (2 << bits), 1 << bits)))
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// This process's mappings, each with its line of `/proc/self/maps`.
pub fn mappings() -> Vec<(Range<u64>, String)> {
    let parse = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?, line.into()))
    };
    std::fs::read_to_string("/proc/self/maps").unwrap_or_default().lines().filter_map(parse).collect()
}

/// Takes a range for a session, if nothing is there.
pub fn claim(range: &Range<u64>) -> bool {
    let mut claimed = CLAIMED.lock();
    let is_free = match *IS_LIMITED {
        _ if claimed.iter().any(|other| overlap(other, range)) => false,
        true => !mappings().iter().any(|(mapping, _)| overlap(mapping, range)),
        false => reserve(range),
    };
    claimed.extend(is_free.then(|| range.clone()));
    is_free
}

fn reserve(range: &Range<u64>) -> bool {
    let len = (range.end - range.start) as usize;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: without `FIXED` nothing is replaced.
    let Ok(address) = (unsafe { mm::mmap_anonymous(range.start as _, len, ProtFlags::empty(), flags) }) else {
        return false;
    };
    if address as u64 != range.start {
        // SAFETY: the mapping was made a moment ago, and nothing is in it.
        let _ = unsafe { mm::munmap(address, len) };
    }
    address as u64 == range.start
}

/// Gives up a range in which nothing has been mapped.
pub fn release(range: &Range<u64>) {
    CLAIMED.lock().retain(|other| other != range);
    if !*IS_LIMITED {
        // SAFETY: the range holds only its reservation.
        let _ = unsafe { mm::munmap(range.start as _, (range.end - range.start) as usize) };
    }
}

/// Puts pages in part of a claimed range: new ones, or those of a file from an offset.
///
/// # Safety
/// Nothing may refer to those addresses.
pub unsafe fn map_pages(range: &Range<u64>, file: Option<(BorrowedFd<'_>, u64)>) -> Outcome {
    let len = (range.end - range.start) as usize;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let place = if *IS_LIMITED { MapFlags::FIXED_NOREPLACE } else { MapFlags::FIXED };
    // SAFETY: at most our own reservation is replaced, and the caller vouches that it is not in use.
    let mapped = unsafe {
        match file {
            Some((file, offset)) => mm::mmap(range.start as _, len, access, MapFlags::SHARED | place, file, offset),
            None => mm::mmap_anonymous(range.start as _, len, access, MapFlags::PRIVATE | place),
        }
    };
    if mapped == Ok(range.start as _) { Ok(()) } else { Err(CUDA_ERROR_OUT_OF_MEMORY) }
}

/// Takes away the pages that [`map_pages`] gave.
///
/// # Safety
/// Nothing may refer to those addresses any more.
pub unsafe fn unmap_pages(range: &Range<u64>) -> Outcome {
    let len = (range.end - range.start) as usize;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
    // SAFETY: the caller vouches for the pages.
    let unmapped = unsafe {
        match *IS_LIMITED {
            true => mm::munmap(range.start as _, len),
            false => mm::mmap_anonymous(range.start as _, len, ProtFlags::empty(), flags).map(drop),
        }
    };
    unmapped.or(Err(CUDA_ERROR_OUT_OF_MEMORY))
}

/// Whether the program could read the byte at an address. The kernel tries, so a bad address is an error and no crash.
pub fn is_readable(address: u64) -> bool {
    // SAFETY: the kernel copies in a signal set, then refuses the invalid operation and changes nothing.
    let result = unsafe { libc::syscall(libc::SYS_rt_sigprocmask, -1, address & !7, 0, 8) };
    address >= 8 && (result == 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT))
}
