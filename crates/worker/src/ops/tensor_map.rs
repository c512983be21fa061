//! Tensor maps.

use outboard_protocol::calls::{EncodeTensorMap, EncodedTensorMap, Raw};

use crate::driver::{CudaResult, Driver};

/// Has the driver compute the map of a tensor.
pub fn encode(driver: &Driver, request: &EncodeTensorMap) -> CudaResult<EncodedTensorMap> {
    Ok(EncodedTensorMap { map: Raw(driver.encode_tensor_map(&request.tensor)?) })
}
