//! A session's first call: it reserves the session's addresses, and describes the devices.

use std::ffi::CStr;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, DeviceInfo, Welcome};
use outboard_protocol::control::Version;

use crate::GrantedDevice;
use crate::worker::{Outcome, Worker};

/// More than any header lists, so that a newer driver's attributes reach a program that knows them.
const DEVICE_ATTRIBUTES: u32 = 256;

impl Worker {
    pub fn greet(&mut self, session: u8, base: u64, device_bytes: u64, host_bytes: u64) -> Outcome {
        let host_base = base.checked_add(device_bytes).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        self.host.reserve(host_base, host_bytes)?;
        self.memory.reserve(self.driver, base, device_bytes).inspect_err(|_| self.host.unreserve())?;
        self.handles.session = session.into();
        let devices = self.grant.devices.iter().map(|device| self.describe(device)).collect::<Outcome<Vec<_>>>()?;
        self.memory.learn(&devices);
        let kernel_module = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
        // Clients keep answers under this name, so it holds all that could change their meaning or their layout.
        let driver_build = format!("{} {}", Version::ours(), kernel_module.lines().next().unwrap_or_default());
        let cached = self.cache.as_ref().map(|cache| cache.pieces.samples());
        self.answer::<calls::Hello>(Welcome {
            driver_version: made!(self.driver, cuDriverGetVersion(_))?,
            driver_build,
            devices,
            cached,
            max_handles: self.grant.max_handles,
        })
    }

    fn describe(&self, device: &GrantedDevice) -> Outcome<DeviceInfo> {
        let (driver, ordinal) = (self.driver, device.ordinal);
        let mut name = [0u8; 256];
        cu!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, ordinal))?;
        let reaches = |peer: &GrantedDevice| {
            peer.ordinal != ordinal && made!(driver, cuDeviceCanAccessPeer(_, ordinal, peer.ordinal)) == Ok(1)
        };
        Ok(DeviceInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            memory_bytes: device.memory_bytes,
            attributes: Vec::from_iter(
                (0..DEVICE_ATTRIBUTES).map(|which| made!(driver, cuDeviceGetAttribute(_, which, ordinal)).ok()),
            ),
            peers: self.grant.devices.iter().map(reaches).collect(),
        })
    }
}
