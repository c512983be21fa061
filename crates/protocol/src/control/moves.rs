//! Control requests with which a command moves a session.
//!
//! 1. [`DescribeMove`] asks the source what a target has to know.
//! 2. [`ExpectMove`] has the target start a worker, and gives a ticket. A move within one server skips this.
//! 3. [`BeginMove`] has the source's worker send the session.
//! 4. [`WatchMove`] is repeated until the move has an outcome.
//!
//! A control connection whose hello shows a ticket in place of a token carries the frames of [`crate::transfer`].

use super::gpus::Card;
use super::request::Request;
use super::sessions::{Secret, SessionInfo};

/// What a ticket starts with, and no token does.
pub const TICKET_PREFIX: &str = "move-ticket-";

requests! {
    "describe-move" DescribeMove -> Traveller;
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
    }

    /// The reply to [`ExpectMove`].
    pub struct Expected {
        /// The ticket for the one connection on which the session comes.
        pub ticket: Secret,
    }

    /// Starts to move a session.
    pub struct BeginMove {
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
        /// If the source cannot reach the target: the ticket with which the command fetches the frames, to relay them.
        pub relay_ticket: Option<Secret>,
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
        /// Once the move has been given up: why.
        pub refusal: Option<String>,
    }
}
