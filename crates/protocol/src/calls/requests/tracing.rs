//! Requests with which a client traces its own work, and what the worker reports for them.
//!
//! All times are nanoseconds of the client's monotonic clock. Each request says what that clock reads when the request
//! arrives, so a worker needs nothing from before a move.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::numbers::Ticket;

/// Tells the worker the time, and has it report the session's pauses from now on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SyncClock {
    /// The earliest time at which this request can arrive.
    pub arrival_ns: u64,
}

impl Declaration for SyncClock {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// As [`SyncClock`], and asks for a [`Timing`] of the next call, which must give its stream work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TimeNextCall {
    /// The earliest time at which this request can arrive.
    pub arrival_ns: u64,
}

impl Declaration for TimeNextCall {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties::ON_ARRIVAL
    }
}

/// What came of timing one call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timing {
    /// The call.
    pub ticket: Ticket,
    /// When the GPU did its work.
    pub outcome: TimingOutcome,
}

/// When the GPU did a call's work, if that is known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimingOutcome {
    /// The work took this span.
    Ran(Range<u64>),
    /// The driver refused the call, so there was no work.
    Refused,
    /// The work could not be timed, as after a kernel's fault.
    Lost,
}

/// Why a session's work stands still. Several reasons may hold at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PauseReason {
    /// Calls wait for the scheduler.
    WaitingForTurn,
    /// Memory is leaving the card.
    SwappingOut,
    /// Memory is returning to the card.
    SwappingIn,
    /// The session is wholly off the card.
    Parked,
}
