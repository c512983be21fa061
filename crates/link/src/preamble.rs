//! The cleartext that opens every connection, and the cleartext with which a server turns one away.

use std::fmt;

/// The version of everything in this crate that travels: preamble, segments and the layout of shared memory.
pub const LINK_VERSION: u16 = 1;
/// A server reads exactly this much from a new connection, TCP or Unix, and leaves the rest in the socket.
pub const PREAMBLE_BYTES: usize = 32;
pub const REFUSAL_BYTES: usize = 12;
pub(crate) const MAGIC: [u8; 8] = *b"OUTBOARD";

/// Names a session. Random, but not secret: it travels in the clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct SessionId(pub [u8; 16]);

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// The server sends nothing in answer to a preamble that it accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preamble {
    /// Over TCP, a TLS handshake with the server's identity follows. Over a Unix socket, control messages follow.
    Control,
    /// The socket belongs in that session's [`crate::Acceptor`].
    Calls(SessionId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PreambleError {
    #[error("the peer is not an Outboard client")]
    Foreign,
    /// Answer with [`Refusal::Version`].
    #[error("the client speaks link version {0} and this server {LINK_VERSION}; upgrade the older one")]
    Version(u16),
    /// Answer with [`Refusal::Version`].
    #[error("the client asks for a connection of kind {0}, which this server lacks; upgrade the server")]
    Kind(u8),
}

impl Preamble {
    pub fn to_bytes(self) -> [u8; PREAMBLE_BYTES] {
        let mut bytes = [0; PREAMBLE_BYTES];
        bytes[..8].copy_from_slice(&MAGIC);
        bytes[8..10].copy_from_slice(&LINK_VERSION.to_le_bytes());
        match self {
            Self::Control => bytes[10] = 1,
            Self::Calls(session) => {
                bytes[10] = 2;
                bytes[16..].copy_from_slice(&session.0);
            }
        }
        bytes
    }

    pub fn parse(bytes: &[u8; PREAMBLE_BYTES]) -> Result<Self, PreambleError> {
        if !Self::may_start_with(bytes) {
            return Err(PreambleError::Foreign);
        }
        match (u16::from_le_bytes([bytes[8], bytes[9]]), bytes[10]) {
            (LINK_VERSION, 1) => Ok(Self::Control),
            (LINK_VERSION, 2) => Ok(Self::Calls(SessionId(std::array::from_fn(|index| bytes[16 + index])))),
            (LINK_VERSION, kind) => Err(PreambleError::Kind(kind)),
            (version, _) => Err(PreambleError::Version(version)),
        }
    }

    /// Tells Outboard's connections from others on the same port, such as HTTP, by their first bytes.
    pub fn may_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, expected)| byte == expected)
    }
}

/// Sent in place of a TLS handshake. Shut down writing and read to the end before closing: closing with the client's
/// greeting unread resets the connection, and a relay may then lose the refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The client stops dialling at once.
    SessionGone = 1,
    Version = 2,
    /// Too many connections. A client that is resuming tries again.
    Busy = 3,
}

impl Refusal {
    pub fn to_bytes(self) -> [u8; REFUSAL_BYTES] {
        let mut bytes = [0; REFUSAL_BYTES];
        bytes[..8].copy_from_slice(&MAGIC);
        bytes[8..10].copy_from_slice(&LINK_VERSION.to_le_bytes());
        bytes[10] = self as u8;
        bytes
    }

    /// The reason, and the server's link version.
    pub(crate) fn parse(bytes: &[u8; REFUSAL_BYTES]) -> Option<(Self, u16)> {
        let reason = match bytes[10] {
            1 => Self::SessionGone,
            3 => Self::Busy,
            _ => Self::Version,
        };
        bytes.starts_with(&MAGIC).then_some((reason, u16::from_le_bytes([bytes[8], bytes[9]])))
    }
}
