//! The calls on stream capture.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, CapturePoint, Edges, GraphId, NodeId};

use crate::api::outputs::set_optional;
use crate::client::root::lock;
use crate::errors::{Outcome, require};
use crate::memory::graph_holdings::Holder;
use crate::objects::streams::StreamHandle;
use crate::objects::{captures, stream_life};
use crate::process::ids::Handle;
use crate::queue::send::HasQueue;

/// Handles `cuThreadExchangeStreamCaptureMode`.
pub fn exchange_mode(mode: &mut CUstreamCaptureMode) -> Outcome {
    require(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED)?;
    *mode = captures::exchange_thread_mode(*mode);
    Ok(())
}

/// Does the work of every call that begins a capture. `into` is a place in a graph of the program's.
pub fn start(stream: StreamHandle, mode: CUstreamCaptureMode, into: Option<CapturePoint>) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, stream)?;
    require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED)?;
    stream.context.check()?;
    if stream.is_legacy() {
        return Err(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    if stream.is_captured() {
        return Err(CUDA_ERROR_ILLEGAL_STATE);
    }
    captures::begin(client, stream, mode, into)
}

/// Handles `cuStreamBeginCapture`.
pub fn begin_v1(stream: StreamHandle) -> Outcome {
    start(stream, CU_STREAM_CAPTURE_MODE_RELAXED, None)
}

/// Handles `cuStreamBeginCapture_v2`.
pub fn begin(stream: StreamHandle, mode: CUstreamCaptureMode) -> Outcome {
    start(stream, mode, None)
}

/// Handles `cuStreamEndCapture`.
pub fn end(stream: StreamHandle, out: Option<&mut Handle<GraphId>>) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, stream)?;
    let capture = client.captures.of(stream)?;
    if capture.origin != stream.id {
        capture.is_invalidated = true;
        return Err(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    }
    let is_wrong_thread = !capture.may_be_ended_here();
    capture.is_invalidated |= is_wrong_thread;
    let ended = captures::end(client, stream);
    set_optional(out, ended.unwrap_or(None).into());
    if is_wrong_thread { Err(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD) } else { ended.map(drop) }
}

/// Handles `cuStreamIsCapturing`.
pub fn is_capturing(stream: StreamHandle, status: &mut CUstreamCaptureStatus) -> Outcome {
    info_v1(stream, status, None)
}

/// Handles `cuStreamGetCaptureInfo`.
pub fn info_v1(stream: StreamHandle, status: &mut CUstreamCaptureStatus, number: Option<&mut u64>) -> Outcome {
    info(stream, status, number, None, None, None, None)
}

/// Handles `cuStreamGetCaptureInfo_v2`.
pub fn info_v2(
    stream: StreamHandle,
    status: &mut CUstreamCaptureStatus,
    number: Option<&mut u64>,
    graph: Option<&mut Handle<GraphId>>,
    nodes: Option<&mut u64>,
    count: Option<&mut usize>,
) -> Outcome {
    info(stream, status, number, graph, nodes, None, count)
}

/// Handles `cuStreamGetCaptureInfo_v3`. Only the graph and the dependencies cost a round trip.
///
/// `nodes` and `edge_data` get the addresses of lists that the capture keeps.
pub fn info(
    stream: StreamHandle,
    status: &mut CUstreamCaptureStatus,
    number: Option<&mut u64>,
    graph: Option<&mut Handle<GraphId>>,
    nodes: Option<&mut u64>,
    edge_data: Option<&mut u64>,
    count: Option<&mut usize>,
) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, stream)?;
    if client.captures.is_implicitly_captured(stream) {
        return Err(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    *status = match client.captures.of(stream) {
        Err(_) => CU_STREAM_CAPTURE_STATUS_NONE,
        Ok(capture) if capture.is_invalidated => CU_STREAM_CAPTURE_STATUS_INVALIDATED,
        Ok(_) => CU_STREAM_CAPTURE_STATUS_ACTIVE,
    };
    let Some(id) = stream.capture_id().filter(|_| *status == CU_STREAM_CAPTURE_STATUS_ACTIVE) else { return Ok(()) };
    set_optional(number, id.0);
    if graph.is_none() && nodes.is_none() && count.is_none() {
        return Ok(());
    }

    let point = client.ask(stream.target(), calls::GetCapturePoint)?;
    let edges = point.dependencies;
    if nodes.is_some() && edge_data.is_none() && !edges.data.is_empty() {
        return Err(CUDA_ERROR_LOSSY_QUERY);
    }
    let (kept_nodes, kept_data) = client.captures.of(stream)?.queried.entry(stream.id).or_default();
    // The program may still hold the addresses from its last query, if nothing has changed since.
    if *kept_nodes != edges.nodes || !edges.data.is_empty() {
        *kept_data = edges.data.iter().map(|data| data.0).collect();
        kept_data.resize(edges.nodes.len(), Default::default());
        *kept_nodes = edges.nodes;
    }
    let is_empty = kept_nodes.is_empty();
    set_optional(graph, point.graph.into());
    set_optional(nodes, if is_empty { 0 } else { kept_nodes.as_ptr() as u64 });
    set_optional(edge_data, if is_empty { 0 } else { kept_data.as_ptr() as u64 });
    set_optional(count, kept_nodes.len());
    Ok(())
}

/// Does the work of `cuStreamUpdateCaptureDependencies`.
pub fn update_dependencies(stream: StreamHandle, dependencies: Edges, flags: u32) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, stream)?;
    let id = stream.capture_id().ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
    if flags & CU_STREAM_SET_CAPTURE_DEPENDENCIES != 0 {
        client.holdings.entry(Holder::Capture(id)).forget_order_in(stream.id);
    }
    client.ask(stream.target(), calls::UpdateCapture { dependencies, flags })
}

/// Returns the node of the launch that a stream has just captured.
pub fn last_node(stream: StreamHandle) -> Outcome<NodeId> {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, stream)?;
    let point = client.ask(stream.target(), calls::GetCapturePoint)?;
    point.dependencies.nodes.last().copied().ok_or(CUDA_ERROR_INVALID_VALUE)
}
