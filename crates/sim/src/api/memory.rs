//! Device memory, and the virtual memory calls.
//!
//! A device address is not a host address: as with a real card, the host crashes if it touches one.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::os::unix::fs::FileExt;

use super::device::ordinal;
use super::*;
use crate::ledger::{self, Share};
use crate::space::{self, Allocation, Origin, Pages, Region};
use crate::state::{Physical, Reservation};
use crate::work::Given;

const GRANULE_BYTES: u64 = 2 << 20;
/// An exportable allocation's file ends in this, then its location's type and id.
const TRAILER_MAGIC: [u8; 8] = *b"simgpu\x00\x01";
const TRAILER_BYTES: u64 = 16;

pub unsafe fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> Result {
    offer(free, ledger::free_bytes(current()?.device)? as usize);
    offer(total, crate::config().memory_bytes as usize);
    Ok(())
}

/// A device's number, or nothing for the host.
unsafe fn device_of(location: CUmemLocation) -> Result<Option<usize>> {
    match location.type_ {
        CU_MEM_LOCATION_TYPE_DEVICE => ordinal(location.__bindgen_anon_1.id).map(Some),
        CU_MEM_LOCATION_TYPE_HOST | CU_MEM_LOCATION_TYPE_HOST_NUMA => state::usable().map(|()| None),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

fn in_granules(values: &[u64]) -> Result {
    valid(values.iter().all(|value| value.is_multiple_of(GRANULE_BYTES)))
}

pub unsafe fn cuMemAddressReserve(
    out: *mut CUdeviceptr,
    len: usize,
    alignment: usize,
    hint: CUdeviceptr,
    flags: c_ulonglong,
) -> Result {
    let (mut state, len_bytes) = (enter()?, len as u64);
    in_granules(&[len_bytes, hint])?;
    valid(len > 0 && flags == 0 && (alignment == 0 || alignment.is_power_of_two()))?;
    let alignment = GRANULE_BYTES.max(alignment as u64);
    let at_hint = Pages::inaccessible(hint, len_bytes).ok().filter(|it| it.address.is_multiple_of(alignment));
    let pages = at_hint.map_or_else(|| Pages::inaccessible(0, len_bytes.saturating_add(alignment)), Ok)?;
    let address = pages.address.next_multiple_of(alignment);
    put(out, address)?;
    state.reservations.insert(address, Reservation { len_bytes, _pages: pages });
    Ok(())
}

pub unsafe fn cuMemAddressFree(address: CUdeviceptr, len: usize) -> Result {
    let mut state = enter()?;
    valid(state.reservations.get(&address).is_some_and(|it| it.len_bytes == len as u64))?;
    valid(!space::read().overlaps(address, len as u64))?;
    state.reservations.remove(&address);
    Ok(())
}

pub fn is_reserved(state: &State, address: u64, len_bytes: u64) -> bool {
    let last = state.reservations.range(..=address).next_back();
    last.is_some_and(|(start, it)| (address - start).saturating_add(len_bytes) <= it.len_bytes)
}

pub unsafe fn cuMemCreate(
    out: *mut CUmemGenericAllocationHandle,
    len: usize,
    properties: *const CUmemAllocationProp,
    flags: c_ulonglong,
) -> Result {
    let (properties, len_bytes) = (get(properties)?, len as u64);
    let device = device_of(properties.location)?;
    in_granules(&[len_bytes])?;
    valid(len > 0 && flags == 0 && properties.type_ == CU_MEM_ALLOCATION_TYPE_PINNED && !out.is_null())?;
    require(properties.requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED)?;
    let share = device.map(|device| Share::take(device, len_bytes)).transpose()?;
    let create_file = || {
        let (kind, id) = (properties.location.type_, properties.location.__bindgen_anon_1.id);
        let file = ledger::memory_file()?;
        file.write_all_at(&[&TRAILER_MAGIC[..], &kind.to_le_bytes(), &id.to_le_bytes()].concat(), len_bytes)
            .map(|()| file)
    };
    let needs_file = device.is_none() || properties.requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE;
    let file = needs_file.then(create_file).transpose().or(Err(CUDA_ERROR_OUT_OF_MEMORY))?;
    let pages =
        file.as_ref().map_or_else(|| Pages::zeroed(len_bytes), |it| Pages::of_file(it.as_fd(), 0, len_bytes))?;
    put(
        out,
        enter()?.physical.add(Arc::new(Physical { pages, file, properties: Given(properties), _share: share })) as _,
    )
}

fn physical(state: &State, handle: CUmemGenericAllocationHandle) -> Result<Arc<Physical>> {
    state.physical.get(handle as Handle).cloned().or(Err(CUDA_ERROR_INVALID_VALUE))
}

/// The memory stays until its last mapping has gone too.
pub unsafe fn cuMemRelease(handle: CUmemGenericAllocationHandle) -> Result {
    let released = enter()?.physical.remove(handle as Handle);
    valid(released.is_ok())
}

pub unsafe fn cuMemMap(
    address: CUdeviceptr,
    len: usize,
    offset: usize,
    handle: CUmemGenericAllocationHandle,
    flags: c_ulonglong,
) -> Result {
    let (state, len_bytes) = (enter()?, len as u64);
    let physical = physical(&state, handle)?;
    in_granules(&[address, len_bytes])?;
    valid(len > 0 && len_bytes <= physical.pages.len_bytes && flags == 0 && is_reserved(&state, address, len_bytes))?;
    // A real driver maps an allocation whole or not at all.
    require(offset == 0 && len_bytes == physical.pages.len_bytes, CUDA_ERROR_NOT_SUPPORTED)?;
    let (mut space, host) = (space::write(), physical.pages.address);
    valid(!space.overlaps(address, len_bytes))?;
    let region = Region { len_bytes, host, readers: 0, writers: 0, origin: Origin::Mapped, owner: Some(physical) };
    space.regions.insert(address, region);
    Ok(())
}

/// The mappings that a range consists of. It must have no gaps, and cut none of them.
fn whole_mappings(space: &space::Space, address: u64, len: usize) -> Result<Vec<u64>> {
    let (mut starts, mut next) = (Vec::new(), address);
    while next - address < len as u64 {
        starts.push(next);
        next += space
            .regions
            .get(&next)
            .filter(|it| it.origin == Origin::Mapped)
            .ok_or(CUDA_ERROR_INVALID_VALUE)?
            .len_bytes;
    }
    valid(len > 0 && next - address == len as u64).map(|()| starts)
}

/// Lets the host use a mapping of host memory at its device address, or takes that away. Others are left alone.
unsafe fn expose(address: u64, region: &Region, access: CUmemAccess_flags) -> Result {
    let physical = region.owner.as_ref().and_then(|owner| owner.downcast_ref::<Physical>());
    let on_host = physical.filter(|it| it.properties.0.location.type_ != CU_MEM_LOCATION_TYPE_DEVICE);
    let Some(file) = on_host.and_then(|it| it.file.as_ref()) else {
        return require(access == CU_MEM_ACCESS_FLAGS_PROT_NONE, CUDA_ERROR_NOT_SUPPORTED);
    };
    let (protection, flags, fd) = match access {
        CU_MEM_ACCESS_FLAGS_PROT_NONE => {
            (libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1)
        }
        CU_MEM_ACCESS_FLAGS_PROT_READ => (libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd()),
        _ => (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd()),
    };
    // The range lies in a reservation, which is ours to replace.
    let mapped =
        libc::mmap(address as *mut c_void, region.len_bytes as usize, protection, flags | libc::MAP_FIXED, fd, 0);
    require(mapped != libc::MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY)
}

/// Like the real one, it does not wait for work that uses the range.
pub unsafe fn cuMemUnmap(address: CUdeviceptr, len: usize) -> Result {
    state::usable()?;
    let mut space = space::write();
    for start in whole_mappings(&space, address, len)? {
        space.regions.remove(&start).map_or(Ok(()), |region| expose(start, &region, CU_MEM_ACCESS_FLAGS_PROT_NONE))?;
    }
    Ok(())
}

pub unsafe fn cuMemSetAccess(address: CUdeviceptr, len: usize, rights: *const CUmemAccessDesc, count: usize) -> Result {
    let read = |it: &CUmemAccessDesc| {
        valid(matches!(it.flags, 0 | CU_MEM_ACCESS_FLAGS_PROT_READ | CU_MEM_ACCESS_FLAGS_PROT_READWRITE))?;
        Ok((device_of(it.location)?, it.flags))
    };
    let rights = list(rights, count)?.iter().map(read).collect::<Result<Vec<_>>>()?;
    valid(!rights.is_empty())?;
    let mut space = space::write();
    for start in whole_mappings(&space, address, len)? {
        let Some(region) = space.regions.get_mut(&start) else { continue };
        for &(device, access) in &rights {
            let Some(device) = device else {
                expose(start, region, access)?;
                continue;
            };
            let set = |devices: u64, allowed: bool| devices & !(1 << device) | u64::from(allowed) << device;
            region.readers = set(region.readers, access != CU_MEM_ACCESS_FLAGS_PROT_NONE);
            region.writers = set(region.writers, access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        }
    }
    Ok(())
}

pub unsafe fn cuMemExportToShareableHandle(
    out: *mut c_void,
    handle: CUmemGenericAllocationHandle,
    kind: CUmemAllocationHandleType,
    flags: c_ulonglong,
) -> Result {
    let physical = physical(&*enter()?, handle)?;
    valid(kind == physical.properties.0.requestedHandleTypes && kind != 0 && flags == 0 && !out.is_null())?;
    let file = physical.file.as_ref().and_then(|file| file.try_clone().ok()).ok_or(CUDA_ERROR_OPERATING_SYSTEM)?;
    put(out.cast(), file.into_raw_fd())
}

/// The memory goes on counting against the process that made it.
pub unsafe fn cuMemImportFromShareableHandle(
    out: *mut CUmemGenericAllocationHandle,
    fd: *mut c_void,
    kind: CUmemAllocationHandleType,
) -> Result {
    require(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED)?;
    valid(fd.addr() as c_int >= 0 && !out.is_null())?;
    let read = || {
        let file = File::from(BorrowedFd::borrow_raw(fd.addr() as c_int).try_clone_to_owned().ok()?);
        let (len_bytes, mut trailer) = (file.metadata().ok()?.len().checked_sub(TRAILER_BYTES)?, [0; 16]);
        file.read_exact_at(&mut trailer, len_bytes).ok()?;
        Some((file, len_bytes, u64::from_le_bytes(trailer.strip_prefix(&TRAILER_MAGIC)?.try_into().ok()?)))
    };
    let (file, len_bytes, location) = read().ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let mut properties =
        CUmemAllocationProp { type_: CU_MEM_ALLOCATION_TYPE_PINNED, requestedHandleTypes: kind, ..Default::default() };
    (properties.location.type_, properties.location.__bindgen_anon_1.id) = (location as u32, (location >> 32) as c_int);
    let pages = Pages::of_file(file.as_fd(), 0, len_bytes)?;
    let physical = Physical { pages, file: Some(file), properties: Given(properties), _share: None };
    put(out, enter()?.physical.add(Arc::new(physical)) as _)
}

pub unsafe fn cuMemAlloc_v2(out: *mut CUdeviceptr, len: usize) -> Result {
    let mut state = enter()?;
    let context = state.current()?;
    valid(len > 0).and_then(|()| state.forbid_by_mode())?;
    let (share, memory) = (Share::take(context.device, len as u64)?, Allocation::new(len as u64)?);
    put(out, memory.address())?;
    state.allocations.0.insert(memory.address() as Handle, (context.handle, memory, share));
    Ok(())
}

pub unsafe fn cuMemFree_v2(address: CUdeviceptr) -> Result {
    super::context::cuCtxSynchronize()?;
    valid(address == 0 || enter()?.allocations.remove(address as Handle).is_ok())
}

pub unsafe fn cuMemGetAddressRange_v2(start: *mut CUdeviceptr, len_bytes: *mut usize, address: CUdeviceptr) -> Result {
    state::usable()?;
    let space = space::read();
    let (found, region) = space.find(address).ok_or(CUDA_ERROR_NOT_FOUND)?;
    put(start, found)?;
    put(len_bytes, region.len_bytes as usize)
}

/// Answers only whether memory is managed, which only variables here are.
pub unsafe fn cuPointerGetAttribute(out: *mut c_void, attribute: CUpointer_attribute, address: CUdeviceptr) -> Result {
    state::usable().and(require(attribute == CU_POINTER_ATTRIBUTE_IS_MANAGED, CUDA_ERROR_NOT_SUPPORTED))?;
    let origin = space::read().find(address).ok_or(CUDA_ERROR_INVALID_VALUE)?.1.origin;
    put(out.cast(), c_uint::from(origin == Origin::Managed))
}
