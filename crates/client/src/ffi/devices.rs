//! The handlers about devices, their resources and the log that take lists or buffers.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{self, Raw, ResourceSetId};

use crate::api;
use crate::api::context::green;
use crate::api::outputs::set_optional;
use crate::errors::{Outcome, require};
use crate::ffi::flatten;
use crate::process::connected::device;
use crate::process::ids::Handle;
use crate::sys::pointer::Ptr;

/// Handles `cuDeviceGetName`.
pub unsafe fn name(out: Ptr<u8>, capacity: i32, ordinal: CUdevice) -> Outcome {
    // SAFETY: the program vouches for the buffer's capacity.
    unsafe { out.write_text(capacity.max(0) as usize, device(ordinal)?.info.name.as_bytes()) }?;
    Ok(())
}

/// Handles `cuDeviceGetPCIBusId`.
pub unsafe fn bus_id(out: Ptr<u8>, capacity: i32, ordinal: CUdevice) -> Outcome {
    let text = api::device::bus_id(ordinal)?;
    // SAFETY: the program vouches for the buffer's capacity.
    unsafe { out.write_text(capacity.max(0) as usize, text.as_bytes()) }?;
    Ok(())
}

/// Handles `cuDeviceGetP2PAtomicCapabilities`.
pub unsafe fn peer_atomics(out: Ptr<u32>, operations: Ptr<u32>, count: u32, from: CUdevice, to: CUdevice) -> Outcome {
    // SAFETY: the program vouches that both lists have `count` items.
    unsafe {
        let capabilities = api::device::peer_atomics(&operations.read_list(count as usize)?, from, to)?;
        out.write_list(count as usize, capabilities)
    }
}

/// Handles `cuDeviceGetHostAtomicCapabilities`. No operation is atomic between a remote GPU and this host.
pub unsafe fn host_atomics(out: Ptr<u32>, _operations: u64, count: u32, ordinal: CUdevice) -> Outcome {
    device(ordinal)?;
    require(count > 0)?;
    // SAFETY: the program vouches that the list has `count` items.
    unsafe { out.write_list(count as usize, std::iter::repeat(0)) }
}

/// Handles `cuLogsDumpToMemory`. The log is always empty.
pub unsafe fn log_to_memory(_position: u64, buffer: Ptr<u8>, len_bytes: &mut usize, flags: u32) -> Outcome {
    require(flags == 0)?;
    // SAFETY: the program vouches for the buffer's capacity.
    *len_bytes = unsafe { buffer.write_text(*len_bytes, b"") }?;
    Ok(())
}

/// Handles `cuDevSmResourceSplitByCount`. With no list, the groups are only counted.
pub unsafe fn split_by_count(
    out: Ptr<flat::CUdevResource>,
    count: &mut u32,
    input: flat::CUdevResource,
    remainder: Option<&mut flat::CUdevResource>,
    flags: u32,
    min_count: u32,
) -> Outcome {
    let groups = if out.is_null() { None } else { Some(*count) };
    let request = calls::SplitResourceByCount { input: Box::new(Raw(input)), groups, flags, min_count };
    let split = green::ask_about_resources(request)?;
    // SAFETY: the program vouches that the list has room for `count` groups.
    unsafe { out.write_list(*count as usize, split.groups.into_iter().map(|group| group.0)) }?;
    set_optional(remainder, split.remainder.0);
    *count = split.count;
    Ok(())
}

/// Handles `cuDevSmResourceSplit`. With no list for the groups, only their parameters are completed.
pub unsafe fn split(
    out: Ptr<flat::CUdevResource>,
    count: u32,
    input: flat::CUdevResource,
    remainder: Option<&mut flat::CUdevResource>,
    flags: u32,
    params: Ptr<CU_DEV_SM_RESOURCE_GROUP_PARAMS>,
) -> Outcome {
    let count = count as usize;
    // SAFETY: the program vouches that the list has `count` items.
    let wanted = unsafe { params.read_list(count) }?.into_iter().map(Raw).collect();
    let request =
        calls::SplitResource { input: Box::new(Raw(input)), params: wanted, flags, makes_groups: !out.is_null() };
    let split = green::ask_about_resources(request)?;
    set_optional(remainder, split.remainder.0);
    // SAFETY: the program vouches that both lists have `count` items.
    unsafe {
        params.write_list(count, split.params.into_iter().map(|params| params.0))?;
        out.write_list(count, split.groups.into_iter().map(|group| group.0))
    }
}

/// Handles `cuDevResourceGenerateDesc`.
pub unsafe fn describe(out: &mut Handle<ResourceSetId>, resources: Ptr<CUdevResource>, count: u32) -> Outcome {
    // SAFETY: the program vouches for `count` resources.
    let resources = unsafe { flatten::read_list(resources, count as usize) }?;
    *out = green::describe(resources)?.into();
    Ok(())
}
