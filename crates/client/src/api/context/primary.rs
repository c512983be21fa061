//! The calls on each device's primary context.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, ContextKind};

use crate::api::context::life;
use crate::client::root::lock;
use crate::errors::Outcome;
use crate::process::connected;
use crate::process::ids::Handle;

/// Handles `cuDevicePrimaryCtxRetain`.
pub fn retain(out: &mut Handle<ContextId>, ordinal: CUdevice) -> Outcome {
    let context = connected::primary_context(ordinal)?;
    let _life = context.life_lock.lock();
    life::start(context, ContextKind::Primary)?;
    lock()?.contexts.get(context.id)?.retain_count += 1;
    context.is_active.store(true, Release);
    *out = context.id.into();
    Ok(())
}

/// Handles `cuDevicePrimaryCtxRelease_v2`.
pub fn release(ordinal: CUdevice) -> Outcome {
    let context = connected::primary_context(ordinal)?;
    let _life = context.life_lock.lock();
    let mut client = lock()?;
    let record = client.contexts.get(context.id)?;
    record.retain_count = record.retain_count.checked_sub(1).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    let was_last = record.retain_count == 0;
    drop(client);
    if was_last { life::stop(context) } else { Ok(()) }
}

/// Handles `cuDevicePrimaryCtxRelease`, which lets a context be released that nobody retains.
pub fn release_v1(ordinal: CUdevice) -> Outcome {
    match release(ordinal) {
        Err(CUDA_ERROR_INVALID_CONTEXT) => Ok(()),
        released => released,
    }
}

/// Handles `cuDevicePrimaryCtxReset`.
pub fn reset(ordinal: CUdevice) -> Outcome {
    let context = connected::primary_context(ordinal)?;
    let _life = context.life_lock.lock();
    context.flags.store(0, Relaxed);
    life::stop(context)
}

/// Handles `cuDevicePrimaryCtxSetFlags`.
pub fn set_flags(ordinal: CUdevice, flags: u32) -> Outcome {
    let context = connected::primary_context(ordinal)?;
    life::check_flags(flags)?;
    context.flags.store(flags, Relaxed);
    Ok(())
}

/// Handles `cuDevicePrimaryCtxGetState`.
pub fn state(ordinal: CUdevice, flags: &mut u32, is_active: &mut i32) -> Outcome {
    let context = connected::primary_context(ordinal)?;
    *flags = context.flags.load(Relaxed);
    *is_active = context.is_active.load(Acquire).into();
    Ok(())
}
