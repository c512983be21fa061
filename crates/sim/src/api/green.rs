//! Green contexts. Each uses its device's primary context's code, and reports its share of the multiprocessors,
//! but its kernels run as any others do.

use super::context::{cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRetain};
use super::device::ordinal;
use super::*;
use crate::device::MULTIPROCESSORS;

/// Multiprocessors are shared out in groups of this many, unless they need not be scheduled together.
const GROUP: u32 = 8;

fn resource(count: u32) -> CUdevResource {
    let type_ = if count == 0 { CU_DEV_RESOURCE_TYPE_INVALID } else { CU_DEV_RESOURCE_TYPE_SM };
    let mut resource = CUdevResource { type_, ..Default::default() };
    resource.__bindgen_anon_1.sm = CUdevSmResource {
        smCount: count,
        minSmPartitionSize: GROUP,
        smCoscheduledAlignment: GROUP,
        ..Default::default()
    };
    resource
}

fn is_multiprocessors(kind: CUdevResourceType) -> Result {
    require(kind == CU_DEV_RESOURCE_TYPE_SM, CUDA_ERROR_INVALID_RESOURCE_TYPE)
}

unsafe fn count_of(resource: &CUdevResource) -> Result<u32> {
    let count = is_multiprocessors(resource.type_).map(|()| resource.__bindgen_anon_1.sm.smCount)?;
    require((1..=MULTIPROCESSORS).contains(&count), CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION).map(|()| count)
}

pub unsafe fn cuDeviceGetDevResource(device: CUdevice, out: *mut CUdevResource, kind: CUdevResourceType) -> Result {
    ordinal(device).and(is_multiprocessors(kind))?;
    put(out, resource(MULTIPROCESSORS))
}

pub unsafe fn cuCtxGetDevResource(context: CUcontext, out: *mut CUdevResource, kind: CUdevResourceType) -> Result {
    let context = enter()?.context(context.addr())?;
    is_multiprocessors(kind)?;
    put(out, resource(context.green.as_ref().map_or(MULTIPROCESSORS, |green| green.multiprocessors)))
}

pub unsafe fn cuGreenCtxGetDevResource(green: CUgreenCtx, out: *mut CUdevResource, kind: CUdevResourceType) -> Result {
    device_of(green).and_then(|_| cuCtxGetDevResource(green.cast(), out, kind))
}

pub unsafe fn cuDevSmResourceSplitByCount(
    parts: *mut CUdevResource,
    groups: *mut c_uint,
    input: *const CUdevResource,
    rest: *mut CUdevResource,
    flags: c_uint,
    least: c_uint,
) -> Result {
    let total = state::usable().and_then(|()| count_of(&get(input)?))?;
    valid(flags < 4 && least <= total)?;
    let step = if flags & CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING == 0 { GROUP } else { 2 };
    let each = least.max(1).next_multiple_of(step);
    if parts.is_null() {
        return put(groups, total / each);
    }
    let count = get(groups)?.min(total / each);
    (0..count as usize).for_each(|index| offer(parts.add(index), resource(each)));
    offer(rest, resource(total - count * each));
    put(groups, count)
}

/// A group that asks for no count gets all that is left, in whole steps.
pub unsafe fn cuDevSmResourceSplit(
    parts: *mut CUdevResource,
    count: c_uint,
    input: *const CUdevResource,
    rest: *mut CUdevResource,
    flags: c_uint,
    groups: *mut CU_DEV_SM_RESOURCE_GROUP_PARAMS,
) -> Result {
    let mut left = state::usable().and_then(|()| count_of(&get(input)?))?;
    valid(flags == 0 && count > 0)?;
    for (index, mut group) in list(groups, count as usize)?.to_vec().into_iter().enumerate() {
        let step = if group.coscheduledSmCount == 0 { GROUP } else { group.coscheduledSmCount };
        if group.smCount == 0 {
            group.smCount = left / step * step;
        }
        let fits =
            group.smCount <= left && group.smCount.is_multiple_of(step) && (group.smCount > 0 || parts.is_null());
        require(fits, CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION)?;
        left -= group.smCount;
        offer(groups.add(index), group);
        if !parts.is_null() {
            offer(parts.add(index), resource(group.smCount));
        }
    }
    offer(rest, resource(left));
    Ok(())
}

pub unsafe fn cuDevResourceGenerateDesc(
    out: *mut CUdevResourceDesc,
    parts: *mut CUdevResource,
    count: c_uint,
) -> Result {
    let total = list(parts, count as usize)?.iter().map(|part| count_of(part)).sum::<Result<u32>>()?;
    put(out, enter()?.resource_sets.add(count_of(&resource(total))?) as CUdevResourceDesc)
}

pub unsafe fn cuGreenCtxCreate(
    out: *mut CUgreenCtx,
    set: CUdevResourceDesc,
    device: CUdevice,
    flags: c_uint,
) -> Result {
    let multiprocessors = *enter()?.resource_sets.get(set.addr()).or(Err(CUDA_ERROR_INVALID_VALUE))?;
    valid(flags <= CU_GREEN_CTX_DEFAULT_STREAM && !out.is_null())?;
    let (mut primary, handle) = (null_mut(), state::new_handle());
    cuDevicePrimaryCtxRetain(&mut primary, device)?;
    let mut state = enter()?;
    let primary = state.contexts.get(primary.addr())?.clone();
    state.create_context(handle, primary.device, Some(state::Green { primary, multiprocessors }));
    put(out, handle as CUgreenCtx)
}

fn device_of(green: CUgreenCtx) -> Result<usize> {
    let state = enter()?;
    let context = state.contexts.get(green.addr()).ok().filter(|context| context.green.is_some());
    context.map(|context| context.device).ok_or(CUDA_ERROR_INVALID_CONTEXT)
}

pub unsafe fn cuCtxFromGreenCtx(out: *mut CUcontext, green: CUgreenCtx) -> Result {
    device_of(green).and_then(|_| put(out, green.cast()))
}

pub unsafe fn cuGreenCtxDestroy(green: CUgreenCtx) -> Result {
    let device = device_of(green)?;
    enter()?.destroy_context(green.addr());
    cuDevicePrimaryCtxRelease_v2(device as CUdevice)
}
