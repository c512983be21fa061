//! Converts one raw argument into the type that its handler takes.
//!
//! | The handler takes | For |
//! |---|---|
//! | `&T`, `&mut T`, `&CStr` | a pointer to one value. Null is refused, unless the type is in an `Option` |
//! | `EventId` and the like | a handle. One of another kind gets the driver's error, as does null outside an `Option` |
//! | `&mut Handle<EventId>` and the like | a pointer to a handle that the call makes |
//! | `StreamHandle`, `KernelHandle` | a stream, and a function or kernel |
//! | `u64` | any pointer, as a number that is not followed |
//! | [`Ptr`] | any pointer, for a handler in this layer to follow |

use std::ffi::{CStr, c_char, c_void};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    ArrayId, CodeId, ContextId, EventId, FunctionId, GraphExecId, GraphId, GreenContextId, KernelId, LinkerId,
    MemoryId, MemoryRef, MipmapId, NodeId, PoolId, ResourceSetId, StreamId, SurfaceRefId, TextureRefId, UserObjectId,
};

use crate::errors::{Outcome, require};
use crate::objects;
use crate::objects::code::code_table::KernelHandle;
use crate::objects::streams::StreamHandle;
use crate::process::ids::Handle;
use crate::sys::pointer::Ptr;

/// A type that a handler can take for an argument of the C type `R`.
pub trait FromRaw<R>: Sized {
    /// Converts the argument.
    ///
    /// # Safety
    /// A pointer must be null, or valid for as long as the driver's call would use it.
    unsafe fn from_raw(raw: R) -> Outcome<Self>;
}

/// A type that can lie where the program has an `R`.
///
/// # Safety
/// Both types must have the same size, and all that is valid as either must be valid as the other.
pub unsafe trait SameLayoutAs<R> {}

// SAFETY: both are the same type.
unsafe impl<T> SameLayoutAs<T> for T {}
// SAFETY: both are 64-bit words, on every machine that the client is built for.
unsafe impl<T> SameLayoutAs<*mut T> for u64 {}
// SAFETY: as above.
unsafe impl<T> SameLayoutAs<*const T> for u64 {}
// SAFETY: both are bytes.
unsafe impl SameLayoutAs<i8> for u8 {}
// SAFETY: memory that has no type is made of bytes.
unsafe impl SameLayoutAs<c_void> for u8 {}

impl<T: Copy> FromRaw<T> for T {
    unsafe fn from_raw(raw: T) -> Outcome<T> {
        Ok(raw)
    }
}

/// Defines conversions that follow no pointer.
macro_rules! by_value {
    ($([$($generic:tt)*] $raw:ty => $to:ty = $convert:expr;)*) => {$(
        impl<$($generic)*> FromRaw<$raw> for $to {
            unsafe fn from_raw(raw: $raw) -> Outcome<Self> {
                let convert: fn($raw) -> Outcome<Self> = $convert;
                convert(raw)
            }
        }
    )*};
}

by_value! {
    [T] *mut T => u64 = |raw| Ok(raw as u64);
    [T] *const T => u64 = |raw| Ok(raw as u64);
    [R, T: SameLayoutAs<R>] *mut R => Ptr<T> = |raw| Ok(Ptr::new(raw).cast());
    [R, T: SameLayoutAs<R>] *const R => Ptr<T> = |raw| Ok(Ptr::new(raw).cast());
    [] CUstream => StreamHandle = |raw| Ok(StreamHandle(raw as u64));
    [] CUfunction => KernelHandle = |raw| KernelHandle::from_bits(raw as u64);
    [] CUkernel => KernelHandle = |raw| KernelHandle::from_bits(raw as u64);
    [] CUgraphExec => GraphExecId = |raw| objects::graphs::instance_behind(raw as u64);
    [] CUdeviceptr => MemoryRef = |raw| Ok(MemoryRef::Device(raw));
    [] *mut c_void => MemoryRef = |raw| Ok(MemoryRef::Host(raw as u64));
    [] *const c_void => MemoryRef = |raw| Ok(MemoryRef::Host(raw as u64));
}

/// Defines the conversions of each C type of handle to its id.
macro_rules! handles {
    ($($raw:ty => $id:ty,)*) => {$(
        by_value! {
            [] $raw => $id = |raw| Handle::from_bits(raw as u64).id();
            [] $raw => Option<$id> = |raw| Handle::from_bits(raw as u64).optional_id();
        }

        // SAFETY: both are 64-bit words, for which any value is valid.
        unsafe impl SameLayoutAs<$raw> for Handle<$id> {}
    )*};
}

handles! {
    CUarray => ArrayId,
    CUcontext => ContextId,
    CUdevResourceDesc => ResourceSetId,
    CUevent => EventId,
    CUfunction => FunctionId,
    CUgraph => GraphId,
    CUgraphNode => NodeId,
    CUgreenCtx => GreenContextId,
    CUkernel => KernelId,
    CUlibrary => CodeId,
    CUlinkState => LinkerId,
    CUmemGenericAllocationHandle => MemoryId,
    CUmemoryPool => PoolId,
    CUmipmappedArray => MipmapId,
    CUmodule => CodeId,
    CUstream => StreamId,
    CUsurfref => SurfaceRefId,
    CUtexref => TextureRefId,
    CUuserObject => UserObjectId,
}

// SAFETY: both are 64-bit words, for which any value is valid.
unsafe impl SameLayoutAs<CUgraphExec> for Handle<GraphExecId> {}

/// Defines conversions of a pointer to a reference, both optional and required.
macro_rules! by_reference {
    ($($raw:ty => $to:ty = $borrow:ident;)*) => {$(
        impl<'a, R, T: SameLayoutAs<R>> FromRaw<$raw> for Option<$to> {
            unsafe fn from_raw(raw: $raw) -> Outcome<Self> {
                let raw = raw as *mut T;
                require(raw.is_aligned())?;
                // SAFETY: the caller vouches for the pointer, and `SameLayoutAs` for the type.
                Ok(unsafe { raw.$borrow() })
            }
        }

        impl<'a, R, T: SameLayoutAs<R>> FromRaw<$raw> for $to {
            unsafe fn from_raw(raw: $raw) -> Outcome<Self> {
                // SAFETY: the caller vouches for the pointer.
                unsafe { Option::<$to>::from_raw(raw) }?.ok_or(CUDA_ERROR_INVALID_VALUE)
            }
        }
    )*};
}

by_reference! {
    *mut R => &'a mut T = as_mut;
    *mut R => &'a T = as_ref;
    *const R => &'a T = as_ref;
}

impl FromRaw<*const c_char> for Option<&CStr> {
    unsafe fn from_raw(raw: *const c_char) -> Outcome<Self> {
        // SAFETY: the caller vouches for the string.
        Ok(if raw.is_null() { None } else { Some(unsafe { CStr::from_ptr(raw) }) })
    }
}

impl FromRaw<*const c_char> for &CStr {
    unsafe fn from_raw(raw: *const c_char) -> Outcome<Self> {
        // SAFETY: the caller vouches for the string.
        unsafe { Option::<&CStr>::from_raw(raw) }?.ok_or(CUDA_ERROR_INVALID_VALUE)
    }
}

/// Returns what holds for each item of a batch, of which the program gives one value for each run of items.
///
/// # Safety
/// `values` and `run_starts` must each be null or have `run_count` items.
pub unsafe fn read_runs<T: Copy>(
    item_count: usize,
    values: Ptr<T>,
    run_starts: Ptr<usize>,
    run_count: usize,
) -> Outcome<impl Iterator<Item = T>> {
    // SAFETY: the caller vouches for the list.
    let run_starts = unsafe { run_starts.read_list(run_count) }?;
    require(item_count > 0 && run_starts.first() == Some(&0) && run_starts.is_sorted())?;
    // SAFETY: the caller vouches for the list.
    let values = unsafe { values.read_list(run_count) }?;
    Ok((0..item_count).map(move |index| values[run_starts.partition_point(|start| *start <= index) - 1]))
}
