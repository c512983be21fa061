//! The part of a call that says where the call runs, and which earlier calls it must not overtake.

use serde::{Deserialize, Serialize};

use super::id::{AnyId, ContextId, StreamId};

/// Where a call runs, and what the call must not overtake.
///
/// The worker makes the calls of one stream in order. A call of one stream may overtake parked calls of another, unless
/// both name one object and at least one of them writes that object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// The context that the worker makes current for the call.
    pub context: Option<ContextId>,
    /// The stream that the call belongs to.
    pub stream: Option<StreamId>,
    /// An object whose earlier writers the call follows.
    pub reads: Option<AnyId>,
    /// An object whose earlier readers and writers the call follows.
    pub writes: Option<AnyId>,
    /// Whether the call runs, is captured or is only checked.
    pub mode: Mode,
    /// Whether the client wants a [`Notice::Reply`](super::Notice::Reply). If a call with no reply fails, the worker
    /// poisons the call's context, or spoils its capture.
    pub wants_reply: bool,
}

/// What the driver does with a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// The driver runs the call.
    #[default]
    Run,
    /// The route's stream is being captured, so the driver records the call in a graph.
    Capture,
    /// The driver only checks the call, in a capture that is thrown away. The route names no stream, and the call is
    /// no fence. This gets a program the driver's own error even while the real stream is held.
    DryRun,
}
