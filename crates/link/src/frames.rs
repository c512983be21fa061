//! The two ends of a link as their users see them. Every position and length that a peer can write is checked.
//! `examples/speed.rs` measures what a frame costs.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use crate::channel::{Channel, Closed, Transport};
use crate::ring::{MAX_FRAME_BYTES, PREFIX_BYTES, footprint};

/// The reader tells the sender of room only this often, so that a full ring does not cost a wake-up for each frame.
/// A ring holds this and a largest frame besides, so a blocked sender always hears before the reader runs dry.
const REPORT_BYTES: u64 = 512 << 10;
const PATIENCE_ON_DROP: Duration = Duration::from_secs(1);

/// Dropping the writer, the reader and every handle closes the link, with a second's patience.
pub struct Link {
    pub writer: Writer,
    pub reader: Reader,
    pub handle: LinkHandle,
    /// On one host, a sparse memfd of [`crate::SHARED_FILE_BYTES`] that both ends hold, sealed against resizing.
    pub shared_file: Option<OwnedFd>,
}

impl Link {
    pub(crate) fn new(channel: Arc<Channel>, transport: Arc<dyn Transport>, shared_file: Option<OwnedFd>) -> Self {
        let room_until = channel.outbound.capacity();
        let end = Arc::new(End { channel, transport, rung: AtomicBool::new(false) });
        Self {
            writer: Writer { end: end.clone(), position: 0, room_until },
            reader: Reader { end: end.clone(), position: 0, frames_until: 0, next_report: REPORT_BYTES, broken: false },
            handle: LinkHandle(end),
            shared_file,
        }
    }
}

struct End {
    channel: Arc<Channel>,
    transport: Arc<dyn Transport>,
    rung: AtomicBool,
}

impl End {
    fn close(&self, patience: Duration) {
        if self.channel.origin.is_here() {
            self.transport.close(patience);
        }
    }

    #[cold]
    fn violated(&self, what: &str) -> Closed {
        self.channel.end_for_violation(what);
        self.close(Duration::ZERO);
        self.channel.reason()
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.close(PATIENCE_ON_DROP);
    }
}

/// Aligned so that a reader kept beside it, and used by another thread, is on another cache line.
#[repr(align(64))]
pub struct Writer {
    end: Arc<End>,
    position: u64,
    room_until: u64,
}

impl Writer {
    /// Waits for room, and appends one frame made of `parts`. Safe to use from any thread, one at a time.
    /// A frame longer than [`MAX_FRAME_BYTES`] ends the link.
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<(), Closed> {
        if self.end.channel.has_ended() {
            return Err(self.end.channel.reason());
        }
        let len = parts.iter().fold(0, |sum: usize, part| sum.saturating_add(part.len()));
        if len > MAX_FRAME_BYTES {
            return Err(self.refuse(len));
        }
        let next = self.position + footprint(len);
        if next > self.room_until {
            self.sleep_until_room(next, None)?;
        }
        let ring = &self.end.channel.outbound;
        ring.prefix(self.position).store((len as u64).to_le(), Relaxed);
        let mut to = ring.at(self.position).wrapping_add(PREFIX_BYTES);
        for part in parts {
            // SAFETY: the parts fit in the ring's span, and nothing in this process refers to room that was freed.
            unsafe { to.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            to = to.wrapping_add(part.len());
        }
        self.position = next;
        ring.positions().written.0.store(next, Release);
        ring.positions().frames.published();
        Ok(())
    }

    /// Whether `send` would return at once for a frame of `len_bytes`, after waiting up to `patience` for that.
    pub fn wait_for_room(&mut self, len_bytes: usize, patience: Duration) -> bool {
        let next = self.position + footprint(len_bytes.min(MAX_FRAME_BYTES));
        let ended = next > self.room_until && self.sleep_until_room(next, Some(Instant::now() + patience)).is_err();
        ended || next <= self.room_until
    }

    #[cold]
    fn refuse(&self, len: usize) -> Closed {
        self.end.channel.end(&format!("a frame of {len} bytes passes the limit of {MAX_FRAME_BYTES}; report this bug"));
        self.end.close(Duration::ZERO);
        self.end.channel.reason()
    }

    #[cold]
    fn sleep_until_room(&mut self, next: u64, deadline: Option<Instant>) -> Result<(), Closed> {
        let (channel, ring) = (&self.end.channel, &self.end.channel.outbound);
        let possible = self.room_until - ring.capacity()..=self.position;
        let mut freed = 0;
        ring.positions().room.wait(deadline, || {
            freed = ring.positions().freed.0.load(Acquire);
            !possible.contains(&freed) || freed + ring.capacity() >= next || channel.has_ended()
        });
        if channel.has_ended() {
            return Err(channel.reason());
        }
        if !possible.contains(&freed) {
            return Err(self.end.violated("an impossible read position"));
        }
        self.room_until = freed + ring.capacity();
        Ok(())
    }
}

#[repr(align(64))]
pub struct Reader {
    end: Arc<End>,
    position: u64,
    frames_until: u64,
    next_report: u64,
    broken: bool,
}

impl Reader {
    /// The oldest frame, if all of it has arrived. Never waits. Dropping the frame frees its room.
    /// Frames that arrived before the link ended are still delivered.
    pub fn try_next(&mut self) -> Result<Option<Frame<'_>>, Closed> {
        let (channel, ring) = (&self.end.channel, &self.end.channel.inbound);
        if self.broken || channel.origin.is_forgotten() {
            return Err(channel.reason());
        }
        if self.position == self.frames_until {
            let written = match channel.ending() {
                None => ring.positions().written.0.load(Acquire),
                Some(ending) if ending.last_inbound > self.position => ending.last_inbound,
                Some(_) => return Err(channel.reason()),
            };
            match written.checked_sub(self.position) {
                Some(0) => return Ok(None),
                Some(unread) if unread <= ring.capacity() => self.frames_until = written,
                _ => return Err(self.violated("an impossible write position")),
            }
        }
        match ring.frame_len(self.position) {
            Some(len) if self.position + footprint(len) <= self.frames_until => Ok(Some(Frame { reader: self, len })),
            _ => Err(self.violated("a frame of impossible length")),
        }
    }

    #[cold]
    fn violated(&mut self, what: &str) -> Closed {
        self.broken = true;
        self.end.violated(what)
    }
}

/// One received frame. The peer may still be able to write to it, so its bytes can only be copied out.
pub struct Frame<'a> {
    reader: &'a mut Reader,
    len: usize,
}

impl Frame<'_> {
    #[inline]
    pub fn len_bytes(&self) -> usize {
        self.len
    }

    /// Fills `out` from `offset`. Panics if that passes the frame's end.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        assert!(offset <= self.len && out.len() <= self.len - offset, "read past the end of a frame");
        let from = self.reader.end.channel.inbound.at(self.reader.position).wrapping_add(PREFIX_BYTES + offset);
        // SAFETY: a checked frame lies within the ring's span. A peer that writes meanwhile changes only the copy.
        unsafe { from.copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        // Keeps the compiler from reading the ring again in place of the copy that the caller checks.
        std::sync::atomic::compiler_fence(SeqCst);
    }
}

impl Drop for Frame<'_> {
    fn drop(&mut self) {
        let reader = &mut *self.reader;
        reader.position += footprint(self.len);
        reader.end.channel.inbound.positions().freed.0.store(reader.position, Release);
        if reader.position >= reader.next_report {
            reader.next_report = reader.position + REPORT_BYTES;
            reader.end.transport.room_freed();
        }
    }
}

/// Waits for frames without holding the reader.
#[derive(Clone)]
pub struct LinkHandle(Arc<End>);

impl LinkHandle {
    /// Whether unread frames are there, or the link has ended. Only loads.
    #[inline]
    pub fn has_frames(&self) -> bool {
        let positions = self.0.channel.inbound.positions();
        positions.written.0.load(Acquire) != positions.freed.0.load(Relaxed) || self.0.channel.has_ended()
    }

    /// Whether the link has ended. Frames may still be unread.
    pub fn has_ended(&self) -> bool {
        self.0.channel.has_ended()
    }

    /// Returns once the link has ended. Any number of threads may wait.
    pub fn wait_until_ended(&self) {
        self.0.channel.wait_until_ended();
    }

    /// Sleeps until a frame arrives, the link ends, `ring` is called or `timeout` passes. One thread at a time.
    pub fn sleep(&self, timeout: Option<Duration>) {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let rung = || self.0.rung.load(Relaxed) && self.0.rung.swap(false, Acquire);
        self.0.channel.inbound.positions().frames.wait(deadline, || rung() || self.has_frames());
    }

    /// Ends the current `sleep`, or else the next one.
    pub fn wake(&self) {
        self.0.rung.swap(true, Release);
        self.0.channel.inbound.positions().frames.wake();
    }

    /// While the guard lives its thread polls the reader, so the peer spends no system call on waking the sleeper.
    /// Dropping the last guard wakes the sleeper if frames are unread.
    pub fn start_polling(&self) -> PollGuard<'_> {
        self.0.channel.inbound.positions().frames.mute();
        PollGuard(self)
    }

    /// Ends the link on purpose, after trying for at most `patience` to deliver what was sent.
    /// Does nothing in a forked child.
    pub fn close(&self, patience: Duration) {
        self.0.close(patience);
    }
}

pub struct PollGuard<'a>(&'a LinkHandle);

impl Drop for PollGuard<'_> {
    fn drop(&mut self) {
        let frames = &self.0.0.channel.inbound.positions().frames;
        if frames.unmute() && self.0.has_frames() {
            frames.wake();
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
            ring.prefix(16).store(len, SeqCst);
            ring.positions().written.0.store(written, SeqCst);
            let reason = worker.reader.try_next().err().unwrap().to_string();
            assert!(reason.contains("impossible"), "{written} {len}: {reason}");

            ring.prefix(16).store(0, SeqCst);
            ring.positions().written.0.store(24, SeqCst);
            assert!(worker.reader.try_next().is_err() && worker.writer.send(&[]).is_err());
            client.handle.sleep(Some(Duration::from_secs(30)));
            assert!(client.reader.try_next().is_err());
        }
    }

    #[test]
    fn freeing_what_was_never_written_ends_the_link() {
        for freed in [8 << 20, u64::MAX] {
            let (client, mut worker) = pair();
            client.handle.0.channel.inbound.positions().freed.0.store(freed, SeqCst);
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
        client.handle.0.channel.outbound.positions().written.0.store(800, SeqCst);
        assert!(worker.reader.try_next().unwrap().is_some());
        assert!(worker.reader.try_next().is_err());
    }
}
