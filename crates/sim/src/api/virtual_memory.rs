//! The virtual memory calls: reserving addresses, creating physical memory, mapping it, and sharing it.
//!
//! A reserved address is not usable on the host: as with a real GPU, the host crashes if it touches one. The exception
//! is host memory to which `cuMemSetAccess` has given the host access.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd};
use std::os::unix::fs::FileExt;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::device::ordinal;
use super::*;
use crate::ledger::{self, Charge};
use crate::objects::Reservation;
use crate::raw::{Access, Pages, ReservedPages};
use crate::space::{self, AddressSpace, Backing, DeviceSet, Physical, Region};

/// The granularity of all addresses and lengths in these calls.
const GRANULE_BYTES: u64 = 2 << 20;
const TRAILER_MAGIC: [u8; 8] = *b"simgpu\x00\x01";

/// What follows the memory in the file of an exportable allocation, and tells the importer where the memory lies.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Trailer {
    magic: [u8; 8],
    location_type: CUmemLocationType,
    location_id: c_int,
}

/// Where memory lies, or who is given access to it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Location {
    Host,
    Device(usize),
}

fn checked_location(location: CUmemLocation) -> Result<Location> {
    match location.type_ {
        CU_MEM_LOCATION_TYPE_DEVICE => Ok(Location::Device(ordinal(location.id())?)),
        CU_MEM_LOCATION_TYPE_HOST | CU_MEM_LOCATION_TYPE_HOST_NUMA => {
            check_callable()?;
            Ok(Location::Host)
        }
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

fn check_range(address: u64, len_bytes: u64) -> Result {
    valid(address.is_multiple_of(GRANULE_BYTES) && len_bytes.is_multiple_of(GRANULE_BYTES) && len_bytes > 0)
}

/// Reserves a range of addresses, at `hint` if that is free.
pub fn cuMemAddressReserve(
    out: Out<CUdeviceptr>,
    len_bytes: usize,
    alignment: usize,
    hint: CUdeviceptr,
    flags: c_ulonglong,
) -> Result {
    let mut state = lock_state()?;
    let len_bytes = len_bytes as u64;
    check_range(hint, len_bytes)?;
    valid(flags == 0 && (alignment == 0 || alignment.is_power_of_two()))?;
    let alignment = GRANULE_BYTES.max(alignment as u64);
    let exact = ReservedPages::new(hint, len_bytes).ok().filter(|pages| pages.address().is_multiple_of(alignment));
    let pages = match exact {
        Some(pages) => pages,
        None => ReservedPages::new(0, len_bytes.saturating_add(alignment))?,
    };
    let address = pages.address().next_multiple_of(alignment);
    out.write(address)?;
    state.reservations.insert(address, Reservation { len_bytes, pages: Arc::new(pages) });
    Ok(())
}

/// Frees a whole reservation, in which nothing may be mapped.
pub fn cuMemAddressFree(address: CUdeviceptr, len_bytes: usize) -> Result {
    let mut state = lock_state()?;
    let len_bytes = len_bytes as u64;
    valid(state.reservations.get(&address).is_some_and(|reservation| reservation.len_bytes == len_bytes))?;
    valid(!space::read().overlaps(address, len_bytes))?;
    state.reservations.remove(&address);
    Ok(())
}

fn create_file(len_bytes: u64, location: CUmemLocation) -> std::io::Result<File> {
    let file = ledger::memory_file()?;
    let trailer = Trailer { magic: TRAILER_MAGIC, location_type: location.type_, location_id: location.id() };
    file.write_all_at(trailer.as_bytes(), len_bytes)?;
    Ok(file)
}

/// Creates physical memory on a device or on the host.
pub fn cuMemCreate(
    out: Out<CUmemGenericAllocationHandle>,
    len_bytes: usize,
    properties: In<CUmemAllocationProp>,
    flags: c_ulonglong,
) -> Result {
    let properties = properties.read()?;
    let location = checked_location(properties.location)?;
    let len_bytes = len_bytes as u64;
    check_range(0, len_bytes)?;
    valid(flags == 0 && properties.type_ == CU_MEM_ALLOCATION_TYPE_PINNED)?;
    out.check()?;
    let handle_types = properties.requestedHandleTypes;
    require(handle_types <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED)?;
    let charge = match location {
        Location::Device(device) => Some(Charge::new(device, len_bytes)?),
        Location::Host => None,
    };
    let is_on_host = location == Location::Host;
    let mut file = None;
    if is_on_host || handle_types != CU_MEM_HANDLE_TYPE_NONE {
        file = Some(create_file(len_bytes, properties.location).or(Err(CUDA_ERROR_OUT_OF_MEMORY))?);
    }
    let pages = match &file {
        Some(file) => Pages::of_file(file.as_fd(), 0, len_bytes)?,
        None => Pages::zeroed(len_bytes)?,
    };
    let physical = Physical { pages, file, is_on_host, handle_types, _charge: charge };
    out.write(lock_state()?.physical.add(Arc::new(physical)))
}

fn physical(state: &State, id: PhysicalId) -> Result<Arc<Physical>> {
    state.physical.get(id).cloned().or(Err(CUDA_ERROR_INVALID_VALUE))
}

/// Releases the handle of physical memory. The memory stays until its last mapping has gone too.
pub fn cuMemRelease(id: PhysicalId) -> Result {
    // The memory is dropped after the lock, since unmapping it may take long.
    let released = lock_state()?.physical.remove(id);
    valid(released.is_ok())
}

/// Maps physical memory at reserved addresses. No device has access to it yet.
pub fn cuMemMap(address: CUdeviceptr, len_bytes: usize, offset: usize, id: PhysicalId, flags: c_ulonglong) -> Result {
    let state = lock_state()?;
    let physical = physical(&state, id)?;
    let len_bytes = len_bytes as u64;
    check_range(address, len_bytes)?;
    valid(len_bytes <= physical.pages.len_bytes() && flags == 0)?;
    let reservation = state.reservation_of(address, len_bytes).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    // A real driver maps an allocation whole or not at all.
    require(offset == 0 && len_bytes == physical.pages.len_bytes(), CUDA_ERROR_NOT_SUPPORTED)?;
    let mut space = space::write();
    valid(!space.overlaps(address, len_bytes))?;
    let backing = Backing::Mapped(physical, reservation.pages.clone());
    space.regions.insert(address, Region::new(backing, DeviceSet::NONE, DeviceSet::NONE));
    Ok(())
}

/// Returns the first address of each mapping in a range. Fails if the range has a gap, or cuts a mapping.
fn whole_mappings(space: &AddressSpace, address: u64, len_bytes: usize) -> Result<Vec<u64>> {
    let mut starts = Vec::new();
    let mut covered_bytes = 0;
    while covered_bytes < len_bytes as u64 {
        let start = address + covered_bytes;
        let region = space.regions.get(&start).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        valid(matches!(region.backing, Backing::Mapped(..)))?;
        starts.push(start);
        covered_bytes += region.len_bytes();
    }
    valid(len_bytes > 0 && covered_bytes == len_bytes as u64)?;
    Ok(starts)
}

/// Sets what the host may do with a mapping at its device address. Only host memory can be opened to the host.
fn set_host_access(address: u64, region: &Region, access: Option<Access>) -> Result {
    if let Backing::Mapped(physical, reserved) = &region.backing
        && physical.is_on_host
        && let Some(file) = &physical.file
    {
        return reserved.remap(address, region.len_bytes(), access.map(|access| (file.as_fd(), access)));
    }
    require(access.is_none(), CUDA_ERROR_NOT_SUPPORTED)
}

/// Unmaps whole mappings. Like NVIDIA's driver, it does not wait for work that uses them.
pub fn cuMemUnmap(address: CUdeviceptr, len_bytes: usize) -> Result {
    check_callable()?;
    let mut space = space::write();
    for start in whole_mappings(&space, address, len_bytes)? {
        if let Some(region) = space.regions.remove(&start) {
            set_host_access(start, &region, None)?;
        }
    }
    Ok(())
}

/// Sets what some devices, or the host, may do with whole mappings.
///
/// # Safety
/// `descriptions` must be null or have `count` elements.
pub unsafe fn cuMemSetAccess(
    address: CUdeviceptr,
    len_bytes: usize,
    descriptions: *const CUmemAccessDesc,
    count: usize,
) -> Result {
    let mut rights = Vec::new();
    // SAFETY: the caller vouches for the array.
    for description in unsafe { slice(descriptions, count) }? {
        let access = match description.flags {
            CU_MEM_ACCESS_FLAGS_PROT_NONE => None,
            CU_MEM_ACCESS_FLAGS_PROT_READ => Some(Access::Read),
            CU_MEM_ACCESS_FLAGS_PROT_READWRITE => Some(Access::Write),
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        rights.push((checked_location(description.location)?, access));
    }
    valid(!rights.is_empty())?;
    let mut space = space::write();
    for start in whole_mappings(&space, address, len_bytes)? {
        let Some(region) = space.regions.get_mut(&start) else { continue };
        for &(location, access) in &rights {
            match location {
                Location::Device(device) => region.set_access(device, access),
                Location::Host => set_host_access(start, region, access)?,
            }
        }
    }
    Ok(())
}

/// Returns a new file descriptor for physical memory, which the caller must close.
///
/// # Safety
/// `out` must be null, or writable for the kind of handle.
pub unsafe fn cuMemExportToShareableHandle(
    out: *mut c_void,
    id: PhysicalId,
    kind: CUmemAllocationHandleType,
    flags: c_ulonglong,
) -> Result {
    let physical = physical(&*lock_state()?, id)?;
    valid(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && kind == physical.handle_types && flags == 0)?;
    // SAFETY: the caller vouches for the kind of handle, which is a descriptor.
    let out: Out<c_int> = unsafe { Out::from_raw(out.cast::<c_int>()) };
    out.check()?;
    let file = physical.file.as_ref().and_then(|file| file.try_clone().ok()).ok_or(CUDA_ERROR_OPERATING_SYSTEM)?;
    out.write(file.into_raw_fd())
}

/// Returns the length of the memory in an exported file, and its trailer, if the simulator made the file.
fn read_trailer(file: &File) -> Option<(u64, Trailer)> {
    let len_bytes = file.metadata().ok()?.len().checked_sub(size_of::<Trailer>() as u64)?;
    let mut trailer = Trailer::new_zeroed();
    file.read_exact_at(trailer.as_mut_bytes(), len_bytes).ok()?;
    (trailer.magic == TRAILER_MAGIC).then_some((len_bytes, trailer))
}

/// Imports physical memory from a file descriptor. The memory goes on counting against the process that created it.
///
/// # Safety
/// The descriptor, which is the value of the pointer `handle`, must be negative or stay open during the call.
pub unsafe fn cuMemImportFromShareableHandle(
    out: Out<CUmemGenericAllocationHandle>,
    handle: *mut c_void,
    kind: CUmemAllocationHandleType,
) -> Result {
    require(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED)?;
    let fd = handle.addr() as c_int;
    valid(fd >= 0)?;
    out.check()?;
    // SAFETY: the number is not negative, and the caller vouches that the descriptor is open.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let file = File::from(fd.try_clone_to_owned().or(Err(CUDA_ERROR_INVALID_VALUE))?);
    let (len_bytes, trailer) = read_trailer(&file).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let physical = Physical {
        pages: Pages::of_file(file.as_fd(), 0, len_bytes)?,
        file: Some(file),
        is_on_host: trailer.location_type != CU_MEM_LOCATION_TYPE_DEVICE,
        handle_types: kind,
        _charge: None,
    };
    out.write(lock_state()?.physical.add(Arc::new(physical)))
}
