//! Capturing a stream's work into a graph.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    BeginCapture, CapturePoint, CapturedGraph, ContextId, EndCapture, GraphId, UpdateCapture,
};

use super::edges::{identify_edges, resolve_edges};
use crate::driver::{CudaResult, Driver, HandleTable, StreamHandle};
use crate::objects::{Handles, Objects};
use crate::ops::answer::Answer;

/// Starts a capture, into a new graph or at a point of an existing one.
pub fn begin(driver: &Driver, handles: &Handles, stream: StreamHandle, request: &BeginCapture) -> CudaResult {
    let Some(point) = &request.into else { return driver.begin_capture(stream) };
    driver.begin_capture_into(stream, handles.get(point.graph)?, resolve_edges(handles, &point.dependencies)?)
}

/// Ends a capture. If a captured call has failed, this fails too, but still answers with the graph.
pub fn end(
    driver: &Driver,
    objects: &mut Objects,
    context: ContextId,
    stream: StreamHandle,
    answer: &mut Answer,
) -> CudaResult {
    let failure = objects.contexts.take_capture_failure(context)?;
    let graph = objects.handles.identify(driver.end_capture(stream)?, None).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    answer.set(&EndCapture, CapturedGraph { graph });
    match failure {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// Returns the graph that a stream is being captured into, and the nodes on which its next node will depend.
pub fn point(driver: &Driver, handles: &mut Handles, stream: StreamHandle) -> CudaResult<CapturePoint> {
    let (graph, edges) = driver.capture_point(stream)?;
    let graph: GraphId = handles.identify(graph, None).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    Ok(CapturePoint { graph, dependencies: identify_edges(handles, &edges, Some(graph.into())) })
}

/// Changes the nodes on which a stream's next node will depend.
pub fn update(driver: &Driver, handles: &Handles, stream: StreamHandle, request: &UpdateCapture) -> CudaResult {
    driver.update_capture(stream, resolve_edges(handles, &request.dependencies)?, request.flags)
}
