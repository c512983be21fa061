//! Starting the driver, and what it says of its devices.

use std::ffi::CStr;

use outboard_abi::cuda::*;

use super::result::{CudaResult, output, status};
use super::table::Driver;

impl Driver {
    /// Initialises the driver.
    pub(crate) fn init(&self) -> CudaResult {
        // SAFETY: the call takes no pointer.
        status(unsafe { (self.cuInit)(0) })
    }

    /// Returns the newest CUDA version that the driver supports.
    pub(crate) fn version(&self) -> CudaResult<i32> {
        // SAFETY: the only pointer is the output.
        output(|version| unsafe { (self.cuDriverGetVersion)(version) })
    }

    /// Returns how many devices the driver has.
    pub(crate) fn device_count(&self) -> CudaResult<i32> {
        // SAFETY: the only pointer is the output.
        output(|count| unsafe { (self.cuDeviceGetCount)(count) })
    }

    /// Returns the device with this number.
    pub(crate) fn device(&self, ordinal: i32) -> CudaResult<CUdevice> {
        // SAFETY: the only pointer is the output.
        output(|device| unsafe { (self.cuDeviceGet)(device, ordinal) })
    }

    /// Returns a device's name.
    pub(crate) fn device_name(&self, device: CUdevice) -> CudaResult<String> {
        let mut name = [0u8; 256];
        let room = name.len() as i32 - 1;
        // SAFETY: the driver writes at most `room` bytes.
        status(unsafe { (self.cuDeviceGetName)(name.as_mut_ptr().cast(), room, device) })?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Returns a device's UUID.
    pub(crate) fn device_uuid(&self, device: CUdevice) -> CudaResult<[u8; 16]> {
        // SAFETY: the only pointer is the output, and a `CUuuid` is 16 bytes.
        output(|uuid: *mut [u8; 16]| unsafe { (self.cuDeviceGetUuid_v2)(uuid.cast(), device) })
    }

    /// Returns the size of a device's memory.
    pub(crate) fn device_memory_bytes(&self, device: CUdevice) -> CudaResult<u64> {
        // SAFETY: the only pointer is the output.
        let bytes = output(|bytes| unsafe { (self.cuDeviceTotalMem_v2)(bytes, device) })?;
        Ok(bytes as u64)
    }

    /// Returns one attribute of a device.
    pub(crate) fn device_attribute(&self, device: CUdevice, which: CUdevice_attribute) -> CudaResult<i32> {
        // SAFETY: the only pointer is the output.
        output(|value| unsafe { (self.cuDeviceGetAttribute)(value, which, device) })
    }

    /// Whether `device` can access the memory of `peer`. A failure counts as no.
    pub(crate) fn can_access_peer(&self, device: CUdevice, peer: CUdevice) -> bool {
        // SAFETY: the only pointer is the output.
        output(|can| unsafe { (self.cuDeviceCanAccessPeer)(can, device, peer) }) == Ok(1)
    }
}
