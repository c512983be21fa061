//! The calls of stream capture. Its rules are in [`crate::capture`].
#![allow(unsafe_code)]

use super::graph::read_dependencies;
use super::*;
use crate::capture::{CapturePosition, THREAD_MODE};
use crate::objects::Stream;

/// Sets the thread's capture mode, and returns the old one.
pub fn cuThreadExchangeStreamCaptureMode(mode: InOut<CUstreamCaptureMode>) -> Result {
    let new_mode = mode.read()?;
    valid(new_mode <= CU_STREAM_CAPTURE_MODE_RELAXED)?;
    mode.write(THREAD_MODE.replace(new_mode))
}

/// Begins a capture into a new graph.
pub fn cuStreamBeginCapture_v2(stream: StreamId, mode: CUstreamCaptureMode) -> Result {
    lock_state()?.begin_capture(stream, None, Vec::new(), mode)
}

/// Begins a capture into the caller's graph, after some of its nodes.
///
/// # Safety
/// `nodes` and `edges` must each be null or have `count` elements.
pub unsafe fn cuStreamBeginCaptureToGraph(
    stream: StreamId,
    graph: GraphId,
    nodes: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
    mode: CUstreamCaptureMode,
) -> Result {
    let mut state = lock_state()?;
    // SAFETY: the caller vouches for the arrays.
    let after = unsafe { read_dependencies(nodes, edges, count) }?;
    state.begin_capture(stream, Some(graph), after, mode)
}

/// Ends a capture and returns its graph, or null if the capture failed.
pub fn cuStreamEndCapture(stream: StreamId, out: Out<CUgraph>) -> Result {
    let graph = lock_state()?.end_capture(stream);
    out.write_optional(graph.unwrap_or(GraphId::NULL));
    graph.map(drop)
}

/// Returns whether a stream is capturing.
pub fn cuStreamIsCapturing(stream: StreamId, status: Out<CUstreamCaptureStatus>) -> Result {
    cuStreamGetCaptureInfo_v3(stream, status, Out::null(), Out::null(), Out::null(), Out::null(), Out::null())
}

/// Describes a stream's capture. The lists of nodes and edges are lent until the stream's position changes.
pub fn cuStreamGetCaptureInfo_v3(
    stream: StreamId,
    status: Out<CUstreamCaptureStatus>,
    id: Out<u64>,
    graph: Out<CUgraph>,
    nodes: Out<*const CUgraphNode>,
    edges: Out<*const CUgraphEdgeData>,
    count: Out<usize>,
) -> Result {
    let state = lock_state()?;
    let (stream, context) = state.resolve_stream(stream)?;
    if stream == context.legacy_stream {
        let is_blocking_capture = |other: &Stream| other.is_blocking_in(&context) && other.capture.is_some();
        require(!state.streams.values().any(is_blocking_capture), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)?;
    }
    let Some(position) = &state.streams.get(stream)?.capture else {
        return status.write(CU_STREAM_CAPTURE_STATUS_NONE);
    };
    let capture = state.captures.get(position.capture)?;
    id.write_optional(position.capture);
    if capture.is_invalidated {
        return status.write(CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    }
    graph.write_optional(capture.graph);
    nodes.write_optional(position.nodes.as_ptr().cast::<CUgraphNode>());
    edges.write_optional(position.edges.as_ptr());
    count.write_optional(position.nodes.len());
    status.write(CU_STREAM_CAPTURE_STATUS_ACTIVE)
}

/// Adds to the nodes that a stream's next captured work depends on, or replaces them.
///
/// # Safety
/// `nodes` and `edges` must each be null or have `count` elements.
pub unsafe fn cuStreamUpdateCaptureDependencies_v2(
    stream: StreamId,
    nodes: *mut CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
    flags: c_uint,
) -> Result {
    let mut state = lock_state()?;
    // SAFETY: the caller vouches for the arrays.
    let after = unsafe { read_dependencies(nodes, edges, count) }?;
    let (stream, _) = state.resolve_stream(stream)?;
    let capture = state.capture_position(stream)?.capture;
    let graph = state.captures.get(capture)?.graph;
    state.check_dependencies(graph, &after)?;
    let position = state.capture_position(stream)?;
    match flags {
        CU_STREAM_ADD_CAPTURE_DEPENDENCIES => position.extend(after),
        CU_STREAM_SET_CAPTURE_DEPENDENCIES => *position = CapturePosition::new(capture, after),
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    }
    Ok(())
}
