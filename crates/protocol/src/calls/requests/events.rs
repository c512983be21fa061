//! Requests about events. The table of calls creates and destroys ordinary events, and makes streams wait for them.

use serde::{Deserialize, Serialize};

use super::streams::QueryResult;
use crate::calls::declaration::*;
use crate::calls::id::EventId;

/// Records an event in the route's stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordEvent {
    /// The event.
    pub event: EventId,
    /// The flags of `cuEventRecordWithFlags`.
    pub flags: u32,
    /// Whether the record is also a fence. A record that is captured cannot be one.
    pub is_fence: bool,
}

impl Declaration for RecordEvent {
    type Answer = ();

    fn properties(&self) -> Properties {
        let completion = if self.is_fence { Completion::ReportedAtEnd } else { Completion::Unreported };
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Turn,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::Silent,
                legacy_order: LegacyOrder::Joins,
                completion,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}

/// Asks whether an event has completed. If so, the worker first reports all that has finished.
///
/// The client asks only about events that a graph or another process may record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueryEvent {
    /// The event.
    pub event: EventId,
}

impl Declaration for QueryEvent {
    type Answer = QueryResult;

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// Asks for the time between two events, both of which the client knows to have completed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ElapsedTime {
    /// The earlier event.
    pub start: EventId,
    /// The later event.
    pub end: EventId,
}

impl Declaration for ElapsedTime {
    type Answer = Elapsed;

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

/// The answer to [`ElapsedTime`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Elapsed {
    /// The time between the events.
    pub milliseconds: f32,
}
