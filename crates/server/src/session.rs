//! What the table holds of one session.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_link::SessionId;
use outboard_protocol::control::Process;

use crate::presence::Presence;
use crate::tokens::Caller;
use crate::workers::WorkerHandle;

/// The most characters that are kept of any text from a client or a worker.
const MAX_TEXT_CHARS: usize = 512;

/// One client process on this server.
pub(crate) struct Session {
    /// What users call the session. It is random, so that it is unique across a pool.
    pub id: String,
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
}

impl Session {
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
            SessionState::Ending => "ending",
        }
    }

    /// Returns the state with this name, if this release knows it.
    pub fn from_name(name: &str) -> Option<SessionState> {
        use SessionState::*;
        [Starting, Running, Waiting, Idle, Swapped, Ending].into_iter().find(|state| state.name() == name)
    }
}

/// Cuts a text from a client or a worker down to a length that can be kept and logged.
pub(crate) fn clip(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}
