//! The numbers by which client and worker refer to things that are not driver objects.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A call's number in its session. Both ends count calls from 1, so a call does not carry its own ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ticket(pub u64);

impl fmt::Display for Ticket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// The client's number for a function of the program, with its argument. The worker only hands the number back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallbackId(pub u64);

/// The worker's number for one time that a graph has reached a host node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostNodeRun(pub u64);

/// The number of one pass in which the client compares all its mirrors and sends what has changed. Rounds count from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PatchRound(pub u64);

/// The client's number for one end of a peer connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PeerId(pub u64);

/// The name of an IPC export. It is random, so only a process that was told the key can fetch the export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct IpcKey(pub [u8; 16]);
