//! What all control requests have in common: a name, an envelope, and an answer that may be a refusal.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A control request.
pub trait Request: Serialize + DeserializeOwned {
    /// The request's name on the wire. A name is never given another meaning.
    const NAME: &'static str;
    /// Whether a client may send the request again, if its connection broke before the answer came.
    const IS_REPEATABLE: bool = false;
    /// What the server sends back if the request succeeds.
    type Reply: Serialize + DeserializeOwned;
}

/// A request with its name. The server decodes the body once it has found the name.
#[derive(Serialize, Deserialize)]
pub struct Envelope<Body = serde_json::Value> {
    /// The request's [`Request::NAME`].
    pub ask: String,
    /// The request itself.
    pub with: Body,
}

/// What a server sends back for a hello or a request.
pub type Answer<Reply> = Result<Reply, Refusal>;

messages! {
    /// The reply to a request that has nothing to report but its success.
    pub struct Done {}
}

/// A server's explanation of why it did not do what was asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// The kind of refusal, for code to act on.
    pub reason: Reason,
    /// The cause and the remedy, for the user.
    pub message: String,
}

impl Refusal {
    /// Makes a refusal. `message` names the cause and the remedy.
    pub fn new(reason: Reason, message: impl Into<String>) -> Refusal {
        Refusal { reason, message: message.into() }
    }
}

/// The kind of a [`Refusal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The two ends speak different versions of the protocol.
    Version,
    /// The token is missing, unknown, expired or revoked.
    Token,
    /// The token does not allow this request.
    Forbidden,
    /// The server does not know this request.
    Unsupported,
    /// The message cannot be decoded, or its values make no sense.
    Malformed,
    /// The request names something that the server does not have.
    NotFound,
    /// The server takes no new sessions.
    Draining,
    /// The request would pass one of the server's limits.
    Limit,
    /// A session that the request concerns is starting or moving, so the request may succeed in a moment.
    Unsettled,
    /// Other programs have the GPUs for now, so the request may succeed when they have ended.
    Occupied,
    /// The server is a member of a pool, and only the pool's head answers this request.
    NotHead,
    /// The calling server has been removed from the pool.
    Removed,
    /// A fault on the server, or a reason that this release does not know.
    #[serde(other)]
    Other,
}
