//! The cleartext that opens every connection, and the cleartext with which a server turns one away.

use std::fmt;
use std::io::Read;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::address::Endpoint;

/// The version of everything in this crate that travels: preamble, segments and the layout of shared memory.
pub const LINK_VERSION: u16 = 1;
/// The length of a [`Preamble`]. A server reads exactly this much from a new connection, TCP or Unix, and leaves the
/// rest in the socket.
pub const PREAMBLE_BYTES: usize = size_of::<RawPreamble>();
/// The length of a [`Refusal`].
pub const REFUSAL_BYTES: usize = size_of::<Prefix>();

const MAGIC: [u8; 8] = *b"OUTBOARD";
const KIND_CONTROL: u8 = 1;
const KIND_CALLS: u8 = 2;
const KIND_PEER: u8 = 3;
/// The code with which a server accepts a peer connection. It is neither a kind nor a refusal, so no echo has it.
const PEER_ACCEPTED: u8 = 0x80;

/// The start of a preamble, and the whole of a refusal.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Prefix {
    magic: [u8; 8],
    version: U16,
    /// The kind of connection, or the reason for the refusal.
    code: u8,
    unused: u8,
}

impl Prefix {
    fn new(code: u8) -> Self {
        Self { magic: MAGIC, version: LINK_VERSION.into(), code, unused: 0 }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawPreamble {
    prefix: Prefix,
    unused: [u8; 4],
    session: [u8; 16],
}

/// The id of a session. It is random but not secret, as it travels in the clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct SessionId(pub [u8; 16]);

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// A client's first bytes, which say what the connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preamble {
    /// A control connection. Over TCP, a TLS handshake with the server's identity follows. Over a Unix socket, control
    /// messages follow.
    Control,
    /// A call connection. The server hands the socket to that session's [`crate::Acceptor`].
    Calls(SessionId),
    /// A peer connection, with the [id](crate::PeerKey::id) of its key. The server answers with
    /// [`Preamble::peer_acceptance`], and hands the socket to the worker that is to receive.
    Peer(SessionId),
}

/// Why a server cannot accept a preamble.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PreambleError {
    /// The bytes are not a preamble.
    #[error("the peer is not an Outboard client")]
    Foreign,
    /// The client speaks another link version. Answer with [`Refusal::Version`].
    #[error("the client speaks link version {0} and this server {LINK_VERSION}; upgrade the older one")]
    Version(u16),
    /// The kind of connection is unknown. Answer with [`Refusal::Version`].
    #[error("the client asks for a connection of kind {0}, which this server lacks; upgrade the server")]
    Kind(u8),
}

impl Preamble {
    /// The preamble as it is sent.
    pub fn to_bytes(self) -> [u8; PREAMBLE_BYTES] {
        let (kind, session) = match self {
            Self::Control => (KIND_CONTROL, [0; 16]),
            Self::Calls(session) => (KIND_CALLS, session.0),
            Self::Peer(id) => (KIND_PEER, id.0),
        };
        transmute!(RawPreamble { prefix: Prefix::new(kind), unused: [0; 4], session })
    }

    /// Reads a preamble.
    pub fn parse(bytes: &[u8; PREAMBLE_BYTES]) -> Result<Self, PreambleError> {
        let RawPreamble { prefix, session, .. } = transmute!(*bytes);
        if prefix.magic != MAGIC {
            return Err(PreambleError::Foreign);
        }
        if prefix.version != LINK_VERSION {
            return Err(PreambleError::Version(prefix.version.get()));
        }
        match prefix.code {
            KIND_CONTROL => Ok(Self::Control),
            KIND_CALLS => Ok(Self::Calls(SessionId(session))),
            KIND_PEER => Ok(Self::Peer(SessionId(session))),
            kind => Err(PreambleError::Kind(kind)),
        }
    }

    /// What a server sends to accept a peer connection. It accepts the other kinds without an answer.
    pub fn peer_acceptance() -> [u8; REFUSAL_BYTES] {
        transmute!(Prefix::new(PEER_ACCEPTED))
    }

    /// Whether a preamble can start with `bytes`. This tells Outboard's connections from others on the same port, such
    /// as HTTP.
    pub fn may_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, expected)| byte == expected)
    }
}

/// What a server sends in place of a TLS handshake to turn a connection away.
///
/// After sending it, shut down writing and read to the end before closing. Closing with the client's bytes unread
/// resets the connection, and a relay may then lose the refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The session has ended, or never existed. The client stops dialling at once.
    SessionGone = 1,
    /// The server does not speak the client's link version.
    Version = 2,
    /// The server has too many connections. A client that is resuming tries again.
    Busy = 3,
    /// The session has moved to another server. The rest of a [`Redirect`] follows.
    Moved = 4,
    /// The server is replacing another, and is not ready yet. The client dials again.
    Starting = 5,
}

/// A refusal as a client reads it.
pub(crate) struct ReceivedRefusal {
    /// A reason that this version does not know counts as [`Refusal::Version`].
    pub reason: Refusal,
    /// The link version that the server speaks.
    pub server_version: u16,
}

impl Refusal {
    /// The refusal as it is sent.
    pub fn to_bytes(self) -> [u8; REFUSAL_BYTES] {
        transmute!(Prefix::new(self as u8))
    }

    /// Reads a refusal, if the bytes are one.
    pub(crate) fn parse(bytes: &[u8; REFUSAL_BYTES]) -> Option<ReceivedRefusal> {
        let prefix: Prefix = transmute!(*bytes);
        if prefix.magic != MAGIC {
            return None;
        }
        let all = [Self::SessionGone, Self::Busy, Self::Moved, Self::Starting];
        let known = all.into_iter().find(|&reason| reason as u8 == prefix.code);
        Some(ReceivedRefusal { reason: known.unwrap_or(Self::Version), server_version: prefix.version.get() })
    }
}

/// Where a session that has moved is now.
///
/// This travels in the clear. A forged one leads the client to a peer that lacks the worker's key, and is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Redirect {
    /// The port of the session's server.
    pub endpoint: Endpoint,
    /// Whether that is the near end of a tunnel.
    pub is_tunnelled: bool,
}

impl Redirect {
    /// The most that follows the refusal.
    const MAX_BYTES: u64 = 512;

    /// All that a server sends before it closes: the refusal, a byte for `is_tunnelled`, and the endpoint as text.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&Refusal::Moved.to_bytes()[..], &[self.is_tunnelled.into()], self.endpoint.to_string().as_bytes()].concat()
    }

    /// Reads what follows the refusal.
    pub(crate) fn read(stream: impl Read) -> Option<Redirect> {
        let mut bytes = Vec::new();
        stream.take(Redirect::MAX_BYTES).read_to_end(&mut bytes).ok()?;
        let (is_tunnelled, endpoint) = bytes.split_first()?;
        Some(Redirect { endpoint: str::from_utf8(endpoint).ok()?.parse().ok()?, is_tunnelled: *is_tunnelled != 0 })
    }
}
