//! Texture and surface objects, and the memory of sparse arrays. Kernels consume the objects, so the client is given
//! the driver's own values.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_abi::flat::Flat;
use outboard_protocol::calls::{CreateSurface, CreateTexture, DeviceObject, Kind, Raw};

use crate::id::Id;
use crate::memory::Piece;
use crate::worker::{Outcome, Worker};

impl Worker {
    /// Puts the driver's handle in place of an array's id.
    fn resolved(&self, mut resource: flat::CUDA_RESOURCE_DESC) -> Outcome<flat::CUDA_RESOURCE_DESC> {
        let (kind, handle) = match resource.resType {
            CU_RESOURCE_TYPE_ARRAY => (Kind::Array, &mut resource.res.array_mut().hArray),
            CU_RESOURCE_TYPE_MIPMAPPED_ARRAY => (Kind::Mipmap, &mut resource.res.mipmap_mut().hMipmappedArray),
            _ => return Ok(resource),
        };
        *handle = self.handles.raw(kind, Id(*handle))? as u64;
        Ok(resource)
    }

    pub fn create_texture(&mut self, wanted: &CreateTexture) -> Outcome {
        let resource = self.resolved(wanted.resource.0)?;
        let view = wanted.view.as_ref().map_or(std::ptr::null(), |view| view.0.as_c_ptr());
        let handle = made!(self.driver, cuTexObjectCreate(_, resource.as_c_ptr(), wanted.sampling.0.as_c_ptr(), view))?;
        self.answer::<CreateTexture>(DeviceObject { handle })
    }

    pub fn create_surface(&mut self, wanted: &CreateSurface) -> Outcome {
        let resource = self.resolved(wanted.resource.0)?;
        let handle = made!(self.driver, cuSurfObjectCreate(_, resource.as_c_ptr()))?;
        self.answer::<CreateSurface>(DeviceObject { handle })
    }

    /// Memory that an array has used stays on the card: only the driver knows where it is mapped.
    pub fn map_arrays(&mut self, stream: CUstream, list: &[Raw<flat::CUarrayMapInfo>]) -> Outcome {
        let mut list = Vec::from_iter(list.iter().map(|item| item.0));
        for item in &mut list {
            let kind = if item.resourceType == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY { Kind::Mipmap } else { Kind::Array };
            *item.resource.array_mut() = self.handles.raw(kind, Id(*item.resource.array()))? as u64;
            if let Some(memory) = Id(*item.memHandle.memHandle()).some() {
                *item.memHandle.memHandle_mut() = self.fix(Piece::Created(memory))?.handle;
            }
            let ordinal = self.ordinal(item.deviceBitMask.trailing_zeros())?;
            item.deviceBitMask = 1u32.checked_shl(ordinal as u32).ok_or(CUDA_ERROR_INVALID_DEVICE)?;
        }
        cu!(self.driver, cuMemMapArrayAsync(list.as_mut_ptr().cast(), list.len() as u32, stream))
    }
}
