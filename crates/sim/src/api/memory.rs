//! Plain allocations of device memory, and queries of memory.
#![allow(unsafe_code)]

use super::*;
use crate::ledger;
use crate::objects::DeviceMemory;
use crate::space::{self, Backing};

/// Returns how much of the current device's memory no process holds, and its size.
pub fn cuMemGetInfo_v2(free_bytes: Out<usize>, total_bytes: Out<usize>) -> Result {
    free_bytes.write_optional(ledger::free_bytes(current_context()?.device)? as usize);
    total_bytes.write_optional(crate::config().memory_bytes as usize);
    Ok(())
}

/// Allocates memory on the current device.
pub fn cuMemAlloc_v2(out: Out<CUdeviceptr>, len_bytes: usize) -> Result {
    let mut state = lock_state()?;
    let context = state.current_context()?;
    valid(len_bytes > 0)?;
    state.forbid_by_capture_mode()?;
    let memory = DeviceMemory::new(&context, len_bytes as u64)?;
    let address = memory.allocation.address();
    out.write(address)?;
    state.buffers.insert(address, memory);
    Ok(())
}

/// Waits for the current context, and frees what [`cuMemAlloc_v2`] allocated. A null address is accepted.
pub fn cuMemFree_v2(address: CUdeviceptr) -> Result {
    super::context::cuCtxSynchronize()?;
    if address != 0 {
        lock_state()?.buffers.remove(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    }
    Ok(())
}

/// Returns the allocation or mapping that holds an address.
pub fn cuMemGetAddressRange_v2(start: Out<CUdeviceptr>, len_bytes: Out<usize>, address: CUdeviceptr) -> Result {
    check_callable()?;
    let space = space::read();
    let (region_start, region) = space.find(address).ok_or(CUDA_ERROR_NOT_FOUND)?;
    start.write(region_start)?;
    len_bytes.write(region.len_bytes() as usize)
}

/// Returns whether memory is managed, which only a module's variables can be. No other attribute is supported.
///
/// # Safety
/// `out` must be null, or writable for the attribute's type.
pub unsafe fn cuPointerGetAttribute(out: *mut c_void, attribute: CUpointer_attribute, address: CUdeviceptr) -> Result {
    check_callable()?;
    require(attribute == CU_POINTER_ATTRIBUTE_IS_MANAGED, CUDA_ERROR_NOT_SUPPORTED)?;
    // SAFETY: the caller vouches for the attribute's type, which is `unsigned int`.
    let out: Out<c_uint> = unsafe { Out::from_raw(out.cast::<c_uint>()) };
    let space = space::read();
    let (_, region) = space.find(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    out.write(matches!(region.backing, Backing::Managed(_)))
}
