//! Stream sockets with deadlines. They never raise SIGPIPE, and work whether or not the descriptor is non-blocking.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use crate::guest::Tracked;

#[derive(Debug)]
pub(crate) struct Socket(Tracked);

impl Socket {
    pub fn new(descriptor: OwnedFd) -> Self {
        Self(Tracked::new(descriptor))
    }

    /// Fails in a forked child, where the descriptor's number may by now belong to another file.
    pub fn usable(&self) -> io::Result<BorrowedFd<'_>> {
        if self.0.origin.is_forgotten() {
            return Err(io::Error::other("the connection belongs to the parent process"));
        }
        Ok(self.0.as_fd())
    }

    pub fn wait(&self, events: PollFlags, deadline: Option<Instant>) -> io::Result<()> {
        poll(&mut [PollFd::from_borrowed_fd(self.usable()?, events)], deadline)
    }

    /// `None` if nothing has arrived.
    pub fn try_receive(&self, bytes: &mut [u8], flags: RecvFlags) -> io::Result<Option<usize>> {
        match rustix::net::recv(self.usable()?, bytes, flags | RecvFlags::DONTWAIT) {
            Ok((count, _)) => Ok(Some(count)),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn receive(&self, bytes: &mut [u8], flags: RecvFlags, deadline: Option<Instant>) -> io::Result<usize> {
        loop {
            match self.try_receive(bytes, flags)? {
                Some(count) => return Ok(count),
                None => self.wait(PollFlags::IN, deadline)?,
            }
        }
    }

    pub fn until(&self, deadline: Option<Instant>) -> Timed<'_> {
        Timed { socket: self, deadline }
    }

    /// Ends the connection, and with it every wait on it.
    pub fn shut_down(&self) {
        if let Ok(descriptor) = self.usable() {
            let _ = rustix::net::shutdown(descriptor, Shutdown::Both);
        }
    }
}

/// Fails with `TimedOut` once it would have to wait past its deadline.
pub(crate) struct Timed<'a> {
    socket: &'a Socket,
    deadline: Option<Instant>,
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.socket.receive(bytes, RecvFlags::empty(), self.deadline)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match rustix::net::send(self.socket.usable()?, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => self.socket.wait(PollFlags::OUT, self.deadline)?,
                other => return Ok(other?),
            }
        }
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

pub(crate) fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs().min(i32::MAX as u64) as i64, tv_nsec: duration.subsec_nanos().into() }
}
