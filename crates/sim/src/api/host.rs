//! Pinned host memory, which has the same address on every device.

use super::memory::is_reserved;
use super::*;
use crate::space::{self, Origin, Pages, Region};

pub unsafe fn cuMemHostRegister_v2(start: *mut c_void, len: usize, flags: c_uint) -> Result {
    let (context, address) = (current()?, start as u64);
    valid(len > 0 && flags < 16 && address.checked_add(len as u64).is_some())?;
    valid(!is_reserved(&*enter()?, address, 1))?;
    // This fails, and does nothing else, if any page of the range is not mapped.
    let skipped = start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
    valid(libc::msync(start.wrapping_byte_sub(skipped), len + skipped, libc::MS_ASYNC) == 0)?;
    let mut region = Region::identity(address, len as u64, Origin::Registered(context.handle));
    if flags & CU_MEMHOSTREGISTER_READ_ONLY != 0 {
        region.writers = 0;
    }
    let mut space = space::write();
    require(!space.overlaps(address, len as u64), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)?;
    space.regions.insert(address, region);
    Ok(())
}

/// Takes out the region that starts at an address, if it is of the right origin.
fn take_region(start: *mut c_void, is_right: fn(Origin) -> bool, otherwise: CUresult) -> Result {
    state::usable()?;
    let mut space = space::write();
    let (found, _) = space.find(start as u64).filter(|(_, region)| is_right(region.origin)).ok_or(otherwise)?;
    valid(found == start as u64 && space.regions.remove(&found).is_some())
}

pub unsafe fn cuMemHostUnregister(start: *mut c_void) -> Result {
    take_region(start, |origin| matches!(origin, Origin::Registered(_)), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
}

pub unsafe fn cuMemHostAlloc(out: *mut *mut c_void, len: usize, flags: c_uint) -> Result {
    let context = current()?;
    valid(flags < 8).and_then(|()| enter()?.forbid_by_mode())?;
    if len == 0 {
        return put(out, std::ptr::null_mut());
    }
    let pages = Pages::zeroed(len as u64)?;
    let (address, origin) = (pages.address, Origin::HostAllocated(context.handle));
    put(out, address as *mut c_void)?;
    let region = Region { owner: Some(Arc::new(pages)), ..Region::identity(address, len as u64, origin) };
    space::write().regions.insert(address, region);
    Ok(())
}

pub unsafe fn cuMemFreeHost(start: *mut c_void) -> Result {
    if start.is_null() {
        return state::usable();
    }
    take_region(start, |origin| matches!(origin, Origin::HostAllocated(_)), CUDA_ERROR_INVALID_VALUE)
}
