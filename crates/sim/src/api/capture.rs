//! The calls of stream capture. Its rules are in [`crate::capture`].

use super::graph::dependencies;
use super::*;
use crate::capture::{Frontier, THREAD_MODE};
use crate::state::Stream;

pub unsafe fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode) -> Result {
    let new = get(mode)?;
    valid(new <= CU_STREAM_CAPTURE_MODE_RELAXED).and_then(|()| put(mode, THREAD_MODE.replace(new)))
}

pub unsafe fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode) -> Result {
    enter()?.begin_capture(stream.addr(), None, Vec::new(), mode)
}

pub unsafe fn cuStreamBeginCaptureToGraph(
    stream: CUstream,
    graph: CUgraph,
    nodes: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
    mode: CUstreamCaptureMode,
) -> Result {
    enter()?.begin_capture(stream.addr(), Some(graph.addr()), dependencies(nodes, edges, count)?, mode)
}

pub unsafe fn cuStreamEndCapture(stream: CUstream, out: *mut CUgraph) -> Result {
    let graph = enter()?.end_capture(stream.addr());
    offer(out, graph.unwrap_or(0) as CUgraph);
    graph.map(drop)
}

pub unsafe fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus) -> Result {
    cuStreamGetCaptureInfo_v3(stream, status, null_mut(), null_mut(), null_mut(), null_mut(), null_mut())
}

pub unsafe fn cuStreamGetCaptureInfo_v3(
    stream: CUstream,
    status: *mut CUstreamCaptureStatus,
    id: *mut u64,
    graph: *mut CUgraph,
    nodes: *mut *const CUgraphNode,
    edges: *mut *const CUgraphEdgeData,
    count: *mut usize,
) -> Result {
    let state = enter()?;
    let (stream, context) = state.stream(stream.addr())?;
    let is_in_the_way =
        |other: &Stream| stream == context.legacy && other.blocks_with(&context) && other.capture.is_some();
    require(!state.streams.0.values().any(is_in_the_way), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)?;
    let Some(frontier) = &state.streams.get(stream)?.capture else { return put(status, CU_STREAM_CAPTURE_STATUS_NONE) };
    let capture = state.captures.get(frontier.capture)?;
    offer(id, frontier.capture as u64);
    if capture.invalidated {
        return put(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    }
    offer(graph, capture.graph as CUgraph);
    offer(nodes, frontier.nodes.as_ptr().cast());
    offer(edges, frontier.edges.as_ptr());
    offer(count, frontier.nodes.len());
    put(status, CU_STREAM_CAPTURE_STATUS_ACTIVE)
}

pub unsafe fn cuStreamUpdateCaptureDependencies_v2(
    stream: CUstream,
    nodes: *mut CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
    flags: c_uint,
) -> Result {
    let (mut state, after) = (enter()?, dependencies(nodes, edges, count)?);
    let (stream, _) = state.stream(stream.addr())?;
    let capture = state.frontier(stream)?.capture;
    let graph = state.captures.get(capture)?.graph;
    state.check_dependencies(graph, &after)?;
    match flags {
        CU_STREAM_ADD_CAPTURE_DEPENDENCIES => state.frontier(stream).map(|it| it.extend(after)),
        CU_STREAM_SET_CAPTURE_DEPENDENCIES => state.frontier(stream).map(|it| *it = Frontier::new(capture, after)),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}
