//! Control requests with which a command moves a session.
//!
//! Sessions that share memory, or whose processes are ancestor and descendant, form a *group*. All of a group move, or
//! none.
//!
//! 1. [`DescribeMove`] asks the source what a target has to know.
//! 2. [`ExpectMove`] has the target start a worker for one session, and gives a ticket. A move within one server skips this.
//! 3. [`BeginMove`] has the source's workers send the sessions.
//! 4. [`WatchMove`] is repeated until each session has an outcome.
//!
//! A control connection whose hello shows a ticket in place of a token carries the frames of [`crate::transfer`].

use super::gpus::Card;
use super::request::Request;
use super::sessions::{Secret, SessionInfo};

/// What a ticket starts with, and no token does.
pub const TICKET_PREFIX: &str = "move-ticket-";

/// The random id of one group's departure or arrival.
pub type MoveId = [u8; 16];

requests! {
    "describe-move" DescribeMove -> Group, repeatable;
    "expect-move" ExpectMove -> Expected;
    "begin-move" BeginMove -> Begun;
    "watch-move" WatchMove -> MoveState;
}

messages! {
    /// Asks about a session that is to move.
    pub struct DescribeMove {
        /// The session's id.
        pub session: String,
    }

    /// The sessions that move together.
    pub struct Group {
        /// The sessions. The one that was asked about comes first.
        pub members: Vec<Traveller>,
    }

    /// A session that is to move.
    pub struct Traveller {
        /// The session, as its server shows it.
        pub session: SessionInfo,
        /// The session's GPUs, in the session's order.
        pub cards: Vec<Card>,
        /// The id with which the session's call connections begin. A client on the server's host has none.
        pub link: Option<[u8; 16]>,
        /// The start of the arena in which the worker's driver has its addresses.
        pub arena: u64,
        /// Whether the session is one of the asking caller's own.
        pub is_own: bool,
        /// Whether the client has reached the session on this server, and so dials no earlier one any more.
        pub client_knows_server: bool,
        /// The release of the session's worker.
        pub release: String,
    }

    /// Has a server start a worker for a session that another server is about to send.
    pub struct ExpectMove {
        /// The session.
        pub traveller: Traveller,
        /// This server's numbers for the session's new GPUs.
        pub gpus: Vec<u32>,
        /// The id that all sessions of the group are given.
        pub id: MoveId,
        /// This server's host and port, as the session's client will dial them.
        pub endpoint: String,
    }

    /// The reply to [`ExpectMove`].
    pub struct Expected {
        /// The ticket for the one connection on which the session comes.
        pub ticket: Secret,
    }

    /// Starts to move a group.
    pub struct BeginMove {
        /// Where each session of the group is to go.
        pub members: Vec<Itinerary>,
    }

    /// Where one session is to go.
    pub struct Itinerary {
        /// The session's id.
        pub session: String,
        /// The session's new GPUs, for a move within the server.
        pub gpus: Vec<u32>,
        /// The server that expects the session, for any other move.
        pub target: Option<MoveTarget>,
    }

    /// A server that expects a session.
    pub struct MoveTarget {
        /// The server's address, with its ticket for a token. The session's client will dial its host and port.
        pub address: Secret,
        /// Whether that is the near end of a tunnel on the client's machine, which the source cannot dial.
        pub is_tunnelled: bool,
    }

    /// The reply to [`BeginMove`].
    pub struct Begun {
        /// For each session, if the source cannot reach the target: the ticket with which the command fetches the
        /// frames, to relay them.
        pub relay_tickets: Vec<Option<Secret>>,
    }

    /// Asks how a move is going. The server answers when the move ends, or else after a moment.
    pub struct WatchMove {
        /// The session's id.
        pub session: String,
    }

    /// How a move is going.
    pub struct MoveState {
        /// How much has been sent.
        pub sent_bytes: u64,
        /// How much is known to be left.
        pub left_bytes: u64,
        /// Once the session has moved: for how long its calls were stopped.
        pub pause_seconds: Option<f64>,
        /// Once the session has moved: how much was sent while its calls were stopped.
        pub pause_bytes: u64,
        /// Once the move has been given up: why.
        pub refusal: Option<String>,
    }

    /// Where a session has moved to. Its client is told, so that NVML and later child processes go there too.
    pub struct NewPlace {
        /// The server's host and port, and its fingerprint, unless the server is the same.
        pub server: Option<(String, String)>,
        /// A program token for the new GPUs, unless the client is on the server's host.
        pub token: Secret,
        /// The server's numbers for the new GPUs. There are none if the client's token is not good for them.
        pub gpus: Vec<u32>,
    }
}
