//! How a request to a server can fail. No error shows a token.

use outboard_link::DialError;
use outboard_protocol::control::{Reason, Refusal};

/// Why a server gave no answer to a request. It displays as one line for the user.
#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    /// No connection could be made.
    #[error(transparent)]
    Dial(#[from] DialError),
    /// The server refused the token or the request.
    #[error("{server} refused: {refusal}")]
    Refused {
        /// The server's address.
        server: String,
        /// What the server said.
        refusal: Refusal,
    },
    /// The server did not answer in time.
    #[error("{server} did not answer in time; check that the server is running and not overloaded")]
    Silent {
        /// The server's address.
        server: String,
    },
    /// The connection broke, or the answer was malformed.
    #[error("{server} broke off: {cause}; see the server's log")]
    Broken {
        /// The server's address.
        server: String,
        /// What went wrong.
        cause: String,
    },
}

impl ControlError {
    /// Returns the server's reason, if it refused.
    pub fn reason(&self) -> Option<Reason> {
        match self {
            ControlError::Refused { refusal, .. } => Some(refusal.reason),
            _ => None,
        }
    }
}
