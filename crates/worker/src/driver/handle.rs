//! The driver's handles, as values that only this layer can make.

use std::any::TypeId;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ObjectId, TypedId};

use super::result::CudaResult;

/// A handle that the driver has given out. `T` is the opaque type that the handle points to.
#[repr(transparent)]
pub struct Handle<T>(pub(super) *mut T);

/// A `CUcontext`.
pub type ContextHandle = Handle<CUctx_st>;
/// A `CUstream`.
pub type StreamHandle = Handle<CUstream_st>;
/// A `CUevent`.
pub type EventHandle = Handle<CUevent_st>;
/// A `CUgraph`.
pub type GraphHandle = Handle<CUgraph_st>;
/// A `CUgraphNode`.
pub type NodeHandle = Handle<CUgraphNode_st>;

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Handle<T> {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Handle<T> {
    /// Returns the handle's value, by which the object can be recognised when the driver names it again.
    pub fn address(self) -> usize {
        self.0 as usize
    }

    /// Whether the driver has named no object.
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Makes a handle with any value, for a test that never gives it to a driver.
    #[cfg(test)]
    pub fn for_test(address: usize) -> Handle<T> {
        Handle(address as *mut T)
    }
}

impl StreamHandle {
    /// The stream of a call that names none.
    pub const NULL: StreamHandle = Handle(std::ptr::null_mut());
    /// The legacy stream of the current context, which `cuda.h` calls `CU_STREAM_LEGACY`.
    pub const LEGACY: StreamHandle = Handle(1 as CUstream);
}

/// A handle of any type, for a table that holds them all.
#[derive(Clone, Copy)]
pub struct AnyHandle {
    address: usize,
    target: TypeId,
}

impl<T: 'static> From<Handle<T>> for AnyHandle {
    fn from(handle: Handle<T>) -> AnyHandle {
        AnyHandle { address: handle.address(), target: TypeId::of::<T>() }
    }
}

impl AnyHandle {
    /// Returns the handle's value.
    pub fn address(self) -> usize {
        self.address
    }

    /// Returns the handle with its type, or `None` if it has another type.
    pub fn downcast<T: 'static>(self) -> Option<Handle<T>> {
        (self.target == TypeId::of::<T>()).then_some(Handle(self.address as *mut T))
    }
}

/// A table of the handles behind a client's ids. Wrappers use it for ids that lie inside a structure of `cuda.h`.
pub trait HandleTable {
    /// Returns the handle of an object, or else the driver's error for a bad handle of that kind.
    fn get<O: ObjectId>(&self, id: O) -> CudaResult<Handle<O::Target>>;

    /// As [`HandleTable::get`], for an id that has arrived as a plain number.
    fn get_by_bits<O: ObjectId>(&self, bits: u64) -> CudaResult<Handle<O::Target>> {
        self.get(<O as TypedId>::from_handle(bits)?)
    }
}
