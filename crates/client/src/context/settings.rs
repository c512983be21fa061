//! What can be asked of a context, and set in it.

use std::sync::atomic::Ordering::*;

use super::{life, named};
use crate::order::Scope;
use crate::prelude::*;

/// What `cuCtxGetApiVersion` has answered since CUDA 3.2.
const API_VERSION: u32 = 3020;

pub fn device(out: &mut CUdevice) -> Outcome {
    device_of(out, Id::NONE)
}

pub fn device_of(out: &mut CUdevice, handle: Id) -> Outcome {
    let context = named(handle)?;
    *out = if context.is_primary { context.ordinal } else { context.usable()?.ordinal };
    Ok(())
}

pub fn flags(out: &mut u32) -> Outcome {
    let context = current()?;
    *out = context.flags.load(Relaxed) | if context.is_primary { CU_CTX_MAP_HOST } else { 0 };
    Ok(())
}

pub fn set_flags(flags: u32) -> Outcome {
    let context = current()?;
    life::check_flags(flags).map(|()| context.flags.store(flags, Relaxed))
}

pub fn unique_id(handle: Id, out: &mut u64) -> Outcome {
    named(handle)?.usable().map(|context| *out = context.unique_id.load(Acquire))
}

pub fn api_version(handle: Id, out: &mut u32) -> Outcome {
    named(handle)?.usable().map(|_| *out = API_VERSION).map_err(|_| CUDA_ERROR_INVALID_CONTEXT)
}

pub fn priority_range(least: Option<&mut i32>, greatest: Option<&mut i32>) -> Outcome {
    let mut client = lock()?;
    let info = &client.record(current()?.id)?.info;
    least.into_iter().for_each(|out| *out = info.least_priority);
    greatest.into_iter().for_each(|out| *out = info.greatest_priority);
    Ok(())
}

pub fn limit(out: &mut usize, which: CUlimit) -> Outcome {
    let known = *lock()?.record(current()?.id)?.info.limits.get(which as usize).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    known.map(|value| *out = value as usize)
}

pub fn set_limit(which: CUlimit, value: usize) -> Outcome {
    let (context, mut client, mut granted) = (current()?, lock()?, 0);
    // The driver would wait for the GPU here, and the worker must not.
    if which != CU_LIMIT_MAX_L2_FETCH_GRANULARITY {
        client.synchronize(Scope::Context(context))?;
        client.leave_room_for_driver(context.ordinal)?;
    }
    remote::cuCtxSetLimit(which, value).wait(&mut client, context.target())?;
    remote::cuCtxGetLimit(&mut granted, which).wait(&mut client, context.target())?;
    client
        .record(context.id)?
        .info
        .limits
        .get_mut(which as usize)
        .into_iter()
        .for_each(|known| *known = Ok(granted as u64));
    Ok(())
}

fn peer(handle: Id) -> Outcome<(&'static Context, bool)> {
    let (context, peer) = (current()?, named(handle.some().ok_or(CUDA_ERROR_INVALID_CONTEXT)?)?);
    Ok((context, context.session.number == peer.session.number))
}

pub fn enable_peer(handle: Id, flags: u32) -> Outcome {
    let (context, true) = peer(handle)? else { return Err(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED) };
    remote::cuCtxEnablePeerAccess(handle, flags).wait(&mut lock()?, context.target())?;
    context.peers.fetch_or(named(handle)?.device()?.bit(), Relaxed);
    Ok(())
}

pub fn disable_peer(handle: Id) -> Outcome {
    let (context, true) = peer(handle)? else { return Err(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED) };
    remote::cuCtxDisablePeerAccess(handle).wait(&mut lock()?, context.target())
}
