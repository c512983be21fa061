//! Texture and surface references. The handle of a module's reference is the address of its variable, by which kernels
//! name it too.
//!
//! Kernels see a change to a reference at once. A real driver gives each launch the reference as it was at the launch.
#![allow(unsafe_code)]

use super::texture::{TEXTURE_ALIGNMENT, sampled_texture};
use super::*;
use crate::objects::{ElementFormat, Reference, TextureSource};
use crate::program::ReferenceKind;
use crate::run::Texture;
use crate::space;

fn unbound() -> Reference {
    let format = ElementFormat { channel: CU_AD_FORMAT_FLOAT, channels: 1 };
    Reference { binding: None, format, sampling: CUDA_TEXTURE_DESC::default() }
}

fn reference(id: TextureId) -> Result<Reference> {
    lock_state()?.references.get(id).copied()
}

fn find_in_module(module: ModuleId, name: Text, kind: ReferenceKind) -> Result<TextureId> {
    let mut state = lock_state()?;
    let name = name.read()?.to_bytes();
    let instance = &state.modules.get(module)?.instance;
    let mut globals = instance.program.globals.iter();
    let index = globals.position(|global| global.name.as_bytes() == name && global.reference == Some(kind));
    let id = TextureId::from(instance.address(index.ok_or(CUDA_ERROR_NOT_FOUND)?));
    state.references.entry(id).or_insert_with(unbound);
    Ok(id)
}

/// Finds a module's texture reference by name.
pub fn cuModuleGetTexRef(out: Out<CUtexref>, module: ModuleId, name: Text) -> Result {
    out.write(find_in_module(module, name, ReferenceKind::Texture)?)
}

/// Finds a module's surface reference by name.
pub fn cuModuleGetSurfRef(out: Out<CUsurfref>, module: ModuleId, name: Text) -> Result {
    out.write(find_in_module(module, name, ReferenceKind::Surface)?)
}

/// Creates a texture reference that belongs to no module.
pub fn cuTexRefCreate(out: Out<CUtexref>) -> Result {
    current_context()?;
    out.check()?;
    out.write(lock_state()?.references.add(unbound()))
}

/// Destroys a texture reference.
pub fn cuTexRefDestroy(id: TextureId) -> Result {
    let mut state = lock_state()?;
    state.references.remove(id)?;
    space::write().textures.remove(&id);
    Ok(())
}

/// Returns the texture that kernels see through a reference. They see none if it is unbound, or bound to a mipmap.
fn texture_of(state: &State, reference: &Reference) -> Result<Option<Texture>> {
    let source = match reference.binding {
        None | Some(TextureSource::Mipmap(_)) => return Ok(None),
        Some(TextureSource::Linear { address, len_bytes, .. }) => {
            TextureSource::Linear { address, len_bytes, format: reference.format }
        }
        Some(source) => source,
    };
    sampled_texture(state, source, &reference.sampling).map(Some)
}

/// Stores a changed reference, and the texture that kernels see through it.
fn store(state: &mut State, id: TextureId, reference: Reference, texture: Option<Texture>) {
    state.references.insert(id, reference);
    match texture {
        Some(texture) => space::write().textures.insert(id, texture),
        None => space::write().textures.remove(&id),
    };
}

/// Changes a reference's settings. That succeeds even if the memory that it is bound to has been freed.
fn configure(id: TextureId, change: impl FnOnce(&mut Reference)) -> Result {
    let mut state = lock_state()?;
    let mut reference = *state.references.get(id)?;
    change(&mut reference);
    let texture = texture_of(&state, &reference).unwrap_or(None);
    store(&mut state, id, reference, texture);
    Ok(())
}

/// Binds a reference to memory, which must be usable. With a format, the reference takes that format too.
fn bind(id: TextureId, source: TextureSource, format: Option<ElementFormat>) -> Result {
    let mut state = lock_state()?;
    let mut reference = *state.references.get(id)?;
    reference.binding = Some(source);
    reference.format = format.unwrap_or(reference.format);
    let texture = texture_of(&state, &reference)?;
    store(&mut state, id, reference, texture);
    Ok(())
}

fn bind_array(id: TextureId, array: ArrayId) -> Result {
    let descriptor = lock_state()?.arrays.get(array)?.descriptor;
    let format = ElementFormat { channel: descriptor.Format, channels: descriptor.NumChannels };
    bind(id, TextureSource::Array(array), Some(format))
}

/// Binds a reference to linear memory from the aligned address before `address`, and returns the distance between the
/// two. A null address unbinds the reference.
pub fn cuTexRefSetAddress_v2(offset: Out<usize>, id: TextureId, address: CUdeviceptr, len_bytes: usize) -> Result {
    let misalignment = address % TEXTURE_ALIGNMENT;
    offset.write_optional(misalignment as usize);
    if address == 0 {
        return configure(id, |reference| reference.binding = None);
    }
    let source = TextureSource::Linear {
        address: address - misalignment,
        len_bytes: len_bytes.saturating_add(misalignment as usize),
        format: reference(id)?.format,
    };
    bind(id, source, None)
}

/// Binds a reference to rows of linear memory.
pub fn cuTexRefSetAddress2D_v3(
    id: TextureId,
    descriptor: In<CUDA_ARRAY_DESCRIPTOR>,
    address: CUdeviceptr,
    pitch_bytes: usize,
) -> Result {
    let CUDA_ARRAY_DESCRIPTOR { Width: width, Height: height, Format, NumChannels } = descriptor.read()?;
    let format = ElementFormat { channel: Format, channels: NumChannels };
    bind(id, TextureSource::Pitched { address, width, height, pitch_bytes, format }, Some(format))
}

/// Binds a texture reference to an array.
pub fn cuTexRefSetArray(id: TextureId, array: ArrayId, flags: c_uint) -> Result {
    valid(flags <= CU_TRSA_OVERRIDE_FORMAT)?;
    bind_array(id, array)
}

/// Binds a surface reference to an array that was created for surfaces.
pub fn cuSurfRefSetArray(id: TextureId, array: ArrayId, flags: c_uint) -> Result {
    let array_flags = lock_state()?.arrays.get(array)?.descriptor.Flags;
    valid(flags == 0 && array_flags & CUDA_ARRAY3D_SURFACE_LDST != 0)?;
    bind_array(id, array)
}

/// Binds a reference to a mipmapped array. Queries report the binding, but kernels cannot use it.
pub fn cuTexRefSetMipmappedArray(id: TextureId, mipmap: MipmapId, flags: c_uint) -> Result {
    lock_state()?.mipmaps.get(mipmap)?;
    valid(flags <= CU_TRSA_OVERRIDE_FORMAT)?;
    bind(id, TextureSource::Mipmap(mipmap), None)
}

/// Sets the format in which a reference reads linear memory.
pub fn cuTexRefSetFormat(id: TextureId, channel: CUarray_format, channels: c_int) -> Result {
    let format = ElementFormat { channel, channels: channels as u32 };
    valid(format.element_bytes().is_ok())?;
    configure(id, |reference| reference.format = format)
}

/// Sets how a reference treats coordinates outside the texture along one axis.
pub fn cuTexRefSetAddressMode(id: TextureId, axis: c_int, mode: CUaddress_mode) -> Result {
    valid((0..3).contains(&axis) && mode <= CU_TR_ADDRESS_MODE_BORDER)?;
    configure(id, |reference| reference.sampling.addressMode[axis as usize] = mode)
}

/// Sets a reference's filter.
pub fn cuTexRefSetFilterMode(id: TextureId, mode: CUfilter_mode) -> Result {
    valid(mode <= CU_TR_FILTER_MODE_LINEAR)?;
    configure(id, |reference| reference.sampling.filterMode = mode)
}

/// Stores a reference's filter between mipmap levels.
pub fn cuTexRefSetMipmapFilterMode(id: TextureId, mode: CUfilter_mode) -> Result {
    valid(mode <= CU_TR_FILTER_MODE_LINEAR)?;
    configure(id, |reference| reference.sampling.mipmapFilterMode = mode)
}

/// Stores a reference's bias of the mipmap level.
pub fn cuTexRefSetMipmapLevelBias(id: TextureId, bias: f32) -> Result {
    configure(id, |reference| reference.sampling.mipmapLevelBias = bias)
}

/// Stores a reference's range of mipmap levels.
pub fn cuTexRefSetMipmapLevelClamp(id: TextureId, min: f32, max: f32) -> Result {
    configure(id, |reference| {
        reference.sampling.minMipmapLevelClamp = min;
        reference.sampling.maxMipmapLevelClamp = max;
    })
}

/// Stores a reference's maximum anisotropy.
pub fn cuTexRefSetMaxAnisotropy(id: TextureId, max: c_uint) -> Result {
    configure(id, |reference| reference.sampling.maxAnisotropy = max)
}

/// Sets the colour that a reference reads outside the texture.
///
/// # Safety
/// `colour` must be null, or have four elements.
pub unsafe fn cuTexRefSetBorderColor(id: TextureId, colour: *mut f32) -> Result {
    // SAFETY: the caller vouches for the array.
    let colour = unsafe { slice(colour, 4) }?;
    configure(id, |reference| reference.sampling.borderColor.copy_from_slice(colour))
}

/// Sets a reference's flags.
pub fn cuTexRefSetFlags(id: TextureId, flags: c_uint) -> Result {
    require(flags & CU_TRSF_SRGB == 0, CUDA_ERROR_NOT_SUPPORTED)?;
    configure(id, |reference| reference.sampling.flags = flags)
}

/// Returns the address of the linear memory that a reference is bound to.
pub fn cuTexRefGetAddress_v2(out: Out<CUdeviceptr>, id: TextureId) -> Result {
    match reference(id)?.binding {
        Some(TextureSource::Linear { address, .. } | TextureSource::Pitched { address, .. }) => out.write(address),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Returns the array that a texture or surface reference is bound to.
pub fn cuTexRefGetArray(out: Out<CUarray>, id: TextureId) -> Result {
    match reference(id)?.binding {
        Some(TextureSource::Array(array)) => out.write(array),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

pub use cuTexRefGetArray as cuSurfRefGetArray;

/// Returns the mipmapped array that a reference is bound to.
pub fn cuTexRefGetMipmappedArray(out: Out<CUmipmappedArray>, id: TextureId) -> Result {
    match reference(id)?.binding {
        Some(TextureSource::Mipmap(mipmap)) => out.write(mipmap),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Returns a reference's format. One of the two outputs may be null.
pub fn cuTexRefGetFormat(channel: Out<CUarray_format>, channels: Out<c_int>, id: TextureId) -> Result {
    let format = reference(id)?.format;
    channel.write_optional(format.channel);
    channels.write_optional(format.channels as c_int);
    channel.check().or(channels.check())
}

/// Returns how a reference treats coordinates outside the texture along one axis.
pub fn cuTexRefGetAddressMode(out: Out<CUaddress_mode>, id: TextureId, axis: c_int) -> Result {
    out.write(*reference(id)?.sampling.addressMode.get(axis as usize).ok_or(CUDA_ERROR_INVALID_VALUE)?)
}

/// Returns a reference's filter.
pub fn cuTexRefGetFilterMode(out: Out<CUfilter_mode>, id: TextureId) -> Result {
    out.write(reference(id)?.sampling.filterMode)
}

/// Returns a reference's filter between mipmap levels.
pub fn cuTexRefGetMipmapFilterMode(out: Out<CUfilter_mode>, id: TextureId) -> Result {
    out.write(reference(id)?.sampling.mipmapFilterMode)
}

/// Returns a reference's bias of the mipmap level.
pub fn cuTexRefGetMipmapLevelBias(out: Out<f32>, id: TextureId) -> Result {
    out.write(reference(id)?.sampling.mipmapLevelBias)
}

/// Returns a reference's range of mipmap levels.
pub fn cuTexRefGetMipmapLevelClamp(min: Out<f32>, max: Out<f32>, id: TextureId) -> Result {
    let sampling = reference(id)?.sampling;
    min.write(sampling.minMipmapLevelClamp)?;
    max.write(sampling.maxMipmapLevelClamp)
}

/// Returns a reference's maximum anisotropy.
pub fn cuTexRefGetMaxAnisotropy(out: Out<c_int>, id: TextureId) -> Result {
    out.write(reference(id)?.sampling.maxAnisotropy as c_int)
}

/// Returns the colour that a reference reads outside the texture.
///
/// # Safety
/// `out` must be null, or writable for four elements.
pub unsafe fn cuTexRefGetBorderColor(out: *mut f32, id: TextureId) -> Result {
    // SAFETY: the caller vouches for the array.
    let out = unsafe { OutArray::new(out, 4) };
    out.fill(reference(id)?.sampling.borderColor)
}

/// Returns a reference's flags.
pub fn cuTexRefGetFlags(out: Out<c_uint>, id: TextureId) -> Result {
    out.write(reference(id)?.sampling.flags)
}
