//! The sides of a ring that append and remove whole frames. Neither ever waits.

use std::cell::RefCell;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use super::copier::Copier;
use super::memory::{MAX_FRAME_BYTES, PREFIX_BYTES, Ring, footprint};
use super::violation::Violation;

/// Why a frame was not appended.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum PushError {
    /// The frame is longer than [`MAX_FRAME_BYTES`].
    TooLong { len_bytes: usize },
    /// There was no room for the frame at the last [`Producer::refresh_room`].
    NoRoom { len_bytes: usize },
}

/// The side of a ring that appends frames.
pub(crate) struct Producer {
    ring: Arc<Ring>,
    /// The ring that holds the bytes. Once a private ring has grown, `ring` holds only the positions and the events.
    storage: Arc<Ring>,
    /// Where the next frame starts.
    position: u64,
    /// Where the room ended when `freed` was last read. Reading `freed` for every frame would cost a cache miss.
    room_end: u64,
    copier: Copier,
}

impl Producer {
    /// The producing side of an empty ring, which must have no other.
    pub(super) fn new(ring: Arc<Ring>) -> Self {
        Self { position: 0, room_end: ring.capacity(), storage: ring.clone(), ring, copier: Copier::default() }
    }

    /// Maps the ring at `offset` in `file`, which another process consumes.
    pub fn map(file: BorrowedFd<'_>, offset: u64, capacity: usize) -> io::Result<Self> {
        Ok(Self::new(Arc::new(Ring::map(file, offset, capacity)?)))
    }

    /// Goes on at `position`, a multiple of 8 up to which the ring has been written by another.
    pub fn start_at(&mut self, position: u64) {
        self.position = position;
        self.room_end = position.max(self.storage.capacity());
    }

    /// Goes on in a larger ring, which must have the bytes that have not been freed.
    pub(super) fn move_to(&mut self, storage: Arc<Ring>) {
        self.room_end += storage.capacity() - self.storage.capacity();
        self.storage = storage;
    }

    /// The ring that this side appends to.
    #[inline]
    pub fn ring(&self) -> &Arc<Ring> {
        &self.ring
    }

    /// Whether there was room for a frame of `len_bytes` at the last [`Producer::refresh_room`].
    #[inline]
    pub fn has_room(&self, len_bytes: usize) -> bool {
        len_bytes <= MAX_FRAME_BYTES && self.position + footprint(len_bytes) <= self.room_end
    }

    /// Takes note of the room that the consuming side has freed.
    pub fn refresh_room(&mut self) -> Result<(), Violation> {
        let freed = self.ring.freed();
        let freed_before = self.room_end - self.storage.capacity();
        if !(freed_before..=self.position).contains(&freed) {
            return Err(Violation("an impossible read position"));
        }
        self.room_end = freed + self.storage.capacity();
        Ok(())
    }

    /// Appends one frame made of `parts`, and notifies the consuming side.
    #[inline]
    pub fn push(&mut self, parts: &[&[u8]]) -> Result<(), PushError> {
        let len_bytes = parts.iter().map(|part| part.len()).fold(0, usize::saturating_add);
        if len_bytes > MAX_FRAME_BYTES {
            return Err(PushError::TooLong { len_bytes });
        }
        if !self.has_room(len_bytes) {
            return Err(PushError::NoRoom { len_bytes });
        }
        self.storage.set_frame_len(self.position, len_bytes as u64);
        let mut to = self.storage.address_of(self.position).wrapping_add(PREFIX_BYTES);
        for part in parts {
            // SAFETY: the frame is short enough to be contiguous, and lies in room that the consuming side has freed,
            // so nothing in this process refers to it.
            unsafe { self.copier.copy(part.as_ptr(), to, part.len()) };
            to = to.wrapping_add(part.len());
        }
        self.position += footprint(len_bytes);
        self.ring.set_written(self.position);
        self.ring.frames_event().notify();
        Ok(())
    }
}

/// The side of a ring that removes frames.
pub(crate) struct Consumer {
    ring: Arc<Ring>,
    /// Where the oldest frame starts.
    position: u64,
    /// Where the frames ended when `written` was last read.
    frames_end: u64,
    /// The checked length of the oldest frame, from [`Consumer::peek`] until [`Consumer::pop`].
    peeked_len: Option<usize>,
    copier: RefCell<Copier>,
}

impl Consumer {
    /// The consuming side of an empty ring, which must have no other.
    pub(super) fn new(ring: Arc<Ring>) -> Self {
        Self { ring, position: 0, frames_end: 0, peeked_len: None, copier: RefCell::default() }
    }

    /// Maps the ring at `offset` in `file`, which another process fills.
    pub fn map(file: BorrowedFd<'_>, offset: u64, capacity: usize) -> io::Result<Self> {
        Ok(Self::new(Arc::new(Ring::map(file, offset, capacity)?)))
    }

    /// Goes on at `position`, a multiple of 8 up to which the ring has been freed by another.
    pub fn start_at(&mut self, position: u64) {
        self.position = position;
        self.frames_end = position;
    }

    /// The ring that this side removes from.
    #[inline]
    pub fn ring(&self) -> &Arc<Ring> {
        &self.ring
    }

    /// Where the oldest frame starts.
    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Whether all frames that were seen at the last [`Consumer::refresh_frames`] have been removed.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.position == self.frames_end
    }

    /// Takes note of the frames that have been written, but of none beyond the position `at_most`.
    #[inline]
    pub fn refresh_frames(&mut self, at_most: u64) -> Result<(), Violation> {
        let written = self.ring.written().min(at_most);
        if !(self.frames_end..=self.position + self.ring.capacity()).contains(&written) {
            return Err(Violation("an impossible write position"));
        }
        self.frames_end = written;
        Ok(())
    }

    /// The length of the oldest frame, or `None` if the consumer is drained.
    #[inline]
    pub fn peek(&mut self) -> Result<Option<usize>, Violation> {
        if self.is_drained() {
            return Ok(None);
        }
        let len_bytes = self.ring.frame_len(self.position).ok_or(Violation::FRAME_LENGTH)?;
        if self.position + footprint(len_bytes) > self.frames_end {
            return Err(Violation::FRAME_LENGTH);
        }
        self.peeked_len = Some(len_bytes);
        Ok(self.peeked_len)
    }

    /// Fills `out` from `offset` in the frame that [`Consumer::peek`] found. Panics if that passes the frame's end.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        let len_bytes = self.peeked_len.unwrap_or(0);
        assert!(offset <= len_bytes && out.len() <= len_bytes - offset, "read past the end of a frame");
        let from = self.ring.address_of(self.position).wrapping_add(PREFIX_BYTES + offset);
        // SAFETY: `peek` checked that the frame is short enough to be contiguous, and that the producing side has
        // handed it over. Another process that writes to it meanwhile changes only what is copied.
        unsafe { self.copier.borrow_mut().copy(from, out.as_mut_ptr(), out.len()) };
        // Keeps the compiler from reading the ring again in place of the copy that the caller checks.
        compiler_fence(SeqCst);
    }

    /// Frees the frame that [`Consumer::peek`] found. The caller decides when to wake the producing side.
    #[inline]
    pub fn pop(&mut self) {
        if let Some(len_bytes) = self.peeked_len.take() {
            self.position += footprint(len_bytes);
            self.ring.set_freed(self.position);
        }
    }
}
