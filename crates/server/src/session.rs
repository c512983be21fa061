//! What the table holds of one session.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_link::{Redirect, SessionId};
use outboard_protocol::control::moves::MoveId;
use outboard_protocol::control::{Class, Process};
use outboard_protocol::supervisor::{ContextsStay, ParkOutcome, Stage};

use crate::ids::SessionKey;
use crate::presence::Presence;
use crate::tokens::Caller;
use crate::workers::WorkerHandle;

/// The most characters that are kept of any text from a client or a worker.
const MAX_TEXT_CHARS: usize = 512;

/// One client process on this server.
pub(crate) struct Session {
    /// What users call the session. It is random, so that it is unique across a pool.
    pub id: String,
    /// The name of the session's files. It is the id, unless the session has moved here and may meet its former self.
    pub files_name: String,
    /// Who opened the session.
    pub caller: Caller,
    /// What the client said about itself.
    pub process: Process,
    /// When the session was opened.
    pub opened: Instant,
    /// How long the session outlives a broken connection.
    pub keep: Duration,
    /// The id with which the session's call connections begin. A client on this host has none.
    pub link: Option<SessionId>,
    /// The session's worker, once that has started.
    pub worker: Option<Arc<WorkerHandle>>,
    /// Why the session is being ended, if it is. The text is empty if the worker left by itself.
    pub end_reason: Option<String>,
    /// What the session has pinned or mirrored of this machine's memory.
    pub host_bytes: u64,
    /// What is known of whether the client lives.
    pub presence: Presence,
    /// The start of the arena in which the worker's driver has its addresses.
    pub arena: u64,
    /// The release of the session's worker.
    pub release: String,
    /// How far parking has got.
    pub parking: Parking,
    /// The move that the session is part of.
    pub moving: Option<Moving>,
    /// The move with which the session has come here, or is coming.
    pub arrival: Option<MoveId>,
    /// The sessions whose memory or events this one has opened.
    pub imported_from: BTreeSet<SessionKey>,
    /// Whether the worker has been sent this server's page of busy words.
    pub has_busy_words: bool,
}

/// How far the parking of a session has got.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parking {
    /// No attempt has been made.
    NotTried,
    /// The worker has been ordered to park.
    Ordered,
    /// The session is parked.
    Parked(Option<ContextsStay>),
    /// The last attempt had this outcome, and the session has been active since this time.
    Over(ParkOutcome, Instant),
}

/// A session's part in a move.
#[derive(Clone, Debug, PartialEq)]
pub enum Moving {
    /// The session is on its way here.
    Arriving,
    /// The session is being sent away.
    Departing(Departure),
    /// The session is the target's now, and the worker is about to exit.
    Departed,
}

/// A session's part in the departure of its group.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Departure {
    /// The id that all sessions of the group have.
    pub id: MoveId,
    /// Where the session's client is to be sent, unless the session goes to other GPUs of this server.
    pub redirect: Option<Redirect>,
    /// The stage that the session is at.
    pub stage: Stage,
    /// The last stage that all sessions of the group have been at together.
    pub group_stage: Stage,
    /// Why the group stays, once that is known.
    pub refusal: Option<String>,
}

impl Session {
    /// Returns the class that the session has under its token's present limits.
    pub fn class(&self) -> Class {
        self.caller.class_for(self.process.class)
    }

    /// Returns the session's departure, if one is under way and not decided.
    pub fn departure(&self) -> Option<&Departure> {
        if let Some(Moving::Departing(departure)) = &self.moving { Some(departure) } else { None }
    }

    /// Returns the name of the session's tenant.
    pub fn tenant(&self) -> &str {
        &self.caller.tenant.name
    }

    /// Returns whether the session is being ended.
    pub fn is_ending(&self) -> bool {
        self.end_reason.is_some()
    }
}

/// A session's state, as listings show it. Messages carry its name, so that a newer server can add states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionState {
    /// The session has no worker yet.
    Starting,
    /// The session has work, and may run it.
    Running,
    /// The session has work, and waits for its turn.
    Waiting,
    /// The session has no work.
    Idle,
    /// The session has no work, and some of its memory is off the card.
    Swapped,
    /// The session is off the card until its next call.
    Parked,
    /// The session is on its way to another GPU, or from one.
    Moving,
    /// The session is being ended.
    Ending,
}

impl SessionState {
    /// Returns the state's name in messages.
    pub fn name(self) -> &'static str {
        match self {
            SessionState::Starting => "starting",
            SessionState::Running => "running",
            SessionState::Waiting => "waiting",
            SessionState::Idle => "idle",
            SessionState::Swapped => "swapped",
            SessionState::Parked => "parked",
            SessionState::Moving => "moving",
            SessionState::Ending => "ending",
        }
    }

    /// Returns the state with this name, if this release knows it.
    pub fn from_name(name: &str) -> Option<SessionState> {
        use SessionState::*;
        [Starting, Running, Waiting, Idle, Swapped, Parked, Moving, Ending]
            .into_iter()
            .find(|state| state.name() == name)
    }
}

/// Cuts a text from a client or a worker down to a length that can be kept and logged.
pub(crate) fn clip(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}
