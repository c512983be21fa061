//! What can be asked of a context, and set in it.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use outboard_abi::cuda::*;
use outboard_protocol::calls::ContextId;

use crate::api::context::{life, stack};
use crate::api::outputs::set_optional;
use crate::api::wait;
use crate::client::root::lock;
use crate::errors::Outcome;
use crate::memory::reclaim;
use crate::process::current;
use crate::queue::forward;
use crate::queue::stream_ref::Scope;

/// What `cuCtxGetApiVersion` has answered since CUDA 3.2.
const API_VERSION: u32 = 3020;

/// Handles `cuCtxGetDevice`.
pub fn current_device(out: &mut CUdevice) -> Outcome {
    device_of(out, None)
}

/// Handles `cuCtxGetDevice_v2`.
pub fn device_of(out: &mut CUdevice, id: Option<ContextId>) -> Outcome {
    let context = stack::named(id)?;
    if !context.is_primary() {
        context.usable()?;
    }
    *out = context.ordinal();
    Ok(())
}

/// Handles `cuCtxGetFlags`.
pub fn flags(out: &mut u32) -> Outcome {
    let context = current::context()?;
    let implied = if context.is_primary() { CU_CTX_MAP_HOST } else { 0 };
    *out = context.flags.load(Relaxed) | implied;
    Ok(())
}

/// Handles `cuCtxSetFlags`.
pub fn set_flags(flags: u32) -> Outcome {
    let context = current::context()?;
    life::check_flags(flags)?;
    context.flags.store(flags, Relaxed);
    Ok(())
}

/// Handles `cuCtxGetId`.
pub fn unique_id(id: Option<ContextId>, out: &mut u64) -> Outcome {
    *out = stack::named(id)?.usable()?.unique_id.load(Acquire);
    Ok(())
}

/// Handles `cuCtxGetApiVersion`.
pub fn api_version(id: Option<ContextId>, out: &mut u32) -> Outcome {
    stack::named(id)?.usable().or(Err(CUDA_ERROR_INVALID_CONTEXT))?;
    *out = API_VERSION;
    Ok(())
}

/// Handles `cuCtxGetStreamPriorityRange`.
pub fn priority_range(least: Option<&mut i32>, greatest: Option<&mut i32>) -> Outcome {
    let client = &mut lock()?;
    let info = &client.contexts.get(current::context()?.id)?.info;
    set_optional(least, info.least_priority);
    set_optional(greatest, info.greatest_priority);
    Ok(())
}

/// Handles `cuCtxGetLimit`. All limits came with the context, so this costs no message.
pub fn limit(out: &mut usize, which: CUlimit) -> Outcome {
    let client = &mut lock()?;
    let limits = &client.contexts.get(current::context()?.id)?.info.limits;
    let known = *limits.get(which as usize).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    *out = known? as usize;
    Ok(())
}

/// Handles `cuCtxSetLimit`.
pub fn set_limit(which: CUlimit, value: usize) -> Outcome {
    let context = current::context()?;
    let client = &mut lock()?;
    if which != CU_LIMIT_MAX_L2_FETCH_GRANULARITY {
        // The driver would wait for the GPU inside this call, and the worker must not.
        wait::until_finished(client, Scope::Context(context))?;
        reclaim::leave_room_for_driver(client, context.device)?;
    }
    forward::cuCtxSetLimit(which, value).wait(client, context.target())?;
    let mut granted = 0;
    forward::cuCtxGetLimit(&mut granted, which).wait(client, context.target())?;
    if let Some(known) = client.contexts.get(context.id)?.info.limits.get_mut(which as usize) {
        *known = Ok(granted as u64);
    }
    Ok(())
}

/// Handles `cuCtxEnablePeerAccess`.
pub fn enable_peer(peer: ContextId, flags: u32) -> Outcome {
    let context = current::context()?;
    let peer = stack::named(Some(peer))?;
    if peer.session.number != context.session.number {
        return Err(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    }
    let client = &mut lock()?;
    forward::cuCtxEnablePeerAccess(peer.id, flags).wait(client, context.target())?;
    client.queue.work.note_peer_access(context.id, peer.device.peer_bit());
    Ok(())
}

/// Handles `cuCtxDisablePeerAccess`.
pub fn disable_peer(peer: ContextId) -> Outcome {
    let context = current::context()?;
    if stack::named(Some(peer))?.session.number != context.session.number {
        return Err(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    }
    forward::cuCtxDisablePeerAccess(peer).wait(&mut lock()?, context.target())
}
