//! Requests about stream capture.
//!
//! The worker captures in relaxed mode, so that its own calls break no capture. The client enforces CUDA's rules.

use serde::{Deserialize, Serialize};

use super::graphs::Edges;
use crate::calls::declaration::*;
use crate::calls::id::GraphId;

/// Begins to capture the route's stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BeginCapture {
    /// A graph of the program's to capture into. With `None`, the driver makes a new graph.
    pub into: Option<CapturePoint>,
}

impl Declaration for BeginCapture {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Inspection,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::Unaffected,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// The place in a graph at which a capture adds its next node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CapturePoint {
    /// The graph.
    pub graph: GraphId,
    /// The nodes that the next node will depend on.
    pub dependencies: Edges,
}

/// Ends the capture that began in the route's stream.
///
/// If the driver refused a captured call for which nobody waited, this call fails with that error, and still has its
/// answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndCapture;

impl Declaration for EndCapture {
    type Answer = CapturedGraph;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Inspection,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::Unaffected,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// The answer to [`EndCapture`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CapturedGraph {
    /// The graph.
    pub graph: GraphId,
}

/// Asks where the capture of the route's stream stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetCapturePoint;

impl Declaration for GetCapturePoint {
    type Answer = CapturePoint;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Inspection,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::Unaffected,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// Calls `cuStreamUpdateCaptureDependencies`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpdateCapture {
    /// The nodes.
    pub dependencies: Edges,
    /// Whether the nodes are added to the stream's dependencies or replace them.
    pub flags: u32,
}

impl Declaration for UpdateCapture {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Inspection,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::Unaffected,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}
