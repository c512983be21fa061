//! Texture and surface objects. Kernels use these, so the client is given the driver's own values.

use outboard_protocol::calls::{CreateSurface, CreateTexture, DeviceObject};

use crate::driver::{CudaResult, Driver};
use crate::objects::Handles;

/// Makes a texture object.
pub fn create(driver: &Driver, handles: &Handles, request: &CreateTexture) -> CudaResult<DeviceObject> {
    Ok(DeviceObject { handle: driver.create_texture(request, handles)? })
}

/// Makes a surface object.
pub fn create_surface(driver: &Driver, handles: &Handles, request: &CreateSurface) -> CudaResult<DeviceObject> {
    Ok(DeviceObject { handle: driver.create_surface(request, handles)? })
}
