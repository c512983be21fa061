//! The formats of arrays.

use crate::cuda::*;

/// Returns the size of one element of an array. A compressed or planar format has none.
pub fn element_bytes(format: CUarray_format, channels: u32) -> Option<u64> {
    let channel_bytes = match format {
        CU_AD_FORMAT_UNSIGNED_INT32 | CU_AD_FORMAT_SIGNED_INT32 | CU_AD_FORMAT_FLOAT => 4,
        CU_AD_FORMAT_UNSIGNED_INT16 | CU_AD_FORMAT_SIGNED_INT16 | CU_AD_FORMAT_HALF => 2,
        CU_AD_FORMAT_UNORM_INT16X1..=CU_AD_FORMAT_UNORM_INT16X4
        | CU_AD_FORMAT_SNORM_INT16X1..=CU_AD_FORMAT_SNORM_INT16X4 => 2,
        CU_AD_FORMAT_UNSIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT8 | CU_AD_FORMAT_UNORM_INT_101010_2 => 1,
        CU_AD_FORMAT_UNORM_INT8X1..=CU_AD_FORMAT_UNORM_INT8X4
        | CU_AD_FORMAT_SNORM_INT8X1..=CU_AD_FORMAT_SNORM_INT8X4 => 1,
        // The driver takes each packed video format with one number of channels only, which need not count its samples.
        CU_AD_FORMAT_YUY2 | CU_AD_FORMAT_AYUV => 1,
        CU_AD_FORMAT_Y210 | CU_AD_FORMAT_Y216 | CU_AD_FORMAT_Y416 => 2,
        CU_AD_FORMAT_Y410 => 4,
        _ => return None,
    };
    Some(channel_bytes * u64::from(channels))
}
