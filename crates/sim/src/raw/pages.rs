//! Memory mappings that the simulator owns, each unmapped when it is dropped.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED};
use libc::{PROT_NONE, PROT_READ, PROT_WRITE};
use outboard_abi::cuda::*;

use super::{Access, Bytes};
use crate::{Result, require};

struct Mapping {
    address: u64,
    len_bytes: u64,
}

impl Mapping {
    /// Maps a file from an offset, or else zeros. The mapping lies at `hint` only if that address is free.
    fn new(hint: u64, len_bytes: u64, protection: i32, file: Option<(BorrowedFd, u64)>) -> Result<Mapping> {
        let (flags, fd, offset) = match file {
            Some((file, offset)) => (MAP_SHARED | MAP_NORESERVE, file.as_raw_fd(), offset as libc::off_t),
            None => (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
        };
        // SAFETY: without `MAP_FIXED`, the kernel replaces no other mapping.
        let address = unsafe { libc::mmap(hint as *mut _, len_bytes as usize, protection, flags, fd, offset) };
        require(address != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(Mapping { address: address as u64, len_bytes })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the range, and every view of the range borrows from this value.
        unsafe { libc::munmap(self.address as *mut _, self.len_bytes as usize) };
    }
}

/// Pages that can be read and written. They use host memory only once they are touched.
pub struct Pages(Mapping);

impl Pages {
    /// Maps private pages of zeros.
    pub fn zeroed(len_bytes: u64) -> Result<Pages> {
        Mapping::new(0, len_bytes, PROT_READ | PROT_WRITE, None).map(Pages)
    }

    /// As [`Pages::zeroed`], but first reserves the addresses with the call that NVIDIA's driver makes for that. A
    /// process that decides where the driver's reservations go thus decides it here too.
    pub fn reserved_and_zeroed(len_bytes: u64) -> Result<Pages> {
        let len = len_bytes as usize;
        // SAFETY: without `MAP_FIXED`, the kernel replaces no other mapping.
        let address = unsafe { libc::mmap(std::ptr::null_mut(), len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) };
        require(address != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY)?;
        let mapping = Mapping { address: address as u64, len_bytes };
        // SAFETY: the range was mapped above, and nothing refers to it yet.
        require(unsafe { libc::mprotect(address, len, PROT_READ | PROT_WRITE) } == 0, CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(Pages(mapping))
    }

    /// Maps part of a file, shared with every other process that maps it.
    pub fn of_file(file: BorrowedFd, offset: u64, len_bytes: u64) -> Result<Pages> {
        Mapping::new(0, len_bytes, PROT_READ | PROT_WRITE, Some((file, offset))).map(Pages)
    }

    /// Returns the host address of the first byte.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// Returns the length that was asked for.
    pub fn len_bytes(&self) -> u64 {
        self.0.len_bytes
    }

    /// Returns a view of the pages.
    pub fn bytes(&self) -> Bytes<'_> {
        // SAFETY: the pages stay mapped and writable while `self` is borrowed, and `words` lends only atomics.
        unsafe { Bytes::from_raw(self.0.address as *mut u8, self.0.len_bytes as usize, Access::Write) }
    }

    /// Returns the pages as atomic words.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: pages are aligned, they stay mapped while `self` is borrowed, and atomics may change at any time.
        unsafe { std::slice::from_raw_parts(self.0.address as *const AtomicU64, self.0.len_bytes as usize / 8) }
    }
}

/// A range of addresses that nothing else in the process can take. The simulator never touches the range itself.
pub struct ReservedPages(Mapping);

impl ReservedPages {
    /// Reserves addresses, at `hint` if that is free. The host crashes if it touches them.
    pub fn new(hint: u64, len_bytes: u64) -> Result<ReservedPages> {
        Mapping::new(hint, len_bytes, PROT_NONE, None).map(ReservedPages)
    }

    /// Returns the first address.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// Maps the start of a file over part of the range, for the host to use. With no file, that part becomes
    /// inaccessible again.
    pub fn remap(&self, address: u64, len_bytes: u64, file: Option<(BorrowedFd, Access)>) -> Result {
        let end = address.saturating_add(len_bytes);
        require(self.0.address <= address && end <= self.0.address + self.0.len_bytes, CUDA_ERROR_INVALID_VALUE)?;
        let (protection, flags, fd) = match file {
            None => (PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1),
            Some((file, Access::Read)) => (PROT_READ, MAP_SHARED, file.as_raw_fd()),
            Some((file, Access::Write)) => (PROT_READ | PROT_WRITE, MAP_SHARED, file.as_raw_fd()),
        };
        // SAFETY: the part that is replaced lies in the range that this value owns, and of which it lends no view.
        let mapped = unsafe { libc::mmap(address as *mut _, len_bytes as usize, protection, flags | MAP_FIXED, fd, 0) };
        require(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY)
    }
}
