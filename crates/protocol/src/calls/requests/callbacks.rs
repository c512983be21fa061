//! Requests that have the driver call functions of the program, by way of the worker and the client.
//!
//! Most host functions need none of these: the client runs them at a [`Hold`](super::Hold).

use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::id::UserObjectId;
use crate::calls::numbers::{CallbackId, HostNodeRun};

/// Calls `cuLaunchHostFunc`, so that the driver runs the function as it runs a graph's host node. This is for a stream
/// that is being captured, or that another process may wait for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostFunction {
    /// The function.
    pub callback: CallbackId,
}

impl Declaration for HostFunction {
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

/// Says that the function of a [`Notice::HostNode`](crate::calls::Notice::HostNode) has returned, so that the driver
/// goes on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostNodeDone {
    /// The number from the notice.
    pub run: HostNodeRun,
}

impl Declaration for HostNodeDone {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::OnceResident,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Calls `cuUserObjectCreate`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateUserObject {
    /// The id of the new object.
    pub id: UserObjectId,
    /// The function to run when the object has lost its last reference.
    pub destructor: CallbackId,
    /// The number of references at the start.
    pub count: u32,
}

impl Declaration for CreateUserObject {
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
