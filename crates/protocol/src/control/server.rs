//! Control requests about the server as a whole.

use super::request::{Done, Request};

requests! {
    "ping" Ping -> Done, repeatable;
    "drain" Drain -> Drained;
    "restart" Restart -> Done;
    "stop" Stop -> Done;
}

messages! {
    /// Asks for nothing but an answer.
    pub struct Ping {}

    /// Has the server refuse new sessions, and let those that it has run on.
    pub struct Drain {
        /// Whether the server should take new sessions again instead.
        pub cancel: bool,
    }

    /// The reply to [`Drain`].
    pub struct Drained {
        /// How many sessions are left.
        pub sessions: u32,
    }

    /// Has the server replace itself with the program that is now at its path, which adopts the sessions.
    ///
    /// Only a refusal is answered. Otherwise the connection closes, and the next one leads to another instance.
    pub struct Restart {
        /// The options of `serve` that are to replace the present ones.
        pub options: Option<Vec<String>>,
    }

    /// Ends all sessions and the server.
    pub struct Stop {}
}
