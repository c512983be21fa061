//! Reads and writes device memory and arrays from ordinary memory. Each function waits for its copy.

use std::ops::Range;

use outboard_abi::cuda::*;

use super::handle::{Handle, StreamHandle};
use super::result::{CudaResult, output, status};
use super::table::Driver;

/// The width and the height of a block in a compressed format.
const BLOCK_TEXELS: usize = 4;

/// The shape of an array, as rows of bytes.
#[derive(Clone, Copy)]
pub struct ArrayShape {
    /// The length of a row.
    pub row_bytes: usize,
    /// How many rows each layer has.
    pub rows: usize,
    /// How many layers or slices there are.
    pub layers: usize,
}

/// Some whole rows of one layer of an array.
pub struct ArrayRows {
    /// The array.
    pub array: Handle<CUarray_st>,
    /// The layer.
    pub layer: usize,
    /// The rows.
    pub rows: Range<usize>,
}

impl ArrayRows {
    /// Describes a copy between these rows and a buffer of `len_bytes`, but for its two sides.
    fn describe(&self, len_bytes: usize) -> CudaResult<CUDA_MEMCPY3D> {
        let row_bytes = len_bytes.checked_div(self.rows.len()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        Ok(CUDA_MEMCPY3D { WidthInBytes: row_bytes, Height: self.rows.len(), Depth: 1, ..Default::default() })
    }
}

impl Driver {
    /// Fills `out` with the device memory at `source`.
    pub(crate) fn read_device(&self, stream: StreamHandle, source: u64, out: &mut [u8]) -> CudaResult {
        // SAFETY: the driver writes `out.len()` bytes, and has done so when the wait below returns.
        status(unsafe { (self.cuMemcpyDtoHAsync_v2)(out.as_mut_ptr().cast(), source, out.len(), stream.0) })?;
        self.synchronize_stream(stream)
    }

    /// Stores `bytes` in the device memory at `target`.
    pub(crate) fn write_device(&self, stream: StreamHandle, target: u64, bytes: &[u8]) -> CudaResult {
        // SAFETY: the driver reads `bytes.len()` bytes, and has done so when the wait below returns.
        status(unsafe { (self.cuMemcpyHtoDAsync_v2)(target, bytes.as_ptr().cast(), bytes.len(), stream.0) })?;
        self.synchronize_stream(stream)
    }

    /// Returns the planes of an array, or the array itself if it is not planar.
    pub(crate) fn array_planes(&self, array: Handle<CUarray_st>) -> CudaResult<Vec<Handle<CUarray_st>>> {
        let mut planes = Vec::new();
        loop {
            // SAFETY: the driver writes one handle.
            match output(|plane| unsafe { (self.cuArrayGetPlane)(plane, array.0, planes.len() as u32) }) {
                Ok(plane) => planes.push(Handle(plane)),
                Err(CUDA_ERROR_INVALID_VALUE) if planes.is_empty() => return Ok(vec![array]),
                Err(CUDA_ERROR_INVALID_VALUE) => return Ok(planes),
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns the shape of an array, unless it is sparse or its format is unknown. A compressed one has rows of blocks.
    pub(crate) fn array_shape(&self, array: Handle<CUarray_st>) -> CudaResult<Option<ArrayShape>> {
        // SAFETY: the driver writes one descriptor.
        let shape = output(|shape| unsafe { (self.cuArray3DGetDescriptor_v2)(shape, array.0) })?;
        let has_own_memory = shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) == 0;
        let element = match shape.Format {
            CU_AD_FORMAT_BC1_UNORM | CU_AD_FORMAT_BC1_UNORM_SRGB | CU_AD_FORMAT_BC4_UNORM | CU_AD_FORMAT_BC4_SNORM => {
                Some((BLOCK_TEXELS, 8))
            }
            CU_AD_FORMAT_BC2_UNORM..=CU_AD_FORMAT_BC7_UNORM_SRGB => Some((BLOCK_TEXELS, 16)),
            format => outboard_abi::element_bytes(format, shape.NumChannels).map(|len_bytes| (1, len_bytes as usize)),
        };
        Ok(element.filter(|_| has_own_memory).map(|(texels, len_bytes)| ArrayShape {
            row_bytes: shape.Width.div_ceil(texels) * len_bytes,
            rows: shape.Height.div_ceil(texels).max(1),
            layers: shape.Depth.max(1),
        }))
    }

    /// Fills `out` with rows of an array.
    pub(crate) fn read_array(&self, stream: StreamHandle, source: &ArrayRows, out: &mut [u8]) -> CudaResult {
        let shape = source.describe(out.len())?;
        let copy = CUDA_MEMCPY3D {
            srcMemoryType: CU_MEMORYTYPE_ARRAY,
            srcArray: source.array.0,
            srcY: source.rows.start,
            srcZ: source.layer,
            dstMemoryType: CU_MEMORYTYPE_HOST,
            dstHost: out.as_mut_ptr().cast(),
            dstPitch: shape.WidthInBytes,
            dstHeight: shape.Height,
            ..shape
        };
        // SAFETY: the rows fit into `out`, and have been written when the wait below returns.
        status(unsafe { (self.cuMemcpy3DAsync_v2)(&copy, stream.0) })?;
        self.synchronize_stream(stream)
    }

    /// Stores `bytes` in rows of an array.
    pub(crate) fn write_array(&self, stream: StreamHandle, target: &ArrayRows, bytes: &[u8]) -> CudaResult {
        let shape = target.describe(bytes.len())?;
        let copy = CUDA_MEMCPY3D {
            srcMemoryType: CU_MEMORYTYPE_HOST,
            srcHost: bytes.as_ptr().cast(),
            srcPitch: shape.WidthInBytes,
            srcHeight: shape.Height,
            dstMemoryType: CU_MEMORYTYPE_ARRAY,
            dstArray: target.array.0,
            dstY: target.rows.start,
            dstZ: target.layer,
            ..shape
        };
        // SAFETY: the rows lie within `bytes`, and have been read when the wait below returns.
        status(unsafe { (self.cuMemcpy3DAsync_v2)(&copy, stream.0) })?;
        self.synchronize_stream(stream)
    }

    /// Makes an event that keeps the time, in the current context.
    pub(crate) fn create_timed_event(&self) -> CudaResult<Handle<CUevent_st>> {
        // SAFETY: the driver writes one handle.
        output(|event| unsafe { (self.cuEventCreate)(event, CU_EVENT_DEFAULT) }).map(Handle)
    }

    /// Destroys a texture object.
    pub(crate) fn destroy_texture(&self, texture: CUtexObject) -> CudaResult {
        // SAFETY: the driver checks the number.
        status(unsafe { (self.cuTexObjectDestroy)(texture) })
    }

    /// Destroys a surface object.
    pub(crate) fn destroy_surface(&self, surface: CUsurfObject) -> CudaResult {
        // SAFETY: the driver checks the number.
        status(unsafe { (self.cuSurfObjectDestroy)(surface) })
    }
}
