//! Starting the driver, devices, and contexts.

use super::*;
use crate::{config, device, engine, ledger, lock};

pub unsafe fn cuInit(flags: c_uint) -> Result {
    valid(flags == 0)?;
    *state::INITIALISED.get_or_init(|| {
        require(config().devices > 0, CUDA_ERROR_NO_DEVICE)?;
        ledger::open()?;
        engine::start().or(Err(CUDA_ERROR_OPERATING_SYSTEM))
    })
}

pub unsafe fn cuDriverGetVersion(version: *mut c_int) -> Result {
    put(version, device::driver_version())
}

pub unsafe fn cuGetErrorName(error: CUresult, name: *mut *const c_char) -> Result {
    let known = outboard_abi::result_name(error);
    put(name, known.map_or(std::ptr::null(), CStr::as_ptr)).and(valid(known.is_some()))
}

pub fn ordinal(device: CUdevice) -> Result<usize> {
    state::usable()?;
    usize::try_from(device).ok().filter(|&it| it < config().devices).ok_or(CUDA_ERROR_INVALID_DEVICE)
}

pub unsafe fn cuDeviceGetCount(count: *mut c_int) -> Result {
    state::usable().and_then(|()| put(count, config().devices as c_int))
}

pub unsafe fn cuDeviceGet(out: *mut CUdevice, device: c_int) -> Result {
    put(out, ordinal(device)? as CUdevice)
}

pub unsafe fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice) -> Result {
    ordinal(device).and_then(|_| put_text(name, len.max(0) as usize, "Simulated GPU")).map(drop)
}

pub unsafe fn cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice) -> Result {
    put(uuid.cast(), device::uuid(ordinal(device)?))
}
pub use cuDeviceGetUuid_v2 as cuDeviceGetUuid;

pub unsafe fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice) -> Result {
    put(value, device::attribute(attribute, ordinal(device)?).ok_or(CUDA_ERROR_INVALID_VALUE)?)
}

pub unsafe fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) -> Result {
    ordinal(device).and_then(|_| put(bytes, config().memory_bytes as usize))
}

pub unsafe fn cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: CUdevice) -> Result {
    let (domain, bus) = device::pci(ordinal(device)?);
    put_text(id, len.max(0) as usize, &format!("{domain:04X}:{bus:02X}:00.0")).map(drop)
}

pub unsafe fn cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice) -> Result {
    put(can, (ordinal(device)? != ordinal(peer)?).into())
}

pub unsafe fn cuDeviceGetP2PAttribute(
    value: *mut c_int,
    attribute: CUdevice_P2PAttribute,
    from: CUdevice,
    to: CUdevice,
) -> Result {
    require(ordinal(from)? != ordinal(to)?, CUDA_ERROR_INVALID_DEVICE)?;
    match attribute {
        CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK | CU_DEVICE_P2P_ATTRIBUTE_ONLY_PARTIAL_NATIVE_ATOMIC_SUPPORTED => {
            put(value, 0)
        }
        CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED..=CU_DEVICE_P2P_ATTRIBUTE_CUDA_ARRAY_ACCESS_SUPPORTED => put(value, 1),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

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

pub unsafe fn cuCtxGetCurrent(context: *mut CUcontext) -> Result {
    state::usable().and_then(|()| put(context, state::CURRENT.get() as CUcontext))
}

pub unsafe fn cuCtxGetDevice(device: *mut CUdevice) -> Result {
    let state = enter()?;
    put(device, state.contexts.get(state::CURRENT.get()).or(Err(CUDA_ERROR_INVALID_CONTEXT))?.device as CUdevice)
}

pub unsafe fn cuCtxSynchronize() -> Result {
    cuCtxSynchronize_v2(std::ptr::null_mut())
}

pub unsafe fn cuCtxSynchronize_v2(context: CUcontext) -> Result {
    let mut state = enter()?;
    let context = state.context(context.addr())?;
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

/// A kernel's atomics work alike on every device's memory.
pub unsafe fn cuDeviceGetP2PAtomicCapabilities(
    out: *mut c_uint,
    operations: *const CUatomicOperation,
    count: c_uint,
    from: CUdevice,
    to: CUdevice,
) -> Result {
    require(ordinal(from)? != ordinal(to)?, CUDA_ERROR_INVALID_DEVICE)?;
    let operations = list(operations, count as usize)?;
    valid(count > 0 && operations.iter().all(|operation| *operation < CU_ATOMIC_OPERATION_MAX))?;
    let kinds = CU_ATOMIC_CAPABILITY_SIGNED | CU_ATOMIC_CAPABILITY_UNSIGNED | CU_ATOMIC_CAPABILITY_REDUCTION;
    let all = kinds | CU_ATOMIC_CAPABILITY_SCALAR_32 | CU_ATOMIC_CAPABILITY_SCALAR_64;
    (0..operations.len()).try_for_each(|index| put(out.wrapping_add(index), all))
}
