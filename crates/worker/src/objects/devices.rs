//! The GPUs that the server has granted to the session.

use std::rc::Rc;

use outboard_abi::cuda::*;
use outboard_protocol::supervisor::GrantedDevice;

use crate::driver::CudaResult;

/// The session's GPUs, which never change.
///
/// Everywhere in this crate, a `device` is a position in this list, and an `ordinal` is a GPU's number in the driver.
#[derive(Clone)]
pub struct Devices(Rc<[GrantedDevice]>);

impl Devices {
    /// Takes the GPUs in the order in which the client numbers them.
    pub fn new(devices: Vec<GrantedDevice>) -> Devices {
        Devices(devices.into())
    }

    /// Returns all of the GPUs.
    pub fn all(&self) -> &[GrantedDevice] {
        &self.0
    }

    /// Returns one GPU.
    pub fn get(&self, device: u32) -> CudaResult<&GrantedDevice> {
        self.0.get(device as usize).ok_or(CUDA_ERROR_INVALID_DEVICE)
    }

    /// Returns the driver's number for a device.
    pub fn ordinal(&self, device: u32) -> CudaResult<CUdevice> {
        Ok(self.get(device)?.ordinal)
    }
}
