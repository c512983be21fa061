//! Control requests about sessions: opening, listing, parking and ending them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::class::Class;
use super::gpus::Card;
use super::request::{Done, Request};

requests! {
    "open" Open -> Opened, repeatable;
    "sessions" ListSessions -> SessionList, repeatable;
    "kill" Kill -> Done;
    "park" Park -> Parked;
}

messages! {
    /// Starts a session. One whose answer is lost ends by itself, as no client comes.
    pub struct Open {
        /// The server's numbers for the session's GPUs. The session numbers them in this order.
        pub gpus: Vec<u32>,
        /// The process that the session is for.
        pub process: Process,
        /// How long the session should outlive a broken connection. With `None`, the server's default applies.
        pub keep_seconds: Option<u64>,
    }

    /// What a client says about itself. A server shows these claims, and never trusts them.
    pub struct Process {
        /// The process's command line, without any tokens.
        pub command: String,
        /// The name of the machine that the process runs on.
        pub host: String,
        /// The process's id.
        pub pid: u32,
        /// The inode of the process-id namespace in which `pid` has its meaning.
        pub pid_namespace: u64,
        /// The id of the process's job, which is the same for all processes under one `outboard run`.
        pub job: String,
        /// The ids of the process's parent, that one's parent, and so on. Listings leave them out.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub ancestors: Vec<u32>,
        /// The `HOST:PORT` of the servers that took the user's token when the job started. Rebalancing moves the session
        /// to no other server. Listings leave them out.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub reaches: Vec<String>,
        /// The class that the process asks for. Listings have the class that it has got.
        pub class: Option<Class>,
    }

    /// The reply to [`Open`].
    pub struct Opened {
        /// The session's id.
        pub session: String,
        /// The credentials with which the link reaches the worker over TLS. On one host, a socket comes with this
        /// reply instead.
        #[serde(rename = "ticket")]
        pub credentials: Secret,
        /// How long the server lets the session outlive a broken connection.
        pub keep_seconds: u64,
        /// The session's GPUs, in the session's order.
        pub cards: Vec<Card>,
    }

    /// Asks for the sessions that the caller may see: all of them for an operator, its own for a tenant, and for a
    /// program's token those of its tenant on its GPUs.
    pub struct ListSessions {}

    /// The reply to [`ListSessions`].
    pub struct SessionList {
        /// The sessions, the oldest first.
        pub sessions: Vec<SessionInfo>,
    }

    /// One session, as a server shows it.
    pub struct SessionInfo {
        /// The session's id.
        pub id: String,
        /// The name of the session's tenant.
        pub tenant: String,
        /// What the client said about itself.
        pub process: Process,
        /// "starting", "running", "waiting", "idle", "swapped", "parked", "moving" or "ending". A newer server may have
        /// more states.
        pub state: String,
        /// Whether the session's client is connected to its worker.
        pub connected: bool,
        /// How the calls travel: "shared-memory" or "tls".
        pub link: String,
        /// How long ago the session was opened.
        pub age_seconds: u64,
        /// How long the session outlives a broken connection.
        pub keep_seconds: u64,
        /// The process id of the session's worker. Only operators are told.
        pub worker_pid: Option<u32>,
        /// What the session has of each of its GPUs.
        pub gpus: Vec<SessionGpu>,
        /// The times that the session's memory was brought back to the card.
        pub swap_ins: SwapIns,
    }

    /// The times that a session's memory was brought back to the card.
    pub struct SwapIns {
        /// How many times there have been.
        pub count: u64,
        /// How much memory was moved the last time.
        pub last_bytes: u64,
        /// How long the last move took.
        pub last_seconds: f64,
    }

    /// What a session has of one GPU's memory.
    pub struct SessionGpu {
        /// The GPU's number on the server.
        pub index: u32,
        /// The session's allocations, wherever they are.
        pub used_bytes: u64,
        /// What is set aside for the session: its allocations, and its credit for more.
        pub granted_bytes: u64,
        /// The part of `used_bytes` that is on the card.
        pub resident_bytes: u64,
        /// The part of `used_bytes` that is swapped out.
        pub swapped_bytes: u64,
    }

    /// Takes a session off its GPUs until its next call. The server answers when that is done.
    pub struct Park {
        /// The session's id.
        pub session: String,
    }

    /// The reply to [`Park`].
    pub struct Parked {
        /// Why the session's contexts are still on the card, if they are.
        pub contexts_stay: Option<String>,
    }

    /// Ends a session. The server answers when the session's memory is free.
    pub struct Kill {
        /// The session's id.
        pub session: String,
        /// Whether this is only the copy that a failed move has left on its target. The server's log then says so.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub is_copy: bool,
    }
}

/// A value that `Debug` does not show.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Secret(pub serde_json::Value);

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("(secret)")
    }
}
