//! A session's first call, which reserves the session's addresses and describes its devices.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{DeviceInfo, Hello, Welcome};
use outboard_protocol::control::Version;
use outboard_protocol::supervisor::GrantedDevice;

use crate::driver::{CudaResult, Driver};
use crate::hostmem::HostMemory;
use crate::objects::{Devices, Objects};
use crate::vram::DeviceMemory;

/// More attributes than any header lists, so that those of a newer driver reach a program that knows them.
const DEVICE_ATTRIBUTES: u32 = 256;

/// Answers the first call. `cache_samples` gives a sample of each piece in the tenant's cache, if there is a cache.
pub fn greet(
    driver: &Driver,
    objects: &mut Objects,
    vram: &mut DeviceMemory,
    host_memory: &mut HostMemory,
    request: &Hello,
    cache_samples: impl FnOnce() -> Option<Vec<u32>>,
) -> CudaResult<Welcome> {
    let host_base = request.base.checked_add(request.device_bytes).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    host_memory.space.reserve(host_base, request.host_bytes)?;
    if let Err(error) = vram.allocations.reserve(request.base, request.device_bytes) {
        // The client tries again with other addresses.
        host_memory.space.unreserve();
        return Err(error);
    }
    objects.handles.set_session(request.session.into());
    let devices = describe_all(driver, &objects.devices)?;
    vram.configure_chunks(&devices);
    Ok(Welcome {
        driver_build: driver_build(),
        cached: cache_samples(),
        driver_version: driver.version()?,
        devices,
        max_handles: objects.handles.limit(),
    })
}

/// Returns the name under which clients keep answers. It holds all that could change their meaning or their layout.
fn driver_build() -> String {
    let kernel_module = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
    format!("{} {}", Version::ours(), kernel_module.lines().next().unwrap_or_default())
}

/// Describes the session's GPUs.
pub fn describe_all(driver: &Driver, devices: &Devices) -> CudaResult<Vec<DeviceInfo>> {
    devices.all().iter().map(|device| describe(driver, device, devices)).collect()
}

fn describe(driver: &Driver, device: &GrantedDevice, devices: &Devices) -> CudaResult<DeviceInfo> {
    let ordinal = device.ordinal;
    let is_peer = |other: &GrantedDevice| other.ordinal != ordinal && driver.can_access_peer(ordinal, other.ordinal);
    Ok(DeviceInfo {
        name: driver.device_name(ordinal)?,
        memory_bytes: device.memory_bytes,
        attributes: (0..DEVICE_ATTRIBUTES).map(|which| driver.device_attribute(ordinal, which).ok()).collect(),
        peers: devices.all().iter().map(is_peer).collect(),
    })
}
