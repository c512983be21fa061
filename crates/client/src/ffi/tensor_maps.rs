//! The handlers that encode tensor maps, whose lists are as long as the tensor's rank says.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{MAX_RANK, Tensor, TensorForm};

use crate::api;
use crate::errors::{Outcome, require};
use crate::sys::pointer::Ptr;

/// Reads a list with one value for each of `count` dimensions, and pads it with zeros.
///
/// # Safety
/// The list must be null, or have `count` items.
unsafe fn per_dimension<T: Copy + Default>(list: Ptr<T>, count: u32) -> Outcome<[T; MAX_RANK]> {
    require(count as usize <= MAX_RANK)?;
    // SAFETY: the caller vouches for the list.
    let values = unsafe { list.read_list(count as usize) }?;
    Ok(std::array::from_fn(|index| values.get(index).copied().unwrap_or_default()))
}

/// The arguments that all three calls have.
struct Common {
    data_type: u32,
    rank: u32,
    address: u64,
    dimensions: Ptr<u64>,
    strides: Ptr<u64>,
    element_strides: Ptr<u32>,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
}

impl Common {
    /// # Safety
    /// Each list must be as long as CUDA requires for the rank.
    unsafe fn encode(self, form: TensorForm) -> Outcome<CUtensorMap> {
        let Common { data_type, rank, address, interleave, swizzle, l2_promotion, fill, .. } = self;
        // SAFETY: the caller vouches for the lists. The first dimension has no stride.
        let tensor = unsafe {
            Tensor {
                data_type,
                rank,
                address,
                dimensions: per_dimension(self.dimensions, rank)?,
                strides: per_dimension(self.strides, rank.saturating_sub(1))?,
                element_strides: per_dimension(self.element_strides, rank)?,
                interleave,
                swizzle,
                l2_promotion,
                fill,
                form,
            }
        };
        api::tensor_map::encode(tensor)
    }
}

/// Handles `cuTensorMapEncodeTiled`.
pub unsafe fn tiled(
    out: &mut CUtensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    dimensions: Ptr<u64>,
    strides: Ptr<u64>,
    tile: Ptr<u32>,
    element_strides: Ptr<u32>,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> Outcome {
    let common = Common {
        data_type,
        rank,
        address,
        dimensions,
        strides,
        element_strides,
        interleave,
        swizzle,
        l2_promotion,
        fill,
    };
    // SAFETY: the program vouches for the lists.
    *out = unsafe { common.encode(TensorForm::Tiled { tile: per_dimension(tile, rank)? }) }?;
    Ok(())
}

/// Handles `cuTensorMapEncodeIm2col`.
pub unsafe fn im2col(
    out: &mut CUtensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    dimensions: Ptr<u64>,
    strides: Ptr<u64>,
    lower: Ptr<i32>,
    upper: Ptr<i32>,
    channels: u32,
    pixels: u32,
    element_strides: Ptr<u32>,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> Outcome {
    let common = Common {
        data_type,
        rank,
        address,
        dimensions,
        strides,
        element_strides,
        interleave,
        swizzle,
        l2_promotion,
        fill,
    };
    // SAFETY: the program vouches for the lists. The corners have no value for the batch or for the channels.
    *out = unsafe {
        let lower = per_dimension(lower, rank.saturating_sub(2))?;
        let upper = per_dimension(upper, rank.saturating_sub(2))?;
        common.encode(TensorForm::Im2col { lower, upper, channels, pixels })?
    };
    Ok(())
}

/// Handles `cuTensorMapEncodeIm2colWide`.
pub unsafe fn im2col_wide(
    out: &mut CUtensorMap,
    data_type: u32,
    rank: u32,
    address: u64,
    dimensions: Ptr<u64>,
    strides: Ptr<u64>,
    lower: i32,
    upper: i32,
    channels: u32,
    pixels: u32,
    element_strides: Ptr<u32>,
    interleave: u32,
    mode: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> Outcome {
    let common = Common {
        data_type,
        rank,
        address,
        dimensions,
        strides,
        element_strides,
        interleave,
        swizzle,
        l2_promotion,
        fill,
    };
    // SAFETY: the program vouches for the lists.
    *out = unsafe { common.encode(TensorForm::Im2colWide { lower, upper, channels, pixels, mode }) }?;
    Ok(())
}
