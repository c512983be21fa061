//! Requests about [card mirrors](crate::calls::CardMessage).

use std::ops::Range;

use outboard_blocks::Seed;
use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;

/// Starts a card mirror. Before the reply, the worker sends the held blocks that are not zeros.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenCardMirror {
    /// The addresses, which are whole blocks.
    pub range: Range<u64>,
    /// The device that the mirror should be on.
    pub device: u32,
    /// The memory behind the addresses.
    pub memory: MirrorMemory,
    /// Whether the client holds all blocks. If not, it holds none.
    pub is_held: bool,
}

/// The memory behind a card mirror.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MirrorMemory {
    /// New chunks full of zeros: on the card as far as it has room, and else on the host.
    Chunks {
        /// The size of the largest chunk to make.
        max_bytes: u64,
    },
    /// What the driver has there already, for a managed variable.
    Variable,
}

impl Declaration for OpenCardMirror {
    /// The seed of the session's key for digests.
    type Answer = Seed;

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// Moves card mirrors to the host, to make room for device memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MakeRoom {
    /// The device.
    pub device: u32,
    /// How much more credit the client needs.
    pub need_bytes: u64,
}

impl Declaration for MakeRoom {
    type Answer = Room;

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

/// The answer to [`MakeRoom`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Room {
    /// Some memory has moved, though perhaps not enough yet.
    Made,
    /// Memory could move, but not while the session has work.
    InUse,
    /// All the mirrors together would not be enough.
    Lacking,
}

/// Says that the stream's uploads so far have written to a card mirror, which the client must then hear of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UploadedToMirror;

impl Declaration for UploadedToMirror {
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

/// Does nothing. Like any call it follows the earlier writes to card mirrors, so its reply says that those are over.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AwaitCardWrites;

impl Declaration for AwaitCardWrites {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}
