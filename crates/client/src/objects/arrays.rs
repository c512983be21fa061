//! Arrays and mipmaps. The driver allocates their memory by itself, so that memory is paid by an estimate of its size.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_base::Map;
use outboard_protocol::calls::{AnyId, ContextId};

use crate::errors::Outcome;
use crate::memory::credit;
use crate::memory::mappings::{self, HasMappings};
use crate::process::context::Context;

/// An array, a mipmap, or a level or plane of one.
#[derive(Clone, Copy)]
pub struct Array {
    /// The array's context.
    pub context: &'static Context,
    /// The array's size and format.
    pub shape: flat::CUDA_ARRAY3D_DESCRIPTOR,
    /// What has been paid for the array.
    pub paid_bytes: u64,
    /// For a level or a plane, the mipmap or array that it dies with.
    pub parent: Option<AnyId>,
}

impl Array {
    /// Returns the size of one element. A compressed or planar format has none.
    pub fn element_bytes(&self) -> Option<u64> {
        outboard_abi::element_bytes(self.shape.Format, self.shape.NumChannels)
    }

    /// Returns an estimate of the memory that the driver allocates for one level of this shape.
    pub fn estimated_bytes(&self) -> u64 {
        if self.shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) != 0 {
            // The program brings the memory.
            return 0;
        }
        let element_bytes = self.element_bytes().unwrap_or(self.shape.NumChannels.into());
        let lengths = [self.shape.Width, self.shape.Height, self.shape.Depth].map(|length| length.max(1) as u64);
        lengths.into_iter().fold(element_bytes, u64::saturating_mul)
    }
}

/// All arrays and mipmaps.
#[derive(Default)]
pub struct Arrays(Map<AnyId, Array>);

/// The client's lock, held, with access to the [`Arrays`].
pub trait HasArrays: HasMappings {
    /// Returns the arrays.
    fn arrays(&mut self) -> &mut Arrays;
}

impl Arrays {
    /// Returns an array or a mipmap.
    pub fn get(&self, id: impl Into<AnyId>) -> Outcome<Array> {
        self.0.get(&id.into()).copied().ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Adds an array or a mipmap.
    pub fn insert(&mut self, id: impl Into<AnyId>, array: Array) {
        self.0.insert(id.into(), array);
    }

    /// Forgets the levels or planes of a mipmap or array that has been destroyed.
    pub fn forget_parts_of(&mut self, parent: AnyId) {
        self.0.retain(|_, part| part.parent != Some(parent));
    }
}

/// Forgets an array that the worker has been told to destroy, and gives up its memory.
pub fn forget(lock: &mut impl HasArrays, id: AnyId) -> Outcome {
    let array = lock.arrays().0.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    mappings::release_array(lock, id)?;
    credit::refund_fixed(lock, array.context, array.paid_bytes)
}

/// Forgets the arrays of a context that is being destroyed.
pub fn forget_all_of(lock: &mut impl HasArrays, context: ContextId) -> Outcome {
    let owned = lock.arrays().0.iter().filter(|(_, array)| array.context.id == context);
    Vec::from_iter(owned.map(|(id, _)| *id)).into_iter().try_for_each(|id| forget(lock, id))
}
