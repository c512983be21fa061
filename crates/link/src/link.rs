//! One end of a link as its user sees it: a writer, a reader, and a handle for waiting and closing.
//!
//! `examples/speed.rs` measures what a frame costs.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use crate::channel::{Channel, Closed, Transport};
use crate::handover::Handover;
use crate::ring::{Consumer, MAX_FRAME_BYTES, Producer, PushError, Violation};

/// The reader tells the peer of freed room only this often, so that a full ring does not cost a wake-up for each frame.
/// A ring holds this and a largest frame besides, so a blocked writer always hears before the reader runs dry.
const ANNOUNCE_ROOM_BYTES: u64 = 512 << 10;
/// How long dropping a link tries to deliver what was sent.
const CLOSE_TIMEOUT_ON_DROP: Duration = Duration::from_secs(1);

/// One end of a link. Its parts can go to different threads.
///
/// Dropping the writer, the reader and every handle closes the link, after up to a second to deliver what was sent.
pub struct Link {
    /// The sending half.
    pub writer: Writer,
    /// The receiving half.
    pub reader: Reader,
    /// The means to wait for frames, and to close the link.
    pub handle: LinkHandle,
    /// On one host, a sparse memfd of [`crate::SHARED_FILE_BYTES`] that both ends hold, sealed against resizing.
    pub shared_file: Option<OwnedFd>,
}

impl Link {
    pub(crate) fn new(
        producer: Producer,
        consumer: Consumer,
        channel: Arc<Channel>,
        transport: Arc<dyn Transport>,
    ) -> Self {
        let shared = Arc::new(Shared { channel, transport, wake_requested: AtomicBool::new(false) });
        Self {
            writer: Writer { producer, shared: shared.clone() },
            reader: Reader { consumer, shared: shared.clone(), announce_at: ANNOUNCE_ROOM_BYTES, is_broken: false },
            handle: LinkHandle(shared),
            shared_file: None,
        }
    }
}

/// What the writer, the reader and the handles of one end share.
struct Shared {
    channel: Arc<Channel>,
    transport: Arc<dyn Transport>,
    /// Set by [`LinkHandle::wake`], and cleared by the sleep that it ends.
    wake_requested: AtomicBool,
}

impl Shared {
    fn close(&self, timeout: Duration) {
        if self.channel.origin.is_current() {
            self.transport.close(timeout);
        }
    }

    #[cold]
    fn close_for_violation(&self, violation: Violation) -> Closed {
        self.channel.end_for_violation(violation);
        self.close(Duration::ZERO);
        self.channel.reason()
    }

    #[cold]
    fn close_for_long_frame(&self, len_bytes: usize) -> Closed {
        let reason = format!("a frame of {len_bytes} bytes passes the limit of {MAX_FRAME_BYTES}; report this bug");
        self.channel.end(&reason);
        self.close(Duration::ZERO);
        self.channel.reason()
    }

    /// Returns whether [`LinkHandle::wake`] has been called since the last time.
    fn take_wake_request(&self) -> bool {
        // The load spares the usual case an atomic write.
        if !self.wake_requested.load(Relaxed) {
            return false;
        }
        self.wake_requested.swap(false, Acquire)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.close(CLOSE_TIMEOUT_ON_DROP);
    }
}

/// The sending half of a link.
// Aligned so that a reader that is kept beside it, and used by another thread, is on another cache line.
#[repr(align(64))]
pub struct Writer {
    producer: Producer,
    shared: Arc<Shared>,
}

impl Writer {
    /// Waits for room, and appends one frame made of `parts`. A frame longer than [`MAX_FRAME_BYTES`] ends the link.
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<(), Closed> {
        if self.shared.channel.has_ended() {
            return Err(self.shared.channel.reason());
        }
        loop {
            match self.producer.push(parts) {
                Ok(()) => return Ok(()),
                Err(PushError::NoRoom { len_bytes }) => self.sleep_until_room(len_bytes, None)?,
                Err(PushError::TooLong { len_bytes }) => return Err(self.shared.close_for_long_frame(len_bytes)),
            }
        }
    }

    /// Waits for at most `timeout` until [`Writer::send`] would return at once for a frame of `len_bytes`, because
    /// there is room or the link has ended. Returns whether it would.
    pub fn wait_for_room(&mut self, len_bytes: usize, timeout: Duration) -> bool {
        let len_bytes = len_bytes.min(MAX_FRAME_BYTES);
        if self.producer.has_room(len_bytes) {
            return true;
        }
        match self.sleep_until_room(len_bytes, Instant::now().checked_add(timeout)) {
            Ok(()) => self.producer.has_room(len_bytes),
            Err(_) => true,
        }
    }

    #[cold]
    fn sleep_until_room(&mut self, len_bytes: usize, deadline: Option<Instant>) -> Result<(), Closed> {
        let channel = &self.shared.channel;
        if !channel.has_ended() {
            self.shared.transport.grow_if_due(&mut self.producer);
        }
        let mut refreshed = Ok(());
        channel.outbound.room_event().wait(deadline, || {
            refreshed = self.producer.refresh_room();
            refreshed.is_err() || self.producer.has_room(len_bytes) || channel.has_ended()
        });
        if channel.has_ended() {
            return Err(channel.reason());
        }
        refreshed.map_err(|violation| self.shared.close_for_violation(violation))
    }
}

/// The receiving half of a link.
#[repr(align(64))]
pub struct Reader {
    consumer: Consumer,
    shared: Arc<Shared>,
    /// The position at which the peer is next told of freed room.
    announce_at: u64,
    /// The peer has written an impossible position or length, so nothing in the ring counts any more.
    is_broken: bool,
}

impl Reader {
    /// The oldest frame, if all of it has arrived. Never waits. Dropping the frame frees its room.
    ///
    /// Frames that arrived before the link ended are still delivered.
    pub fn try_next(&mut self) -> Result<Option<Frame<'_>>, Closed> {
        let channel = &self.shared.channel;
        if self.is_broken || channel.origin.is_forgotten() {
            return Err(channel.reason());
        }
        if self.consumer.is_drained() {
            let ending = channel.ending();
            let inbound_end = ending.map_or(u64::MAX, |ending| ending.inbound_end.max(self.consumer.position()));
            if let Err(violation) = self.consumer.refresh_frames(inbound_end) {
                return Err(self.close_for_violation(violation));
            }
            if ending.is_some() && self.consumer.is_drained() {
                return Err(channel.reason());
            }
        }
        match self.consumer.peek() {
            Ok(Some(len_bytes)) => Ok(Some(Frame { reader: self, len_bytes })),
            Ok(None) => Ok(None),
            Err(violation) => Err(self.close_for_violation(violation)),
        }
    }

    #[cold]
    fn close_for_violation(&mut self, violation: Violation) -> Closed {
        self.is_broken = true;
        self.shared.close_for_violation(violation)
    }
}

/// One received frame. The peer may still be able to write to it, so its bytes can only be copied out.
pub struct Frame<'a> {
    reader: &'a mut Reader,
    len_bytes: usize,
}

impl Frame<'_> {
    /// The frame's length.
    #[inline]
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// Fills `out` with the frame's bytes from `offset` on. Panics if that passes the frame's end.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        self.reader.consumer.read(offset, out);
    }
}

impl Drop for Frame<'_> {
    fn drop(&mut self) {
        let reader = &mut *self.reader;
        reader.consumer.pop();
        let position = reader.consumer.position();
        if position >= reader.announce_at {
            reader.announce_at = position + ANNOUNCE_ROOM_BYTES;
            reader.shared.transport.room_freed();
        }
    }
}

/// A handle with which any thread can wait for frames, or close the link, without holding the reader.
#[derive(Clone)]
pub struct LinkHandle(Arc<Shared>);

impl LinkHandle {
    /// Whether unread frames are there, or the link has ended. Costs only loads.
    #[inline]
    pub fn has_frames(&self) -> bool {
        self.0.channel.inbound.has_frames() || self.has_ended()
    }

    /// Whether the link has ended. Frames may still be unread.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.0.channel.has_ended()
    }

    /// Blocks until the link has ended. Any number of threads may wait.
    pub fn wait_until_ended(&self) {
        self.0.channel.wait_until_ended();
    }

    /// Sleeps until a frame arrives, the link ends, [`LinkHandle::wake`] is called or `timeout` passes.
    /// Only one thread at a time may sleep.
    pub fn sleep(&self, timeout: Option<Duration>) {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.0.channel.inbound.frames_event().wait(deadline, || self.0.take_wake_request() || self.has_frames());
    }

    /// Ends the current [`LinkHandle::sleep`], or else the next one.
    pub fn wake(&self) {
        self.0.wake_requested.swap(true, Release);
        self.0.channel.inbound.frames_event().wake();
    }

    /// Declares that the calling thread polls the reader for as long as the guard lives. Meanwhile the peer spends no
    /// system call on waking the thread in [`LinkHandle::sleep`].
    pub fn start_polling(&self) -> PollGuard<'_> {
        self.0.channel.inbound.frames_event().mute();
        PollGuard(self)
    }

    /// Returns how many bytes can be on their way to the peer. Over TLS, a client's number grows on a long, fast path.
    pub fn outbound_capacity(&self) -> u64 {
        self.0.transport.outbound_capacity()
    }

    /// Ends the link on purpose, after trying for at most `timeout` to deliver what was sent.
    /// Does nothing in a forked child.
    pub fn close(&self, timeout: Duration) {
        self.0.close(timeout);
    }
}

// Passing a worker's end on to another worker.
impl LinkHandle {
    /// Returns the descriptors for [`Link::shared_memory_successor`]. A link over TLS has none.
    pub fn files_for_successor(&self) -> io::Result<Vec<OwnedFd>> {
        self.0.transport.files_for_successor()
    }

    /// Returns where the link stands. No frame may be read or written from now on, unless the link is resumed.
    pub fn suspend(&self) -> Handover {
        self.0.transport.suspend()
    }

    /// Makes a new and suspended link go on from where another worker's stood. `reader` and `writer` are this link's.
    pub fn take_over(&self, handover: &Handover, reader: &mut Reader, writer: &mut Writer) -> Result<(), Closed> {
        let taken = handover.check().and_then(|()| self.0.transport.take_over(handover));
        taken.map_err(|Violation(what)| Closed(format!("the other worker sent {what}").into()))?;
        reader.consumer.start_at(handover.read);
        writer.producer.start_at(handover.written);
        Ok(())
    }

    /// Undoes [`LinkHandle::suspend`].
    pub fn resume(&self) {
        self.0.transport.resume();
    }
}

/// The guard of [`LinkHandle::start_polling`]. Dropping the last guard wakes the sleeper if frames are unread.
pub struct PollGuard<'a>(&'a LinkHandle);

impl Drop for PollGuard<'_> {
    fn drop(&mut self) {
        let PollGuard(handle) = self;
        let event = handle.0.channel.inbound.frames_event();
        let was_last = event.unmute();
        if was_last && handle.has_frames() {
            event.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn pair() -> (Link, Link) {
        let (near, far) = UnixStream::pair().unwrap();
        let worker = Link::shared_memory_worker(far.into()).unwrap();
        (Link::shared_memory_client(near.into(), Duration::from_secs(30)).unwrap(), worker)
    }

    #[test]
    fn impossible_positions_and_lengths_end_the_link_for_good() {
        let too_long = MAX_FRAME_BYTES as u64 + 1;
        // What the peer claims as the ring's end, and as the length of the frame after a good one of 16 bytes.
        let claims =
            [(8, 0), (u64::MAX, 0), ((8 << 20) + 24, 0), (19, 0), (32, 9), (4 << 20, too_long), (32, u64::MAX)];
        for (written, len) in claims {
            let (mut client, mut worker) = pair();
            client.writer.send(&[b"good"]).unwrap();
            assert_eq!(worker.reader.try_next().unwrap().unwrap().len_bytes(), 4);
            let ring = &client.handle.0.channel.outbound;
            ring.forge_frame_len(16, len);
            ring.forge_written(written);
            let reason = worker.reader.try_next().err().unwrap().to_string();
            assert!(reason.contains("impossible"), "{written} {len}: {reason}");

            ring.forge_frame_len(16, 0);
            ring.forge_written(24);
            assert!(worker.reader.try_next().is_err() && worker.writer.send(&[]).is_err());
            client.handle.sleep(Some(Duration::from_secs(30)));
            assert!(client.reader.try_next().is_err());
        }
    }

    #[test]
    fn freeing_what_was_never_written_ends_the_link() {
        for freed in [8 << 20, u64::MAX] {
            let (client, mut worker) = pair();
            client.handle.0.channel.inbound.forge_freed(freed);
            let frame = vec![0; MAX_FRAME_BYTES];
            let reason = (0..4).find_map(|_| worker.writer.send(&[&frame]).err()).unwrap();
            assert!(reason.to_string().contains("impossible read position"));
        }
    }

    #[test]
    fn a_peer_that_writes_on_after_the_end_is_not_heard() {
        let (mut client, mut worker) = pair();
        client.writer.send(&[]).unwrap();
        worker.handle.close(Duration::ZERO);
        client.handle.0.channel.outbound.forge_written(800);
        assert!(worker.reader.try_next().unwrap().is_some());
        assert!(worker.reader.try_next().is_err());
    }
}
