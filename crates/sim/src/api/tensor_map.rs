//! Tensor maps. The arguments are checked as a real driver checks them, but the bytes of a map are the simulator's own:
//! the address, a magic number, and a digest of the other arguments. No instruction here reads a map.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};

use super::*;

const MAGIC: u64 = u64::from_le_bytes(*b"\0\0\0\0tmap");
const MAP_ALIGNMENT: usize = 64;

/// The arguments that both kinds of map have.
#[derive(Hash)]
struct Tensor<'a> {
    data_type: CUtensorMapDataType,
    sizes: &'a [u64],
    strides_bytes: &'a [u64],
    element_strides: &'a [u32],
    options: Options,
}

#[derive(Hash)]
struct Options {
    interleave: CUtensorMapInterleave,
    swizzle: CUtensorMapSwizzle,
    l2_promotion: CUtensorMapL2promotion,
    out_of_bounds_fill: CUtensorMapFloatOOBfill,
}

impl Tensor<'_> {
    /// Reads a caller's tensor.
    ///
    /// # Safety
    /// Unless null, `sizes` and `element_strides` must have `rank` elements, and `strides_bytes` one fewer, for as long
    /// as the result exists.
    unsafe fn read(
        data_type: CUtensorMapDataType,
        rank: u32,
        sizes: *const u64,
        strides_bytes: *const u64,
        element_strides: *const u32,
        options: Options,
    ) -> Result<Self> {
        valid((1..=5).contains(&rank))?;
        let rank = rank as usize;
        // SAFETY: the caller vouches for the three arrays.
        Ok(unsafe {
            Tensor {
                data_type,
                sizes: slice(sizes, rank)?,
                strides_bytes: slice(strides_bytes, rank - 1)?,
                element_strides: slice(element_strides, rank)?,
                options,
            }
        })
    }

    /// Checks the tensor, for a box whose innermost dimension has `inner_len` elements.
    fn check(&self, address: u64, inner_len: u32) -> Result {
        let Options { interleave, swizzle, l2_promotion, out_of_bounds_fill } = self.options;
        let (element_bytes, is_float) = match self.data_type {
            CU_TENSOR_MAP_DATA_TYPE_UINT8 => (1, false),
            CU_TENSOR_MAP_DATA_TYPE_UINT16 => (2, false),
            CU_TENSOR_MAP_DATA_TYPE_UINT32 | CU_TENSOR_MAP_DATA_TYPE_INT32 => (4, false),
            CU_TENSOR_MAP_DATA_TYPE_UINT64 | CU_TENSOR_MAP_DATA_TYPE_INT64 => (8, false),
            CU_TENSOR_MAP_DATA_TYPE_FLOAT16 | CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 => (2, true),
            CU_TENSOR_MAP_DATA_TYPE_FLOAT64 => (8, true),
            other if other <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ => (4, true),
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        valid(interleave <= CU_TENSOR_MAP_INTERLEAVE_32B && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B)?;
        valid(l2_promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B)?;
        // The only fill other than zeros is NaN.
        valid(out_of_bounds_fill <= u32::from(is_float))?;
        let alignment = if interleave == CU_TENSOR_MAP_INTERLEAVE_32B { 32 } else { 16 };
        valid(address.is_multiple_of(alignment))?;
        valid(self.sizes.iter().all(|size| (1..=1 << 32).contains(size)))?;
        valid(self.strides_bytes.iter().all(|stride| stride.is_multiple_of(alignment) && *stride < 1 << 40))?;
        valid(self.element_strides.iter().all(|stride| (1..=8).contains(stride)))?;
        if interleave != CU_TENSOR_MAP_INTERLEAVE_NONE {
            return valid(self.sizes.len() >= 3);
        }
        let inner_bytes = inner_len * element_bytes;
        valid(inner_bytes.is_multiple_of(16))?;
        valid(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || inner_bytes <= 16 << swizzle)
    }

    /// Writes the map of this tensor. `other_arguments` are those that only one kind of map has.
    fn encode(self, map: Out<CUtensorMap>, address: u64, other_arguments: impl Hash) -> Result {
        check_map(map.address())?;
        let mut digest = DefaultHasher::new();
        (self, other_arguments).hash(&mut digest);
        let mut encoded = CUtensorMap::default();
        encoded.opaque[..3].copy_from_slice(&[address, MAGIC, digest.finish()]);
        map.write(encoded)
    }
}

/// Fails unless the current device has tensor maps, and a map at this host address would be aligned.
fn check_map(address: usize) -> Result {
    current_context()?;
    require(crate::device::sm() >= 90, CUDA_ERROR_NOT_SUPPORTED)?;
    valid(address.is_multiple_of(MAP_ALIGNMENT))
}

/// Encodes a map for tiled copies.
///
/// # Safety
/// Unless null, `sizes`, `tile` and `element_strides` must have `rank` elements, and `strides_bytes` one fewer.
pub unsafe fn cuTensorMapEncodeTiled(
    map: Out<CUtensorMap>,
    data_type: CUtensorMapDataType,
    rank: u32,
    address: *mut c_void,
    sizes: *const u64,
    strides_bytes: *const u64,
    tile: *const u32,
    element_strides: *const u32,
    interleave: CUtensorMapInterleave,
    swizzle: CUtensorMapSwizzle,
    l2_promotion: CUtensorMapL2promotion,
    out_of_bounds_fill: CUtensorMapFloatOOBfill,
) -> Result {
    let options = Options { interleave, swizzle, l2_promotion, out_of_bounds_fill };
    // SAFETY: the caller vouches for the arrays.
    let tensor = unsafe { Tensor::read(data_type, rank, sizes, strides_bytes, element_strides, options) }?;
    // SAFETY: the caller vouches for the array.
    let tile = unsafe { slice(tile, rank as usize) }?;
    valid(tile.iter().all(|size| (1..=256).contains(size)))?;
    tensor.check(address as u64, tile[0])?;
    tensor.encode(map, address as u64, tile)
}

/// Encodes a map for copies in the im2col mode.
///
/// # Safety
/// Unless null, `sizes` and `element_strides` must have `rank` elements, `strides_bytes` one fewer, and each corner two
/// fewer.
pub unsafe fn cuTensorMapEncodeIm2col(
    map: Out<CUtensorMap>,
    data_type: CUtensorMapDataType,
    rank: u32,
    address: *mut c_void,
    sizes: *const u64,
    strides_bytes: *const u64,
    lower_corner: *const c_int,
    upper_corner: *const c_int,
    channels: u32,
    pixels: u32,
    element_strides: *const u32,
    interleave: CUtensorMapInterleave,
    swizzle: CUtensorMapSwizzle,
    l2_promotion: CUtensorMapL2promotion,
    out_of_bounds_fill: CUtensorMapFloatOOBfill,
) -> Result {
    let options = Options { interleave, swizzle, l2_promotion, out_of_bounds_fill };
    // SAFETY: the caller vouches for the arrays.
    let tensor = unsafe { Tensor::read(data_type, rank, sizes, strides_bytes, element_strides, options) }?;
    valid(rank >= 3 && (1..=256).contains(&channels) && (1..=1024).contains(&pixels))?;
    // SAFETY: the caller vouches for the arrays.
    let corners = unsafe { [slice(lower_corner, rank as usize - 2)?, slice(upper_corner, rank as usize - 2)?] };
    let max_offset = match rank {
        3 => 32768,
        4 => 128,
        _ => 16,
    };
    valid(corners.concat().iter().all(|offset| (-max_offset..max_offset).contains(offset)))?;
    tensor.check(address as u64, channels)?;
    tensor.encode(map, address as u64, (corners, channels, pixels))
}

/// Points a map at another address.
pub fn cuTensorMapReplaceAddress(map: InOut<CUtensorMap>, address: *mut c_void) -> Result {
    check_map(map.address())?;
    valid(address.addr().is_multiple_of(16))?;
    let mut encoded = map.read()?;
    encoded.opaque[0] = address as u64;
    map.write(encoded)
}

/// Changes nothing, as on every GPU that has only one class of tensor map.
pub fn cuTensorMapSetAllocationClass(
    map: Out<CUtensorMap>,
    requested: CUtensorMapAllocClass,
    granted: Out<CUtensorMapAllocClass>,
) -> Result {
    granted.write_optional(CU_TENSOR_MAP_ALLOC_CLASS_SMALL);
    current_context()?;
    map.check()?;
    valid(requested <= CU_TENSOR_MAP_ALLOC_CLASS_LARGE)
}
