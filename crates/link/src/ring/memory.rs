//! The memory of one ring, and the layout of frames in it.
//!
//! The mapping holds a page with the [`Header`], then the ring's bytes, and then the first of those bytes once more.
//! So a frame is contiguous wherever it starts.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::mm::{MapFlags, ProtFlags};

use crate::event::{CachePadded, Event};
use crate::memfd;

/// The length of the longest frame.
pub const MAX_FRAME_BYTES: usize = 2 << 20;
/// The size of the little-endian length that opens a frame. Frames start at multiples of it.
pub(super) const PREFIX_BYTES: usize = 8;
/// The largest page size of the supported machines.
const PAGE_BYTES: usize = 64 << 10;
/// How many bytes are contiguous in memory from any position.
pub(crate) const CONTIGUOUS_BYTES: usize = MAX_FRAME_BYTES + PAGE_BYTES;

/// The room that a frame of `len_bytes` takes, with its prefix and padding.
#[inline]
pub(super) fn footprint(len_bytes: usize) -> u64 {
    (PREFIX_BYTES + len_bytes.next_multiple_of(PREFIX_BYTES)) as u64
}

/// The start of a ring's first page. Any bytes are a valid header, and zeroes are that of an empty ring.
#[repr(C)]
struct Header {
    written: CachePadded<AtomicU64>,
    freed: CachePadded<AtomicU64>,
    frames_event: Event,
    room_event: Event,
}

/// One mapped ring. Outside this module it gives only the positions and the events.
///
/// The alignment keeps an `Arc`'s counts, which change with every lent segment, off the cache line of the fields.
#[repr(align(128))]
pub(crate) struct Ring {
    base: NonNull<u8>,
    capacity: usize,
}

// SAFETY: a `Ring` owns its mapping, and hands out only atomics and raw pointers.
unsafe impl Send for Ring {}
// SAFETY: as for `Send`.
unsafe impl Sync for Ring {}

impl Ring {
    /// How much of a file a ring of `capacity` bytes takes.
    pub const fn file_bytes(capacity: usize) -> u64 {
        (PAGE_BYTES + capacity) as u64
    }

    /// Makes an empty ring that is shared with no peer.
    pub(super) fn private(capacity: usize) -> io::Result<Self> {
        if cfg!(miri) {
            return Self::without_mirror(capacity);
        }
        let file = memfd::create_sealed("outboard-ring", Self::file_bytes(capacity))?;
        Self::map(file.as_fd(), 0, capacity)
    }

    /// Makes an empty ring for Miri, which cannot map files. A frame that passes the ring's end goes on in bytes of
    /// its own, so the tests keep segments from doing so.
    fn without_mirror(capacity: usize) -> io::Result<Self> {
        check_capacity(capacity)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base =
            unsafe { rustix::mm::mmap_anonymous(null_mut(), mapped_bytes(capacity), access, MapFlags::PRIVATE) }?;
        Ok(Self { base: NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?, capacity })
    }

    /// Maps the ring that lies at `offset` in `file`.
    pub(super) fn map(file: BorrowedFd<'_>, offset: u64, capacity: usize) -> io::Result<Self> {
        check_capacity(capacity)?;
        memfd::require_sealed(file, offset.saturating_add(Self::file_bytes(capacity)))?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base =
            unsafe { rustix::mm::mmap(null_mut(), mapped_bytes(capacity), access, MapFlags::SHARED, file, offset) }?;
        let ring = Self { base: NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?, capacity };

        let mirror = base.wrapping_byte_add(PAGE_BYTES + capacity);
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces only the tail of the mapping that was just made, to which nothing refers yet.
        unsafe { rustix::mm::mmap(mirror, CONTIGUOUS_BYTES, access, flags, file, offset + PAGE_BYTES as u64) }?;
        Ok(ring)
    }

    /// How many bytes the ring holds.
    #[inline]
    pub fn capacity(&self) -> u64 {
        self.capacity as u64
    }

    /// The position after the last whole frame.
    #[inline]
    pub fn written(&self) -> u64 {
        self.header().written.0.load(Acquire)
    }

    /// The position before which bytes may be overwritten.
    #[inline]
    pub fn freed(&self) -> u64 {
        self.header().freed.0.load(Acquire)
    }

    /// Whether the consuming side has frames left to free.
    #[inline]
    pub fn has_frames(&self) -> bool {
        self.written() != self.header().freed.0.load(Relaxed)
    }

    /// The event on which the consuming side waits for frames.
    #[inline]
    pub fn frames_event(&self) -> &Event {
        &self.header().frames_event
    }

    /// The event on which the producing side waits for room.
    #[inline]
    pub fn room_event(&self) -> &Event {
        &self.header().room_event
    }

    /// Hands the bytes before `position` to the consuming side.
    #[inline]
    pub(super) fn set_written(&self, position: u64) {
        self.header().written.0.store(position, Release);
    }

    /// Hands the bytes before `position` back to the producing side.
    #[inline]
    pub(super) fn set_freed(&self, position: u64) {
        self.header().freed.0.store(position, Release);
    }

    /// The address of `position`. The next [`CONTIGUOUS_BYTES`] are mapped while `self` lives.
    #[inline]
    pub(super) fn address_of(&self, position: u64) -> *mut u8 {
        self.base.as_ptr().wrapping_add(PAGE_BYTES + (position as usize & (self.capacity - 1)))
    }

    /// The length of the frame at `position`, unless no frame can have that length.
    #[inline]
    pub(super) fn frame_len(&self, position: u64) -> Option<usize> {
        let len = u64::from_le(self.prefix(position).load(Relaxed));
        (len <= MAX_FRAME_BYTES as u64).then_some(len as usize)
    }

    /// Writes the length of the frame at `position`.
    #[inline]
    pub(super) fn set_frame_len(&self, position: u64, len_bytes: u64) {
        self.prefix(position).store(len_bytes.to_le(), Relaxed);
    }

    #[inline]
    fn prefix(&self, position: u64) -> &AtomicU64 {
        let aligned = position & !(PREFIX_BYTES as u64 - 1);
        // SAFETY: the address is aligned, and mapped while `self` lives. The callers, all in this module's parent,
        // touch a prefix only while their side owns it and has not lent it.
        unsafe { AtomicU64::from_ptr(self.address_of(aligned).cast()) }
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the first page is mapped while `self` lives, and holds only atomics, for which any bytes are valid.
        unsafe { self.base.cast().as_ref() }
    }
}

/// What a faulty peer can do to a shared ring.
#[cfg(test)]
impl Ring {
    pub fn forge_written(&self, position: u64) {
        self.set_written(position);
    }

    pub fn forge_freed(&self, position: u64) {
        self.set_freed(position);
    }

    pub fn forge_frame_len(&self, position: u64, len_bytes: u64) {
        self.set_frame_len(position, len_bytes);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and whatever refers to it borrows `self` or keeps it alive in an `Arc`.
        let _ = unsafe { rustix::mm::munmap(self.base.as_ptr().cast(), mapped_bytes(self.capacity)) };
    }
}

fn mapped_bytes(capacity: usize) -> usize {
    PAGE_BYTES + capacity + CONTIGUOUS_BYTES
}

fn check_capacity(capacity: usize) -> io::Result<()> {
    if !capacity.is_power_of_two() || capacity < CONTIGUOUS_BYTES {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    Ok(())
}
