//! Contexts, and their settings.

use super::device::ordinal;
use super::*;
use crate::objects::{PrimaryContext, Stream};
use crate::state::CURRENT_CONTEXT;
use crate::{engine, lock};

/// Retains a device's primary context, and creates it if it does not exist.
pub fn retain_primary(state: &mut State, device: usize) -> ContextId {
    let unused = || PrimaryContext { id: ContextId::fresh(), retain_count: 0 };
    let primary = state.primaries.entry(device).or_insert_with(unused);
    primary.retain_count += 1;
    let id = primary.id;
    if !state.contexts.contains(id) {
        state.create_context(id, device, None);
    }
    id
}

fn is_primary(state: &State, context: ContextId) -> bool {
    state.primaries.values().any(|primary| primary.id == context)
}

/// Retains a device's primary context.
pub fn cuDevicePrimaryCtxRetain(out: Out<CUcontext>, device: CUdevice) -> Result {
    let device = ordinal(device)?;
    out.check()?;
    out.write(retain_primary(&mut *lock_state()?, device))
}

/// Releases a device's primary context. The last release destroys it.
pub fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) -> Result {
    let device = ordinal(device)?;
    let mut state = lock_state()?;
    let primary = state.primaries.get_mut(&device).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    primary.retain_count = primary.retain_count.checked_sub(1).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    if primary.retain_count == 0 {
        let id = primary.id;
        state.destroy_context(id);
    }
    Ok(())
}

/// Destroys a device's primary context. It keeps its handle and its count, and comes back when it is next retained.
pub fn cuDevicePrimaryCtxReset_v2(device: CUdevice) -> Result {
    let device = ordinal(device)?;
    let mut state = lock_state()?;
    if let Some(&PrimaryContext { id, .. }) = state.primaries.get(&device) {
        state.destroy_context(id);
    }
    Ok(())
}

/// Creates a context, and makes it current.
pub fn cuCtxCreate_v2(out: Out<CUcontext>, flags: c_uint, device: CUdevice) -> Result {
    let device = ordinal(device)?;
    valid(flags <= CU_CTX_FLAGS_MASK)?;
    let id = ContextId::fresh();
    out.write(id)?;
    lock_state()?.create_context(id, device, None);
    CURRENT_CONTEXT.set(Some(id));
    Ok(())
}

/// Destroys a context that is not a primary one.
pub fn cuCtxDestroy_v2(context: ContextId) -> Result {
    let mut state = lock_state()?;
    require(state.contexts.contains(context) && !is_primary(&state, context), CUDA_ERROR_INVALID_CONTEXT)?;
    state.destroy_context(context);
    if CURRENT_CONTEXT.get() == Some(context) {
        CURRENT_CONTEXT.set(None);
    }
    Ok(())
}

/// Sets the thread's current context. A null handle leaves the thread with none.
pub fn cuCtxSetCurrent(context: ContextId) -> Result {
    let state = lock_state()?;
    if context == ContextId::NULL {
        CURRENT_CONTEXT.set(None);
        return Ok(());
    }
    require(state.contexts.contains(context) || is_primary(&state, context), CUDA_ERROR_INVALID_CONTEXT)?;
    CURRENT_CONTEXT.set(Some(context));
    Ok(())
}

/// Waits for all work of the current context.
pub fn cuCtxSynchronize() -> Result {
    synchronize(ContextId::NULL)
}

/// Waits for all work of a context. A null id stands for the current context.
pub fn synchronize(context: ContextId) -> Result {
    let mut state = lock_state()?;
    let context = state.context(context)?;
    let is_in_context = |stream: &Stream| stream.context.id == context.id;
    state.forbid_captures_in(is_in_context, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)?;
    let streams = state.streams.values().filter(|stream| is_in_context(stream));
    let tasks: Vec<_> = streams.filter_map(|stream| stream.last_task).collect();
    engine::wait(state, &context, &tasks)
}

/// Returns a limit of the current context.
pub fn cuCtxGetLimit(value: Out<usize>, limit: CUlimit) -> Result {
    valid(limit < CU_LIMIT_MAX)?;
    let limits = lock(&current_context()?.settings).limits;
    value.write(*limits.get(limit as usize).ok_or(CUDA_ERROR_UNSUPPORTED_LIMIT)?)
}

/// Sets a limit of the current context. Only the heap's size has an effect, and only before a kernel has used the heap.
pub fn cuCtxSetLimit(limit: CUlimit, value: usize) -> Result {
    let context = current_context()?;
    match limit {
        CU_LIMIT_STACK_SIZE => valid(value <= super::launch::MAX_LOCAL_BYTES)?,
        CU_LIMIT_MALLOC_HEAP_SIZE => valid(lock(&context.heap).is_none())?,
        CU_LIMIT_MAX_L2_FETCH_GRANULARITY => valid(value <= 128)?,
        CU_LIMIT_SHMEM_SIZE | CU_LIMIT_CIG_ENABLED => return Err(CUDA_ERROR_NOT_PERMITTED),
        _ => valid(limit < CU_LIMIT_MAX)?,
    }
    *lock(&context.settings).limits.get_mut(limit as usize).ok_or(CUDA_ERROR_UNSUPPORTED_LIMIT)? = value;
    Ok(())
}

/// Returns the range of stream priorities.
pub fn cuCtxGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) -> Result {
    current_context()?;
    least.write_optional(0);
    greatest.write_optional(super::stream::GREATEST_PRIORITY);
    Ok(())
}

/// Returns the current context's preferred cache configuration.
pub fn cuCtxGetCacheConfig(cache: Out<CUfunc_cache>) -> Result {
    cache.write(lock(&current_context()?.settings).cache)
}

/// Stores the current context's preferred cache configuration.
pub fn cuCtxSetCacheConfig(cache: CUfunc_cache) -> Result {
    valid(cache <= CU_FUNC_CACHE_PREFER_EQUAL)?;
    lock(&current_context()?.settings).cache = cache;
    Ok(())
}

/// Returns the size of shared memory's banks, which is fixed.
pub fn cuCtxGetSharedMemConfig(banks: Out<CUsharedconfig>) -> Result {
    current_context()?;
    banks.write(CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE)
}

/// Changes nothing, as on every GPU whose banks have a fixed size.
pub fn cuCtxSetSharedMemConfig(banks: CUsharedconfig) -> Result {
    current_context()?;
    valid(banks <= CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE)
}

/// Changes nothing, as there is no cache.
pub fn cuCtxResetPersistingL2Cache() -> Result {
    current_context().map(drop)
}

/// Notes that the current context has enabled access to a context of another device.
pub fn cuCtxEnablePeerAccess(peer: ContextId, flags: c_uint) -> Result {
    let context = current_context()?;
    let peer = lock_state()?.context(peer)?;
    valid(flags == 0)?;
    require(context.device != peer.device, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)?;
    let is_new = lock(&context.settings).peers.insert(peer.id);
    require(is_new, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
}

/// Undoes [`cuCtxEnablePeerAccess`].
pub fn cuCtxDisablePeerAccess(peer: ContextId) -> Result {
    let was_enabled = lock(&current_context()?.settings).peers.remove(&peer);
    require(was_enabled, CUDA_ERROR_PEER_ACCESS_NOT_ENABLED)
}

/// Reports that the current context may use every multiprocessor.
pub fn cuCtxGetExecAffinity(out: Out<CUexecAffinityParam>, kind: CUexecAffinityType) -> Result {
    current_context()?;
    require(kind == CU_EXEC_AFFINITY_TYPE_SM_COUNT, CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY)?;
    let mut affinity = CUexecAffinityParam { type_: kind, ..Default::default() };
    affinity.param.smCount.val = crate::device::MULTIPROCESSORS;
    out.write(affinity)
}
