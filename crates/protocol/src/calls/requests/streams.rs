//! Requests about streams, and the memory operations of streams.

use outboard_abi::flat;
use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::id::StreamId;
use crate::calls::raw::Raw;

/// Creates a stream in the route's context.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateStream {
    /// The id of the new stream.
    pub id: StreamId,
    /// The stream's flags.
    pub flags: u32,
    /// The stream's priority.
    pub priority: i32,
}

impl Declaration for CreateStream {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::SpareStream,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Destroys the route's stream. The stream's earlier work goes on, and its fences are still reported.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DestroyStream;

impl Declaration for DestroyStream {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Bookkeeping,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::Unaffected,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// Asks whether the stream's earlier work has finished. If so, the worker first reports all that has finished.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueryStream;

impl Declaration for QueryStream {
    type Answer = QueryResult;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::OnArrival,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Inspection,
                legacy_order: LegacyOrder::Bypasses,
                completion: Completion::Unreported,
                later_waits: LaterWaits::Unaffected,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// The answer to [`QueryStream`] and to [`QueryEvent`](super::QueryEvent).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueryResult {
    /// Whether the work has finished.
    pub is_done: bool,
}

/// Calls `cuStreamBatchMemOp`, which also stands for the calls that wait for or write one value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemoryOperations {
    /// The operations, in order.
    pub operations: Vec<Raw<flat::CUstreamBatchMemOpParams>>,
}

impl Declaration for MemoryOperations {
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
                dry_run: DryRun::Possible,
            }),
        }
    }
}
