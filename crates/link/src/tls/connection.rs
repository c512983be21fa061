//! One call connection after its handshake: a socket and a record layer, in two halves for two threads.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net::RecvFlags;

use crate::record::{Opener, RecordLayer, Sealer};
use crate::socket::Socket;

/// An encrypted connection.
pub(super) struct Connection {
    pub sender: Sender,
    pub receiver: Receiver,
}

impl Connection {
    /// Puts `records` on `socket`.
    pub fn new(socket: Arc<Socket>, records: RecordLayer) -> Self {
        Self {
            sender: Sender { socket: socket.clone(), sealer: records.sealer },
            receiver: Receiver { socket, opener: records.opener },
        }
    }

    /// The socket, with which another thread can end the connection.
    pub fn socket(&self) -> Arc<Socket> {
        self.sender.socket.clone()
    }
}

/// The sending half of a connection. After an error it must be dropped.
pub(super) struct Sender {
    socket: Arc<Socket>,
    pub sealer: Sealer,
}

impl Sender {
    /// Sends the bytes of `parts`. Waits for as long as the socket is full and open.
    pub fn send(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        self.sealer.send(parts, &mut self.socket.with_deadline(None))
    }
}

/// A function that busy-waits for a moment, until the function that it is given returns true.
pub(super) type Spin<'a> = &'a dyn Fn(&dyn Fn() -> bool);

/// How a read waits for bytes.
#[derive(Clone, Copy)]
pub(super) struct WaitPolicy<'a> {
    /// The read fails with `TimedOut` when nothing at all arrives for this long.
    pub silence_timeout: Duration,
    /// How to busy-wait before the thread sleeps, if at all.
    pub spin: Option<Spin<'a>>,
}

/// The receiving half of a connection. After an error it must be dropped.
pub(super) struct Receiver {
    socket: Arc<Socket>,
    opener: Opener,
}

impl Receiver {
    /// Fills `out`. After an error, `out` may hold bytes that are not authentic.
    pub fn read_exact(&mut self, out: &mut [u8], policy: WaitPolicy) -> io::Result<()> {
        self.opener.read_exact(out, &mut WaitingReader { socket: &self.socket, policy })
    }
}

struct WaitingReader<'a> {
    socket: &'a Socket,
    policy: WaitPolicy<'a>,
}

impl Read for WaitingReader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let now = Instant::now();
        if let Some(spin) = self.policy.spin {
            // Unlike `recv`, `poll` does not take the socket's lock from the thread that sends.
            spin(&|| self.socket.wait(PollFlags::IN, Some(now)).is_ok());
        }
        self.socket.receive(bytes, RecvFlags::empty(), Some(now + self.policy.silence_timeout))
    }
}
