//! Where a connection comes from.

use std::fmt;
use std::net::SocketAddr;

/// The other end of a connection, as far as the kernel tells.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    /// A client on the TCP port.
    Tcp(SocketAddr),
    /// A user on the server's own Unix socket.
    Unix { uid: u32 },
    /// A client on the Unix socket that containers are given, where everybody needs a token.
    Guest,
}

impl Peer {
    /// Returns whether the peer is root or the server's own user, on the server's own Unix socket.
    pub fn needs_no_token(self) -> bool {
        matches!(self, Peer::Unix { uid } if uid == 0 || uid == rustix::process::geteuid().as_raw())
    }

    /// Returns whether the peer came by a Unix socket, so that it needs no TLS and can share memory with a worker.
    pub fn is_on_unix_socket(self) -> bool {
        matches!(self, Peer::Unix { .. } | Peer::Guest)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Peer::Tcp(address) => address.fmt(out),
            Peer::Unix { uid } => write!(out, "user {uid} on the Unix socket"),
            Peer::Guest => out.write_str("a client on the guests' socket"),
        }
    }
}
