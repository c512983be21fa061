//! Arrays, and texture and surface objects. An array is device memory in plain rows.

use super::*;
use crate::ledger::Share;
use crate::run::{Texture, element_bytes};
use crate::space::{self, Allocation};
use crate::state::Array;

pub const TEXTURE_ALIGNMENT: u64 = 512;
const PITCH_ALIGNMENT: usize = 32;
const MAX_LINEAR_WIDTH: usize = 1 << 28;

/// Tightly packed rows, read with no filter.
pub fn layout(address: u64, size: [usize; 3], format: CUarray_format, channels: c_uint) -> Result<Texture> {
    let channel_bytes = element_bytes(format).ok_or(CUDA_ERROR_NOT_SUPPORTED)?;
    valid(matches!(channels, 1 | 2 | 4))?;
    Ok(Texture {
        address,
        pitch_bytes: size[0].saturating_mul(channel_bytes * channels as usize) as u64,
        size: size.map(|len| len.max(1) as u64),
        format,
        channels: channels as usize,
        address_modes: [CU_TR_ADDRESS_MODE_CLAMP; 3],
        filter: CU_TR_FILTER_MODE_POINT,
        flags: 0,
        border: [0.0; 4],
    })
}

pub unsafe fn cuArray3DCreate_v2(out: *mut CUarray, descriptor: *const CUDA_ARRAY3D_DESCRIPTOR) -> Result {
    let (context, it) = (current()?, get(descriptor)?);
    let known = CUDA_ARRAY3D_LAYERED
        | CUDA_ARRAY3D_SURFACE_LDST
        | CUDA_ARRAY3D_CUBEMAP
        | CUDA_ARRAY3D_TEXTURE_GATHER
        | CUDA_ARRAY3D_VIDEO_ENCODE_DECODE;
    require(it.Flags & !known == 0, CUDA_ERROR_NOT_SUPPORTED)?;
    let (size, is_layered) = ([it.Width, it.Height, it.Depth], it.Flags & CUDA_ARRAY3D_LAYERED != 0);
    let ranges = match (is_layered, it.Depth) {
        (true, _) => [1..=32768, 0..=32768, 1..=2048],
        (false, 0) => [1..=131072, 0..=65536, 0..=0],
        (false, _) => [1..=16384, 1..=16384, 1..=16384],
    };
    valid(ranges.iter().zip(&size).all(|(range, len)| range.contains(len)) && !out.is_null())?;
    let is_planar = it.Format == CU_AD_FORMAT_NV12;
    valid(!is_planar || (it.NumChannels == 3 && it.Depth == 0 && (it.Width | it.Height) % 2 == 0))?;
    let Format = if is_planar { CU_AD_FORMAT_UNSIGNED_INT8 } else { it.Format };
    let mut layout = layout(0, size, Format, if is_planar { 1 } else { it.NumChannels })?;
    let len_bytes = layout.pitch_bytes * layout.size[1] * layout.size[2];
    let (share, memory) = (Share::take(context.device, len_bytes)?, Allocation::new(len_bytes)?);
    layout.address = memory.address();
    // Each plane is an array of its own. The second has two channels, for every other row and column.
    let plane = |step: usize| {
        let (Width, Height, NumChannels, mut plane) = (it.Width / step, it.Height / step, step as c_uint, null_mut());
        cuArray3DCreate_v2(&mut plane, &CUDA_ARRAY3D_DESCRIPTOR { Width, Height, Format, NumChannels, ..it })
            .map(|()| plane.addr())
    };
    let planes = if is_planar { vec![plane(1)?, plane(2)?] } else { Vec::new() };
    let array = Array { context: context.handle, descriptor: it, layout, planes, _memory: (memory, share) };
    put(out, enter()?.arrays.add(array) as CUarray)
}

pub unsafe fn cuArray3DGetDescriptor_v2(descriptor: *mut CUDA_ARRAY3D_DESCRIPTOR, array: CUarray) -> Result {
    put(descriptor, enter()?.arrays.get(array.addr())?.descriptor)
}

/// Like the real one, it first waits for the work that may be using the array.
pub unsafe fn cuArrayDestroy(array: CUarray) -> Result {
    let context = enter()?.arrays.get(array.addr())?.context;
    let waited = super::context::synchronize(context);
    let mut state = enter()?;
    state.arrays.remove(array.addr())?.planes.into_iter().for_each(|plane| _ = state.arrays.remove(plane));
    waited
}

pub unsafe fn cuArrayGetPlane(out: *mut CUarray, array: CUarray, index: c_uint) -> Result {
    put(out, *enter()?.arrays.get(array.addr())?.planes.get(index as usize).ok_or(CUDA_ERROR_INVALID_VALUE)? as CUarray)
}

/// Its levels are ordinary arrays. Textures cannot be made of the whole.
pub unsafe fn cuMipmappedArrayCreate(
    out: *mut CUmipmappedArray,
    descriptor: *const CUDA_ARRAY3D_DESCRIPTOR,
    count: c_uint,
) -> Result {
    let (it, mut levels) = (get(descriptor)?, Vec::new());
    valid(!out.is_null())?;
    let has_depth = it.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP) == 0;
    let largest = it.Width.max(it.Height).max(if has_depth { it.Depth } else { 1 });
    let created = (0..count.clamp(1, 1 + largest.max(1).ilog2())).try_for_each(|level| {
        let halve = |len: usize| (len >> level).max(len.min(1));
        let Depth = if has_depth { halve(it.Depth) } else { it.Depth };
        let (descriptor, mut array) =
            (CUDA_ARRAY3D_DESCRIPTOR { Width: halve(it.Width), Height: halve(it.Height), Depth, ..it }, null_mut());
        cuArray3DCreate_v2(&mut array, &descriptor).map(|()| levels.push(array.addr()))
    });
    let mut state = enter()?;
    created.inspect_err(|_| state.arrays.0.retain(|array, _| !levels.contains(array)))?;
    put(out, state.mipmaps.add(levels) as CUmipmappedArray)
}

pub unsafe fn cuMipmappedArrayGetLevel(out: *mut CUarray, mipmap: CUmipmappedArray, level: c_uint) -> Result {
    put(out, *enter()?.mipmaps.get(mipmap.addr())?.get(level as usize).ok_or(CUDA_ERROR_INVALID_VALUE)? as CUarray)
}

pub unsafe fn cuMipmappedArrayDestroy(mipmap: CUmipmappedArray) -> Result {
    let levels = enter()?.mipmaps.remove(mipmap.addr())?;
    levels.into_iter().map(|level| cuArrayDestroy(level as CUarray)).fold(Ok(()), Result::and)
}

pub unsafe fn cuDeviceGetTexture1DLinearMaxWidth(
    width: *mut usize,
    format: CUarray_format,
    channels: c_uint,
    device: CUdevice,
) -> Result {
    super::device::ordinal(device).and(layout(0, [1; 3], format, channels))?;
    put(width, MAX_LINEAR_WIDTH)
}

pub unsafe fn resource(state: &State, it: &CUDA_RESOURCE_DESC) -> Result<Texture> {
    let texture = match it.resType {
        CU_RESOURCE_TYPE_ARRAY => return Ok(state.arrays.get(it.res.array.hArray.addr())?.layout),
        CU_RESOURCE_TYPE_LINEAR => {
            let linear = it.res.linear;
            let one = layout(linear.devPtr, [1; 3], linear.format, linear.numChannels)?;
            let width = linear.sizeInBytes / one.pitch_bytes as usize;
            valid((1..=MAX_LINEAR_WIDTH).contains(&width))?;
            layout(linear.devPtr, [width, 1, 1], linear.format, linear.numChannels)?
        }
        CU_RESOURCE_TYPE_PITCH2D => {
            let it = it.res.pitch2D;
            let packed = layout(it.devPtr, [it.width, it.height, 1], it.format, it.numChannels)?;
            valid((1..=131072).contains(&it.width) && (1..=65000).contains(&it.height))?;
            valid((packed.pitch_bytes..2 << 20).contains(&(it.pitchInBytes as u64)))?;
            valid(it.pitchInBytes.is_multiple_of(PITCH_ALIGNMENT))?;
            Texture { pitch_bytes: it.pitchInBytes as u64, ..packed }
        }
        CU_RESOURCE_TYPE_MIPMAPPED_ARRAY => return Err(CUDA_ERROR_NOT_SUPPORTED),
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    valid(texture.address.is_multiple_of(TEXTURE_ALIGNMENT) && space::read().find(texture.address).is_some())?;
    Ok(texture)
}

unsafe fn add_object(out: *mut u64, texture: Texture, sampling: CUDA_TEXTURE_DESC) -> Result {
    valid(!out.is_null())?;
    let object = enter()?.samplings.add(sampling) as u64;
    put(out, object).map(|()| _ = space::write().textures.insert(object, texture))
}

pub unsafe fn cuTexObjectCreate(
    out: *mut CUtexObject,
    source: *const CUDA_RESOURCE_DESC,
    sampling: *const CUDA_TEXTURE_DESC,
    view: *const CUDA_RESOURCE_VIEW_DESC,
) -> Result {
    current()?;
    let (source, sampling) = (get(source)?, get(sampling)?);
    let mut texture = Texture { flags: sampling.flags, ..resource(&*enter()?, &source)? };
    require(view.is_null() && sampling.flags & CU_TRSF_SRGB == 0, CUDA_ERROR_NOT_SUPPORTED)?;
    valid(sampling.filterMode <= CU_TR_FILTER_MODE_LINEAR)?;
    valid(sampling.addressMode.iter().all(|&mode| mode <= CU_TR_ADDRESS_MODE_BORDER))?;
    if source.resType == CU_RESOURCE_TYPE_LINEAR {
        // Linear memory is never filtered, and reads as zero past its ends.
        texture.address_modes = [CU_TR_ADDRESS_MODE_BORDER; 3];
        return add_object(out, texture, sampling);
    }
    let gives_floats = match texture.format {
        CU_AD_FORMAT_FLOAT | CU_AD_FORMAT_HALF => true,
        format => sampling.flags & CU_TRSF_READ_AS_INTEGER == 0 && element_bytes(format) < Some(4),
    };
    valid(gives_floats || sampling.filterMode == CU_TR_FILTER_MODE_POINT)?;
    (texture.address_modes, texture.filter, texture.border) =
        (sampling.addressMode, sampling.filterMode, sampling.borderColor);
    add_object(out, texture, sampling)
}

pub unsafe fn cuSurfObjectCreate(out: *mut CUsurfObject, source: *const CUDA_RESOURCE_DESC) -> Result {
    let source = current().and_then(|_| get(source))?;
    valid(source.resType == CU_RESOURCE_TYPE_ARRAY)?;
    let texture = resource(&*enter()?, &source)?;
    add_object(out, texture, CUDA_TEXTURE_DESC::default())
}

pub unsafe fn cuTexObjectGetTextureDesc(out: *mut CUDA_TEXTURE_DESC, object: CUtexObject) -> Result {
    put(out, *enter()?.samplings.get(object as Handle).or(Err(CUDA_ERROR_INVALID_VALUE))?)
}

pub unsafe fn cuTexObjectDestroy(object: CUtexObject) -> Result {
    enter()?.samplings.0.remove(&(object as Handle));
    valid(object == 0 || space::write().textures.remove(&object).is_some())
}
pub use cuTexObjectDestroy as cuSurfObjectDestroy;
