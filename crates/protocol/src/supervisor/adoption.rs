//! How a server adopts a worker that an earlier server has left.
//!
//! The server connects to the socket on which the worker listens, and sends [`Adopt`]. The worker answers there with
//! [`Restated`] messages. From then on the connection carries the server's orders.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::directive::{Directive, Status};
use super::parking::ParkOutcome;
use crate::calls::IpcKey;

/// A server's first message to a worker that it adopts.
///
/// Two descriptors come with the message: the worker's new second socket, and the pipe for its log.
#[derive(Serialize, Deserialize)]
pub struct Adopt {
    /// How long the worker is to wait for another server, once this one has gone.
    pub max_outage: Duration,
}

/// One part of what a worker tells the server that adopts it.
#[derive(Serialize, Deserialize)]
pub enum Restated {
    /// One of the session's IPC exports. Its descriptors come along.
    Export {
        /// The key under which importers ask for the export.
        key: IpcKey,
        /// What an importer needs to know beside the descriptors.
        note: Vec<u8>,
    },
    /// The session's spill file, which comes along.
    SpillFile,
    /// The file in which the simulator counts memory, which comes along.
    SimulatedMemory,
    /// All that needs no descriptor. This is the last part.
    Holdings(Holdings),
}

/// What a session holds, and what it was last told. A field that an older worker leaves out gets its default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Holdings {
    /// What the session holds of each of its devices.
    pub devices: Vec<DeviceHoldings>,
    /// What the session has pinned or mirrored of the host's memory.
    pub host_bytes: u64,
    /// The ids of the sessions whose IPC exports this session has fetched.
    pub imported_from: BTreeSet<String>,
    /// The newest directive that the worker has received.
    pub directive: Directive,
    /// The worker's latest status.
    pub status: Status,
    /// How the session is parked, if it is.
    pub parked: Option<ParkOutcome>,
    /// Whether the session is still on its way here.
    pub is_arriving: bool,
}

/// What a session holds of one device.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceHoldings {
    /// The session's credit, spent or not.
    pub granted_bytes: u64,
    /// The part of the credit that can never leave the card.
    pub fixed_bytes: u64,
    /// What the driver may hold for stacks, heaps and further contexts.
    pub overhead_bytes: u64,
    /// Whether a server has set room for a context aside.
    pub has_context: bool,
    /// The highest allowance that the worker may still be following.
    pub highest_allowance_bytes: u64,
}
