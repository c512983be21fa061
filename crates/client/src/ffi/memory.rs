//! The handlers about memory that take lists, descriptors, or memory of the program's.

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{MemoryId, PoolId};

use crate::api;
use crate::api::host_memory::{managed, pinned};
use crate::errors::{Outcome, require};
use crate::ffi::{arguments, flatten};
use crate::objects::streams::StreamHandle;
use crate::process::ids::Handle;
use crate::sys::pages::HostPages;
use crate::sys::pointer::Ptr;

/// Handles `cuMemHostRegister`.
pub unsafe fn register(address: u64, len_bytes: usize, flags: u32) -> Outcome {
    let end = address.checked_add(len_bytes as u64).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    // SAFETY: the program vouches for the memory until it unregisters it, which releases the pages.
    let pages = unsafe { HostPages::of_program(address..end) };
    pinned::register(pages, flags)
}

/// Handles `cuMemPrefetchBatchAsync` and `cuMemDiscardAndPrefetchBatchAsync`.
pub unsafe fn prefetch_batch(
    addresses: Ptr<u64>,
    lens: Ptr<usize>,
    count: usize,
    locations: Ptr<CUmemLocation>,
    run_starts: Ptr<usize>,
    run_count: usize,
    flags: u64,
    stream: StreamHandle,
) -> Outcome {
    require(flags == 0)?;
    // SAFETY: the program vouches that the first two lists have `count` items, and the others `run_count`.
    unsafe {
        for (index, location) in arguments::read_runs(count, locations, run_starts, run_count)?.enumerate() {
            managed::prefetch(addresses.item(index).read()?, lens.item(index).read()?, location, 0, stream)?;
        }
    }
    Ok(())
}

/// Handles `cuMemDiscardBatchAsync`.
pub unsafe fn discard_batch(
    addresses: Ptr<u64>,
    lens: Ptr<usize>,
    count: usize,
    flags: u64,
    stream: StreamHandle,
) -> Outcome {
    // SAFETY: the program vouches that both lists have `count` items.
    unsafe { managed::discard(&addresses.read_list(count)?, &lens.read_list(count)?, flags, stream) }
}

/// Handles `cuMemSetAccess`.
pub unsafe fn set_access(address: u64, len_bytes: usize, wanted: Ptr<CUmemAccessDesc>, count: usize) -> Outcome {
    // SAFETY: the program vouches that the list has `count` items.
    let wanted = unsafe { wanted.read_list(count) }?;
    api::virtual_memory::set_access(address, len_bytes, &wanted)
}

/// Handles `cuMemPoolSetAccess`.
pub unsafe fn set_pool_access(pool: PoolId, wanted: Ptr<CUmemAccessDesc>, count: usize) -> Outcome {
    // SAFETY: the program vouches that the list has `count` items.
    let wanted = unsafe { wanted.read_list(count) }?;
    api::memory::pool_settings::set_access(pool, &wanted)
}

/// Handles `cuMemMapArrayAsync`.
pub unsafe fn map_arrays(list: Ptr<CUarrayMapInfo>, count: u32, stream: StreamHandle) -> Outcome {
    // SAFETY: the program vouches for `count` operations.
    let list = unsafe { flatten::read_list(list, count as usize) }?;
    api::array::map(list, stream)
}

/// Handles `cuStreamBatchMemOp`.
pub unsafe fn stream_operations(
    stream: StreamHandle,
    count: u32,
    list: Ptr<CUstreamBatchMemOpParams>,
    flags: u32,
) -> Outcome {
    require(flags == 0)?;
    // SAFETY: the program vouches for `count` operations.
    let operations = unsafe { flatten::read_list(list, count as usize) }?;
    api::stream_memory::run(stream, operations)
}

/// Gives the program the descriptor that `export` makes.
///
/// # Safety
/// `out` must be null, or writable for a handle of the type `kind`.
unsafe fn give_descriptor(
    out: Ptr<c_void>,
    kind: CUmemAllocationHandleType,
    export: impl FnOnce() -> Outcome<OwnedFd>,
) -> Outcome {
    require(!out.is_null() && kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)?;
    let descriptor = export()?.into_raw_fd();
    // SAFETY: the caller vouches for the pointer, and this type of handle is an `int`.
    unsafe { out.cast().write(descriptor) }
}

/// Borrows the descriptor that a shareable handle is.
///
/// # Safety
/// The descriptor must stay open during `'a`.
unsafe fn borrow_descriptor<'a>(handle: u64, kind: CUmemAllocationHandleType) -> Outcome<BorrowedFd<'a>> {
    require(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && handle as i32 >= 0)?;
    // SAFETY: the caller vouches for the descriptor, which is not negative.
    Ok(unsafe { BorrowedFd::borrow_raw(handle as i32) })
}

/// Handles `cuMemExportToShareableHandle`.
pub unsafe fn export_physical(out: Ptr<c_void>, id: MemoryId, kind: CUmemAllocationHandleType, flags: u64) -> Outcome {
    require(flags == 0)?;
    // SAFETY: the program vouches for room for the handle.
    unsafe { give_descriptor(out, kind, || api::ipc::export_physical(id)) }
}

/// Handles `cuMemImportFromShareableHandle`.
pub unsafe fn import_physical(out: &mut Handle<MemoryId>, handle: u64, kind: CUmemAllocationHandleType) -> Outcome {
    // SAFETY: the program lends the descriptor for this call.
    let file = unsafe { borrow_descriptor(handle, kind) }?;
    *out = api::ipc::import_physical(file)?.into();
    Ok(())
}

/// Handles `cuMemPoolExportToShareableHandle`.
pub unsafe fn export_pool(out: Ptr<c_void>, id: PoolId, kind: CUmemAllocationHandleType, flags: u64) -> Outcome {
    require(flags == 0)?;
    // SAFETY: the program vouches for room for the handle.
    unsafe { give_descriptor(out, kind, || api::ipc::export_pool(id)) }
}

/// Handles `cuMemPoolImportFromShareableHandle`.
pub unsafe fn import_pool(
    out: &mut Handle<PoolId>,
    handle: u64,
    kind: CUmemAllocationHandleType,
    flags: u64,
) -> Outcome {
    require(flags == 0)?;
    // SAFETY: the program lends the descriptor for this call.
    let file = unsafe { borrow_descriptor(handle, kind) }?;
    *out = api::ipc::import_pool(file)?.into();
    Ok(())
}
