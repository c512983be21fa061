//! The handlers of attributes, whose values are behind untyped pointers or in unions.

use std::ffi::c_void;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{NodeId, PoolId, TextureRefId};

use crate::api;
use crate::api::graph::memory_nodes;
use crate::api::host_memory::managed;
use crate::api::memory::{pointers, pool_settings};
use crate::api::outputs::AttributeValue;
use crate::errors::{Outcome, require};
use crate::ffi::flatten;
use crate::objects::streams::StreamHandle;
use crate::sys::pointer::Ptr;

/// Writes an attribute's value.
///
/// # Safety
/// `out` must be null, or writable for a value of that attribute's type.
unsafe fn write_value(out: Ptr<c_void>, value: AttributeValue) -> Outcome {
    // SAFETY: the caller vouches for the pointer, and the value has the attribute's width.
    unsafe {
        match value {
            AttributeValue::Flag(flag) => out.cast().write(u8::from(flag)),
            AttributeValue::Word(word) => out.cast().write(word),
            AttributeValue::Long(long) => out.cast().write(long),
        }
    }
}

/// Handles `cuPointerGetAttribute`.
pub unsafe fn of_pointer(out: Ptr<c_void>, which: CUpointer_attribute, address: u64) -> Outcome {
    let value = pointers::attribute(which, address)?;
    // SAFETY: the program vouches for room for this attribute.
    unsafe { write_value(out, value) }
}

/// Handles `cuPointerGetAttributes`.
pub unsafe fn several_of_pointer(count: u32, which: Ptr<CUpointer_attribute>, outs: Ptr<u64>, address: u64) -> Outcome {
    let info = pointers::all_attributes(address)?;
    for index in 0..count as usize {
        // SAFETY: the program vouches that both lists have `count` items, and for room for each attribute.
        unsafe { write_value(Ptr::at(outs.item(index).read()?), info.attribute(which.item(index).read()?)?) }?;
    }
    Ok(())
}

/// Handles `cuPointerSetAttribute`.
pub unsafe fn set_for_pointer(value: Ptr<u8>, which: CUpointer_attribute, address: u64) -> Outcome {
    require(which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)?;
    // SAFETY: the program vouches for a boolean, which has at least one byte.
    let is_wanted = unsafe { value.read() }? != 0;
    pointers::set_sync_memops(address, is_wanted)
}

/// Handles `cuMemPoolGetAttribute`.
pub unsafe fn of_pool(pool: PoolId, which: CUmemPool_attribute, out: Ptr<c_void>) -> Outcome {
    let value = pool_settings::attribute(pool, which)?;
    // SAFETY: the program vouches for room for this attribute.
    unsafe { write_value(out, value) }
}

/// Handles `cuMemPoolSetAttribute`.
pub unsafe fn set_for_pool(pool: PoolId, which: CUmemPool_attribute, value: Ptr<c_void>) -> Outcome {
    // SAFETY: the program vouches for a value of this attribute's type.
    let value = unsafe {
        match which {
            _ if pool_settings::POLICIES.contains(&which) => value.cast::<u32>().read()?.into(),
            CU_MEMPOOL_ATTR_RELEASE_THRESHOLD | CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH | CU_MEMPOOL_ATTR_USED_MEM_HIGH => {
                value.cast::<u64>().read()?
            }
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        }
    };
    pool_settings::set_attribute(pool, which, value)
}

/// Handles `cuMemRangeGetAttribute`.
pub unsafe fn of_range(
    out: Ptr<c_void>,
    out_bytes: usize,
    which: CUmem_range_attribute,
    address: u64,
    len_bytes: usize,
) -> Outcome {
    let values = managed::attribute(out_bytes, which, address, len_bytes)?;
    let padded = values.into_iter().chain(std::iter::repeat(managed::NO_LOCATION));
    // SAFETY: the program vouches for `out_bytes` of room.
    unsafe { out.cast().write_list(out_bytes / size_of::<i32>(), padded) }
}

/// Handles `cuMemRangeGetAttributes`.
pub unsafe fn several_of_range(
    outs: Ptr<u64>,
    sizes: Ptr<usize>,
    which: Ptr<CUmem_range_attribute>,
    count: usize,
    address: u64,
    len_bytes: usize,
) -> Outcome {
    for index in 0..count {
        // SAFETY: the program vouches that each list has `count` items, and for each output's size.
        unsafe {
            let out = Ptr::at(outs.item(index).read()?);
            of_range(out, sizes.item(index).read()?, which.item(index).read()?, address, len_bytes)?;
        }
    }
    Ok(())
}

/// Handles `cuDeviceGetGraphMemAttribute`.
pub unsafe fn of_graph_memory(ordinal: CUdevice, which: CUgraphMem_attribute, out: Ptr<c_void>) -> Outcome {
    let bytes = memory_nodes::attribute(ordinal, which)?;
    // SAFETY: the program vouches for room for a `cuuint64_t`, which each of these attributes is.
    unsafe { out.cast().write(bytes) }
}

/// Handles `cuDeviceSetGraphMemAttribute`.
pub unsafe fn set_for_graph_memory(ordinal: CUdevice, which: CUgraphMem_attribute, value: Ptr<c_void>) -> Outcome {
    require(matches!(which, CU_GRAPH_MEM_ATTR_USED_MEM_HIGH | CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH))?;
    // SAFETY: the program vouches for a `cuuint64_t`, which each of these attributes is.
    require(unsafe { value.cast::<u64>().read() }? == 0)?;
    memory_nodes::reset_peak(ordinal)
}

/// Handles `cuStreamSetAttribute`.
pub unsafe fn set_for_stream(stream: StreamHandle, which: u32, value: Ptr<CUlaunchAttributeValue>) -> Outcome {
    // SAFETY: the program vouches for the member that the attribute names.
    let value = unsafe { flatten::attribute_value(which, value) }?;
    api::stream::set_attribute(stream, which, &value)
}

/// Handles `cuGraphKernelNodeSetAttribute`.
pub unsafe fn set_for_node(node: NodeId, which: CUlaunchAttributeID, value: Ptr<CUlaunchAttributeValue>) -> Outcome {
    // SAFETY: the program vouches for the member that the attribute names.
    unsafe {
        api::graph::nodes::set_attribute(node, which, &flatten::attribute_value(which, value)?)?;
        give_node_handle(which, value, || Ok(node))
    }
}

/// If an attribute makes a node one that kernels can update, writes their handle for that node into its value.
///
/// # Safety
/// `value` must be null, or readable and writable as a value of the attribute `which`.
pub unsafe fn give_node_handle(
    which: CUlaunchAttributeID,
    value: Ptr<CUlaunchAttributeValue>,
    find_node: impl FnOnce() -> Outcome<NodeId>,
) -> Outcome {
    if which != CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE {
        return Ok(());
    }
    // SAFETY: the caller vouches for the value.
    if unsafe { flatten::attribute_value(which, value) }?.deviceUpdatableKernelNode().deviceUpdatable == 0 {
        return Ok(());
    }
    let handle = api::graph::nodes::handle_for_kernels(find_node()?)?;
    let field = value.field(std::mem::offset_of!(CUlaunchAttributeValue, deviceUpdatableKernelNode.devNode));
    // SAFETY: the caller vouches for the value, and this field is a pointer.
    unsafe { field.write(handle) }
}

/// Handles `cuTexRefSetBorderColor`.
pub unsafe fn set_border(texture: TextureRefId, colour: Ptr<f32>) -> Outcome {
    // SAFETY: the program vouches for the four channels.
    let colour = unsafe { colour.cast::<[f32; 4]>().read() }?;
    api::texture_reference::set_border(texture, colour)
}

/// Handles `cuTexRefGetBorderColor`.
pub unsafe fn border(out: Ptr<f32>, texture: TextureRefId) -> Outcome {
    let colour = api::texture_reference::border(texture)?;
    // SAFETY: the program vouches for room for the four channels.
    unsafe { out.cast().write(colour) }
}
