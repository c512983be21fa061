//! Texture and surface objects. Kernels consume them, so the client is given the driver's own values.

use std::mem::offset_of;

use outboard_abi::Plain;
use outboard_abi::cuda::*;
use outboard_wire::request::Texture;
use outboard_wire::{Id, Kind};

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
}
