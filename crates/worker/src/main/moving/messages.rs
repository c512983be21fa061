//! What the source of a move sends to the target. Both are of one release, so nothing here has a version.

use std::ops::Range;

use outboard_blocks::Seed;
use outboard_link::{Handover, WorkerCredentials};
use outboard_protocol::calls::{ArrayId, ContextId, DeviceInfo, EventId, Hello, IpcKey, PatchRound, UserObjectId};
use serde::{Deserialize, Serialize};

use crate::card_mirrors::CardMirrorsState;
use crate::journal::Step;
use crate::objects::SharedEventLayout;
use crate::vram::{AllocationId, ImportLayout, Layout};

/// The first message. For a client on the same host, the descriptors of its link come along.
#[derive(Serialize, Deserialize)]
pub struct Opening {
    /// The worker's end of the session's TLS, unless the client is on the same host.
    pub credentials: Option<WorkerCredentials>,
    /// The seed of the key with which blocks are digested.
    pub seed: Seed,
    /// The session's first call.
    pub hello: Hello,
    /// The CUDA version of the source's driver.
    pub driver_version: i32,
    /// The source's GPUs.
    pub devices: Vec<DeviceInfo>,
}

/// Memory whose contents are sent.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Place {
    /// A physical allocation.
    Allocation(AllocationId),
    /// A variable, at this address.
    Variable(ContextId, u64),
    /// The mirror at this address.
    Mirror(u64),
}

/// Some whole rows of an array.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rows {
    /// The array.
    pub array: ArrayId,
    /// The plane that the rows are in. An array that is not planar counts as its own only plane.
    pub plane: usize,
    /// The layer that the rows are in.
    pub layer: usize,
    /// The rows' numbers.
    pub range: Range<usize>,
}

/// A later message.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The session's credit and physical allocations.
    Layout(Layout),
    /// The key and the note of each of the session's exports.
    Exports(Vec<(IpcKey, Vec<u8>)>),
    /// The allocations of other processes, whose owners have sent their exports.
    Imports {
        /// The allocations.
        imports: Vec<ImportLayout>,
        /// Whether the group has stopped. Before that, an export may be missing.
        is_final: bool,
    },
    /// One step of the journal. The payload is that of its call.
    Step(Step),
    /// The payload is contents.
    Bytes {
        /// Where they belong.
        place: Place,
        /// Their offset there.
        offset: u64,
    },
    /// These offsets of an allocation hold zeros.
    Zeros(AllocationId, Range<u64>),
    /// The payload is rows of an array.
    Rows(Rows),
    /// Asks whether all has gone well so far. The answer is a [`Verdict`].
    Confirm,
    /// The rest of the session. The answer is a [`Verdict`].
    Finish(Box<Remainder>),
    /// Where the link stands. The answer is a [`Verdict`], with which the target says that it is ready.
    Link(Handover),
    /// The session is the target's now. The answer is a [`Verdict`].
    Commit,
    /// The session stays with the source.
    Abort,
}

/// The target's answer. An error says why the session cannot move.
pub type Verdict = Result<(), String>;

/// All of a session that is neither an object nor the contents of memory.
#[derive(Serialize, Deserialize)]
pub struct Remainder {
    /// How many calls the client has sent, of those that have been read.
    pub call_count: u64,
    /// How many ids the worker has made up.
    pub made_up_ids: u64,
    /// The last round of the client's patches.
    pub patch_round: PatchRound,
    /// The state of the card mirrors.
    pub card_mirrors: CardMirrorsState,
    /// For each context, its recorded events with their ages in milliseconds.
    pub event_ages: Vec<(ContextId, Vec<(EventId, f64)>)>,
    /// The interprocess events.
    pub shared_events: Vec<SharedEventLayout>,
    /// Whether the session's code must be at the same addresses, as the program may have stored pointers to it.
    pub has_function_addresses: bool,
    /// The user objects whose destructors the client has not been told to run.
    pub user_objects: Vec<UserObjectId>,
}
