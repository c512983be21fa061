//! Texture and surface objects.
#![allow(unsafe_code)]

use super::*;
use crate::objects::{ElementFormat, TextureSource};
use crate::run::{Texture, channel_bytes};
use crate::space;

/// The alignment that a texture's linear memory must have.
pub const TEXTURE_ALIGNMENT: u64 = 512;
const PITCH_ALIGNMENT: usize = 32;
const MAX_LINEAR_WIDTH: usize = 1 << 28;

/// Returns the most elements that a texture of linear memory can have.
pub fn cuDeviceGetTexture1DLinearMaxWidth(
    width: Out<usize>,
    channel: CUarray_format,
    channels: c_uint,
    device: CUdevice,
) -> Result {
    super::device::ordinal(device)?;
    ElementFormat { channel, channels }.element_bytes()?;
    width.write(MAX_LINEAR_WIDTH)
}

/// Reads a caller's description of a texture's memory.
///
/// # Safety
/// The union must hold the member that `resType` names.
unsafe fn read_source(description: &CUDA_RESOURCE_DESC) -> Result<TextureSource> {
    // SAFETY: each arm reads the member that the tag names, for which the caller vouches.
    Ok(unsafe {
        match description.resType {
            CU_RESOURCE_TYPE_ARRAY => TextureSource::Array(description.res.array.hArray.into()),
            CU_RESOURCE_TYPE_MIPMAPPED_ARRAY => TextureSource::Mipmap(description.res.mipmap.hMipmappedArray.into()),
            CU_RESOURCE_TYPE_LINEAR => {
                let linear = description.res.linear;
                let format = ElementFormat { channel: linear.format, channels: linear.numChannels };
                TextureSource::Linear { address: linear.devPtr, len_bytes: linear.sizeInBytes, format }
            }
            CU_RESOURCE_TYPE_PITCH2D => {
                let rows = description.res.pitch2D;
                TextureSource::Pitched {
                    address: rows.devPtr,
                    width: rows.width,
                    height: rows.height,
                    pitch_bytes: rows.pitchInBytes,
                    format: ElementFormat { channel: rows.format, channels: rows.numChannels },
                }
            }
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        }
    })
}

/// Checks a texture's memory, and returns it as a texture with the default sampling.
pub fn layout_of(state: &State, source: TextureSource) -> Result<Texture> {
    let texture = match source {
        TextureSource::Array(array) => return Ok(state.arrays.get(array)?.layout),
        TextureSource::Mipmap(_) => return Err(CUDA_ERROR_NOT_SUPPORTED),
        TextureSource::Linear { address, len_bytes, format } => {
            let width = len_bytes / format.element_bytes()?;
            valid((1..=MAX_LINEAR_WIDTH).contains(&width))?;
            Texture::packed(address, [width, 1, 1], format)?
        }
        TextureSource::Pitched { address, width, height, pitch_bytes, format } => {
            let packed = Texture::packed(address, [width, height, 1], format)?;
            valid((1..=131072).contains(&width) && (1..=65000).contains(&height))?;
            valid((packed.pitch_bytes..2 << 20).contains(&(pitch_bytes as u64)))?;
            valid(pitch_bytes.is_multiple_of(PITCH_ALIGNMENT))?;
            Texture { pitch_bytes: pitch_bytes as u64, ..packed }
        }
    };
    valid(texture.address.is_multiple_of(TEXTURE_ALIGNMENT) && space::read().find(texture.address).is_some())?;
    Ok(texture)
}

/// Checks a texture's memory, and returns it as a texture that is sampled as the caller asks.
pub fn sampled_texture(state: &State, source: TextureSource, sampling: &CUDA_TEXTURE_DESC) -> Result<Texture> {
    let mut texture = layout_of(state, source)?;
    texture.flags = sampling.flags;
    if let TextureSource::Linear { .. } = source {
        // Linear memory is never filtered, and reads as zero past its ends.
        texture.address_modes = [CU_TR_ADDRESS_MODE_BORDER; 3];
    } else {
        texture.address_modes = sampling.addressMode;
        texture.filter = sampling.filterMode;
        texture.border = sampling.borderColor;
    }
    Ok(texture)
}

fn add_object(out: Out<u64>, texture: Texture, sampling: CUDA_TEXTURE_DESC) -> Result {
    out.check()?;
    let mut state = lock_state()?;
    // As in NVIDIA's driver, an object gets the lowest free number.
    let id = (1..).map(TextureId::from_number).find(|id| state.texture_objects.get(*id).is_err());
    let id = id.ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    state.texture_objects.insert(id, sampling);
    space::write().textures.insert(id, texture);
    out.write(id)
}

/// Creates a texture object.
///
/// # Safety
/// The union in `source` must hold the member that its `resType` names.
pub unsafe fn cuTexObjectCreate(
    out: Out<CUtexObject>,
    source: In<CUDA_RESOURCE_DESC>,
    sampling: In<CUDA_TEXTURE_DESC>,
    view: In<CUDA_RESOURCE_VIEW_DESC>,
) -> Result {
    current_context()?;
    // SAFETY: the caller vouches for the union.
    let source = unsafe { read_source(&source.read()?) }?;
    let sampling = sampling.read()?;
    let texture = sampled_texture(&*lock_state()?, source, &sampling)?;
    require(view.is_null() && sampling.flags & CU_TRSF_SRGB == 0, CUDA_ERROR_NOT_SUPPORTED)?;
    valid(sampling.filterMode <= CU_TR_FILTER_MODE_LINEAR)?;
    valid(sampling.addressMode.iter().all(|&mode| mode <= CU_TR_ADDRESS_MODE_BORDER))?;
    let returns_floats = match texture.format {
        CU_AD_FORMAT_FLOAT | CU_AD_FORMAT_HALF => true,
        format => sampling.flags & CU_TRSF_READ_AS_INTEGER == 0 && channel_bytes(format) < Some(4),
    };
    valid(returns_floats || texture.filter == CU_TR_FILTER_MODE_POINT)?;
    add_object(out, texture, sampling)
}

/// Creates a surface object of an array.
///
/// # Safety
/// The union in `source` must hold the member that its `resType` names.
pub unsafe fn cuSurfObjectCreate(out: Out<CUsurfObject>, source: In<CUDA_RESOURCE_DESC>) -> Result {
    current_context()?;
    // SAFETY: the caller vouches for the union.
    let source = unsafe { read_source(&source.read()?) }?;
    valid(matches!(source, TextureSource::Array(_)))?;
    let texture = layout_of(&*lock_state()?, source)?;
    add_object(out, texture, CUDA_TEXTURE_DESC::default())
}

/// Returns the description of sampling that a texture object was created with.
pub fn cuTexObjectGetTextureDesc(out: Out<CUDA_TEXTURE_DESC>, object: TextureId) -> Result {
    out.write(*lock_state()?.texture_objects.get(object).or(Err(CUDA_ERROR_INVALID_VALUE))?)
}

/// Destroys a texture or surface object. A null handle is accepted.
pub fn cuTexObjectDestroy(object: TextureId) -> Result {
    lock_state()?.texture_objects.discard(object);
    if object != TextureId::NULL {
        space::write().textures.remove(&object).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    }
    Ok(())
}

pub use cuTexObjectDestroy as cuSurfObjectDestroy;
