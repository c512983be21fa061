//! Contexts, and their settings.

use super::device::ordinal;
use super::*;
use crate::{engine, lock};

pub unsafe fn cuDevicePrimaryCtxRetain(out: *mut CUcontext, device: CUdevice) -> Result {
    let (device, mut state) = (ordinal(device)?, enter()?);
    let (handle, count) = state.primaries.entry(device).or_insert_with(|| (state::new_handle(), 0));
    let handle = *handle;
    put(out, handle as CUcontext).map(|()| *count += 1)?;
    if state.contexts.get(handle).is_err() {
        state.create_context(handle, device, None);
    }
    Ok(())
}

pub unsafe fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) -> Result {
    let (device, mut state) = (ordinal(device)?, enter()?);
    let primary = state.primaries.get_mut(&device).filter(|it| it.1 > 0).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    primary.1 -= 1;
    if let (handle, 0) = *primary {
        state.destroy_context(handle);
    }
    Ok(())
}

/// The context keeps its handle and its count, and comes back when it is next retained.
pub unsafe fn cuDevicePrimaryCtxReset_v2(device: CUdevice) -> Result {
    let (device, mut state) = (ordinal(device)?, enter()?);
    if let Some(&(handle, _)) = state.primaries.get(&device) {
        state.destroy_context(handle);
    }
    Ok(())
}

pub unsafe fn cuCtxCreate_v2(out: *mut CUcontext, flags: c_uint, device: CUdevice) -> Result {
    let (device, handle) = (ordinal(device)?, state::new_handle());
    valid(flags <= CU_CTX_FLAGS_MASK).and_then(|()| put(out, handle as CUcontext))?;
    enter()?.create_context(handle, device, None);
    state::CURRENT.set(handle);
    Ok(())
}

pub unsafe fn cuCtxDestroy_v2(context: CUcontext) -> Result {
    let (handle, mut state) = (context.addr(), enter()?);
    let is_primary = state.primaries.values().any(|primary| primary.0 == handle);
    require(state.contexts.get(handle).is_ok() && !is_primary, CUDA_ERROR_INVALID_CONTEXT)?;
    state.destroy_context(handle);
    if state::CURRENT.get() == handle {
        state::CURRENT.set(0);
    }
    Ok(())
}

pub unsafe fn cuCtxSetCurrent(context: CUcontext) -> Result {
    let (handle, state) = (context.addr(), enter()?);
    let exists = state.contexts.get(handle).is_ok() || state.primaries.values().any(|primary| primary.0 == handle);
    require(exists || handle == 0, CUDA_ERROR_INVALID_CONTEXT).map(|()| state::CURRENT.set(handle))
}

pub unsafe fn cuCtxSynchronize() -> Result {
    synchronize(0)
}

/// With no handle, waits for the thread's current context.
pub fn synchronize(context: Handle) -> Result {
    let mut state = enter()?;
    let context = state.context(context)?;
    let is_ours = |stream: &state::Stream| stream.context.handle == context.handle;
    state.spoil_captures(is_ours, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)?;
    let tasks: Vec<_> = state.streams.0.values().filter(|it| is_ours(it)).filter_map(|stream| stream.last).collect();
    engine::wait(state, &context, &tasks)
}

pub unsafe fn cuCtxGetLimit(value: *mut usize, limit: CUlimit) -> Result {
    valid(limit < CU_LIMIT_MAX)?;
    put(value, *lock(&current()?.settings).limits.get(limit as usize).ok_or(CUDA_ERROR_UNSUPPORTED_LIMIT)?)
}

pub unsafe fn cuCtxSetLimit(limit: CUlimit, value: usize) -> Result {
    let context = current()?;
    valid(match limit {
        CU_LIMIT_STACK_SIZE => value <= 512 << 10,
        CU_LIMIT_MALLOC_HEAP_SIZE => lock(&context.heap).is_none(),
        CU_LIMIT_MAX_L2_FETCH_GRANULARITY => value <= 128,
        CU_LIMIT_SHMEM_SIZE | CU_LIMIT_CIG_ENABLED => return Err(CUDA_ERROR_NOT_PERMITTED),
        _ => limit < CU_LIMIT_MAX,
    })?;
    *lock(&context.settings).limits.get_mut(limit as usize).ok_or(CUDA_ERROR_UNSUPPORTED_LIMIT)? = value;
    Ok(())
}

pub unsafe fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) -> Result {
    current()?;
    offer(least, 0);
    offer(greatest, super::stream::GREATEST_PRIORITY);
    Ok(())
}

pub unsafe fn cuCtxGetCacheConfig(cache: *mut CUfunc_cache) -> Result {
    put(cache, lock(&current()?.settings).cache)
}

pub unsafe fn cuCtxSetCacheConfig(cache: CUfunc_cache) -> Result {
    valid(cache <= CU_FUNC_CACHE_PREFER_EQUAL)?;
    current().map(|context| lock(&context.settings).cache = cache)
}

pub unsafe fn cuCtxGetSharedMemConfig(banks: *mut CUsharedconfig) -> Result {
    current().and_then(|_| put(banks, CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE))
}

/// Changes nothing, as on every card whose banks have a fixed size.
pub unsafe fn cuCtxSetSharedMemConfig(banks: CUsharedconfig) -> Result {
    current().and(valid(banks <= CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE))
}

pub unsafe fn cuCtxResetPersistingL2Cache() -> Result {
    current().map(drop)
}

pub unsafe fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint) -> Result {
    let (context, peer) = (current()?, enter()?.context(peer.addr())?);
    valid(flags == 0).and(require(context.device != peer.device, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED))?;
    require(lock(&context.settings).peers.insert(peer.handle), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
}

pub unsafe fn cuCtxDisablePeerAccess(peer: CUcontext) -> Result {
    require(lock(&current()?.settings).peers.remove(&peer.addr()), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED)
}

pub unsafe fn cuCtxGetExecAffinity(out: *mut CUexecAffinityParam, kind: CUexecAffinityType) -> Result {
    current().and(require(kind == CU_EXEC_AFFINITY_TYPE_SM_COUNT, CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY))?;
    let mut affinity = CUexecAffinityParam { type_: kind, ..Default::default() };
    affinity.param.smCount.val = crate::device::MULTIPROCESSORS as c_uint;
    put(out, affinity)
}
