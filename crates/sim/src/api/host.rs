//! Pinned host memory, which has the same address on every device.
#![allow(unsafe_code)]

use super::*;
use crate::raw::{Access, CallerMemory, Pages, system};
use crate::space::{self, Backing, DeviceSet, Region};

/// Lets the devices use a range of the caller's memory.
///
/// # Safety
/// The range must stay mapped while any work uses it, and be writable unless `flags` says that it is read-only.
pub unsafe fn cuMemHostRegister_v2(start: *mut c_void, len_bytes: usize, flags: c_uint) -> Result {
    let context = current_context()?;
    let address = start as u64;
    valid(address != 0 && len_bytes > 0 && flags < 16 && address.checked_add(len_bytes as u64).is_some())?;
    valid(lock_state()?.reservation_of(address, 1).is_none())?;
    valid(system::is_mapped(start.addr(), len_bytes))?;
    let is_read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY != 0;
    let access = if is_read_only { Access::Read } else { Access::Write };
    let writers = if is_read_only { DeviceSet::NONE } else { DeviceSet::ALL };
    // SAFETY: the address is not null, and the caller vouches for the range.
    let memory = unsafe { CallerMemory::new(address, len_bytes as u64, access) };
    let mut space = space::write();
    require(!space.overlaps(address, len_bytes as u64), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)?;
    space.regions.insert(address, Region::new(Backing::Registered(memory, context.id), DeviceSet::ALL, writers));
    Ok(())
}

/// Removes the region that starts at an address. Fails with `otherwise` if no region of the right kind holds it.
fn remove_region(address: u64, is_right_kind: fn(&Backing) -> bool, otherwise: CUresult) -> Result {
    check_callable()?;
    let mut space = space::write();
    let (start, region) = space.find(address).ok_or(otherwise)?;
    require(is_right_kind(&region.backing), otherwise)?;
    valid(start == address)?;
    space.regions.remove(&start);
    Ok(())
}

/// Undoes [`cuMemHostRegister_v2`].
pub fn cuMemHostUnregister(start: *mut c_void) -> Result {
    let is_registered = |backing: &Backing| matches!(backing, Backing::Registered(..));
    remove_region(start as u64, is_registered, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
}

/// Allocates pinned memory.
pub fn cuMemHostAlloc(out: Out<*mut c_void>, len_bytes: usize, flags: c_uint) -> Result {
    let context = current_context()?;
    valid(flags < 8)?;
    lock_state()?.forbid_by_capture_mode()?;
    if len_bytes == 0 {
        return out.write(null_mut::<c_void>());
    }
    let pages = Pages::zeroed(len_bytes as u64)?;
    let address = pages.address();
    out.write(address as *mut c_void)?;
    let region = Region::new(Backing::HostAllocated(pages, context.id), DeviceSet::ALL, DeviceSet::ALL);
    space::write().regions.insert(address, region);
    Ok(())
}

/// Frees what [`cuMemHostAlloc`] allocated. A null pointer is accepted.
pub fn cuMemFreeHost(start: *mut c_void) -> Result {
    if start.is_null() {
        return check_callable();
    }
    remove_region(start as u64, |backing| matches!(backing, Backing::HostAllocated(..)), CUDA_ERROR_INVALID_VALUE)
}
