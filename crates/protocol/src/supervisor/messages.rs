//! What a server and a child process say to each other once the child has started.

use std::time::Duration;

use outboard_link::{ConnectionEvent, PeerKey, SessionId, WorkerCredentials};
use serde::{Deserialize, Serialize};

use super::directive::{Directive, Status};
use super::parking::ParkOutcome;
use crate::calls::{IpcKey, PeerId};
use crate::control::moves::{MoveId, NewPlace};
use crate::control::nvml;

/// What a server tells a worker. No order has an answer.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Serve a session. This is the first order.
    ///
    /// For a client on this host, a socket to the client comes along. For any other client, the file of the tenant's
    /// cache may come along. The tenant's folder for compiled code follows. The socket on which the worker listens for
    /// a later server comes last.
    Start {
        /// The session's GPUs, in the order in which the client numbers them.
        devices: Vec<GrantedDevice>,
        /// The worker's end of the session's TLS. `None` means that the client is on this host.
        credentials: Option<WorkerCredentials>,
        /// How long the session outlives a broken connection.
        grace: Duration,
        /// The most that the file of the tenant's cache may hold.
        cache_bytes: u64,
        /// The most driver objects that the session may have.
        max_handles: usize,
        /// Whether the tenant's folder for compiled code is among the descriptors.
        has_jit_cache: bool,
        /// How long the worker waits for another server, once this one has gone. With `None` the worker ends with its
        /// server, and gets no socket to listen on.
        max_outage: Option<Duration>,
        /// What to tell the client, if the session comes from another worker. The socket to that worker then comes
        /// first, and takes the place of the credentials or of the socket to the client.
        new_place: Option<NewPlace>,
    },
    /// Take the TCP connection that comes along for the session's link.
    Connection,
    /// Follow the scheduler's newest decision.
    Directive(Directive),
    /// Take the file that comes along for the evicted memory that may not stay in host memory.
    Spill,
    /// Map the file that comes along, which holds the words that directives name.
    BusyWords,
    /// Park the session, and report [`WorkerMessage::Parked`].
    Park,
    /// Move the session through the socket that comes along, and report [`WorkerMessage::Moved`] or
    /// [`WorkerMessage::Stayed`].
    Depart {
        /// The id of the departure, if other sessions move with this one.
        group: Option<MoveId>,
    },
    /// Let this end of a peer connection receive from whoever proves the key.
    ExpectPeer(PeerId, PeerKey),
    /// Take the socket that comes along, which claims to be the peer connection with this id.
    IncomingPeer(SessionId),
    /// Let this end of a peer connection send on the socket that comes along.
    OutgoingPeer(PeerId, PeerKey),
}

/// How far a session has got with its departure. The sessions of a group wait for each other at each stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// The worker has been ordered to depart.
    #[default]
    Ordered,
    /// The target's worker is listening.
    Greeted,
    /// The target offers what the session exported when the move began.
    Exported,
    /// The session's memory has been copied once.
    Copied,
    /// The session has no work, and reads no calls. Only this stage can be left again, until all have reached it.
    Stopped,
    /// The target offers what the stopped session exports.
    ExportedAgain,
    /// The target has all but the link.
    Sent,
    /// The target is ready to take over.
    Ready,
}

/// One GPU of a session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantedDevice {
    /// The GPU's number in the worker's driver.
    pub ordinal: i32,
    /// The size that the client sees as the card's.
    pub memory_bytes: u64,
    /// What the driver is taken to need for a context on the GPU.
    pub context_bytes: u64,
}

/// What a worker asks of its server, or reports to it. A message has an answer only where its description says so.
///
/// Every `device` is an index into the devices of [`Order::Start`].
#[derive(Debug, Serialize, Deserialize)]
pub enum WorkerMessage {
    /// Asks for more credit. The answer is a [`WithDirective<u64>`]: the bytes granted, which are 0 or at least
    /// `need_bytes`.
    RequestMemory {
        /// The device.
        device: usize,
        /// The least that is of any use.
        need_bytes: u64,
        /// The most that the worker wants.
        want_bytes: u64,
    },
    /// Gives credit back.
    ReturnMemory {
        /// The device.
        device: usize,
        /// How much is given back.
        bytes: u64,
    },
    /// Asks for the most that `RequestMemory` could grant now. The answer is a `u64`.
    AvailableMemory {
        /// The device.
        device: usize,
    },
    /// Asks how much other sessions could be made to take off a device. The answer is a `u64`.
    EvictableMemory {
        /// The device.
        device: usize,
    },
    /// Asks to keep a context and some granted memory on the card for good. The answer is a [`WithDirective<bool>`]:
    /// whether the server agrees.
    FixMemory {
        /// The device.
        device: usize,
        /// All the memory that can then never be swapped out.
        bytes: u64,
    },
    /// Asks that the driver may take memory by itself, for stacks, heaps and further contexts. The answer is a `bool`:
    /// whether the server agrees.
    Overhead {
        /// The device.
        device: usize,
        /// All that the driver will then hold for those purposes.
        bytes: u64,
    },
    /// Asks whether the driver may take more device memory for code and graphs. The answer is a `bool`.
    MayDriverGrow,
    /// Asks to hold host memory. The answer is a `Result<(), String>`, whose error names the limit.
    HostMemory {
        /// All that the session will then have pinned or mirrored.
        bytes: u64,
    },
    /// Reports a change in the connection to a client on another host.
    ConnectionEvent(ConnectionEvent),
    /// Reports that the client has gone, and that the worker is making the last of its calls.
    Finishing,
    /// Reports what the worker is doing, for the scheduler.
    Status(Status),
    /// Offers the descriptors that come along to the tenant's other sessions, as an IPC export. The answer is an
    /// `Option<IpcKey>`, which is `None` if the tenant is at its limit.
    Publish {
        /// What an importer needs to know beside the descriptors. The server does not read it.
        note: Vec<u8>,
        /// The key that the export had at the source, in a session that is moving here.
        #[serde(default)]
        key: Option<IpcKey>,
    },
    /// Takes back one of this session's IPC exports.
    Withdraw {
        /// The export's key.
        key: IpcKey,
    },
    /// Asks for an IPC export of the same tenant. The answer is an `Option<Fetched>`, and the export's descriptors
    /// come with the answer.
    Fetch {
        /// The export's key.
        key: IpcKey,
    },
    /// Reports the outcome of [`Order::Park`].
    Parked(ParkOutcome),
    /// Asks to hold again what the session held before it was parked. The answer is a
    /// [`WithDirective<Option<String>>`], whose text says what the session must wait for.
    Unpark,
    /// Asks how much of a device no process holds. The answer is an `Option<u64>`, which is `None` if that is unknown.
    FreeOnCard {
        /// The device.
        device: usize,
    },
    /// Reports how a move is going.
    MoveProgress {
        /// How much has been sent.
        sent_bytes: u64,
        /// How much is known to be left.
        left_bytes: u64,
    },
    /// Reports the stage that a session of a group is at. The answer is a `Result<Stage, String>`: the last stage that
    /// all have been at together, or why the group stays.
    Reach {
        /// The stage.
        stage: Stage,
        /// As in [`Order::Depart`].
        group: MoveId,
    },
    /// Asks the server to record that the session's group is the target's now. The answer is a `Result<(), String>`.
    CommitMove {
        /// As in [`Order::Depart`].
        group: Option<MoveId>,
    },
    /// Reports that the session has moved away. The worker exits.
    Moved {
        /// For how long the session's calls were stopped.
        pause: Duration,
        /// How much has been sent.
        sent_bytes: u64,
        /// How much of that was sent while the session's calls were stopped.
        pause_bytes: u64,
    },
    /// Reports that a move has been given up.
    Stayed {
        /// Why, for the user.
        reason: String,
    },
    /// Reports that the session has moved here, and goes on.
    Arrived,
    /// Reports that the session is over.
    Leaving {
        /// What ended the session, unless the client simply left.
        error: Option<String>,
    },
}

/// The answer to [`WorkerMessage::Fetch`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Fetched {
    /// What an importer needs to know beside the descriptors.
    pub note: Vec<u8>,
    /// The id of the session that published the export.
    pub owner: String,
}

/// The answer to a question that may change a session's allowance.
///
/// The new directive comes with the answer, so that a program which fits never has to wait for the directive.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct WithDirective<T> {
    /// The answer itself.
    pub answer: T,
    /// The session's newest directive, unless the scheduler no longer has the session.
    pub directive: Option<Directive>,
}

/// What a server asks its NVML helper, the process that calls NVIDIA's NVML.
#[derive(Serialize, Deserialize)]
pub enum NvmlQuestion {
    /// Makes one call. The answer is an [`nvml::Reading`].
    Read(nvml::Read),
    /// Asks which processes hold memory of the GPU with this number. The answer is an `Option<Vec<(u32, u64)>>`: each
    /// process's id and bytes, or `None` if NVML cannot tell.
    Holders(usize),
    /// Asks how much of the GPU with this number is free. The answer is an `Option<u64>`.
    FreeMemory(usize),
}
