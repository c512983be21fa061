//! Requests that share memory and events among the processes of one tenant.
//!
//! One session makes an IPC export, and gets a key for it. The program passes the key on inside an interprocess handle.
//! Another session imports the export by that key.

use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::id::{EventId, MemoryId};
use crate::calls::numbers::IpcKey;

/// Offers memory or an event to the tenant's other sessions. Exported memory stays on the card until it is freed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExportIpc {
    /// The memory or the event.
    pub what: Exportable,
}

impl Declaration for ExportIpc {
    type Answer = IpcExport;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Something that a session can offer to others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exportable {
    /// The heap's chunks that make up a range.
    Chunks {
        /// The range's first address.
        address: u64,
        /// The range's length.
        len_bytes: u64,
    },
    /// Memory from `cuMemCreate`.
    Memory(MemoryId),
    /// An interprocess event.
    Event(EventId),
}

/// The answer to [`ExportIpc`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IpcExport {
    /// The key with which another session can import the export.
    pub key: IpcKey,
}

/// Takes an export back. Sessions that have imported it keep what they have.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WithdrawExport {
    /// The export's key.
    pub key: IpcKey,
}

impl Declaration for WithdrawExport {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Maps another session's chunks for the device of the route's context.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportChunks {
    /// The export's key.
    pub key: IpcKey,
    /// Where to map the first chunk.
    pub address: u64,
    /// The size of all the chunks.
    pub len_bytes: u64,
}

impl Declaration for ImportChunks {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Imports another session's memory from `cuMemCreate`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportMemory {
    /// The export's key.
    pub key: IpcKey,
    /// The id that the memory gets in this session.
    pub id: MemoryId,
}

impl Declaration for ImportMemory {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Creates an interprocess event, or opens another session's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateSharedEvent {
    /// The id that the event gets in this session.
    pub id: EventId,
    /// The key of the other session's export. With `None`, the event is new.
    pub key: Option<IpcKey>,
}

impl Declaration for CreateSharedEvent {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Makes the route's stream wait for the latest record of an interprocess event.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaitSharedEvent {
    /// The event.
    pub id: EventId,
}

impl Declaration for WaitSharedEvent {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Turn,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::WithEffects,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// Destroys this session's handle of an interprocess event.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DestroySharedEvent {
    /// The event.
    pub id: EventId,
}

impl Declaration for DestroySharedEvent {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}
