//! Green contexts, which own a part of a GPU's multiprocessors. Each is kept as the ordinary context that it stands
//! for.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{
    self, ContextId, ContextKind, Declaration, EventId, GreenContextId, Raw, Request, ResourceSetId, StreamId,
};

use crate::api::context::{life, settings};
use crate::api::{event, stream};
use crate::client::root::lock;
use crate::errors::{Outcome, require};
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::ordering::stream_set::ContextRole;
use crate::process::connected::device;
use crate::process::context::Context;
use crate::process::current;
use crate::process::ids::{self, Handle};
use crate::queue::forward;
use crate::queue::send::HasQueue;
use crate::transport::session::Target;

/// A resource does not say whose it is. So it is taken to the current context's server, or else to the first.
fn target_for_resources() -> Outcome<Target> {
    Ok(current::device_or_first()?.session.target())
}

/// Has the worker split multiprocessors into groups, or describe such groups.
pub fn ask_about_resources<R: Declaration + Into<Request>>(request: R) -> Outcome<R::Answer> {
    lock()?.ask(target_for_resources()?, request)
}

/// Handles `cuStreamGetDevResource`.
pub fn resource_of_stream(stream: StreamHandle, out: &mut flat::CUdevResource, kind: CUdevResourceType) -> Outcome {
    let client = &mut lock()?;
    let context = stream_life::resolve(client, stream)?.context;
    if kind != CU_DEV_RESOURCE_TYPE_SM {
        return Err(CUDA_ERROR_INVALID_RESOURCE_TYPE);
    }
    forward::cuCtxGetDevResource(context.id, out, kind).wait(client, context.target())
}

/// Does the work of `cuDevResourceGenerateDesc`.
pub fn describe(resources: Vec<flat::CUdevResource>) -> Outcome<ResourceSetId> {
    let id = ResourceSetId::new(target_for_resources()?.session.number, ids::new_number());
    ask_about_resources(calls::DescribeResources { id, resources: resources.into_iter().map(Raw).collect() })?;
    Ok(id)
}

/// Handles `cuGreenCtxCreate`.
pub fn create(out: &mut Handle<GreenContextId>, resources: ResourceSetId, ordinal: CUdevice, flags: u32) -> Outcome {
    let device = device(ordinal)?;
    let id = GreenContextId::new(device.session.number, ids::new_number());
    life::make(device, ContextRole::Green(id), ContextKind::Green { id, resources, flags })?;
    *out = id.into();
    Ok(())
}

fn context_of(green: GreenContextId) -> Outcome<&'static Context> {
    lock()?.contexts.iter().find(|context| context.green() == Some(green)).ok_or(CUDA_ERROR_INVALID_CONTEXT)
}

/// Handles `cuGreenCtxDestroy`.
pub fn destroy(green: GreenContextId) -> Outcome {
    life::unmake(context_of(green)?)
}

/// Handles `cuCtxFromGreenCtx`.
pub fn as_context(out: &mut Handle<ContextId>, green: GreenContextId) -> Outcome {
    *out = context_of(green)?.id.into();
    Ok(())
}

/// Handles `cuGreenCtxGetId`.
pub fn unique_id(green: Option<GreenContextId>, out: &mut u64) -> Outcome {
    let green = green.or_else(|| current::context().ok()?.green()).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    settings::unique_id(Some(context_of(green)?.id), out)
}

/// Handles `cuGreenCtxStreamCreate`.
pub fn create_stream(out: &mut Handle<StreamId>, green: GreenContextId, flags: u32, priority: i32) -> Outcome {
    require(flags == CU_STREAM_NON_BLOCKING)?;
    stream::create_in(context_of(green)?, out, flags, priority)
}

/// Handles `cuGreenCtxRecordEvent`.
pub fn record_event(green: GreenContextId, id: EventId) -> Outcome {
    event::record_context(Some(context_of(green)?.id), id)
}

/// Handles `cuGreenCtxWaitEvent`.
pub fn wait_event(green: GreenContextId, id: EventId) -> Outcome {
    event::wait_in_context(Some(context_of(green)?.id), id)
}
