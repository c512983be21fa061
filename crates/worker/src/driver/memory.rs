//! Virtual memory management: ranges of addresses, physical allocations, and mappings between the two.
//!
//! The driver checks every device address itself, and the host never follows one.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use outboard_abi::cuda::*;
use outboard_abi::flat::{self, Flat};
use outboard_protocol::calls::{AddressRange, MemoryProperties};

use super::host_visible::HostVisible;
use super::result::{CudaResult, output, status};
use super::table::Driver;

const FILE_DESCRIPTOR: CUmemAllocationHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A `CUmemGenericAllocationHandle` that the driver has given out.
#[derive(Clone, Copy)]
pub struct MemoryHandle(pub(super) CUmemGenericAllocationHandle);

impl Driver {
    /// Reserves device addresses. The driver takes `hint` only as a hint, and 0 leaves the choice to it.
    pub(crate) fn reserve_addresses(&self, hint: CUdeviceptr, len_bytes: u64) -> CudaResult<CUdeviceptr> {
        // SAFETY: the only pointer is the output.
        output(|address| unsafe { (self.cuMemAddressReserve)(address, len_bytes as usize, 0, hint, 0) })
    }

    /// Undoes [`Driver::reserve_addresses`].
    pub(crate) fn free_addresses(&self, address: CUdeviceptr, len_bytes: u64) -> CudaResult {
        // SAFETY: the call takes no pointer.
        status(unsafe { (self.cuMemAddressFree)(address, len_bytes as usize) })
    }

    /// Allocates physical memory. A device in `wanted` has the driver's number, and not the session's.
    pub(crate) fn create_memory(&self, len_bytes: u64, wanted: MemoryProperties) -> CudaResult<MemoryHandle> {
        let mut properties = CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: wanted.handle_types,
            location: CUmemLocation::new(wanted.location_type, wanted.location_id),
            ..Default::default()
        };
        properties.allocFlags.compressionType = wanted.compression;
        properties.allocFlags.gpuDirectRDMACapable = wanted.rdma;
        properties.allocFlags.usage = wanted.usage;
        // SAFETY: the pointers are the output and a local, whose only pointer is null.
        output(|handle| unsafe { (self.cuMemCreate)(handle, len_bytes as usize, &properties, 0) }).map(MemoryHandle)
    }

    /// Gives up a physical allocation, which is freed once nothing maps it.
    pub(crate) fn release_memory(&self, memory: MemoryHandle) -> CudaResult {
        // SAFETY: the handle is the driver's own.
        status(unsafe { (self.cuMemRelease)(memory.0) })
    }

    /// Maps the first `len_bytes` of an allocation, with no access for anybody yet.
    pub(crate) fn map_memory(&self, address: CUdeviceptr, len_bytes: u64, memory: MemoryHandle) -> CudaResult {
        // SAFETY: the handle is the driver's own.
        status(unsafe { (self.cuMemMap)(address, len_bytes as usize, 0, memory.0, 0) })
    }

    /// Removes a mapping, without waiting for work that uses it. Its mirror must be forgotten first.
    pub(crate) fn unmap_memory(&self, address: CUdeviceptr, len_bytes: u64) -> CudaResult {
        // SAFETY: the call takes no pointer.
        status(unsafe { (self.cuMemUnmap)(address, len_bytes as usize) })
    }

    /// Sets the access of devices to mapped memory. It refuses to change the host's, on which a mirror may rely.
    pub(crate) fn set_device_access(&self, address: u64, len_bytes: u64, access: &[CUmemAccessDesc]) -> CudaResult {
        if access.iter().any(|entry| entry.location.type_ != CU_MEM_LOCATION_TYPE_DEVICE) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        // SAFETY: the list is as long as the call is told.
        status(unsafe { (self.cuMemSetAccess)(address, len_bytes as usize, access.as_ptr(), access.len()) })
    }

    /// Maps an allocation at addresses of the driver's choice, where one device can read and write it.
    pub(crate) fn map_alias(&self, memory: MemoryHandle, len_bytes: u64, ordinal: CUdevice) -> CudaResult<CUdeviceptr> {
        let location = CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, ordinal);
        let access = CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        let address = self.reserve_addresses(0, len_bytes)?;
        self.map_memory(address, len_bytes, memory)?;
        self.set_device_access(address, len_bytes, &[access])?;
        Ok(address)
    }

    /// Undoes [`Driver::map_alias`].
    pub(crate) fn unmap_alias(&self, address: CUdeviceptr, len_bytes: u64) -> CudaResult {
        self.unmap_memory(address, len_bytes)?;
        self.free_addresses(address, len_bytes)
    }

    /// Lets the host read and write a mapping of host memory. `host` says which kind of host location it is.
    pub(crate) fn open_to_host(
        &self,
        address: CUdeviceptr,
        len_bytes: u64,
        host: flat::CUmemLocation,
    ) -> CudaResult<HostVisible> {
        if !matches!(host.type_, CU_MEM_LOCATION_TYPE_HOST | CU_MEM_LOCATION_TYPE_HOST_NUMA) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let access = flat::CUmemAccessDesc { location: host, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        // SAFETY: the list is the one local.
        status(unsafe { (self.cuMemSetAccess)(address, len_bytes as usize, access.as_c_ptr(), 1) })?;
        // SAFETY: the driver has just opened the range to the host, and only `unmap_memory` closes it again.
        Ok(unsafe { HostVisible::new(address..address + len_bytes) })
    }

    /// Returns the allocation that holds a device address.
    pub(crate) fn allocation_at(&self, address: CUdeviceptr) -> CudaResult<AddressRange> {
        let mut len_bytes = 0;
        // SAFETY: the pointers are the output and a local.
        let start = output(|start| unsafe { (self.cuMemGetAddressRange_v2)(start, &mut len_bytes, address) })?;
        Ok(AddressRange { start, len_bytes: len_bytes as u64 })
    }

    /// Returns a descriptor through which another process can import an allocation.
    pub(crate) fn export_memory(&self, memory: MemoryHandle) -> CudaResult<OwnedFd> {
        let mut file: i32 = -1;
        // SAFETY: the handle is the driver's own, and for this type of export the driver writes one `int`.
        status(unsafe { (self.cuMemExportToShareableHandle)((&raw mut file).cast(), memory.0, FILE_DESCRIPTOR, 0) })?;
        // SAFETY: the driver has just opened this descriptor for its caller.
        Ok(unsafe { OwnedFd::from_raw_fd(file) })
    }

    /// Opens the allocation that another process has exported.
    pub(crate) fn import_memory(&self, file: &OwnedFd) -> CudaResult<MemoryHandle> {
        let file = file.as_raw_fd() as usize;
        // SAFETY: for this type of import, the driver takes the second pointer as the number of a descriptor.
        let handle = output(|out| unsafe { (self.cuMemImportFromShareableHandle)(out, file as _, FILE_DESCRIPTOR) })?;
        Ok(MemoryHandle(handle))
    }
}
