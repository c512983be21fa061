//! CUDA's rules on which streams a wait covers.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, GreenContextId, StreamId, TypedId};

/// How a context was made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContextRole {
    /// It is its device's primary context.
    Primary,
    /// `cuCtxCreate` made it.
    Created,
    /// It stands for this green context.
    Green(GreenContextId),
}

/// What ordering knows of a context.
#[derive(Clone, Copy, Debug)]
pub struct ContextKey {
    /// The context's id, which also tells its session.
    pub id: ContextId,
    /// The context's device.
    pub ordinal: CUdevice,
    /// How the context was made.
    pub role: ContextRole,
}

/// How a stream is ordered with the others of its context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StreamKind {
    /// The legacy default stream. Its calls are ordered with those of all blocking streams.
    Legacy,
    /// A stream whose calls are ordered with those of the legacy stream.
    Blocking,
    /// A stream that has no implicit order with any other.
    NonBlocking,
}

/// What ordering knows of a stream.
#[derive(Clone, Copy, Debug)]
pub struct StreamKey {
    /// The stream's id.
    pub id: StreamId,
    /// The stream's context.
    pub context: ContextKey,
    /// How the stream is ordered with others.
    pub kind: StreamKind,
}

/// The streams that a wait or a query is about.
#[derive(Clone, Copy, Debug)]
pub enum StreamSet {
    /// One stream. The legacy stream brings its context's blocking streams along.
    Stream(StreamKey),
    /// All that a new call in a stream would follow. For a blocking stream, that includes the legacy stream.
    BeforeNext(StreamKey),
    /// The legacy stream and the blocking streams of a context.
    ImplicitlyOrdered(ContextId),
    /// A context's streams. A primary context's work includes that of its device's green contexts.
    Context(ContextKey),
    /// All streams that may be using a device's memory, on its peers too.
    Memory {
        /// The device's session.
        session: usize,
        /// The device.
        ordinal: CUdevice,
        /// The device's bit in a set of peers.
        peer_bit: u64,
    },
    /// All streams of a session, by its number.
    Session(usize),
}

impl StreamSet {
    /// Whether the set holds a stream. `peers` has a bit for each device whose memory that stream may be using.
    pub fn contains(&self, stream: &StreamKey, peers: impl FnOnce() -> u64) -> bool {
        let is_ordered_in = |context| stream.context.id == context && stream.kind != StreamKind::NonBlocking;
        match *self {
            StreamSet::Stream(own) | StreamSet::BeforeNext(own) if own.kind == StreamKind::Legacy => {
                is_ordered_in(own.context.id)
            }
            StreamSet::Stream(own) => stream.id == own.id,
            StreamSet::BeforeNext(own) => {
                let is_legacy = stream.kind == StreamKind::Legacy && stream.context.id == own.context.id;
                stream.id == own.id || (own.kind == StreamKind::Blocking && is_legacy)
            }
            StreamSet::ImplicitlyOrdered(context) => is_ordered_in(context),
            StreamSet::Context(context) => {
                let is_green = matches!(stream.context.role, ContextRole::Green(_));
                let is_part = context.role == ContextRole::Primary && stream.context.ordinal == context.ordinal;
                stream.context.id == context.id || (is_green && is_part)
            }
            StreamSet::Memory { session, ordinal, peer_bit } => {
                stream.context.ordinal == ordinal || (stream.id.session() == session && peers() & peer_bit != 0)
            }
            StreamSet::Session(session) => stream.id.session() == session,
        }
    }

    /// Returns a set that also holds every stream for which these may be waiting implicitly.
    pub fn with_dependencies(self) -> StreamSet {
        match self {
            StreamSet::Stream(own) | StreamSet::BeforeNext(own) if own.kind != StreamKind::NonBlocking => {
                StreamSet::ImplicitlyOrdered(own.context.id)
            }
            // A peer's upload may be waiting for that peer's other streams.
            StreamSet::Memory { session, .. } => StreamSet::Session(session),
            complete => complete,
        }
    }
}
