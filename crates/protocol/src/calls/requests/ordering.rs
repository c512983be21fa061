//! Requests that only order other calls, or tell the client how far a stream has got.

use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::numbers::Ticket;

/// Has the worker report when the stream's earlier work is done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fence;

impl Declaration for Fence {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Inspection,
                legacy_order: LegacyOrder::Bypasses,
                completion: Completion::ReportedAtEnd,
                later_waits: LaterWaits::MayBeSkipped,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// Acts as the record of an event that nobody holds: a fence that takes its place in the legacy stream's implicit
/// order, as work does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OrderedFence;

impl Declaration for OrderedFence {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Turn,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Silent,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::ReportedAtEnd,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// Has the worker report when the stream has got here, and hold the stream's later work back until a [`Release`].
///
/// The client does its own part of the stream's work in between, such as running a host function.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold;

impl Declaration for Hold {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Release,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Bookkeeping,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::ReportedAtStart,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// Lets a stream go on from one [`Hold`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Release;

impl Declaration for Release {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::AfterUrgentCalls,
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

/// Makes all later calls that are not urgent follow some fences.
///
/// A barrier stands in for a wait that could reveal nothing to the program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Barrier {
    /// The fences.
    pub tickets: Vec<Ticket>,
}

impl Declaration for Barrier {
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

/// Holds back the stream's later work, and no other stream's, until a fence is done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AwaitFence {
    /// The fence.
    pub ticket: Ticket,
}

impl Declaration for AwaitFence {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Fence(self.ticket),
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Bookkeeping,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}
