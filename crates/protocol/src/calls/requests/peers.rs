//! Requests about peer connections, which carry messages from one worker's pinned memory to another's.
//!
//! The client opens an end in each worker, and then has the servers [connect](crate::control::peers) the two. All these
//! calls run on arrival, since a kernel may be waiting for a message.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::numbers::PeerId;

/// What one end of a peer connection does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PeerRole {
    /// It sends.
    Sender,
    /// It receives.
    Receiver,
}

/// Who uses a peer connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PeerUse {
    /// NCCL does. Its kernels wait for the messages, and it cannot make the connection again.
    Nccl,
    /// The client's own copies do. A move ends the connection, and the client makes another.
    Copies,
}

/// Opens one end of a peer connection, which then waits for its server's order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenPeer {
    /// The end's number.
    pub id: PeerId,
    /// What the end does.
    pub role: PeerRole,
    /// Who uses the connection.
    pub used_by: PeerUse,
}

impl Declaration for OpenPeer {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// Sends pinned memory as a message, or receives a message there. The worker reports a [`PeerEvent`] for each.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PassMessage {
    /// The end.
    pub id: PeerId,
    /// The message, or the room for it.
    pub memory: Range<u64>,
}

impl Declaration for PassMessage {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// Closes one end of a peer connection, if the worker has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClosePeer {
    /// The end.
    pub id: PeerId,
}

impl Declaration for ClosePeer {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// What has happened at one end of a peer connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PeerEvent {
    /// The handshake is over.
    Connected,
    /// The oldest message has been sent or received.
    Passed {
        /// The message's length.
        len_bytes: u32,
    },
    /// The connection has ended, for this cause.
    Failed(String),
}
