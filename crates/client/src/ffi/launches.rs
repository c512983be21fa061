//! The handlers that take a kernel's parameters, or a launch's attributes.

use std::ffi::c_void;

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{ClusterQuestion, LaunchAttribute, LaunchConfig, Raw};

use crate::api;
use crate::errors::Outcome;
use crate::ffi::{attributes, flatten};
use crate::objects::code::code_table::KernelHandle;
use crate::objects::streams::StreamHandle;
use crate::sys::kernel_params::KernelParams;
use crate::sys::pointer::Ptr;

/// `kernelParams` or `extra`.
type ParamList = *mut *mut c_void;

/// Handles `cuLaunchKernel`.
pub unsafe fn plain(
    kernel: KernelHandle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: StreamHandle,
    list: ParamList,
    extra: ParamList,
) -> Outcome {
    let grid = [grid_x, grid_y, grid_z];
    let config = LaunchConfig { grid, block: [block_x, block_y, block_z], shared_bytes, attributes: Vec::new() };
    // SAFETY: the program vouches for its lists, for this kernel.
    let params = unsafe { KernelParams::of_program(list, extra) };
    api::launch::kernel(kernel, config, stream, params)
}

/// Handles `cuLaunchCooperativeKernel`.
pub unsafe fn cooperative(
    kernel: KernelHandle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: StreamHandle,
    list: ParamList,
) -> Outcome {
    let mut value = flat::CUlaunchAttributeValue::default();
    *value.cooperative_mut() = 1;
    let attributes = vec![LaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_COOPERATIVE, value: Raw(value) }];
    let grid = [grid_x, grid_y, grid_z];
    let config = LaunchConfig { grid, block: [block_x, block_y, block_z], shared_bytes, attributes };
    // SAFETY: the program vouches for its list, for this kernel.
    let params = unsafe { KernelParams::of_program(list, std::ptr::null_mut()) };
    api::launch::kernel(kernel, config, stream, params)
}

/// Handles `cuLaunchKernelEx`.
pub unsafe fn configured(config: &CUlaunchConfig, kernel: KernelHandle, list: ParamList, extra: ParamList) -> Outcome {
    let stream = StreamHandle(config.hStream as u64);
    // SAFETY: the program vouches for the attributes, and for its lists, for this kernel.
    unsafe {
        api::launch::kernel(kernel, read_config(config)?, stream, KernelParams::of_program(list, extra))?;
        for index in 0..config.numAttrs as usize {
            let (which, value) = attribute_at(config, index)?;
            attributes::give_node_handle(which, value, || api::graph::capture::last_node(stream))?;
        }
    }
    Ok(())
}

/// Returns the id of one of a launch's attributes, and where its value lies. The padding between them is not read.
///
/// # Safety
/// The launch's list of attributes must be null, or have this item.
unsafe fn attribute_at(
    config: &CUlaunchConfig,
    index: usize,
) -> Outcome<(CUlaunchAttributeID, Ptr<CUlaunchAttributeValue>)> {
    let attribute = Ptr::new(config.attrs).item(index);
    // SAFETY: the caller vouches for the item, which begins with its id.
    let id = unsafe { attribute.cast().read() }?;
    Ok((id, attribute.field(std::mem::offset_of!(CUlaunchAttribute, value))))
}

/// Reads a launch's shape and attributes.
///
/// # Safety
/// The launch's list of attributes must be as CUDA requires.
unsafe fn read_config(config: &CUlaunchConfig) -> Outcome<LaunchConfig> {
    let mut attributes = Vec::new();
    for index in 0..config.numAttrs as usize {
        // SAFETY: the caller vouches for the list.
        let (id, value) = unsafe { attribute_at(config, index) }?;
        if id != CU_LAUNCH_ATTRIBUTE_IGNORE {
            // SAFETY: the caller vouches for the member that the id names.
            attributes.push(LaunchAttribute { id, value: Raw(unsafe { flatten::attribute_value(id, value) }?) });
        }
    }
    Ok(LaunchConfig {
        grid: [config.gridDimX, config.gridDimY, config.gridDimZ],
        block: [config.blockDimX, config.blockDimY, config.blockDimZ],
        shared_bytes: config.sharedMemBytes,
        attributes,
    })
}

/// Handles `cuOccupancyMaxActiveClusters`.
pub unsafe fn active_clusters(out: &mut i32, kernel: KernelHandle, config: &CUlaunchConfig) -> Outcome {
    // SAFETY: the program vouches for the attributes.
    let config = unsafe { read_config(config) }?;
    *out = api::occupancy::of_clusters(kernel, config, ClusterQuestion::ActiveClusters)?;
    Ok(())
}

/// Handles `cuOccupancyMaxPotentialClusterSize`.
pub unsafe fn cluster_size(out: &mut i32, kernel: KernelHandle, config: &CUlaunchConfig) -> Outcome {
    // SAFETY: the program vouches for the attributes.
    let config = unsafe { read_config(config) }?;
    *out = api::occupancy::of_clusters(kernel, config, ClusterQuestion::ClusterSize)?;
    Ok(())
}

/// Handles `cuParamSetv`.
pub unsafe fn set_param_bytes(kernel: KernelHandle, offset: i32, bytes: Ptr<u8>, len_bytes: u32) -> Outcome {
    // SAFETY: the program vouches for the bytes during this call.
    let bytes = unsafe { bytes.bytes(len_bytes as usize) }?;
    api::legacy_launch::set_bytes(kernel, offset, bytes)
}
