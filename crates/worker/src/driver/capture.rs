//! Capturing a stream's work into a graph.
//!
//! Every capture is in relaxed mode. The client enforces CUDA's rules on capture, and the worker's own polling and
//! allocating must break none.

use std::ptr::{null, null_mut};

use outboard_abi::cuda::*;

use super::graph::{EdgeList, copied_list};
use super::handle::{GraphHandle, Handle, StreamHandle};
use super::result::{CudaResult, output, status};
use super::table::Driver;

const RELAXED: CUstreamCaptureMode = CU_STREAM_CAPTURE_MODE_RELAXED;

/// An executable graph that the worker has made for itself, and that no program knows of.
pub struct OwnGraph(Handle<CUgraphExec_st>);

impl Driver {
    /// Lets this thread make any call while a capture is under way.
    pub(crate) fn relax_capture_rules(&self) -> CudaResult {
        let mut mode = RELAXED;
        // SAFETY: the only pointer is to a local.
        status(unsafe { (self.cuThreadExchangeStreamCaptureMode)(&mut mode) })
    }

    /// Starts to capture a stream into a new graph.
    pub(crate) fn begin_capture(&self, stream: StreamHandle) -> CudaResult {
        // SAFETY: the handle is the driver's own.
        status(unsafe { (self.cuStreamBeginCapture_v2)(stream.0, RELAXED) })
    }

    /// Starts to capture a stream into an existing graph, after some of its nodes.
    pub(crate) fn begin_capture_into(
        &self,
        stream: StreamHandle,
        graph: GraphHandle,
        mut after: EdgeList,
    ) -> CudaResult {
        let nodes = after.raw_nodes();
        let count = after.nodes().len();
        // SAFETY: the handles are the driver's own, and each list is null or holds `count` items.
        status(unsafe {
            (self.cuStreamBeginCaptureToGraph)(stream.0, graph.0, nodes, after.raw_data(), count, RELAXED)
        })
    }

    /// Ends a stream's capture, and returns the graph.
    pub(crate) fn end_capture(&self, stream: StreamHandle) -> CudaResult<GraphHandle> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        output(|graph| unsafe { (self.cuStreamEndCapture)(stream.0, graph) }).map(Handle)
    }

    /// Returns the graph that a stream is being captured into, and the nodes on which its next node will depend.
    pub(crate) fn capture_point(&self, stream: StreamHandle) -> CudaResult<(GraphHandle, EdgeList)> {
        let mut state = 0;
        let mut capture_number = 0;
        let mut graph = null_mut();
        let mut nodes = null();
        let mut data = null();
        let mut count = 0;
        // SAFETY: the handle is the driver's own, and the other pointers are to locals.
        let code = unsafe {
            (self.cuStreamGetCaptureInfo_v3)(
                stream.0,
                &mut state,
                &mut capture_number,
                &mut graph,
                &mut nodes,
                &mut data,
                &mut count,
            )
        };
        status(code)?;
        if state != CU_STREAM_CAPTURE_STATUS_ACTIVE {
            return Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        }
        // SAFETY: the list is null, or holds `count` nodes until the next call on the stream.
        let nodes = unsafe { copied_list(nodes, count) };
        // SAFETY: the same holds for the data of the edges.
        let data = unsafe { copied_list(data, nodes.len()) };
        Ok((Handle(graph), EdgeList::new(nodes.into_iter().map(Handle).collect(), data)?))
    }

    /// Changes the nodes on which the next node of a stream's capture will depend.
    pub(crate) fn update_capture(&self, stream: StreamHandle, mut after: EdgeList, flags: u32) -> CudaResult {
        let nodes = after.raw_nodes();
        let count = after.nodes().len();
        // SAFETY: the handles are the driver's own, and each list is null or holds `count` items.
        status(unsafe { (self.cuStreamUpdateCaptureDependencies_v2)(stream.0, nodes, after.raw_data(), count, flags) })
    }

    /// Has the driver check a call without running it.
    ///
    /// `call` gets a new stream of the current context, which is being captured into a graph that is then thrown away.
    pub(crate) fn dry_run(&self, call: impl FnOnce(StreamHandle) -> CudaResult) -> CudaResult {
        self.capture_privately(call, |_| Ok(()))
    }

    /// Makes a graph of what `calls` put into a new stream of the current context.
    pub(crate) fn capture_own_graph(&self, calls: impl FnOnce(StreamHandle) -> CudaResult) -> CudaResult<OwnGraph> {
        self.capture_privately(calls, |graph| self.instantiate(graph?, 0).exec.map(OwnGraph))
    }

    /// Captures `calls` in a new stream. If they succeed, `use_graph` gets the graph, which is then destroyed.
    fn capture_privately<T>(
        &self,
        calls: impl FnOnce(StreamHandle) -> CudaResult,
        use_graph: impl FnOnce(CudaResult<GraphHandle>) -> CudaResult<T>,
    ) -> CudaResult<T> {
        let stream = self.create_private_stream()?;
        let verdict = self.begin_capture(stream).and_then(|()| calls(stream));
        // A refused launch invalidates the capture, which then gives no graph.
        let graph = self.end_capture(stream);
        let outcome = verdict.and_then(|()| use_graph(graph));
        if let Ok(graph) = graph {
            // SAFETY: the driver has just given out the handle, and nothing else knows it.
            status(unsafe { (self.cuGraphDestroy)(graph.0) })?;
        }
        self.destroy_stream(stream)?;
        outcome
    }

    /// Puts one of the worker's own graphs into a stream.
    pub(crate) fn launch_own_graph(&self, graph: &OwnGraph, stream: StreamHandle) -> CudaResult {
        // SAFETY: the handles are the driver's own.
        status(unsafe { (self.cuGraphLaunch)(graph.0.0, stream.0) })
    }

    /// Destroys one of the worker's own graphs. Its launches still run to their end.
    pub(crate) fn destroy_own_graph(&self, graph: OwnGraph) {
        // SAFETY: the handle is the driver's own, and this was its only copy.
        let _ = unsafe { (self.cuGraphExecDestroy)(graph.0.0) };
    }
}
