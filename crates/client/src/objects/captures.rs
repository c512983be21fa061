//! Stream captures, and CUDA's rules about them.
//!
//! The worker captures in relaxed mode, so that its own calls break nothing. The rules are kept here, where it is known
//! which thread makes which call.

use std::cell::Cell;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{self, CapturePoint, GraphId, NodeId, StreamId};

use crate::errors::{Outcome, require};
use crate::memory::graph_allocator;
use crate::memory::graph_holdings::Holder;
use crate::memory::reclaim::HasDeviceMemory;
use crate::objects::streams::HasStreams;
use crate::ordering::stream_set::StreamKind;
use crate::process::context::Context;
use crate::process::ids;
use crate::queue::forward;
use crate::queue::send::Validity;
use crate::queue::stream_ref::{CaptureId, Capturing, StreamRef};
use crate::sys::os::{self, ThreadName};
use crate::transport::inbox;

/// A capture that has not ended.
pub struct Capture {
    context: &'static Context,
    /// The stream in which the capture began.
    pub origin: StreamId,
    /// Each stream in the capture, with the worker's stream that records for it.
    members: Vec<(StreamId, StreamId)>,
    /// Whether one of those streams is ordered with the legacy stream.
    has_blocking_stream: bool,
    mode: CUstreamCaptureMode,
    thread: ThreadName,
    /// Whether a forbidden call has spoilt the capture.
    pub is_invalidated: bool,
    /// Whether the capture goes into a graph that the program had before.
    has_given_graph: bool,
    /// The lists that the last query of each stream's dependencies gave the program.
    pub queried: Map<StreamId, (Vec<NodeId>, Vec<CUgraphEdgeData>)>,
}

impl Capture {
    /// Whether the calling thread may end the capture.
    pub fn may_be_ended_here(&self) -> bool {
        self.mode == CU_STREAM_CAPTURE_MODE_RELAXED || self.thread == os::this_thread()
    }

    /// Whether work in a context's legacy stream would depend on this capture.
    fn is_ordered_with_legacy_of(&self, context: &Context) -> bool {
        self.has_blocking_stream && self.context.id == context.id
    }
}

thread_local! {
    static THREAD_MODE: Cell<CUstreamCaptureMode> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) };
}

/// Sets the calling thread's capture mode, and returns the mode that it had.
pub fn exchange_thread_mode(mode: CUstreamCaptureMode) -> CUstreamCaptureMode {
    THREAD_MODE.replace(mode)
}

/// All captures that have not ended.
#[derive(Default)]
pub struct Captures(Map<CaptureId, Capture>);

/// The client's lock, held, with access to the [`Captures`].
pub trait HasCaptures: HasStreams {
    /// Returns the captures.
    fn captures(&mut self) -> &mut Captures;
}

impl Captures {
    /// Returns the capture that a stream is in.
    pub fn of(&mut self, stream: StreamRef) -> Outcome<&mut Capture> {
        stream.capture_id().and_then(|id| self.0.get_mut(&id)).ok_or(CUDA_ERROR_ILLEGAL_STATE)
    }

    /// Whether a stream is the legacy stream, and its work would depend on a capture.
    pub fn is_implicitly_captured(&self, stream: StreamRef) -> bool {
        stream.is_legacy() && self.0.values().any(|capture| capture.is_ordered_with_legacy_of(stream.context))
    }

    /// Invalidates the captures that a call conflicts with. If there are any, the call fails with `error`.
    fn invalidate_where(&mut self, error: CUresult, conflicts: impl Fn(CaptureId, &Capture) -> bool) -> Outcome {
        let mut outcome = Ok(());
        for (id, capture) in &mut self.0 {
            if conflicts(*id, capture) {
                capture.is_invalidated = true;
                outcome = Err(error);
            }
        }
        outcome
    }

    /// Checks a call that CUDA counts as unsafe while a capture is under way.
    pub fn forbid_unsafe_call(&mut self) -> Outcome {
        if self.0.is_empty() || THREAD_MODE.get() == CU_STREAM_CAPTURE_MODE_RELAXED {
            return Ok(());
        }
        self.invalidate_where(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, |_, capture| {
            let are_both_global = capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && THREAD_MODE.get() == capture.mode;
            capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED && (capture.thread == os::this_thread() || are_both_global)
        })
    }

    /// Checks a call that concerns all streams of a context.
    pub fn forbid_in_context(&mut self, context: &Context) -> Outcome {
        self.invalidate_where(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, |_, capture| capture.context.id == context.id)
    }

    /// Checks a wait for a stream, or a query of it.
    pub fn forbid_in_stream(&mut self, stream: StreamRef) -> Outcome {
        self.invalidate_where(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, |id, _| Some(id) == stream.capture_id())?;
        self.check_work_in(stream)?;
        self.forbid_unsafe_call()
    }

    /// Checks that work may be queued in a stream.
    pub fn check_work_in(&mut self, stream: StreamRef) -> Outcome {
        if self.of(stream).is_ok_and(|capture| capture.is_invalidated) {
            return Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        }
        if !stream.is_legacy() || self.0.is_empty() {
            return Ok(());
        }
        self.invalidate_where(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, |_, it| it.is_ordered_with_legacy_of(stream.context))
    }

    /// Fails a query of an event that was last recorded in a capture, or a wait for it by the host.
    pub fn forbid_captured_event<T>(&mut self, capture: CaptureId) -> Outcome<T> {
        self.invalidate_where(CUDA_ERROR_CAPTURED_EVENT, |id, _| id == capture)?;
        Err(CUDA_ERROR_INVALID_VALUE)
    }

    /// Notes that the driver has refused a call in a stream, which has spoilt the stream's capture if it has one.
    pub fn note_refused_call(&mut self, stream: StreamRef) {
        if let Ok(capture) = self.of(stream) {
            capture.is_invalidated = true;
        }
    }
}

/// Begins to capture a stream, into a new graph or into one of the program's.
pub fn begin(
    lock: &mut impl HasCaptures,
    stream: StreamRef,
    mode: CUstreamCaptureMode,
    into: Option<CapturePoint>,
) -> Outcome {
    let id = CaptureId(ids::new_number());
    let has_given_graph = into.is_some();
    let capture = Capture {
        context: stream.context,
        origin: stream.id,
        members: Vec::new(),
        has_blocking_stream: false,
        mode,
        thread: os::this_thread(),
        is_invalidated: false,
        has_given_graph,
        queried: Map::default(),
    };
    lock.captures().0.insert(id, capture);
    let stream = add_member(lock, stream, id)?;
    let request = calls::BeginCapture { into }.into();
    let begun = lock.submit(stream.target(), &request, &[], Validity::certain_if(!has_given_graph));
    if begun.is_err()
        && let Some(capture) = lock.captures().0.remove(&id)
    {
        remove_members(lock, &capture)?;
    }
    begun
}

/// Lets a stream join the capture of an event that the stream is to wait for. Returns the stream as it then is.
pub fn join(lock: &mut impl HasCaptures, stream: StreamRef, id: CaptureId) -> Outcome<StreamRef> {
    let captures = lock.captures();
    require(captures.0.contains_key(&id))?;
    match stream.capture_id() {
        Some(own) if own == id => return Ok(stream),
        Some(own) => captures.invalidate_where(CUDA_ERROR_STREAM_CAPTURE_MERGE, |it, _| it == own || it == id)?,
        None if stream.is_legacy() => {
            captures.invalidate_where(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, |it, _| it == id)?
        }
        None => {}
    }
    add_member(lock, stream, id)
}

/// Puts a stream into a capture, with a recorder that has the stream's priority and attributes.
fn add_member(lock: &mut impl HasCaptures, stream: StreamRef, id: CaptureId) -> Outcome<StreamRef> {
    let recorder = StreamId::new(stream.session().number, ids::new_number());
    let joined = StreamRef { capture: Some(Capturing { id, recorder }), ..stream };
    let record = lock.streams().get(stream.id)?;
    record.capture = joined.capture;
    let request = calls::CreateStream { id: recorder, flags: CU_STREAM_NON_BLOCKING, priority: record.priority };
    let attributes = record.attributes.clone();

    let capture = lock.captures().of(joined)?;
    capture.members.push((stream.id, recorder));
    capture.has_blocking_stream |= stream.kind != StreamKind::NonBlocking;
    lock.queue().send(stream.context.target(), request)?;
    for (which, value) in attributes {
        forward::cuStreamSetAttribute((), which, &value).queue(lock, joined.target())?;
    }
    Ok(joined)
}

/// Takes a capture's streams out of it. The worker has been told to end the capture, or never began it.
fn remove_members(lock: &mut impl HasStreams, capture: &Capture) -> Outcome {
    for (id, _) in &capture.members {
        if let Ok(stream) = lock.streams().get(*id) {
            stream.capture = None;
        }
    }
    for (_, recorder) in &capture.members {
        let mut target = capture.context.target();
        target.route.stream = Some(*recorder);
        lock.queue().send(target, calls::DestroyStream)?;
    }
    Ok(())
}

/// Ends the capture that began in a stream, and returns its graph.
pub fn end(lock: &mut (impl HasCaptures + HasDeviceMemory), origin: StreamRef) -> Outcome<Option<GraphId>> {
    let id = origin.capture_id().ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
    let capture = lock.captures().0.remove(&id).ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
    let holdings = lock.holdings().take(Holder::Capture(id));
    let call = lock.queue().send(origin.target().replying(), calls::EndCapture)?;
    remove_members(lock, &capture)?;
    let reply = lock.reply_to(call)?;
    let graph = inbox::decode_answer::<calls::EndCapture>(&reply.answer).ok().map(|captured| captured.graph);
    let result = if capture.is_invalidated { Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) } else { reply.result };
    match graph {
        Some(graph) if result.is_ok() || capture.has_given_graph => lock.holdings().add_to(graph, holdings),
        Some(graph) => {
            forward::cuGraphDestroy(graph).queue(lock, origin.context.target())?;
            graph_allocator::release(lock, holdings)?;
        }
        None => graph_allocator::release(lock, holdings)?,
    }
    result.map(|()| graph)
}

/// Ends the capture that began in a stream which is about to be destroyed, if there is one, and drops its graph.
pub fn abandon(lock: &mut (impl HasCaptures + HasDeviceMemory), stream: StreamId) {
    let Ok(stream) = lock.streams().get_ref(stream) else { return };
    let Ok(capture) = lock.captures().of(stream) else { return };
    if capture.origin == stream.id {
        capture.is_invalidated = true;
        let _ = end(lock, stream);
    }
}

/// Abandons all captures of a context.
pub fn abandon_all_of(lock: &mut (impl HasCaptures + HasDeviceMemory), context: &Context) {
    let captures = lock.captures().0.values().filter(|capture| capture.context.id == context.id);
    for origin in Vec::from_iter(captures.map(|capture| capture.origin)) {
        abandon(lock, origin);
    }
}
