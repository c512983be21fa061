//! A resolved stream, and the scope of a wait.

use outboard_protocol::calls::{self, StreamId};

use crate::errors::Outcome;
use crate::ordering::stream_set::{StreamKey, StreamKind, StreamSet};
use crate::process::context::Context;
use crate::process::device::Device;
use crate::transport::session::{Session, Target};

/// The number of a capture, which `cuStreamGetCaptureInfo` reports.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CaptureId(pub u64);

/// A stream's part in a capture.
#[derive(Clone, Copy)]
pub struct Capturing {
    /// The capture.
    pub id: CaptureId,
    /// The worker's stream that records the calls. That one has no earlier work to wait behind.
    pub recorder: StreamId,
}

/// A stream whose handle has been resolved.
#[derive(Clone, Copy)]
pub struct StreamRef {
    /// The stream's id.
    pub id: StreamId,
    /// The stream's context.
    pub context: &'static Context,
    /// How the stream is ordered with others.
    pub kind: StreamKind,
    /// The capture that records the stream's calls, if there is one.
    pub capture: Option<Capturing>,
}

impl StreamRef {
    /// Returns the stream's session.
    pub fn session(&self) -> &'static Session {
        self.context.session
    }

    /// Whether this is its context's legacy stream.
    pub fn is_legacy(&self) -> bool {
        self.kind == StreamKind::Legacy
    }

    /// Whether the stream's calls are recorded in a graph, and do not run.
    pub fn is_captured(&self) -> bool {
        self.capture.is_some()
    }

    /// Returns the id of the stream's capture.
    pub fn capture_id(&self) -> Option<CaptureId> {
        self.capture.map(|capture| capture.id)
    }

    /// Returns what ordering needs to know of the stream.
    pub fn key(&self) -> StreamKey {
        StreamKey { id: self.id, context: self.context.key(), kind: self.kind }
    }

    /// Returns the target for work in the stream.
    pub fn target(&self) -> Target {
        let mut target = self.uncaptured_target();
        if let Some(capture) = self.capture {
            target.route.stream = Some(capture.recorder);
            target.route.mode = calls::Mode::Capture;
        }
        target
    }

    /// Returns the target for a call on the stream itself, which a capture does not record.
    pub fn uncaptured_target(&self) -> Target {
        let mut target = self.context.target();
        target.route.stream = Some(self.id);
        target
    }
}

/// The work that a wait or a query is about. [`StreamSet`] has the rules.
#[derive(Clone, Copy)]
pub enum Scope {
    /// A stream's work.
    Stream(StreamRef),
    /// All work that a new call in a stream would follow.
    BeforeNext(StreamRef),
    /// A context's work.
    Context(&'static Context),
    /// All work that may be using a device's memory.
    Memory(&'static Device),
    /// A session's work.
    Session(&'static Session),
}

impl Scope {
    /// Returns the streams whose work this is.
    pub fn streams(&self) -> StreamSet {
        match self {
            Scope::Stream(stream) => StreamSet::Stream(stream.key()),
            Scope::BeforeNext(stream) => StreamSet::BeforeNext(stream.key()),
            Scope::Context(context) => StreamSet::Context(context.key()),
            Scope::Memory(device) => StreamSet::Memory {
                session: device.session.number,
                ordinal: device.ordinal,
                peer_bit: device.peer_bit(),
            },
            Scope::Session(session) => StreamSet::Session(session.number),
        }
    }

    /// Returns the session of the work.
    pub fn session(&self) -> &'static Session {
        match self {
            Scope::Stream(stream) | Scope::BeforeNext(stream) => stream.session(),
            Scope::Context(context) => context.session,
            Scope::Memory(device) => device.session,
            Scope::Session(session) => session,
        }
    }

    /// Reports the error that a wait for this scope reveals.
    pub fn check(&self) -> Outcome {
        match self {
            Scope::Stream(stream) | Scope::BeforeNext(stream) => stream.context.check(),
            Scope::Context(context) => context.check(),
            Scope::Memory(_) | Scope::Session(_) => self.session().check(),
        }
    }
}
