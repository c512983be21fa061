//! Texture and surface objects, and the memory of sparse arrays.

use std::ptr::null;

use outboard_abi::cuda::*;
use outboard_abi::flat::{self, Flat};
use outboard_protocol::calls::{ArrayId, CreateSurface, CreateTexture, MemoryId, MipmapId, Raw, TypedId};

use super::handle::{HandleTable, StreamHandle};
use super::memory::MemoryHandle;
use super::result::{CudaResult, output, status};
use super::table::Driver;

/// Returns a resource with the driver's handle in place of an array's id.
fn resolve_resource(
    mut resource: flat::CUDA_RESOURCE_DESC,
    handles: &impl HandleTable,
) -> CudaResult<flat::CUDA_RESOURCE_DESC> {
    match resource.resType {
        CU_RESOURCE_TYPE_ARRAY => {
            let array = &mut resource.res.array_mut().hArray;
            *array = handles.get_by_bits::<ArrayId>(*array)?.address() as u64;
        }
        CU_RESOURCE_TYPE_MIPMAPPED_ARRAY => {
            let mipmap = &mut resource.res.mipmap_mut().hMipmappedArray;
            *mipmap = handles.get_by_bits::<MipmapId>(*mipmap)?.address() as u64;
        }
        _ => {}
    }
    Ok(resource)
}

impl Driver {
    /// Makes a texture object.
    pub(crate) fn create_texture(&self, wanted: &CreateTexture, handles: &impl HandleTable) -> CudaResult<CUtexObject> {
        let resource = resolve_resource(wanted.resource.0, handles)?;
        let sampling = wanted.sampling.0.as_c_ptr();
        let view = wanted.view.as_ref().map_or(null(), |view| view.0.as_c_ptr());
        // SAFETY: the structures outlive the call, and the only handle in them is the driver's own.
        output(|texture| unsafe { (self.cuTexObjectCreate)(texture, resource.as_c_ptr(), sampling, view) })
    }

    /// Makes a surface object.
    pub(crate) fn create_surface(
        &self,
        wanted: &CreateSurface,
        handles: &impl HandleTable,
    ) -> CudaResult<CUsurfObject> {
        let resource = resolve_resource(wanted.resource.0, handles)?;
        // SAFETY: the structure outlives the call, and the only handle in it is the driver's own.
        output(|surface| unsafe { (self.cuSurfObjectCreate)(surface, resource.as_c_ptr()) })
    }

    /// Has a stream map memory into sparse arrays, or unmap it.
    ///
    /// `memory_of` gives the allocation behind an id, and `ordinal_of` the driver's number for a device of the session.
    pub(crate) fn map_arrays(
        &self,
        stream: StreamHandle,
        list: &[Raw<flat::CUarrayMapInfo>],
        handles: &impl HandleTable,
        mut memory_of: impl FnMut(MemoryId) -> CudaResult<MemoryHandle>,
        ordinal_of: impl Fn(u32) -> CudaResult<CUdevice>,
    ) -> CudaResult {
        let mut list = Vec::from_iter(list.iter().map(|item| item.0));
        for item in &mut list {
            let array = *item.resource.array();
            let array = match item.resourceType {
                CU_RESOURCE_TYPE_MIPMAPPED_ARRAY => handles.get_by_bits::<MipmapId>(array)?.address(),
                _ => handles.get_by_bits::<ArrayId>(array)?.address(),
            };
            *item.resource.array_mut() = array as u64;
            let memory = item.memHandle.memHandle_mut();
            if *memory != 0 {
                *memory = memory_of(MemoryId::from_handle(*memory)?)?.0;
            }
            let ordinal = ordinal_of(item.deviceBitMask.trailing_zeros())?;
            item.deviceBitMask = 1u32.checked_shl(ordinal as u32).ok_or(CUDA_ERROR_INVALID_DEVICE)?;
        }
        // SAFETY: the list is as long as the call is told, and every handle in it is now the driver's own.
        status(unsafe { (self.cuMemMapArrayAsync)(list.as_mut_ptr().cast(), list.len() as u32, stream.0) })
    }
}
