//! Green contexts, and the splitting of a device's multiprocessors among them.
//!
//! A green context uses the modules of its device's primary context, and reports its share of the multiprocessors. But
//! its kernels run as any others do.
#![allow(unsafe_code)]

use super::context::{cuDevicePrimaryCtxRelease_v2, retain_primary};
use super::device::ordinal;
use super::*;
use crate::device::MULTIPROCESSORS;
use crate::objects::Green;

/// Multiprocessors are shared out in multiples of this, unless the caller says that they need not be co-scheduled.
const COSCHEDULED_COUNT: u32 = 8;

/// Describes a number of multiprocessors.
fn resource(count: u32) -> CUdevResource {
    let type_ = if count == 0 { CU_DEV_RESOURCE_TYPE_INVALID } else { CU_DEV_RESOURCE_TYPE_SM };
    let mut resource = CUdevResource { type_, ..Default::default() };
    resource.__bindgen_anon_1.sm = CUdevSmResource {
        smCount: count,
        minSmPartitionSize: COSCHEDULED_COUNT,
        smCoscheduledAlignment: COSCHEDULED_COUNT,
        ..Default::default()
    };
    resource
}

/// Fails for every type of resource but multiprocessors.
fn check_type(kind: CUdevResourceType) -> Result {
    require(kind == CU_DEV_RESOURCE_TYPE_SM, CUDA_ERROR_INVALID_RESOURCE_TYPE)
}

/// Returns the number of multiprocessors in a caller's resource.
///
/// # Safety
/// The union must hold the member that `type_` names.
unsafe fn multiprocessors_in(resource: &CUdevResource) -> Result<u32> {
    check_type(resource.type_)?;
    // SAFETY: the tag names this member, and the caller vouches for that.
    let count = unsafe { resource.__bindgen_anon_1.sm.smCount };
    require((1..=MULTIPROCESSORS).contains(&count), CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION)?;
    Ok(count)
}

/// Returns all of a device's multiprocessors.
pub fn cuDeviceGetDevResource(device: CUdevice, out: Out<CUdevResource>, kind: CUdevResourceType) -> Result {
    ordinal(device)?;
    check_type(kind)?;
    out.write(resource(MULTIPROCESSORS))
}

/// Returns a context's multiprocessors.
pub fn cuCtxGetDevResource(context: ContextId, out: Out<CUdevResource>, kind: CUdevResourceType) -> Result {
    let context = lock_state()?.context(context)?;
    check_type(kind)?;
    out.write(resource(context.green.as_ref().map_or(MULTIPROCESSORS, |green| green.multiprocessors)))
}

/// Returns a green context's multiprocessors.
pub fn cuGreenCtxGetDevResource(green: ContextId, out: Out<CUdevResource>, kind: CUdevResourceType) -> Result {
    green_context(green)?;
    cuCtxGetDevResource(green, out, kind)
}

/// Splits multiprocessors into equal groups of at least `min_count`. With no `groups`, it only counts the groups.
///
/// # Safety
/// `groups` must be null, or writable for `*group_count` elements. `input` must be a resource that the driver returned.
pub unsafe fn cuDevSmResourceSplitByCount(
    groups: *mut CUdevResource,
    group_count: InOut<c_uint>,
    input: In<CUdevResource>,
    remainder: Out<CUdevResource>,
    flags: c_uint,
    min_count: c_uint,
) -> Result {
    check_callable()?;
    // SAFETY: the caller vouches for the resource.
    let total = unsafe { multiprocessors_in(&input.read()?) }?;
    valid(flags < 4 && min_count <= total)?;
    let step = if flags & CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING == 0 { COSCHEDULED_COUNT } else { 2 };
    let per_group = min_count.max(1).next_multiple_of(step);
    if groups.is_null() {
        return group_count.write(total / per_group);
    }
    let count = group_count.read()?.min(total / per_group);
    // SAFETY: the caller vouches for at least `count` elements.
    let groups = unsafe { OutArray::new(groups, count as usize) };
    groups.fill(std::iter::repeat(resource(per_group)))?;
    remainder.write_optional(resource(total - count * per_group));
    group_count.write(count)
}

/// Splits multiprocessors into groups of the sizes in `params`. A size of 0 takes all that are left, in whole steps.
///
/// # Safety
/// `groups` and `params` must each be null or have `count` writable elements. `input` must be a resource that the
/// driver returned.
pub unsafe fn cuDevSmResourceSplit(
    groups: *mut CUdevResource,
    count: c_uint,
    input: In<CUdevResource>,
    remainder: Out<CUdevResource>,
    flags: c_uint,
    params: *mut CU_DEV_SM_RESOURCE_GROUP_PARAMS,
) -> Result {
    check_callable()?;
    // SAFETY: the caller vouches for the resource.
    let mut left = unsafe { multiprocessors_in(&input.read()?) }?;
    valid(flags == 0 && count > 0)?;
    // SAFETY: the caller vouches for the array.
    let mut requests = unsafe { slice(params, count as usize) }?.to_vec();
    for request in &mut requests {
        let step = if request.coscheduledSmCount == 0 { COSCHEDULED_COUNT } else { request.coscheduledSmCount };
        if request.smCount == 0 {
            request.smCount = left / step * step;
        }
        let size = request.smCount;
        let fits = size <= left && size.is_multiple_of(step) && (size > 0 || groups.is_null());
        require(fits, CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION)?;
        left -= size;
    }
    // SAFETY: the caller vouches for the array.
    let groups = unsafe { OutArray::new(groups, requests.len()) };
    if !groups.is_null() {
        groups.fill(requests.iter().map(|request| resource(request.smCount)))?;
    }
    remainder.write_optional(resource(left));
    // SAFETY: the caller vouches for the array.
    let params = unsafe { OutArray::new(params, requests.len()) };
    params.fill(requests)
}

/// Joins groups of multiprocessors into a set, from which a green context can be made.
///
/// # Safety
/// `groups` must be null, or hold `count` resources that the driver returned.
pub unsafe fn cuDevResourceGenerateDesc(
    out: Out<CUdevResourceDesc>,
    groups: *mut CUdevResource,
    count: c_uint,
) -> Result {
    let mut total = 0;
    // SAFETY: the caller vouches for the array.
    for group in unsafe { slice(groups, count as usize) }? {
        // SAFETY: the caller vouches for each resource.
        total += unsafe { multiprocessors_in(group) }?;
    }
    let mut state = lock_state()?;
    require(total > 0, CUDA_ERROR_INVALID_RESOURCE_TYPE)?;
    require(total <= MULTIPROCESSORS, CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION)?;
    out.write(state.resource_sets.add(total))
}

/// Creates a green context, which retains its device's primary context.
pub fn cuGreenCtxCreate(out: Out<CUgreenCtx>, set: ResourceSetId, device: CUdevice, flags: c_uint) -> Result {
    let mut state = lock_state()?;
    let multiprocessors = *state.resource_sets.get(set).or(Err(CUDA_ERROR_INVALID_VALUE))?;
    valid(flags <= CU_GREEN_CTX_DEFAULT_STREAM)?;
    out.check()?;
    let device = ordinal(device)?;
    let primary = retain_primary(&mut state, device);
    let primary = state.contexts.get(primary)?.clone();
    let id = ContextId::fresh();
    state.create_context(id, device, Some(Green { primary, multiprocessors }));
    out.write(id)
}

/// Returns a context, if it is a green one.
fn green_context(id: ContextId) -> Result<Arc<Context>> {
    match lock_state()?.contexts.get(id) {
        Ok(context) if context.green.is_some() => Ok(context.clone()),
        _ => Err(CUDA_ERROR_INVALID_CONTEXT),
    }
}

/// Returns a green context's handle as an ordinary context, which is the same number.
pub fn cuCtxFromGreenCtx(out: Out<CUcontext>, green: ContextId) -> Result {
    out.write(green_context(green)?.id)
}

/// Destroys a green context, and releases its device's primary context.
pub fn cuGreenCtxDestroy(green: ContextId) -> Result {
    let device = green_context(green)?.device;
    lock_state()?.destroy_context(green);
    cuDevicePrimaryCtxRelease_v2(device as CUdevice)
}
