//! Ordered frames between two processes, over shared memory or TLS. Knows nothing of CUDA.
#![allow(unused)]

mod address;
mod descriptors;
mod dial;
mod guest;
mod identity;
mod preamble;
mod socket;

pub use address::{Address, AddressError, Endpoint, Fingerprint, Token};
pub use descriptors::{MAX_DESCRIPTORS, receive_with_descriptors, send_with_descriptors};
pub use dial::{Control, DIAL_TIMEOUT, DialError, DialFailure, dial};
pub use guest::forget_after_fork;
pub use identity::{ClientCredentials, Identity, IdentityError, WorkerCredentials, session_credentials};
pub use preamble::{LINK_VERSION, PREAMBLE_BYTES, Preamble, PreambleError, REFUSAL_BYTES, Refusal, SessionId};

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

/// The largest frame.
pub const MAX_FRAME_BYTES: usize = 2 << 20;

/// Why a link has ended, as one line with cause and remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Closed(pub Arc<str>);

pub struct Link {
    pub writer: Writer,
    pub reader: Reader,
    pub bell: Bell,
    /// On one host, a sparse memfd of `SHARED_FILE_BYTES` that both ends hold, sealed against resizing.
    pub shared_file: Option<OwnedFd>,
}

pub const SHARED_FILE_BYTES: u64 = 1 << 40;

pub struct Writer;
impl Writer {
    /// Waits for room, and appends one frame made of `parts`. Safe to use from any thread, one at a time.
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<(), Closed> {
        Ok(())
    }
}

pub struct Reader;
impl Reader {
    /// The oldest frame, if all of it has arrived. Never waits. Dropping the frame frees its room.
    /// Frames that arrived before the link ended are still delivered.
    pub fn try_next(&mut self) -> Result<Option<Frame<'_>>, Closed> {
        Ok(None)
    }
}

/// One received frame. The peer may still be able to write to it, so its bytes can only be copied out.
pub struct Frame<'a>(&'a mut Reader);
impl Frame<'_> {
    pub fn len_bytes(&self) -> usize {
        0
    }
    /// Fills `out` from `offset`. Panics if that passes the frame's end.
    pub fn read(&self, offset: usize, out: &mut [u8]) {}
}

/// Waits for frames without holding the reader.
#[derive(Clone)]
pub struct Bell;
impl Bell {
    /// Whether unread frames are there, or the link has ended. Two atomic loads.
    pub fn has_frames(&self) -> bool {
        false
    }
    /// Sleeps until a frame arrives, the link ends, `ring` is called or `timeout` passes. One thread at a time.
    pub fn sleep(&self, timeout: Option<Duration>) {}
    /// Ends the current `sleep`, or else the next one.
    pub fn ring(&self) {}
    /// While the guard lives its thread polls the reader, so the peer spends no system call on waking the sleeper.
    /// Dropping the last guard wakes the sleeper if frames are unread.
    pub fn polling(&self) -> Polling<'_> {
        Polling(self)
    }
    /// Ends the link on purpose, after trying for at most `patience` to deliver what was sent.
    pub fn close(&self, patience: Duration) {}
}
pub struct Polling<'a>(&'a Bell);

/// How long a link over TLS waits for a silent peer, unless told otherwise.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(60);

impl Link {
    /// The worker's end on one host. `socket` is a Unix stream socket whose other end goes to [`Link::shared_client`]:
    /// the server makes a socket pair and passes one end to each. Does not wait for the client.
    pub fn shared_worker(socket: OwnedFd) -> io::Result<Link> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The client's end on one host. Waits at most `patience` for the worker to make its end.
    pub fn shared_client(socket: OwnedFd, patience: Duration) -> io::Result<Link> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The worker's end over TLS. Does not wait for the client, which has `grace` to arrive.
    pub fn tls_worker(credentials: &WorkerCredentials, grace: Duration) -> io::Result<(Link, Acceptor)> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The client's end over TLS. Waits for the first handshake, for at most [`DIAL_TIMEOUT`].
    pub fn tls_client(
        endpoint: &Endpoint,
        credentials: &ClientCredentials,
        grace: Duration,
    ) -> Result<Link, DialError> {
        Err(DialFailure::Local(io::ErrorKind::Unsupported.into()).at(endpoint))
    }
}

/// Takes a session's call connections for as long as it lasts: the first, further ones for bulk, and redials.
#[derive(Clone)]
pub struct Acceptor;
impl Acceptor {
    /// Takes a TCP socket, blocking or not, from which exactly the preamble was read. Returns at once.
    pub fn accept(&self, socket: OwnedFd) {}
}
