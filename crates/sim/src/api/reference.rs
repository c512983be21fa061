//! Texture and surface references. The handle of one is the address of its variable, by which kernels name it too.
//!
//! Kernels see a change at once, where a real driver keeps for each launch what the reference was then.

use super::array::{TEXTURE_ALIGNMENT, layout, resource};
use super::*;
use crate::program;
use crate::run::Texture;
use crate::space;
use crate::state::Reference;
use crate::work::Given;

fn unbound() -> Reference {
    Reference { source: None, format: (CU_AD_FORMAT_FLOAT, 1), sampling: CUDA_TEXTURE_DESC::default() }
}

unsafe fn find<T>(out: *mut *mut T, module: CUmodule, name: *const c_char, kind: program::Reference) -> Result {
    let (mut state, name) = (enter()?, text(name)?.to_bytes());
    let instance = &state.modules.get(module.addr())?.instance;
    let index = instance.program.globals.iter().position(|it| it.name.as_bytes() == name && it.reference == Some(kind));
    let handle = instance.address(index.ok_or(CUDA_ERROR_NOT_FOUND)?) as Handle;
    state.references.0.entry(handle).or_insert_with(unbound);
    put(out, handle as *mut T)
}

pub unsafe fn cuModuleGetTexRef(out: *mut CUtexref, module: CUmodule, name: *const c_char) -> Result {
    find(out, module, name, program::Reference::Texture)
}

pub unsafe fn cuModuleGetSurfRef(out: *mut CUsurfref, module: CUmodule, name: *const c_char) -> Result {
    find(out, module, name, program::Reference::Surface)
}

pub unsafe fn cuTexRefCreate(out: *mut CUtexref) -> Result {
    current().and(valid(!out.is_null()))?;
    put(out, enter()?.references.add(unbound()) as CUtexref)
}

pub unsafe fn cuTexRefDestroy(handle: CUtexref) -> Result {
    enter()?.references.remove(handle.addr()).map(|_| _ = space::write().textures.remove(&(handle as u64)))
}

/// What kernels see of a reference, if they can use it.
unsafe fn texture(state: &State, it: &Reference) -> Result<Option<Texture>> {
    let Some(Given(mut source)) = it.source.clone().filter(|it| it.0.resType != CU_RESOURCE_TYPE_MIPMAPPED_ARRAY)
    else {
        return Ok(None);
    };
    let CUDA_TEXTURE_DESC { flags, addressMode, filterMode, borderColor, .. } = it.sampling;
    if source.resType == CU_RESOURCE_TYPE_LINEAR {
        (source.res.linear.format, source.res.linear.numChannels) = it.format;
        return Ok(Some(Texture { flags, address_modes: [CU_TR_ADDRESS_MODE_BORDER; 3], ..resource(state, &source)? }));
    }
    Ok(Some(Texture {
        flags,
        address_modes: addressMode,
        filter: filterMode,
        border: borderColor,
        ..resource(state, &source)?
    }))
}

/// With `binds`, what the reference is bound to must be usable. Else it may have been freed since.
unsafe fn change<T>(handle: *mut T, binds: bool, change: impl FnOnce(&mut Reference)) -> Result {
    let mut state = enter()?;
    let mut reference = state.references.get(handle.addr())?.clone();
    change(&mut reference);
    match texture(&state, &reference) {
        Err(error) if binds => return Err(error),
        Ok(Some(texture)) => space::write().textures.insert(handle as u64, texture),
        _ => space::write().textures.remove(&(handle as u64)),
    };
    state.references.0.insert(handle.addr(), reference);
    Ok(())
}

unsafe fn set(handle: CUtexref, is_valid: bool, set: impl FnOnce(&mut CUDA_TEXTURE_DESC)) -> Result {
    valid(is_valid).and_then(|()| change(handle, false, |it| set(&mut it.sampling)))
}

unsafe fn bind<T>(handle: *mut T, source: CUDA_RESOURCE_DESC, format: Option<(CUarray_format, u32)>) -> Result {
    change(handle, true, |it| (it.source, it.format) = (Some(Given(source)), format.unwrap_or(it.format)))
}

unsafe fn bind_array<T>(handle: *mut T, array: CUarray) -> Result {
    let shape = enter()?.arrays.get(array.addr())?.descriptor;
    let mut source = CUDA_RESOURCE_DESC { resType: CU_RESOURCE_TYPE_ARRAY, ..Default::default() };
    source.res.array.hArray = array;
    bind(handle, source, Some((shape.Format, shape.NumChannels)))
}

pub unsafe fn cuTexRefSetAddress_v2(offset: *mut usize, handle: CUtexref, address: CUdeviceptr, len: usize) -> Result {
    let skipped = address % TEXTURE_ALIGNMENT;
    offer(offset, skipped as usize);
    if address == 0 {
        return change(handle, true, |it| it.source = None);
    }
    let mut source = CUDA_RESOURCE_DESC { resType: CU_RESOURCE_TYPE_LINEAR, ..Default::default() };
    (source.res.linear.devPtr, source.res.linear.sizeInBytes) =
        (address - skipped, len.saturating_add(skipped as usize));
    bind(handle, source, None)
}

pub unsafe fn cuTexRefSetAddress2D_v3(
    handle: CUtexref,
    shape: *const CUDA_ARRAY_DESCRIPTOR,
    address: CUdeviceptr,
    pitch: usize,
) -> Result {
    let (shape, mut source) =
        (get(shape)?, CUDA_RESOURCE_DESC { resType: CU_RESOURCE_TYPE_PITCH2D, ..Default::default() });
    let plane = &mut source.res.pitch2D;
    (plane.devPtr, plane.format, plane.numChannels) = (address, shape.Format, shape.NumChannels);
    (plane.width, plane.height, plane.pitchInBytes) = (shape.Width, shape.Height, pitch);
    bind(handle, source, Some((shape.Format, shape.NumChannels)))
}

pub unsafe fn cuTexRefSetArray(handle: CUtexref, array: CUarray, flags: c_uint) -> Result {
    valid(flags <= CU_TRSA_OVERRIDE_FORMAT).and_then(|()| bind_array(handle, array))
}

pub unsafe fn cuSurfRefSetArray(handle: CUsurfref, array: CUarray, flags: c_uint) -> Result {
    let usable = enter()?.arrays.get(array.addr())?.descriptor.Flags & CUDA_ARRAY3D_SURFACE_LDST != 0;
    valid(flags == 0 && usable).and_then(|()| bind_array(handle, array))
}

/// Kernels cannot use it, as they cannot use any texture of a mipmap here.
pub unsafe fn cuTexRefSetMipmappedArray(handle: CUtexref, mipmap: CUmipmappedArray, flags: c_uint) -> Result {
    enter()?.mipmaps.get(mipmap.addr()).and(valid(flags <= CU_TRSA_OVERRIDE_FORMAT))?;
    let mut source = CUDA_RESOURCE_DESC { resType: CU_RESOURCE_TYPE_MIPMAPPED_ARRAY, ..Default::default() };
    source.res.mipmap.hMipmappedArray = mipmap;
    bind(handle, source, None)
}

pub unsafe fn cuTexRefSetFormat(handle: CUtexref, format: CUarray_format, channels: c_int) -> Result {
    valid(layout(0, [1; 3], format, channels as u32).is_ok())?;
    change(handle, false, |it| it.format = (format, channels as u32))
}

pub unsafe fn cuTexRefSetAddressMode(handle: CUtexref, axis: c_int, mode: CUaddress_mode) -> Result {
    set(handle, (0..3).contains(&axis) && mode <= CU_TR_ADDRESS_MODE_BORDER, |it| it.addressMode[axis as usize] = mode)
}

pub unsafe fn cuTexRefSetFilterMode(handle: CUtexref, mode: CUfilter_mode) -> Result {
    set(handle, mode <= CU_TR_FILTER_MODE_LINEAR, |it| it.filterMode = mode)
}

pub unsafe fn cuTexRefSetMipmapFilterMode(handle: CUtexref, mode: CUfilter_mode) -> Result {
    set(handle, mode <= CU_TR_FILTER_MODE_LINEAR, |it| it.mipmapFilterMode = mode)
}

pub unsafe fn cuTexRefSetMipmapLevelBias(handle: CUtexref, bias: f32) -> Result {
    set(handle, true, |it| it.mipmapLevelBias = bias)
}

pub unsafe fn cuTexRefSetMipmapLevelClamp(handle: CUtexref, least: f32, most: f32) -> Result {
    set(handle, true, |it| (it.minMipmapLevelClamp, it.maxMipmapLevelClamp) = (least, most))
}

pub unsafe fn cuTexRefSetMaxAnisotropy(handle: CUtexref, most: c_uint) -> Result {
    set(handle, true, |it| it.maxAnisotropy = most)
}

pub unsafe fn cuTexRefSetBorderColor(handle: CUtexref, colour: *mut f32) -> Result {
    let colour = get(colour.cast())?;
    set(handle, true, |it| it.borderColor = colour)
}

pub unsafe fn cuTexRefSetFlags(handle: CUtexref, flags: c_uint) -> Result {
    require(flags & CU_TRSF_SRGB == 0, CUDA_ERROR_NOT_SUPPORTED)?;
    set(handle, true, |it| it.flags = flags)
}

fn reference<T>(handle: *mut T) -> Result<Reference> {
    enter()?.references.get(handle.addr()).cloned()
}

/// The handle or address that a reference is bound to, which comes first in each kind of resource.
unsafe fn bound<T>(handle: *mut T, kinds: &[CUresourcetype]) -> Result<u64> {
    let source = reference(handle)?.source.filter(|it| kinds.contains(&it.0.resType));
    source.map(|it| it.0.res.linear.devPtr).ok_or(CUDA_ERROR_INVALID_VALUE)
}

pub unsafe fn cuTexRefGetAddress_v2(out: *mut CUdeviceptr, handle: CUtexref) -> Result {
    put(out, bound(handle, &[CU_RESOURCE_TYPE_LINEAR, CU_RESOURCE_TYPE_PITCH2D])?)
}

pub unsafe fn cuTexRefGetArray(out: *mut CUarray, handle: CUtexref) -> Result {
    put(out, bound(handle, &[CU_RESOURCE_TYPE_ARRAY])? as CUarray)
}

pub unsafe fn cuSurfRefGetArray(out: *mut CUarray, handle: CUsurfref) -> Result {
    put(out, bound(handle, &[CU_RESOURCE_TYPE_ARRAY])? as CUarray)
}

pub unsafe fn cuTexRefGetMipmappedArray(out: *mut CUmipmappedArray, handle: CUtexref) -> Result {
    put(out, bound(handle, &[CU_RESOURCE_TYPE_MIPMAPPED_ARRAY])? as CUmipmappedArray)
}

pub unsafe fn cuTexRefGetFormat(format: *mut CUarray_format, channels: *mut c_int, handle: CUtexref) -> Result {
    let found = reference(handle)?.format;
    put(format, found.0).or(put(channels, found.1 as c_int))
}

pub unsafe fn cuTexRefGetAddressMode(out: *mut CUaddress_mode, handle: CUtexref, axis: c_int) -> Result {
    put(out, *reference(handle)?.sampling.addressMode.get(axis as usize).ok_or(CUDA_ERROR_INVALID_VALUE)?)
}

pub unsafe fn cuTexRefGetFilterMode(out: *mut CUfilter_mode, handle: CUtexref) -> Result {
    put(out, reference(handle)?.sampling.filterMode)
}

pub unsafe fn cuTexRefGetMipmapFilterMode(out: *mut CUfilter_mode, handle: CUtexref) -> Result {
    put(out, reference(handle)?.sampling.mipmapFilterMode)
}

pub unsafe fn cuTexRefGetMipmapLevelBias(out: *mut f32, handle: CUtexref) -> Result {
    put(out, reference(handle)?.sampling.mipmapLevelBias)
}

pub unsafe fn cuTexRefGetMipmapLevelClamp(least: *mut f32, most: *mut f32, handle: CUtexref) -> Result {
    let sampling = reference(handle)?.sampling;
    put(least, sampling.minMipmapLevelClamp).and(put(most, sampling.maxMipmapLevelClamp))
}

pub unsafe fn cuTexRefGetMaxAnisotropy(out: *mut c_int, handle: CUtexref) -> Result {
    put(out, reference(handle)?.sampling.maxAnisotropy as c_int)
}

pub unsafe fn cuTexRefGetBorderColor(out: *mut f32, handle: CUtexref) -> Result {
    put(out.cast(), reference(handle)?.sampling.borderColor)
}

pub unsafe fn cuTexRefGetFlags(out: *mut c_uint, handle: CUtexref) -> Result {
    put(out, reference(handle)?.sampling.flags)
}
