//! Tensor maps, whose bytes only the driver can compute.

use std::ffi::c_void;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{EncodeTensorMap, EncodedTensorMap, MAX_RANK, Raw, Tensor, TensorForm};

use crate::worker::{Outcome, Worker};

/// The driver wants a tensor map aligned as its newest header says.
#[repr(align(128))]
struct Aligned(CUtensorMap);

impl Worker {
    pub fn encode_tensor_map(&mut self, wanted: &Tensor) -> Outcome {
        let &Tensor { data_type, rank, address, interleave, swizzle, l2_promotion, fill, .. } = wanted;
        if rank as usize > MAX_RANK {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let (sizes, strides, steps) =
            (wanted.dimensions.as_ptr(), wanted.strides.as_ptr(), wanted.element_strides.as_ptr());
        let mut aligned = Aligned(CUtensorMap::default());
        let (driver, map, address) = (self.driver, &raw mut aligned.0, address as *mut c_void);
        match &wanted.form {
            TensorForm::Tiled { tile } => cu!(
                driver,
                cuTensorMapEncodeTiled(
                    map,
                    data_type,
                    rank,
                    address,
                    sizes,
                    strides,
                    tile.as_ptr(),
                    steps,
                    interleave,
                    swizzle,
                    l2_promotion,
                    fill
                )
            ),
            TensorForm::Im2col { lower, upper, channels, pixels } => cu!(
                driver,
                cuTensorMapEncodeIm2col(
                    map,
                    data_type,
                    rank,
                    address,
                    sizes,
                    strides,
                    lower.as_ptr(),
                    upper.as_ptr(),
                    *channels,
                    *pixels,
                    steps,
                    interleave,
                    swizzle,
                    l2_promotion,
                    fill
                )
            ),
            &TensorForm::Im2colWide { lower, upper, channels, pixels, mode } => cu!(
                driver,
                cuTensorMapEncodeIm2colWide(
                    map,
                    data_type,
                    rank,
                    address,
                    sizes,
                    strides,
                    lower,
                    upper,
                    channels,
                    pixels,
                    steps,
                    interleave,
                    mode,
                    swizzle,
                    l2_promotion,
                    fill
                )
            ),
        }?;
        self.answer::<EncodeTensorMap>(EncodedTensorMap { map: Raw(aligned.0) })
    }
}
