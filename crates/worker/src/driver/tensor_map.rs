//! Tensor maps, whose bytes only the driver can compute.

use std::ffi::c_void;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{MAX_RANK, Tensor, TensorForm};

use super::result::{CudaResult, status};
use super::table::Driver;

/// The driver wants a tensor map aligned as its newest header says.
#[repr(align(128))]
struct Aligned(CUtensorMap);

impl Driver {
    /// Computes the map of a tensor.
    pub(crate) fn encode_tensor_map(&self, tensor: &Tensor) -> CudaResult<CUtensorMap> {
        let &Tensor { data_type, rank, interleave, swizzle, l2_promotion, fill, .. } = tensor;
        if rank as usize > MAX_RANK {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let address = tensor.address as *mut c_void;
        let dimensions = tensor.dimensions.as_ptr();
        let strides = tensor.strides.as_ptr();
        let element_strides = tensor.element_strides.as_ptr();
        let mut map = Aligned(CUtensorMap::default());
        // SAFETY: the driver reads at most `rank` items of each list, and each has `MAX_RANK`. The driver only stores
        // `address`, which is a device address.
        let code = unsafe {
            match &tensor.form {
                TensorForm::Tiled { tile } => (self.cuTensorMapEncodeTiled)(
                    &mut map.0,
                    data_type,
                    rank,
                    address,
                    dimensions,
                    strides,
                    tile.as_ptr(),
                    element_strides,
                    interleave,
                    swizzle,
                    l2_promotion,
                    fill,
                ),
                TensorForm::Im2col { lower, upper, channels, pixels } => (self.cuTensorMapEncodeIm2col)(
                    &mut map.0,
                    data_type,
                    rank,
                    address,
                    dimensions,
                    strides,
                    lower.as_ptr(),
                    upper.as_ptr(),
                    *channels,
                    *pixels,
                    element_strides,
                    interleave,
                    swizzle,
                    l2_promotion,
                    fill,
                ),
                &TensorForm::Im2colWide { lower, upper, channels, pixels, mode } => (self.cuTensorMapEncodeIm2colWide)(
                    &mut map.0,
                    data_type,
                    rank,
                    address,
                    dimensions,
                    strides,
                    lower,
                    upper,
                    channels,
                    pixels,
                    element_strides,
                    interleave,
                    mode,
                    swizzle,
                    l2_promotion,
                    fill,
                ),
            }
        };
        status(code)?;
        Ok(map.0)
    }
}
