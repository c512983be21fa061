//! Stream capture: work given to a capturing stream becomes nodes of a graph.
//!
//! The `forbid_*` methods enforce CUDA's rules on capture. A call that breaks a rule fails, and also invalidates the
//! captures that it conflicts with.

use std::cell::Cell;
use std::collections::HashSet;
use std::thread::ThreadId;

use outboard_abi::cuda::*;

use crate::graph::{Dependency, Graph};
use crate::handle::{CaptureId, EventId, GraphId, NodeId, StreamId};
use crate::objects::{Record, Stream};
use crate::state::State;
use crate::work::Work;
use crate::{Result, require};

thread_local! {
    /// The thread's capture mode, as `cuThreadExchangeStreamCaptureMode` sets it.
    pub static THREAD_MODE: Cell<CUstreamCaptureMode> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) };
}

/// A capture that has begun and not ended. Several streams may take part in it.
pub struct Capture {
    /// The graph that the work is added to.
    pub graph: GraphId,
    /// Whether the capture made the graph, and so destroys it on failure. Otherwise the caller supplied the graph.
    owns_graph: bool,
    /// The stream that began the capture, and must end it.
    pub origin: StreamId,
    mode: CUstreamCaptureMode,
    thread: ThreadId,
    /// Whether a call has broken a rule, so that the capture can only end in failure.
    pub is_invalidated: bool,
}

/// How a record of an event, or a wait for one, is captured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventUse {
    /// The use only forks or joins the capture's streams. Outside a capture, every use is of this kind.
    Ordinary,
    /// The use becomes a node, which uses the real event when the graph runs.
    External,
}

/// A stream's or an event's position in a capture: the nodes that the next captured work will depend on.
///
/// The nodes and their edges are separate lists, because `cuStreamGetCaptureInfo` lends each to the caller.
#[derive(Clone)]
pub struct CapturePosition {
    /// The capture that the position is in.
    pub capture: CaptureId,
    /// The nodes to depend on.
    pub nodes: Vec<NodeId>,
    /// The data of the edge from each of those nodes.
    pub edges: Vec<CUgraphEdgeData>,
}

impl CapturePosition {
    /// Makes the position that follows some nodes.
    pub fn new(capture: CaptureId, dependencies: impl IntoIterator<Item = Dependency>) -> CapturePosition {
        let mut position = CapturePosition { capture, nodes: Vec::new(), edges: Vec::new() };
        position.extend(dependencies);
        position
    }

    /// Adds the dependencies that the position does not have yet.
    pub fn extend(&mut self, dependencies: impl IntoIterator<Item = Dependency>) {
        for Dependency { node, edge } in dependencies {
            if !self.nodes.contains(&node) {
                self.nodes.push(node);
                self.edges.push(edge);
            }
        }
    }

    fn dependencies(&self) -> Vec<Dependency> {
        self.nodes.iter().zip(&self.edges).map(|(&node, &edge)| Dependency { node, edge }).collect()
    }
}

impl Stream {
    fn capture_id(&self) -> Option<CaptureId> {
        self.capture.as_ref().map(|position| position.capture)
    }
}

impl State {
    /// Returns whether a stream takes part in a capture.
    pub fn is_capturing(&self, stream: StreamId) -> Result<bool> {
        Ok(self.stream(stream)?.capture.is_some())
    }

    /// Invalidates captures, and fails with `code` if any of them exists.
    fn invalidate(&mut self, captures: impl IntoIterator<Item = CaptureId>, code: CUresult) -> Result {
        let mut result = Ok(());
        for id in captures {
            if let Ok(capture) = self.captures.get_mut(id) {
                capture.is_invalidated = true;
                result = Err(code);
            }
        }
        result
    }

    /// Fails with `code` if any stream that `is_chosen` picks is capturing.
    pub fn forbid_captures_in(&mut self, is_chosen: impl Fn(&Stream) -> bool, code: CUresult) -> Result {
        let chosen = self.streams.values().filter(|stream| is_chosen(stream));
        let captures: Vec<CaptureId> = chosen.filter_map(Stream::capture_id).collect();
        self.invalidate(captures, code)
    }

    /// Fails if a stream is capturing. This is for calls that cannot be captured.
    pub fn forbid_capture(&mut self, stream: StreamId) -> Result {
        let capture = self.stream(stream)?.capture_id();
        self.invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    }

    /// Fails if any capture's mode forbids this thread a call that CUDA deems unsafe, such as a wait or an allocation.
    pub fn forbid_by_capture_mode(&mut self) -> Result {
        let thread_mode = THREAD_MODE.get();
        let forbids = |capture: &Capture| match (thread_mode, capture.mode) {
            (CU_STREAM_CAPTURE_MODE_RELAXED, _) | (_, CU_STREAM_CAPTURE_MODE_RELAXED) => false,
            (CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_GLOBAL) => true,
            _ => capture.thread == std::thread::current().id(),
        };
        let forbidding = self.captures.iter().filter(|(_, capture)| forbids(capture));
        let captures: Vec<CaptureId> = forbidding.map(|(id, _)| id).collect();
        self.invalidate(captures, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    }

    /// Fails if an event was last recorded in a capture. This is for calls that need the event to stand for real work.
    pub fn forbid_captured_event(&mut self, event: EventId) -> Result {
        let Record::Captured(CapturePosition { capture, .. }) = self.events.get(event)?.record else { return Ok(()) };
        self.invalidate([capture], CUDA_ERROR_CAPTURED_EVENT)?;
        // The capture has ended.
        Err(CUDA_ERROR_INVALID_VALUE)
    }

    /// Returns a capturing stream's position, unless its capture has been invalidated.
    pub fn capture_position(&mut self, stream: StreamId) -> Result<&mut CapturePosition> {
        let position = self.streams.get_mut(stream)?.capture.as_mut().ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        require(!self.captures.get(position.capture)?.is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)?;
        Ok(position)
    }

    /// Adds work to the graph that a stream is capturing, and moves the stream's position past the new node.
    pub fn capture_work(&mut self, stream: StreamId, work: Work) -> Result {
        let (_, context) = self.resolve_stream(stream)?;
        let position = self.capture_position(stream)?.clone();
        let graph = self.captures.get(position.capture)?.graph;
        let node = self.add_node(graph, &position.dependencies(), Some(context), work)?;
        *self.capture_position(stream)? = CapturePosition::new(position.capture, [Dependency::on(node)]);
        Ok(())
    }

    /// Records an event in a stream, which may be capturing.
    pub fn record_event(&mut self, event: EventId, stream: StreamId, usage: EventUse) -> Result {
        let event_owner = self.events.get(event)?.context.resource_owner().id;
        let stream_owner = self.stream(stream)?.context.resource_owner().id;
        require(event_owner == stream_owner, CUDA_ERROR_INVALID_HANDLE)?;
        match (usage, self.is_capturing(stream)?) {
            (EventUse::Ordinary, true) => {
                self.events.get_mut(event)?.record = Record::Captured(self.capture_position(stream)?.clone());
                Ok(())
            }
            (EventUse::External, false) => Err(CUDA_ERROR_ILLEGAL_STATE),
            _ => self.submit(stream, Work::RecordEvent(event)),
        }
    }

    /// Makes a stream, which may be capturing, wait for an event.
    pub fn wait_for_event(&mut self, event: EventId, stream: StreamId, usage: EventUse) -> Result {
        let (stream, _) = self.resolve_stream(stream)?;
        let own_capture = self.streams.get(stream)?.capture_id();
        match (usage, self.events.get(event)?.record.clone(), own_capture) {
            (EventUse::External, _, None) => Err(CUDA_ERROR_ILLEGAL_STATE),
            (EventUse::External, _, Some(_)) => self.submit(stream, Work::WaitEvent(event)),
            (_, Record::Captured(position), _) => self.wait_for_position(stream, position),
            (_, Record::Queued(..), Some(own)) => self.invalidate([own], CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
            (_, Record::Never, Some(_)) => Ok(()),
            (_, _, None) => self.submit(stream, Work::WaitEvent(event)),
        }
    }

    /// Waits for a captured event. That forks the capture into a stream that is not capturing, or joins two branches.
    fn wait_for_position(&mut self, id: StreamId, position: CapturePosition) -> Result {
        require(self.captures.contains(position.capture), CUDA_ERROR_INVALID_VALUE)?;
        let stream = self.streams.get_mut(id)?;
        match stream.capture_id() {
            None if id == stream.context.legacy_stream => {
                self.invalidate([position.capture], CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)?
            }
            None => stream.capture = Some(position),
            Some(own) if own == position.capture => self.capture_position(id)?.extend(position.dependencies()),
            Some(own) => self.invalidate([own, position.capture], CUDA_ERROR_STREAM_CAPTURE_MERGE)?,
        }
        Ok(())
    }

    /// Begins a capture into a new graph, or into the caller's graph after some of its nodes.
    pub fn begin_capture(
        &mut self,
        stream: StreamId,
        callers_graph: Option<GraphId>,
        after: Vec<Dependency>,
        mode: CUstreamCaptureMode,
    ) -> Result {
        let (stream, context) = self.resolve_stream(stream)?;
        require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE)?;
        require(stream != context.legacy_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)?;
        require(!self.is_capturing(stream)?, CUDA_ERROR_ILLEGAL_STATE)?;
        let graph = match callers_graph {
            Some(graph) => {
                self.check_dependencies(graph, &after)?;
                graph
            }
            None => self.graphs.add(Graph::default()),
        };
        let capture = self.captures.add(Capture {
            graph,
            owns_graph: callers_graph.is_none(),
            origin: stream,
            mode,
            thread: std::thread::current().id(),
            is_invalidated: false,
        });
        self.streams.get_mut(stream)?.capture = Some(CapturePosition::new(capture, after));
        Ok(())
    }

    /// Ends the capture that a stream began, in all streams that take part, and returns its graph.
    pub fn end_capture(&mut self, stream: StreamId) -> Result<GraphId> {
        let (stream, _) = self.resolve_stream(stream)?;
        let end = self.streams.get(stream)?.capture.clone().ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        if self.captures.get(end.capture)?.origin != stream {
            self.invalidate([end.capture], CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)?;
        }
        let capture = self.captures.remove(end.capture)?;
        let mut last_nodes = Vec::new();
        for stream in self.streams.values_mut() {
            if let Some(position) = stream.capture.take_if(|position| position.capture == end.capture) {
                last_nodes.extend(position.nodes);
            }
        }
        let joined = self.with_ancestors(end.nodes);
        let is_unjoined = |node| self.nodes.contains(node) && !joined.contains(&node);
        let code = if capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture.thread != std::thread::current().id() {
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD
        } else if capture.is_invalidated {
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        } else if last_nodes.into_iter().any(is_unjoined) {
            CUDA_ERROR_STREAM_CAPTURE_UNJOINED
        } else {
            return Ok(capture.graph);
        };
        if capture.owns_graph {
            self.destroy_graph(capture.graph);
        }
        Err(code)
    }

    /// Returns some nodes, and all nodes that they depend on directly or not.
    fn with_ancestors(&self, mut pending: Vec<NodeId>) -> HashSet<NodeId> {
        let mut found = HashSet::new();
        while let Some(id) = pending.pop() {
            let is_new = found.insert(id);
            if is_new && let Ok(node) = self.nodes.get(id) {
                pending.extend(node.after.iter().map(|dependency| dependency.node));
            }
        }
        found
    }
}
