//! Control connections, which end at the server and carry requests, not calls.

use std::io::{self, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::net::RecvFlags;
use rustls::ClientConnection;

use super::connect::{DIAL_TIMEOUT, connect_tcp, connect_unix, resolve, send_opening};
use super::error::{DialError, DialFailure};
use crate::address::{Address, Endpoint, Fingerprint};
use crate::descriptors::receive_with_descriptors;
use crate::identity::{Pin, any_server_name};
use crate::preamble::{Preamble, REFUSAL_BYTES, Refusal};
use crate::socket::Socket;

/// The most that is encrypted for one system call. A session that moves sends all its memory this way.
const SEND_BUFFER_BYTES: usize = 512 << 10;

/// A control connection to a server. Reads and writes block, and fail with `TimedOut` at the deadline.
pub struct ControlConnection {
    socket: Socket,
    protocol: Protocol,
    deadline: Option<Instant>,
}

enum Protocol {
    Tls(Box<ClientConnection>),
    /// A Unix socket from which nothing has been read. It has no handshake, so its first bytes may be a refusal.
    UnixUnanswered,
    Unix,
}

/// Opens a control connection: the preamble and, over TCP, a TLS handshake with the pinned certificate.
///
/// The token is not sent. The connection's first deadline is [`DIAL_TIMEOUT`] after this call began.
pub fn dial(address: &Address) -> Result<ControlConnection, DialError> {
    let deadline = Instant::now() + DIAL_TIMEOUT;
    let opened = match address {
        Address::Tls { endpoint, fingerprint, .. } => ControlConnection::open_tls(endpoint, *fingerprint, deadline),
        Address::Unix(path) => ControlConnection::open_unix(path, deadline),
    };
    let connection = opened.map_err(|cause| cause.at(address))?;
    log::debug!("connected to {address}");
    Ok(connection)
}

impl ControlConnection {
    fn open_unix(path: &Path, deadline: Instant) -> Result<Self, DialFailure> {
        let socket = connect_unix(path, deadline).map_err(DialFailure::of_connect)?;
        let preamble = Preamble::Control.to_bytes();
        socket.with_deadline(Some(deadline)).write_all(&preamble).map_err(DialFailure::of_exchange)?;
        Ok(Self { socket, protocol: Protocol::UnixUnanswered, deadline: Some(deadline) })
    }

    fn open_tls(endpoint: &Endpoint, fingerprint: Fingerprint, deadline: Instant) -> Result<Self, DialFailure> {
        let socket = connect_tcp(&resolve(endpoint, deadline)?, deadline)?.socket;
        let config = Pin::Certificate(fingerprint).client_config().map_err(DialFailure::Handshake)?;
        let mut tls = Box::new(ClientConnection::new(config, any_server_name()).map_err(DialFailure::Handshake)?);
        tls.set_buffer_limit(Some(SEND_BUFFER_BYTES));

        let mut opening = Preamble::Control.to_bytes().to_vec();
        tls.write_tls(&mut opening).map_err(DialFailure::Local)?;
        send_opening(&socket, &opening, deadline)?;
        while tls.is_handshaking() || tls.wants_write() {
            tls.complete_io(&mut socket.with_deadline(Some(deadline))).map_err(DialFailure::of_exchange)?;
        }
        Ok(Self { socket, protocol: Protocol::Tls(tls), deadline: Some(deadline) })
    }

    /// Sets the time at which later reads and writes give up. With `None` they never do.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.deadline = deadline;
    }

    /// Reads as `read` does, and appends the descriptors that came with those bytes. Over TCP there are none.
    pub fn read_with_descriptors(&mut self, bytes: &mut [u8], descriptors: &mut Vec<OwnedFd>) -> io::Result<usize> {
        match &mut self.protocol {
            Protocol::Tls(tls) => {
                return rustls::Stream::new(&mut **tls, &mut self.socket.with_deadline(self.deadline)).read(bytes);
            }
            Protocol::UnixUnanswered => {
                self.fail_if_refused()?;
                self.protocol = Protocol::Unix;
            }
            Protocol::Unix => {}
        }
        self.socket.wait(PollFlags::IN, self.deadline)?;
        receive_with_descriptors(self.socket.fd()?, bytes, descriptors)
    }

    /// The socket, which is non-blocking, if it is a Unix socket.
    pub fn unix_socket(&self) -> Option<BorrowedFd<'_>> {
        match self.protocol {
            Protocol::Tls(_) => None,
            Protocol::UnixUnanswered | Protocol::Unix => self.socket.fd().ok(),
        }
    }

    /// Waits for the server's first bytes, and leaves them in the socket.
    fn fail_if_refused(&self) -> io::Result<()> {
        let mut first = [0; REFUSAL_BYTES];
        let count = self.socket.receive(&mut first, RecvFlags::PEEK, self.deadline)?;
        if count == REFUSAL_BYTES && Refusal::parse(&first).is_some() {
            return Err(io::Error::other(DialFailure::of_refusal(&first)));
        }
        Ok(())
    }
}

impl Read for ControlConnection {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.read_with_descriptors(bytes, &mut Vec::new())
    }
}

impl Write for ControlConnection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut socket = self.socket.with_deadline(self.deadline);
        match &mut self.protocol {
            Protocol::Tls(tls) => rustls::Stream::new(&mut **tls, &mut socket).write(bytes),
            Protocol::UnixUnanswered | Protocol::Unix => socket.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut socket = self.socket.with_deadline(self.deadline);
        match &mut self.protocol {
            Protocol::Tls(tls) => rustls::Stream::new(&mut **tls, &mut socket).flush(),
            Protocol::UnixUnanswered | Protocol::Unix => Ok(()),
        }
    }
}
