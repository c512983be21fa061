//! Stream capture: work given to a capturing stream becomes nodes of a graph, and CUDA's rules on it are enforced.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::collections::HashSet;
use std::thread::ThreadId;

use outboard_abi::cuda::*;

use crate::graph::Dependency;
use crate::state::{Handle, Record, State, Stream};
use crate::work::Work;
use crate::{Result, require};

thread_local! {
    pub static THREAD_MODE: Cell<CUstreamCaptureMode> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) };
}

pub struct Capture {
    pub graph: Handle,
    /// False if the caller supplied the graph.
    pub owns_graph: bool,
    pub origin: Handle,
    pub mode: CUstreamCaptureMode,
    pub thread: ThreadId,
    pub invalidated: bool,
}

/// A point in a capture: the nodes that the next one would follow. Callers are lent both lists.
#[derive(Clone)]
pub struct Frontier {
    pub capture: Handle,
    pub nodes: Vec<Handle>,
    pub edges: Vec<CUgraphEdgeData>,
}

impl Frontier {
    pub fn new(capture: Handle, dependencies: impl IntoIterator<Item = Dependency>) -> Frontier {
        let mut frontier = Frontier { capture, nodes: Vec::new(), edges: Vec::new() };
        frontier.extend(dependencies);
        frontier
    }

    pub fn extend(&mut self, dependencies: impl IntoIterator<Item = Dependency>) {
        for (node, edge) in dependencies {
            if !self.nodes.contains(&node) {
                self.nodes.push(node);
                self.edges.push(edge);
            }
        }
    }

    fn dependencies(&self) -> Vec<Dependency> {
        self.nodes.iter().copied().zip(self.edges.iter().copied()).collect()
    }
}

impl State {
    pub fn is_capturing(&self, stream: Handle) -> Result<bool> {
        Ok(self.streams.get(self.stream(stream)?.0)?.capture.is_some())
    }

    fn invalidate(&mut self, captures: impl IntoIterator<Item = Handle>, code: CUresult) -> Result {
        let spoil = |capture| self.captures.get_mut(capture).map(|capture| capture.invalidated = true).ok();
        require(captures.into_iter().filter_map(spoil).count() == 0, code)
    }

    /// Fails with `code` if any chosen stream is capturing, and invalidates those captures.
    pub fn spoil_captures(&mut self, chosen: impl Fn(&Stream) -> bool, code: CUresult) -> Result {
        let frontiers = self.streams.0.values().filter(|it| chosen(it)).filter_map(|stream| stream.capture.as_ref());
        let captures: Vec<Handle> = frontiers.map(|frontier| frontier.capture).collect();
        self.invalidate(captures, code)
    }

    /// For a call that a capturing stream does not allow.
    pub fn forbid_capture(&mut self, stream: Handle) -> Result {
        let capture = self.streams.get(self.stream(stream)?.0)?.capture.as_ref().map(|frontier| frontier.capture);
        self.invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    }

    /// For a call that is unsafe during a capture, such as a wait, and that only relaxed mode allows.
    pub fn forbid_by_mode(&mut self) -> Result {
        let mode = THREAD_MODE.get();
        let forbids = |capture: &Capture| match (mode, capture.mode) {
            (CU_STREAM_CAPTURE_MODE_RELAXED, _) | (_, CU_STREAM_CAPTURE_MODE_RELAXED) => false,
            (CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_GLOBAL) => true,
            _ => capture.thread == std::thread::current().id(),
        };
        let captures: Vec<Handle> = self.captures.0.iter().filter(|(_, it)| forbids(it)).map(|it| *it.0).collect();
        self.invalidate(captures, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    }

    /// For a call that needs an event to stand for real work.
    pub fn forbid_captured_event(&mut self, event: Handle) -> Result {
        let Record::Captured(Frontier { capture, .. }) = self.events.get(event)?.record else { return Ok(()) };
        self.invalidate([capture], CUDA_ERROR_CAPTURED_EVENT).and(Err(CUDA_ERROR_INVALID_VALUE))
    }

    /// Where a capturing stream has got to, unless its capture has been invalidated.
    pub fn frontier(&mut self, stream: Handle) -> Result<&mut Frontier> {
        let frontier = self.streams.get_mut(stream)?.capture.as_mut().ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        require(!self.captures.get(frontier.capture)?.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)?;
        Ok(frontier)
    }

    pub fn capture(&mut self, stream: Handle, work: Work) -> Result {
        let (context, frontier) = (self.stream(stream)?.1, self.frontier(stream)?.clone());
        let node =
            self.add_node(self.captures.get(frontier.capture)?.graph, &frontier.dependencies(), context, work)?;
        *self.frontier(stream)? = Frontier::new(frontier.capture, [(node, CUgraphEdgeData::default())]);
        Ok(())
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle, external: bool) -> Result {
        require(
            self.events.get(event)?.context.home().handle == self.stream(stream)?.1.home().handle,
            CUDA_ERROR_INVALID_HANDLE,
        )?;
        if self.is_capturing(stream)? && !external {
            self.events.get_mut(event)?.record = Record::Captured(self.frontier(stream)?.clone());
            return Ok(());
        }
        require(!external || self.is_capturing(stream)?, CUDA_ERROR_ILLEGAL_STATE)?;
        self.submit(stream, Work::Record(event))
    }

    /// Waiting for a captured event forks a capture into the stream, or joins a fork again.
    pub fn wait_for_event(&mut self, event: Handle, stream: Handle, external: bool) -> Result {
        let (stream, context) = self.stream(stream)?;
        let own = self.streams.get(stream)?.capture.as_ref().map(|frontier| frontier.capture);
        match (self.events.get(event)?.record.clone(), own) {
            (_, None) if external => Err(CUDA_ERROR_ILLEGAL_STATE),
            _ if external => self.submit(stream, Work::Wait(event)),
            (Record::Captured(theirs), _) if self.captures.get(theirs.capture).is_err() => {
                Err(CUDA_ERROR_INVALID_VALUE)
            }
            (Record::Captured(theirs), None) if stream == context.legacy => {
                self.invalidate([theirs.capture], CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
            }
            (Record::Captured(theirs), None) => self.streams.get_mut(stream).map(|it| it.capture = Some(theirs)),
            (Record::Captured(theirs), Some(own)) if own != theirs.capture => {
                self.invalidate([own, theirs.capture], CUDA_ERROR_STREAM_CAPTURE_MERGE)
            }
            (Record::Captured(theirs), Some(_)) => self.frontier(stream).map(|it| it.extend(theirs.dependencies())),
            (Record::Queued(..), Some(own)) => self.invalidate([own], CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
            (Record::Never, Some(_)) => Ok(()),
            (_, None) => self.submit(stream, Work::Wait(event)),
        }
    }

    pub fn begin_capture(
        &mut self,
        stream: Handle,
        graph: Option<Handle>,
        after: Vec<Dependency>,
        mode: CUstreamCaptureMode,
    ) -> Result {
        let (stream, context) = self.stream(stream)?;
        require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE)?;
        require(stream != context.legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)?;
        require(!self.is_capturing(stream)?, CUDA_ERROR_ILLEGAL_STATE)?;
        graph.map_or(Ok(()), |graph| self.check_dependencies(graph, &after))?;
        let (owns_graph, graph) = (graph.is_none(), graph.unwrap_or_else(|| self.graphs.add(Default::default())));
        let thread = std::thread::current().id();
        let capture =
            self.captures.add(Capture { graph, owns_graph, origin: stream, mode, thread, invalidated: false });
        self.streams.get_mut(stream).map(|stream| stream.capture = Some(Frontier::new(capture, after)))
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let (stream, _) = self.stream(stream)?;
        let Frontier { capture: id, nodes, .. } =
            self.streams.get(stream)?.capture.clone().ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        let capture = self.captures.get(id)?;
        if capture.origin != stream {
            self.invalidate([id], CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)?;
        }
        let capture = self.captures.remove(id)?;
        let streams = self.streams.0.values_mut();
        let ends: Vec<Frontier> = streams.filter_map(|stream| stream.capture.take_if(|it| it.capture == id)).collect();
        let joined = self.ancestors(nodes);
        let is_loose = |node| self.nodes.get(node).is_ok() && !joined.contains(&node);
        let code = if capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture.thread != std::thread::current().id() {
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD
        } else if capture.invalidated {
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        } else if ends.into_iter().flat_map(|end| end.nodes).any(is_loose) {
            CUDA_ERROR_STREAM_CAPTURE_UNJOINED
        } else {
            return Ok(capture.graph);
        };
        if capture.owns_graph {
            self.destroy_graph(capture.graph);
        }
        Err(code)
    }

    /// The nodes, and all that they follow.
    fn ancestors(&self, mut pending: Vec<Handle>) -> HashSet<Handle> {
        let mut found = HashSet::new();
        while let Some(node) = pending.pop() {
            if found.insert(node) {
                pending.extend(self.nodes.get(node).iter().flat_map(|node| &node.after).map(|it| it.0));
            }
        }
        found
    }
}
