//! Control requests with which clients have two servers join their workers by a peer connection.
//!
//! 1. The receiving client opens its [end](crate::calls::OpenPeer), and asks its server to [`ExpectPeer`].
//! 2. It passes the key and its server's endpoints to the sending client, which may be the same process.
//! 3. That client opens its own end, and asks its server to [`DialPeer`].

use super::request::{Done, Request};
use super::sessions::Secret;
use crate::calls::PeerId;

requests! {
    "expect-peer" ExpectPeer -> ExpectedPeer, repeatable;
    "dial-peer" DialPeer -> Done;
}

messages! {
    /// Has a session's worker accept one connection.
    pub struct ExpectPeer {
        /// The id of the caller's own session.
        pub session: String,
        /// The end that is to receive.
        pub end: PeerId,
    }

    /// The reply to [`ExpectPeer`].
    pub struct ExpectedPeer {
        /// The connection's key.
        pub key: Secret,
        /// The host and port that the server advertises, if it has a port.
        pub endpoint: Option<String>,
    }

    /// Has a server dial the one that expects a connection, and give the socket to a session's worker.
    pub struct DialPeer {
        /// The id of the caller's own session.
        pub session: String,
        /// The end that is to send.
        pub end: PeerId,
        /// The connection's key.
        pub key: Secret,
        /// The hosts and ports at which the other server may be.
        pub endpoints: Vec<String>,
    }
}
