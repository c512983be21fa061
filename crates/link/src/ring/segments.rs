//! The sides of a private ring that face the network.
//!
//! Several threads encrypt straight out of a ring, or decrypt straight into one, each with a segment of its own. A
//! thread borrows its segment and gives it back under the transport's lock, and holds no lock in between.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::frames::{Consumer, Producer};
use super::memory::{CONTIGUOUS_BYTES, PREFIX_BYTES, Ring, footprint};
use super::reassembly::Reassembly;
use super::violation::Violation;

/// Room for the loans of all sending threads, so that lending never allocates.
const USUAL_LOANS: usize = 32;

/// The consuming side of an outbound ring. It keeps bytes until the peer has acknowledged them and no thread is still
/// encrypting them.
pub(crate) struct SendBuffer {
    ring: Arc<Ring>,
    /// The ring that holds the bytes, as in the [`Producer`].
    storage: Arc<Ring>,
    acknowledged: u64,
    /// Where each segment starts that is lent.
    loans: Vec<u64>,
}

/// Bytes that a [`SendBuffer`] has lent. The ring frees nothing from their start on until they are given back.
#[must_use]
pub(crate) struct OutboundSegment {
    ring: Arc<Ring>,
    storage: Arc<Ring>,
    range: Range<u64>,
}

impl SendBuffer {
    /// Makes both sides of a private ring.
    pub fn with_producer(capacity: usize) -> io::Result<(Self, Producer)> {
        let ring = Arc::new(Ring::private(capacity)?);
        let producer = Producer::new(ring.clone());
        Ok((Self { storage: ring.clone(), ring, acknowledged: 0, loans: Vec::with_capacity(USUAL_LOANS) }, producer))
    }

    /// Lends `range`, if its bytes are written, not yet acknowledged, and few enough to be contiguous.
    pub fn lend(&mut self, range: Range<u64>) -> Option<OutboundSegment> {
        let is_held = self.acknowledged <= range.start && range.end <= self.ring.written();
        if !is_held || !is_contiguous(&range) {
            return None;
        }
        self.loans.push(range.start);
        Some(OutboundSegment { ring: self.ring.clone(), storage: self.storage.clone(), range })
    }

    /// Ends the loan of `segment`. Panics if another buffer lent it.
    pub fn give_back(&mut self, segment: OutboundSegment) {
        assert!(Arc::ptr_eq(&segment.ring, &self.ring), "a segment of another ring");
        if let Some(index) = self.loans.iter().position(|&start| start == segment.range.start) {
            self.loans.swap_remove(index);
        }
        self.free_what_is_unused();
    }

    /// Notes that the bytes before `position` will never be sent again.
    pub fn acknowledge(&mut self, position: u64) {
        self.acknowledged = self.acknowledged.max(position.min(self.ring.written()));
        self.free_what_is_unused();
    }

    /// How many bytes the buffer holds.
    pub fn capacity(&self) -> u64 {
        self.storage.capacity()
    }

    /// Doubles the capacity. Panics if `producer` is another buffer's.
    ///
    /// The bytes move to a new ring. Segments that are lent keep the old one, to which nothing is written any more.
    pub fn grow(&mut self, producer: &mut Producer) -> io::Result<()> {
        assert!(Arc::ptr_eq(producer.ring(), &self.ring), "the producer of another ring");
        let larger = Arc::new(Ring::private(2 * self.capacity() as usize)?);
        let written = self.ring.written();
        for start in (self.acknowledged..written).step_by(CONTIGUOUS_BYTES) {
            let len = len_of(&(start..written)).min(CONTIGUOUS_BYTES);
            // SAFETY: the part is short enough to be contiguous in both rings. The only producer is borrowed, so
            // nothing writes to the old ring, and nothing else refers to the new one.
            unsafe { larger.address_of(start).copy_from_nonoverlapping(self.storage.address_of(start), len) };
        }
        producer.move_to(larger.clone());
        self.storage = larger;
        Ok(())
    }

    /// Returns the bytes that have been written and not acknowledged.
    pub fn unacknowledged(&self) -> Vec<u8> {
        // SAFETY: the producing side has finished these bytes, and they are not freed while `self` is borrowed.
        unsafe { copy_out(&self.storage, self.acknowledged..self.ring.written()) }
    }

    /// Makes `bytes` the unacknowledged ones, ending at `written`. Returns `None` if they do not fit, or if the ring
    /// has been used.
    pub fn start_with(&mut self, bytes: &[u8], written: u64) -> Option<()> {
        let start = written.checked_sub(bytes.len() as u64)?;
        if self.ring.written() != 0 || bytes.len() as u64 > self.capacity() {
            return None;
        }
        for (position, part) in (start..).step_by(CONTIGUOUS_BYTES).zip(bytes.chunks(CONTIGUOUS_BYTES)) {
            // SAFETY: the part is short enough to be contiguous, and nothing of an unused ring is on loan.
            unsafe { self.storage.address_of(position).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        }
        self.acknowledged = start;
        self.ring.set_freed(start);
        self.ring.set_written(written);
        Some(())
    }

    fn free_what_is_unused(&mut self) {
        let first_in_use = self.loans.iter().copied().fold(self.acknowledged, u64::min);
        if first_in_use > self.ring.freed() {
            self.ring.set_freed(first_in_use);
            self.ring.room_event().wake();
        }
    }
}

impl OutboundSegment {
    /// The bytes, in the ring.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `SendBuffer::lend` checked that the bytes are contiguous and written. The buffer does not free them
        // while this segment exists, so the producer leaves them alone, and no peer has the ring.
        unsafe { std::slice::from_raw_parts(self.storage.address_of(self.range.start), len_of(&self.range)) }
    }
}

/// The producing side of an inbound ring. Segments arrive in any order, and the consumer sees a frame once it and all
/// before it are whole.
pub(crate) struct ReceiveBuffer {
    ring: Arc<Ring>,
    reassembly: Reassembly,
}

/// Room that a [`ReceiveBuffer`] has reserved for one segment. Nobody else touches it until it is given back.
#[must_use]
pub(crate) struct InboundSegment {
    ring: Arc<Ring>,
    range: Range<u64>,
}

impl ReceiveBuffer {
    /// Makes both sides of a private ring.
    pub fn with_consumer(capacity: usize) -> io::Result<(Self, Consumer)> {
        let ring = Arc::new(Ring::private(capacity)?);
        let consumer = Consumer::new(ring.clone());
        Ok((Self { ring, reassembly: Reassembly::default() }, consumer))
    }

    /// The position before which every byte has arrived.
    pub fn received(&self) -> u64 {
        self.reassembly.received()
    }

    /// The position before which there is room for every byte.
    pub fn window_end(&self) -> u64 {
        self.ring.freed() + self.ring.capacity()
    }

    /// Reserves the room for the segment that the peer has announced at `range`.
    pub fn reserve(&mut self, range: Range<u64>) -> Result<InboundSegment, Violation> {
        if range.is_empty() || !is_contiguous(&range) {
            return Err(Violation("a malformed segment"));
        }
        if range.end > self.window_end() {
            return Err(Violation("more than there is room for"));
        }
        self.reassembly.reserve(range.clone())?;
        Ok(InboundSegment { ring: self.ring.clone(), range })
    }

    /// Takes back a segment that has been filled, and shows the consumer the frames that are now whole. The caller
    /// notifies the consumer. Panics if another buffer reserved the segment.
    pub fn complete(&mut self, segment: InboundSegment) -> Result<(), Violation> {
        assert!(Arc::ptr_eq(&segment.ring, &self.ring), "a segment of another ring");
        self.reassembly.complete(segment.range.start);

        let received = self.received();
        let mut frames_end = self.ring.written();
        let mut outcome = Ok(());
        while frames_end + PREFIX_BYTES as u64 <= received {
            let Some(len_bytes) = self.ring.frame_len(frames_end) else {
                outcome = Err(Violation::FRAME_LENGTH);
                break;
            };
            if frames_end + footprint(len_bytes) > received {
                break;
            }
            frames_end += footprint(len_bytes);
        }
        self.ring.set_written(frames_end);
        outcome
    }

    /// Takes back a segment that could not be filled. Panics if another buffer reserved the segment.
    pub fn cancel(&mut self, segment: InboundSegment) {
        assert!(Arc::ptr_eq(&segment.ring, &self.ring), "a segment of another ring");
        self.reassembly.cancel(segment.range.start);
    }

    /// Forgets the segments that have arrived beyond a gap. The peer sends them again on its next connection.
    pub fn discard_out_of_order(&mut self) {
        self.reassembly.discard_out_of_order();
    }

    /// Returns where the next frame starts, and the bytes that have arrived from there on.
    pub fn unread(&self) -> (u64, Vec<u8>) {
        let read = self.ring.freed();
        // SAFETY: these bytes have arrived, and no segment can be reserved over them while `self` is borrowed.
        (read, unsafe { copy_out(&self.ring, read..self.received()) })
    }

    /// Makes `bytes` the unread ones, starting at `read`. The ring must not have been used.
    pub fn start_with(&mut self, read: u64, bytes: &[u8]) -> Result<(), Violation> {
        self.reassembly = Reassembly::starting_at(read);
        self.ring.set_freed(read);
        self.ring.set_written(read);
        for part in bytes.chunks(CONTIGUOUS_BYTES) {
            let mut segment = self.reserve(self.received()..self.received() + part.len() as u64)?;
            segment.bytes_mut().copy_from_slice(part);
            self.complete(segment)?;
        }
        Ok(())
    }
}

impl InboundSegment {
    /// The room, in the ring.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: `ReceiveBuffer::reserve` checked that the room is contiguous and lies in the window, which the
        // consumer has freed. `Reassembly` keeps reserved ranges disjoint and beyond `received`, so neither another
        // segment nor the consumer touches the room while this segment exists. No peer has the ring.
        unsafe { std::slice::from_raw_parts_mut(self.ring.address_of(self.range.start), len_of(&self.range)) }
    }
}

fn is_contiguous(range: &Range<u64>) -> bool {
    range.end.checked_sub(range.start).is_some_and(|len| len <= CONTIGUOUS_BYTES as u64)
}

fn len_of(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

/// Copies a range out of a ring.
///
/// # Safety
/// Nothing may write to the range meanwhile.
unsafe fn copy_out(ring: &Ring, range: Range<u64>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len_of(&range));
    for start in range.clone().step_by(CONTIGUOUS_BYTES) {
        let len = len_of(&(start..range.end)).min(CONTIGUOUS_BYTES);
        // SAFETY: the part is short enough to be contiguous, and the caller vouches that it stays as it is.
        bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(ring.address_of(start), len) });
    }
    bytes
}
