//! Stream sockets with deadlines. They never raise SIGPIPE, and work whether or not the descriptor is non-blocking.

use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};

use crate::fork::TrackedFd;

/// A stream socket, TCP or Unix, that a forked child gives up.
#[derive(Debug)]
pub(crate) struct Socket(TrackedFd);

impl Socket {
    /// Takes over `descriptor`.
    pub fn new(descriptor: OwnedFd) -> Self {
        Self(TrackedFd::new(descriptor))
    }

    /// The descriptor. Fails in a forked child.
    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.0.get()
    }

    /// Waits until the socket is ready for one of `events`, or fails with `TimedOut`.
    pub fn wait(&self, events: PollFlags, deadline: Option<Instant>) -> io::Result<()> {
        poll(&mut [PollFd::from_borrowed_fd(self.fd()?, events)], deadline)
    }

    /// Receives without waiting. Returns how many bytes came, or `None` if nothing has arrived.
    pub fn try_receive(&self, bytes: &mut [u8], flags: RecvFlags) -> io::Result<Option<usize>> {
        match rustix::net::recv(self.fd()?, bytes, flags | RecvFlags::DONTWAIT) {
            Ok((count, _)) => Ok(Some(count)),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Waits for bytes or the end of the stream, and returns how many bytes came.
    pub fn receive(&self, bytes: &mut [u8], flags: RecvFlags, deadline: Option<Instant>) -> io::Result<usize> {
        loop {
            match self.try_receive(bytes, flags)? {
                Some(count) => return Ok(count),
                None => self.wait(PollFlags::IN, deadline)?,
            }
        }
    }

    /// The socket as a blocking `Read` and `Write`.
    pub fn with_deadline(&self, deadline: Option<Instant>) -> BlockingSocket<'_> {
        BlockingSocket { socket: self, deadline }
    }

    /// Ends the connection, and with it every wait on it.
    pub fn shut_down(&self) {
        if let Ok(descriptor) = self.fd() {
            let _ = rustix::net::shutdown(descriptor, Shutdown::Both);
        }
    }
}

/// A socket whose reads and writes block, and fail with `TimedOut` where they would have to wait past a deadline.
pub(crate) struct BlockingSocket<'a> {
    socket: &'a Socket,
    deadline: Option<Instant>,
}

impl BlockingSocket<'_> {
    /// Repeats a system call that sends, until the socket has room for it.
    fn send(&self, send: impl Fn(BorrowedFd<'_>, SendFlags) -> Result<usize, Errno>) -> io::Result<usize> {
        loop {
            match send(self.socket.fd()?, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => self.socket.wait(PollFlags::OUT, self.deadline)?,
                other => return Ok(other?),
            }
        }
    }
}

impl Read for BlockingSocket<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.socket.receive(bytes, RecvFlags::empty(), self.deadline)
    }
}

impl Write for BlockingSocket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(|socket, flags| rustix::net::send(socket, bytes, flags))
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.send(|socket, flags| rustix::net::sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), flags))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits until one of `descriptors` is ready, or fails with `TimedOut`.
pub(crate) fn poll(descriptors: &mut [PollFd<'_>], deadline: Option<Instant>) -> io::Result<()> {
    loop {
        let left = deadline.map(|deadline| timespec(deadline.saturating_duration_since(Instant::now())));
        match rustix::event::poll(descriptors, left.as_ref()) {
            Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
            Ok(_) => return Ok(()),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// `duration` for a system call, cut to what a 32-bit time holds.
pub(crate) fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs().min(i32::MAX as u64) as i64, tv_nsec: duration.subsec_nanos().into() }
}
