//! Contexts, and the shares of a device's multiprocessors of which green contexts are made.

use std::ptr::null_mut;

use outboard_abi::cuda::*;
use outboard_abi::flat::{self, Flat};
use outboard_protocol::calls::{CountedSplit, Raw, Split, SplitResource, SplitResourceByCount};

use super::handle::{ContextHandle, Handle};
use super::result::{CudaResult, output, status};
use super::table::Driver;

/// The most groups that one split may make. It is more than a GPU has multiprocessors.
const MAX_GROUPS: u32 = 1024;

/// The memory of the current context's device, as the driver measures it.
pub struct CardMemory {
    /// What no process has taken.
    pub free_bytes: u64,
    /// The size of the card.
    pub total_bytes: u64,
}

/// The priorities that the streams of a context may have.
pub struct PriorityRange {
    /// The lowest priority, which is the largest number.
    pub least: i32,
    /// The highest priority.
    pub greatest: i32,
}

/// Returns a resource without its pointer to a next one, which would be an address from the client.
fn unlinked(resource: &Raw<flat::CUdevResource>) -> flat::CUdevResource {
    flat::CUdevResource { nextResource: 0, ..resource.0 }
}

impl Driver {
    /// Takes a reference to a device's primary context, which makes the context if there is none.
    pub(crate) fn retain_primary_context(&self, device: CUdevice) -> CudaResult<ContextHandle> {
        // SAFETY: the only pointer is the output.
        output(|context| unsafe { (self.cuDevicePrimaryCtxRetain)(context, device) }).map(Handle)
    }

    /// Gives up one reference to a device's primary context.
    pub(crate) fn release_primary_context(&self, device: CUdevice) -> CudaResult {
        // SAFETY: the call takes no pointer.
        status(unsafe { (self.cuDevicePrimaryCtxRelease_v2)(device) })
    }

    /// Destroys all that a device's primary context holds, whoever else has a reference to it.
    pub(crate) fn reset_primary_context(&self, device: CUdevice) -> CudaResult {
        // SAFETY: the call takes no pointer.
        status(unsafe { (self.cuDevicePrimaryCtxReset_v2)(device) })
    }

    /// Makes a context that is not the primary one.
    pub(crate) fn create_context(&self, device: CUdevice, flags: u32) -> CudaResult<ContextHandle> {
        // SAFETY: the only pointer is the output.
        output(|context| unsafe { (self.cuCtxCreate_v2)(context, flags, device) }).map(Handle)
    }

    /// Destroys a context that [`Driver::create_context`] made.
    pub(crate) fn destroy_context(&self, context: ContextHandle) -> CudaResult {
        // SAFETY: the handle is the driver's own.
        status(unsafe { (self.cuCtxDestroy_v2)(context.0) })
    }

    /// Makes a green context from a set of resources.
    pub(crate) fn create_green_context(
        &self,
        resources: Handle<CUdevResourceDesc_st>,
        device: CUdevice,
        flags: u32,
    ) -> CudaResult<Handle<CUgreenCtx_st>> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        output(|green| unsafe { (self.cuGreenCtxCreate)(green, resources.0, device, flags) }).map(Handle)
    }

    /// Returns the ordinary context that stands for a green one.
    pub(crate) fn context_of_green(&self, green: Handle<CUgreenCtx_st>) -> CudaResult<ContextHandle> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        output(|context| unsafe { (self.cuCtxFromGreenCtx)(context, green.0) }).map(Handle)
    }

    /// Destroys a green context.
    pub(crate) fn destroy_green_context(&self, green: Handle<CUgreenCtx_st>) -> CudaResult {
        // SAFETY: the handle is the driver's own.
        status(unsafe { (self.cuGreenCtxDestroy)(green.0) })
    }

    /// Makes a context current in this thread.
    pub(crate) fn set_current_context(&self, context: ContextHandle) -> CudaResult {
        // SAFETY: the handle is the driver's own.
        status(unsafe { (self.cuCtxSetCurrent)(context.0) })
    }

    /// Waits for all work of the current context.
    pub(crate) fn synchronize_context(&self) -> CudaResult {
        // SAFETY: the call takes no pointer.
        status(unsafe { (self.cuCtxSynchronize)() })
    }

    /// Returns the priorities that the current context's streams may have.
    pub(crate) fn stream_priority_range(&self) -> CudaResult<PriorityRange> {
        let mut range = PriorityRange { least: 0, greatest: 0 };
        // SAFETY: both pointers are to fields of a local.
        status(unsafe { (self.cuCtxGetStreamPriorityRange)(&mut range.least, &mut range.greatest) })?;
        Ok(range)
    }

    /// Returns one limit of the current context.
    pub(crate) fn limit(&self, which: CUlimit) -> CudaResult<u64> {
        // SAFETY: the only pointer is the output.
        let value = output(|value| unsafe { (self.cuCtxGetLimit)(value, which) })?;
        Ok(value as u64)
    }

    /// Sets one limit of the current context.
    pub(crate) fn set_limit(&self, which: CUlimit, value: usize) -> CudaResult {
        // SAFETY: the call takes no pointer.
        status(unsafe { (self.cuCtxSetLimit)(which, value) })
    }

    /// Measures the memory of the current context's device.
    pub(crate) fn card_memory(&self) -> CudaResult<CardMemory> {
        let mut total_bytes = 0;
        // SAFETY: the pointers are the output and a local.
        let free_bytes = output(|free_bytes| unsafe { (self.cuMemGetInfo_v2)(free_bytes, &mut total_bytes) })?;
        Ok(CardMemory { free_bytes: free_bytes as u64, total_bytes: total_bytes as u64 })
    }

    /// Splits multiprocessors into groups of equal size.
    pub(crate) fn split_resource_by_count(&self, request: &SplitResourceByCount) -> CudaResult<CountedSplit> {
        let input = unlinked(&request.input);
        let mut count = request.groups.unwrap_or(0).min(MAX_GROUPS);
        let mut groups = vec![flat::CUdevResource::default(); count as usize];
        let mut remainder = flat::CUdevResource::default();
        let groups_out = if request.groups.is_some() { groups.as_mut_ptr().cast() } else { null_mut() };
        // SAFETY: `groups_out` is null or has room for `count` resources, and the other pointers are to locals.
        let code = unsafe {
            (self.cuDevSmResourceSplitByCount)(
                groups_out,
                &mut count,
                input.as_c_ptr(),
                remainder.as_c_mut_ptr(),
                request.flags,
                request.min_count,
            )
        };
        status(code)?;
        let groups = groups.into_iter().take(count as usize).map(Raw).collect();
        Ok(CountedSplit { count, groups, remainder: Raw(remainder) })
    }

    /// Splits multiprocessors into groups that each have parameters of their own.
    pub(crate) fn split_resource(&self, request: &SplitResource) -> CudaResult<Split> {
        let input = unlinked(&request.input);
        let mut params = Vec::from_iter(request.params.iter().map(|group| group.0));
        let group_count = if request.makes_groups { params.len() } else { 0 };
        let mut groups = vec![flat::CUdevResource::default(); group_count];
        let mut remainder = flat::CUdevResource::default();
        let groups_out = if request.makes_groups { groups.as_mut_ptr().cast() } else { null_mut() };
        // SAFETY: `groups_out` is null or is as long as `params`, and the other pointers are to locals.
        let code = unsafe {
            (self.cuDevSmResourceSplit)(
                groups_out,
                params.len() as u32,
                input.as_c_ptr(),
                remainder.as_c_mut_ptr(),
                request.flags,
                params.as_mut_ptr(),
            )
        };
        status(code)?;
        Ok(Split {
            params: params.into_iter().map(Raw).collect(),
            groups: groups.into_iter().map(Raw).collect(),
            remainder: Raw(remainder),
        })
    }

    /// Makes the set of resources from which a green context can be made.
    pub(crate) fn describe_resources(
        &self,
        resources: &[Raw<flat::CUdevResource>],
    ) -> CudaResult<Handle<CUdevResourceDesc_st>> {
        let mut resources = Vec::from_iter(resources.iter().map(unlinked));
        let count = resources.len() as u32;
        // SAFETY: the list holds `count` resources, none of which points to another.
        output(|set| unsafe { (self.cuDevResourceGenerateDesc)(set, resources.as_mut_ptr().cast(), count) }).map(Handle)
    }
}
