//! A socket on which no peer can keep a thread waiting.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{SendFlags, Shutdown};

const LINGER_TIMEOUT: Duration = Duration::from_secs(1);
const LINGER_BYTES: u64 = 1 << 20;

/// A blocking socket whose reads and writes fail with `TimedOut` at a deadline, however slowly bytes trickle in.
pub struct Socket {
    /// The registry shares the descriptor, so that it can shut an anonymous connection down.
    pub(super) descriptor: Arc<OwnedFd>,
    deadline: Instant,
}

impl Socket {
    /// Returns a socket whose deadline is `timeout` from now.
    pub fn new(descriptor: OwnedFd, timeout: Duration) -> Socket {
        Socket { descriptor: Arc::new(descriptor), deadline: Instant::now() + timeout }
    }

    /// Moves the deadline to `timeout` from now.
    pub fn set_deadline_in(&mut self, timeout: Duration) {
        self.deadline = Instant::now() + timeout;
    }

    /// Returns a descriptor for another process, with no time limit on reading.
    pub fn hand_over(&self) -> io::Result<OwnedFd> {
        sockopt::set_socket_timeout(self, Timeout::Recv, None)?;
        self.descriptor.try_clone()
    }

    /// Ends sending, and reads on until the peer closes too. Closing with unread input would send a reset, which could
    /// overtake and destroy what was just sent.
    pub fn linger(&mut self) {
        let _ = rustix::net::shutdown(&*self, Shutdown::Write);
        self.set_deadline_in(LINGER_TIMEOUT);
        let _ = io::copy(&mut self.take(LINGER_BYTES), &mut io::sink());
    }

    /// Gives the kernel the time that is left as the limit of the next read or write.
    fn apply_deadline(&self, direction: Timeout) -> io::Result<()> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        // The kernel takes a limit of 0 µs for no limit.
        if left.as_micros() == 0 {
            return Err(ErrorKind::TimedOut.into());
        }
        Ok(sockopt::set_socket_timeout(self, direction, Some(left))?)
    }
}

/// Converts an error of a blocking socket, on which `EAGAIN` means that the time limit has passed.
fn to_io_error(error: Errno) -> io::Error {
    if error == Errno::AGAIN { ErrorKind::TimedOut.into() } else { error.into() }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Read for Socket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.apply_deadline(Timeout::Recv)?;
        rustix::io::read(&*self, bytes).map_err(to_io_error)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.apply_deadline(Timeout::Send)?;
        rustix::net::send(&*self, bytes, SendFlags::NOSIGNAL).map_err(to_io_error)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
