//! The memory of one byte ring, and the layout of frames in it.
//!
//! Positions count bytes from the link's start and never wrap. The ring's beginning is mapped again after its end, so
//! a frame is contiguous wherever it starts. A peer may write to all of this memory at any time.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::Resource;

use crate::wake::{Apart, Event};

/// The largest frame.
pub const MAX_FRAME_BYTES: usize = 2 << 20;
/// A frame's length, little-endian. Frames start at multiples of this.
pub(crate) const PREFIX_BYTES: usize = 8;
/// The largest page size of the machines that we run on.
const PAGE_BYTES: usize = 64 << 10;
/// How much may be touched from any position.
pub(crate) const SPAN_BYTES: usize = MAX_FRAME_BYTES + PAGE_BYTES;

/// The room that a frame of `len_bytes` takes.
#[inline]
pub(crate) fn footprint(len_bytes: usize) -> u64 {
    (PREFIX_BYTES + len_bytes.next_multiple_of(PREFIX_BYTES)) as u64
}

#[repr(C)]
pub(crate) struct Positions {
    /// The end of the last whole frame.
    pub written: Apart<AtomicU64>,
    /// What lies before this may be overwritten.
    pub freed: Apart<AtomicU64>,
    /// Where the consumer sleeps.
    pub frames: Event,
    /// Where the producer sleeps.
    pub room: Event,
}

pub(crate) struct Ring {
    base: NonNull<u8>,
    capacity: usize,
}

// SAFETY: a `Ring` owns its mapping, and hands out only atomics and raw pointers.
unsafe impl Send for Ring {}
// SAFETY: as above.
unsafe impl Sync for Ring {}

impl Ring {
    /// How much of a file a ring takes: a page of positions, then its bytes.
    pub const fn file_bytes(capacity: usize) -> u64 {
        (PAGE_BYTES + capacity) as u64
    }

    pub fn private(capacity: usize) -> io::Result<Self> {
        use std::os::fd::AsFd;
        Self::map(sealed_file("outboard-ring", Self::file_bytes(capacity))?.as_fd(), 0, capacity)
    }

    pub fn map(file: BorrowedFd<'_>, offset: u64, capacity: usize) -> io::Result<Self> {
        if !capacity.is_power_of_two() || capacity < SPAN_BYTES {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        require_sealed(file, offset + Self::file_bytes(capacity))?;
        let (access, first_bytes) = (ProtFlags::READ | ProtFlags::WRITE, PAGE_BYTES + capacity);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base =
            unsafe { rustix::mm::mmap(null_mut(), first_bytes + SPAN_BYTES, access, MapFlags::SHARED, file, offset) }?;
        let ring = Self { base: NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?, capacity };
        let (flags, start) = (MapFlags::SHARED | MapFlags::FIXED, offset + PAGE_BYTES as u64);
        // SAFETY: this replaces the tail of the mapping just made.
        unsafe { rustix::mm::mmap(base.byte_add(first_bytes), SPAN_BYTES, access, flags, file, start) }?;
        Ok(ring)
    }

    #[inline]
    pub fn capacity(&self) -> u64 {
        self.capacity as u64
    }

    #[inline]
    pub fn positions(&self) -> &Positions {
        // SAFETY: the first page is mapped while `self` lives, and holds only atomics, for which any bytes are valid.
        unsafe { self.base.cast().as_ref() }
    }

    /// Where `position` lies. The next [`SPAN_BYTES`] are mapped.
    #[inline]
    pub fn at(&self, position: u64) -> *mut u8 {
        self.base.as_ptr().wrapping_add(PAGE_BYTES + (position as usize & (self.capacity - 1)))
    }

    /// The length of the frame at `position`, unless no frame can have that length.
    #[inline]
    pub fn frame_len(&self, position: u64) -> Option<usize> {
        let len = u64::from_le(self.prefix(position).load(Relaxed));
        (len <= MAX_FRAME_BYTES as u64).then_some(len as usize)
    }

    #[inline]
    pub fn prefix(&self, position: u64) -> &AtomicU64 {
        // SAFETY: the address is aligned here, and mapped while `self` lives.
        unsafe { AtomicU64::from_ptr(self.at(position & !(PREFIX_BYTES as u64 - 1)).cast()) }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and what borrowed from it borrowed from `self`.
        let _ = unsafe { rustix::mm::munmap(self.base.as_ptr().cast(), PAGE_BYTES + self.capacity + SPAN_BYTES) };
    }
}

/// A sparse file in memory whose size nobody can change.
pub(crate) fn sealed_file(name: &str, len_bytes: u64) -> io::Result<OwnedFd> {
    // Passing the limit would raise SIGXFSZ.
    if rustix::process::getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len_bytes) {
        return Err(io::Error::other(format!("the limit on file size (ulimit -f) is below {len_bytes} bytes")));
    }
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, len_bytes)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Touching a mapping past the end of its file raises SIGBUS, so a peer must not be able to shorten it.
pub(crate) fn require_sealed(file: BorrowedFd<'_>, len_bytes: u64) -> io::Result<()> {
    let sealed = rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    if sealed && rustix::fs::fstat(file)?.st_size as u64 >= len_bytes {
        Ok(())
    } else {
        Err(io::Error::new(io::ErrorKind::InvalidData, "the shared memory is too short or not sealed"))
    }
}
