//! A peer connection: messages that go one way, from one worker to another, over one TLS connection.
//!
//! Both ends know a [`PeerKey`], and derive from it what a client and its worker are given: the receiver's key, and the
//! secret that the sender shows. After that secret, each message is a 32-bit little-endian length and that many bytes.

use std::fmt;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA256, digest};
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::connection::{Receiver, Sender, WaitPolicy};
use super::handshake;
use crate::dial::DIAL_TIMEOUT;
use crate::identity::{self, ClientCredentials, IdentityError, Pin, Secret, WorkerCredentials};
use crate::preamble::SessionId;
use crate::socket::Socket;
use crate::sync::FOREVER;

/// The kernel probes a quiet connection this often, and ends it after [`LOST_PROBES`] probes with no answer.
const PROBE_EVERY: Duration = Duration::from_secs(10);
const LOST_PROBES: u32 = 5;

/// What lets one worker send to another, once. The receiver's server makes it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PeerKey {
    /// The id by which users know the receiving session.
    session: [u8; 4],
    secret: [u8; 16],
}

impl fmt::Debug for PeerKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PeerKey(hidden)")
    }
}

impl PeerKey {
    /// Makes a new key for a connection to the session with this id.
    pub fn generate(session: u32) -> Result<PeerKey, IdentityError> {
        Ok(PeerKey { session: session.to_be_bytes(), secret: identity::random()? })
    }

    /// Returns the id with which the connection begins. It tells nothing of the secret.
    pub fn id(&self) -> SessionId {
        let mut id = [0; 16];
        id[..4].copy_from_slice(&self.session);
        id[4..].copy_from_slice(&self.derive(b"id").0[..12]);
        SessionId(id)
    }

    /// Returns the receiving session that a connection's id names, as users write it.
    pub fn session_of(SessionId([a, b, c, d, ..]): SessionId) -> String {
        format!("{:08x}", u32::from_be_bytes([a, b, c, d]))
    }

    fn derive(&self, purpose: &[u8]) -> Secret {
        let mut derived = [0; 32];
        derived.copy_from_slice(digest(&SHA256, &[self.as_bytes(), purpose].concat()).as_ref());
        Secret(derived)
    }

    fn credentials(&self) -> io::Result<(ClientCredentials, WorkerCredentials)> {
        identity::credentials_of(self.id(), self.derive(b"key"), self.derive(b"secret")).map_err(io::Error::other)
    }
}

/// Has the kernel notice a peer whose machine has gone. A Unix socket needs that no more than it allows it.
fn watch(socket: OwnedFd) -> Socket {
    let _ = sockopt::set_socket_keepalive(&socket, true);
    let _ = sockopt::set_tcp_keepidle(&socket, PROBE_EVERY);
    let _ = sockopt::set_tcp_keepintvl(&socket, PROBE_EVERY);
    let _ = sockopt::set_tcp_keepcnt(&socket, LOST_PROBES);
    Socket::new(socket)
}

/// The sending end of a peer connection. After an error it must be dropped.
pub struct PeerSender(Sender);

impl PeerSender {
    /// Makes the handshake, on a socket that [`crate::dial_peer`] has returned.
    pub fn open(socket: OwnedFd, key: &PeerKey) -> io::Result<PeerSender> {
        let (credentials, _) = key.credentials()?;
        let config = Pin::RawKey(credentials.worker).client_config().map_err(io::Error::other)?;
        let connection = handshake::as_client(watch(socket), config, None, Instant::now() + DIAL_TIMEOUT);
        let mut sender = connection.map_err(io::Error::other)?.sender;
        sender.send(&[&credentials.secret.0])?;
        Ok(PeerSender(sender))
    }

    /// Sends a message. This waits for as long as the receiver leaves earlier ones unread.
    pub fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let len_bytes = u32::try_from(message.len()).or(Err(ErrorKind::InvalidInput))?;
        self.0.send(&[&len_bytes.to_le_bytes(), message])
    }
}

/// The receiving end of a peer connection. After an error it must be dropped.
pub struct PeerReceiver(Receiver);

impl PeerReceiver {
    /// Makes the handshake and checks the sender's secret, on a socket whose preamble a server has accepted.
    pub fn open(socket: OwnedFd, key: &PeerKey) -> io::Result<PeerReceiver> {
        let (_, credentials) = key.credentials()?;
        let config = Arc::new(credentials.server_config().map_err(io::Error::other)?);
        let mut receiver =
            handshake::as_worker(Arc::new(watch(socket)), config, Instant::now() + DIAL_TIMEOUT)?.receiver;
        let mut shown = [0; 32];
        receiver.read_exact(&mut shown, WaitPolicy { silence_timeout: DIAL_TIMEOUT, spin: None })?;
        aws_lc_rs::constant_time::verify_slices_are_equal(&shown, &credentials.secret.0)
            .or(Err(ErrorKind::PermissionDenied))?;
        Ok(PeerReceiver(receiver))
    }

    /// Waits for a message, puts it at the start of `out`, and returns its length. A longer message is an error.
    pub fn receive(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let policy = WaitPolicy { silence_timeout: FOREVER, spin: None };
        let mut len_bytes = [0; 4];
        self.0.read_exact(&mut len_bytes, policy)?;
        let (len_bytes, room_bytes) = (u32::from_le_bytes(len_bytes) as usize, out.len());
        let too_long = || io::Error::other(format!("{len_bytes} bytes came where at most {room_bytes} were expected"));
        self.0.read_exact(out.get_mut(..len_bytes).ok_or_else(too_long)?, policy)?;
        Ok(len_bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn open_both(sender: PeerKey, receiver: PeerKey) -> (io::Result<PeerSender>, io::Result<PeerReceiver>) {
        let (near, far) = UnixStream::pair().unwrap();
        let accepting = std::thread::spawn(move || PeerReceiver::open(far.into(), &receiver));
        (PeerSender::open(near.into(), &sender), accepting.join().unwrap())
    }

    #[test]
    fn messages_keep_their_bounds_and_never_pass_their_room() {
        let key = PeerKey::generate(0xc0ffee).unwrap();
        assert_eq!(PeerKey::session_of(key.id()), "00c0ffee");
        let (sender, receiver) = open_both(key, key);
        let (mut sender, mut receiver) = (sender.unwrap(), receiver.unwrap());
        let long = Vec::from_iter((0..40_000u32).map(|index| (index % 251) as u8));
        for message in [&b""[..], b"abc", &long, b"too long"] {
            sender.send(message).unwrap();
        }
        let mut room = vec![0xff; long.len() + 1];
        assert_eq!(receiver.receive(&mut room).unwrap(), 0);
        assert_eq!((receiver.receive(&mut room).unwrap(), &room[..4]), (3, &b"abc\xff"[..]));
        assert_eq!(receiver.receive(&mut room).unwrap(), long.len());
        assert!(room == [&long[..], &[0xff]].concat());
        assert!(receiver.receive(&mut room[..7]).unwrap_err().to_string().contains("8 bytes came"));
    }

    #[test]
    fn another_key_for_the_same_session_opens_nothing() {
        let (sender, receiver) = open_both(PeerKey::generate(7).unwrap(), PeerKey::generate(7).unwrap());
        assert!(sender.is_err() && receiver.is_err());
    }

    #[test]
    fn a_sender_that_lacks_the_secret_is_refused() {
        let key = PeerKey::generate(7).unwrap();
        let (near, far) = UnixStream::pair().unwrap();
        let accepting = std::thread::spawn(move || PeerReceiver::open(far.into(), &key));
        let config = Pin::RawKey(key.credentials().unwrap().0.worker).client_config().unwrap();
        let deadline = Instant::now() + DIAL_TIMEOUT;
        let mut connection = handshake::as_client(Socket::new(near.into()), config, None, deadline).unwrap();
        connection.sender.send(&[&[0; 32]]).unwrap();
        assert_eq!(accepting.join().unwrap().err().unwrap().kind(), ErrorKind::PermissionDenied);
    }
}
