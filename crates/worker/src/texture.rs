//! Texture and surface objects, and the memory of sparse arrays. Kernels consume the objects, so the client is given
//! the driver's own values.

use std::mem::offset_of;

use outboard_abi::Plain;
use outboard_abi::cuda::*;
use outboard_protocol::calls::{Id, Kind, Raw, Texture};

use crate::memory::Piece;
use crate::worker::{Outcome, Worker};

impl Worker {
    pub fn create_texture(&mut self, wanted: &Texture) -> Outcome {
        let mut resource = wanted.resource.0;
        let kind = match resource.resType {
            CU_RESOURCE_TYPE_ARRAY => Some(Kind::Array),
            CU_RESOURCE_TYPE_MIPMAPPED_ARRAY => Some(Kind::Mipmap),
            _ => None,
        };
        if let Some(kind) = kind {
            let at = offset_of!(CUDA_RESOURCE_DESC, res);
            resource.set_field(at, self.handles.raw(kind, Id(resource.field(at)))?);
        }
        let view = wanted.view.as_ref().map_or(std::ptr::null(), |view| &raw const view.0);
        let object: u64 = match &wanted.texture {
            Some(texture) => made!(self.driver, cuTexObjectCreate(_, &raw const resource, &raw const texture.0, view)),
            None => made!(self.driver, cuSurfObjectCreate(_, &raw const resource)),
        }?;
        self.answer(object)
    }

    /// Memory that an array has used stays on the card: only the driver knows where it is mapped.
    pub fn map_arrays(&mut self, stream: CUstream, list: &[Raw<CUarrayMapInfo>]) -> Outcome {
        let mut list = Vec::from_iter(list.iter().map(|item| item.0));
        for item in &mut list {
            let (array_at, memory_at) = (offset_of!(CUarrayMapInfo, resource), offset_of!(CUarrayMapInfo, memHandle));
            let kind = if item.resourceType == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY { Kind::Mipmap } else { Kind::Array };
            item.set_field(array_at, self.handles.raw(kind, Id(item.field(array_at)))?);
            if let Some(memory) = Id(item.field(memory_at)).some() {
                item.set_field(memory_at, self.fix(Piece::Created(memory))?.handle);
            }
            let ordinal = self.ordinal(item.deviceBitMask.trailing_zeros())?;
            item.deviceBitMask = 1u32.checked_shl(ordinal as u32).ok_or(CUDA_ERROR_INVALID_DEVICE)?;
        }
        cu!(self.driver, cuMemMapArrayAsync(list.as_mut_ptr(), list.len() as u32, stream))
    }
}
