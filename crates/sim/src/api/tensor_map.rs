//! Tensor maps. Arguments are checked as a real driver checks them, but the bytes are the simulator's own: the
//! address, then a digest of the other arguments. No instruction here reads them.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::*;

/// Marks the second word of a map as ours.
const MAGIC: u64 = u64::from_le_bytes(*b"\0\0\0\0tmap");

/// What both kinds of map have.
#[derive(Hash)]
struct Tensor<'a> {
    kind: CUtensorMapDataType,
    sizes: &'a [u64],
    strides: &'a [u64],
    steps: &'a [u32],
    /// Interleaving, swizzling, L2 promotion and the fill out of bounds.
    modes: [u32; 4],
}

impl Tensor<'_> {
    /// Checks the tensor, with `inner` elements in the innermost dimension of its box, and writes the map.
    unsafe fn encode(self, map: *mut CUtensorMap, address: *mut c_void, inner: u32, rest: impl Hash) -> Result {
        let [interleave, swizzle, promotion, fill] = self.modes;
        let (bytes, is_float) = match self.kind {
            CU_TENSOR_MAP_DATA_TYPE_UINT8 => (1, false),
            CU_TENSOR_MAP_DATA_TYPE_UINT16 => (2, false),
            CU_TENSOR_MAP_DATA_TYPE_UINT32 | CU_TENSOR_MAP_DATA_TYPE_INT32 => (4, false),
            CU_TENSOR_MAP_DATA_TYPE_UINT64 | CU_TENSOR_MAP_DATA_TYPE_INT64 => (8, false),
            CU_TENSOR_MAP_DATA_TYPE_FLOAT16 | CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 => (2, true),
            CU_TENSOR_MAP_DATA_TYPE_FLOAT64 => (8, true),
            other if other <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ => (4, true),
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        valid(interleave <= 2 && swizzle <= 3 && promotion <= 3 && fill <= is_float.into())?;
        let alignment = if interleave == CU_TENSOR_MAP_INTERLEAVE_32B { 32 } else { 16 };
        valid(self.sizes.iter().all(|size| (1..=1 << 32).contains(size)))?;
        valid(self.strides.iter().all(|stride| stride.is_multiple_of(alignment) && *stride < 1 << 40))?;
        valid(self.steps.iter().all(|step| (1..=8).contains(step)) && (address as u64).is_multiple_of(alignment))?;
        valid(match interleave {
            CU_TENSOR_MAP_INTERLEAVE_NONE => {
                (inner * bytes).is_multiple_of(16) && (swizzle == 0 || inner * bytes <= 16 << swizzle)
            }
            _ => self.sizes.len() >= 3,
        })?;
        let mut digest = DefaultHasher::new();
        (self, rest).hash(&mut digest);
        let mut opaque = [0; 16];
        opaque[..3].copy_from_slice(&[address as u64, MAGIC, digest.finish()]);
        check_map(map).and_then(|()| put(map.cast(), opaque))
    }
}

fn check_map(map: *mut CUtensorMap) -> Result {
    current()?;
    require(crate::device::sm() >= 90, CUDA_ERROR_NOT_SUPPORTED).and(valid(map.addr().is_multiple_of(64)))
}

unsafe fn tensor<'a>(
    kind: CUtensorMapDataType,
    rank: u32,
    (sizes, strides, steps): (*const u64, *const u64, *const u32),
    modes: [u32; 4],
) -> Result<Tensor<'a>> {
    let rank = valid((1..=5).contains(&rank)).map(|()| rank as usize)?;
    Ok(Tensor { kind, sizes: list(sizes, rank)?, strides: list(strides, rank - 1)?, steps: list(steps, rank)?, modes })
}

pub unsafe fn cuTensorMapEncodeTiled(
    map: *mut CUtensorMap,
    kind: CUtensorMapDataType,
    rank: u32,
    address: *mut c_void,
    sizes: *const u64,
    strides: *const u64,
    tile: *const u32,
    steps: *const u32,
    interleave: CUtensorMapInterleave,
    swizzle: CUtensorMapSwizzle,
    promotion: CUtensorMapL2promotion,
    fill: CUtensorMapFloatOOBfill,
) -> Result {
    let tensor = tensor(kind, rank, (sizes, strides, steps), [interleave, swizzle, promotion, fill])?;
    let tile = list(tile, rank as usize)?;
    valid(tile.iter().all(|size| (1..=256).contains(size)))?;
    tensor.encode(map, address, tile[0], tile)
}

pub unsafe fn cuTensorMapEncodeIm2col(
    map: *mut CUtensorMap,
    kind: CUtensorMapDataType,
    rank: u32,
    address: *mut c_void,
    sizes: *const u64,
    strides: *const u64,
    lower: *const c_int,
    upper: *const c_int,
    channels: u32,
    pixels: u32,
    steps: *const u32,
    interleave: CUtensorMapInterleave,
    swizzle: CUtensorMapSwizzle,
    promotion: CUtensorMapL2promotion,
    fill: CUtensorMapFloatOOBfill,
) -> Result {
    let tensor = tensor(kind, rank, (sizes, strides, steps), [interleave, swizzle, promotion, fill])?;
    valid(rank >= 3 && (1..=256).contains(&channels) && (1..=1024).contains(&pixels))?;
    let corners = [list(lower, rank as usize - 2)?, list(upper, rank as usize - 2)?];
    let reach = [32768, 128, 16][rank as usize - 3];
    valid(corners.concat().iter().all(|offset| (-reach..reach).contains(offset)))?;
    tensor.encode(map, address, channels, (corners, channels, pixels))
}

pub unsafe fn cuTensorMapReplaceAddress(map: *mut CUtensorMap, address: *mut c_void) -> Result {
    check_map(map).and(valid(address.addr().is_multiple_of(16)))?;
    put(map.cast(), address)
}

/// The class changes nothing here, as on every card before those that have two.
pub unsafe fn cuTensorMapSetAllocationClass(
    map: *mut CUtensorMap,
    wanted: CUtensorMapAllocClass,
    granted: *mut CUtensorMapAllocClass,
) -> Result {
    offer(granted, CU_TENSOR_MAP_ALLOC_CLASS_SMALL);
    current().and(valid(!map.is_null() && wanted <= CU_TENSOR_MAP_ALLOC_CLASS_LARGE))
}
