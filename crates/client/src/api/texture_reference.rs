//! The calls on texture and surface references, which programs built with CUDA 11 and older use.
//!
//! A launch takes a reference as it is when the driver gets the launch, and launches may be parked in the worker. So a
//! change is ordered after all work of its context. CUDA's runtime repeats every setting before each launch, which
//! costs nothing here: a setting that the reference has already is not sent.

use std::ffi::CStr;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{self, AnyId, ArrayId, CodeId, MipmapId, ReferenceId, SurfaceRefId, TextureRefId};

use crate::api::wait;
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, require};
use crate::hostmem::exposure;
use crate::objects::code::loading;
use crate::objects::textures::{Reference, ReferenceSetting, TextureKind};
use crate::process::ids::{self, Handle};
use crate::queue::forward::{self, PackedCall};
use crate::queue::send::HasQueue;
use crate::queue::stream_ref::Scope;

/// Looks a reference up in a module, and returns its handle's value.
fn find(module: CodeId, name: &CStr, kind: TextureKind) -> Outcome<u64> {
    let client = &mut lock()?;
    let (code, context) = client.code.resolve_module(module)?;
    loading::prepare_in(client, code, context)?;
    let key = (code, context.id, name.to_owned(), kind);
    if let Some(id) = client.textures.references_by_name.get(&key) {
        return Ok(id.bits());
    }
    let texture = TextureRefId::new(context.session.number, ids::new_number());
    let surface = SurfaceRefId::new(context.session.number, ids::new_number());
    let (id, typed) = match kind {
        TextureKind::Texture => (texture.into(), ReferenceId::Texture(texture)),
        TextureKind::Surface => (surface.into(), ReferenceId::Surface(surface)),
    };
    client.ask(context.target().writing(code), calls::FindReference { code, name: name.into(), id: typed })?;
    client.textures.references.insert(id, Reference { code, context, settings: Map::default() });
    // Another thread may have looked the name up while this one waited.
    Ok(client.textures.references_by_name.entry(key).or_insert(id).bits())
}

/// Handles `cuModuleGetTexRef`.
pub fn find_texture(out: &mut Handle<TextureRefId>, module: CodeId, name: &CStr) -> Outcome {
    out.bits = find(module, name, TextureKind::Texture)?;
    Ok(())
}

/// Handles `cuModuleGetSurfRef`.
pub fn find_surface(out: &mut Handle<SurfaceRefId>, module: CodeId, name: &CStr) -> Outcome {
    out.bits = find(module, name, TextureKind::Surface)?;
    Ok(())
}

/// Makes a call that changes a reference, after the work that may use the reference.
fn change(client: &mut Client, id: AnyId, call: PackedCall<'_>) -> Outcome {
    let Some(&Reference { context, .. }) = client.textures.references.get(&id) else { return call.relay(client) };
    wait::wait_or_skip(client, Scope::Context(context))?;
    call.wait(client, context.target())
}

fn set(id: TextureRefId, setting: ReferenceSetting, call: PackedCall<'_>) -> Outcome {
    let client = &mut lock()?;
    let id = AnyId::from(id);
    let arguments = call.plain_inputs().to_vec();
    if client.textures.references.get(&id).and_then(|reference| reference.settings.get(&setting)) == Some(&arguments) {
        return Ok(());
    }
    change(client, id, call)?;
    if let Some(reference) = client.textures.references.get_mut(&id) {
        reference.settings.insert(setting, arguments);
    }
    Ok(())
}

/// `address` is that of the linear memory which the reference is bound to, if any.
fn bind(id: AnyId, address: Option<u64>, call: PackedCall<'_>) -> Outcome {
    let client = &mut lock()?;
    if let Some(reference) = client.textures.references.get_mut(&id) {
        // Binding may set the format too.
        reference.settings.remove(&ReferenceSetting::Format);
        let session = reference.context.session;
        if let Some(address) = address {
            exposure::expose(client, session, address)?;
        }
    }
    change(client, id, call)
}

/// Handles `cuTexRefSetAddress`.
pub fn bind_linear(offset: Option<&mut usize>, id: TextureRefId, address: u64, len_bytes: usize) -> Outcome {
    bind(id.into(), Some(address), forward::cuTexRefSetAddress_v2(offset.unwrap_or(&mut 0), id, address, len_bytes))
}

/// Handles `cuTexRefSetAddress2D`.
pub fn bind_plane(id: TextureRefId, shape: &CUDA_ARRAY_DESCRIPTOR, address: u64, pitch: usize) -> Outcome {
    bind(id.into(), Some(address), forward::cuTexRefSetAddress2D_v3(id, shape, address, pitch))
}

/// Handles `cuTexRefSetArray`.
pub fn bind_array(id: TextureRefId, array: ArrayId, flags: u32) -> Outcome {
    bind(id.into(), None, forward::cuTexRefSetArray(id, array, flags))
}

/// Handles `cuTexRefSetMipmappedArray`.
pub fn bind_mipmap(id: TextureRefId, mipmap: MipmapId, flags: u32) -> Outcome {
    bind(id.into(), None, forward::cuTexRefSetMipmappedArray(id, mipmap, flags))
}

/// Handles `cuSurfRefSetArray`.
pub fn bind_surface(id: SurfaceRefId, array: ArrayId, flags: u32) -> Outcome {
    bind(id.into(), None, forward::cuSurfRefSetArray(id, array, flags))
}

/// Handles `cuTexRefSetFormat`.
pub fn set_format(id: TextureRefId, format: CUarray_format, channels: i32) -> Outcome {
    set(id, ReferenceSetting::Format, forward::cuTexRefSetFormat(id, format, channels))
}

/// Handles `cuTexRefSetAddressMode`.
pub fn set_address_mode(id: TextureRefId, axis: i32, mode: CUaddress_mode) -> Outcome {
    set(id, ReferenceSetting::AddressMode(axis), forward::cuTexRefSetAddressMode(id, axis, mode))
}

/// Handles `cuTexRefSetFilterMode`.
pub fn set_filter(id: TextureRefId, mode: CUfilter_mode) -> Outcome {
    set(id, ReferenceSetting::Filter, forward::cuTexRefSetFilterMode(id, mode))
}

/// Handles `cuTexRefSetMipmapFilterMode`.
pub fn set_level_filter(id: TextureRefId, mode: CUfilter_mode) -> Outcome {
    set(id, ReferenceSetting::LevelFilter, forward::cuTexRefSetMipmapFilterMode(id, mode))
}

/// Handles `cuTexRefSetMipmapLevelBias`.
pub fn set_level_bias(id: TextureRefId, bias: f32) -> Outcome {
    set(id, ReferenceSetting::LevelBias, forward::cuTexRefSetMipmapLevelBias(id, bias))
}

/// Handles `cuTexRefSetMipmapLevelClamp`.
pub fn set_level_clamp(id: TextureRefId, least: f32, most: f32) -> Outcome {
    set(id, ReferenceSetting::LevelClamp, forward::cuTexRefSetMipmapLevelClamp(id, least, most))
}

/// Handles `cuTexRefSetMaxAnisotropy`.
pub fn set_anisotropy(id: TextureRefId, most: u32) -> Outcome {
    set(id, ReferenceSetting::Anisotropy, forward::cuTexRefSetMaxAnisotropy(id, most))
}

/// Handles `cuTexRefSetFlags`.
pub fn set_flags(id: TextureRefId, flags: u32) -> Outcome {
    set(id, ReferenceSetting::Flags, forward::cuTexRefSetFlags(id, flags))
}

/// Does the work of `cuTexRefSetBorderColor`.
pub fn set_border(id: TextureRefId, mut colour: [f32; 4]) -> Outcome {
    set(id, ReferenceSetting::Border, forward::cuTexRefSetBorderColor(id, &mut colour))
}

/// Does the work of `cuTexRefGetBorderColor`.
pub fn border(id: TextureRefId) -> Outcome<[f32; 4]> {
    let mut colour = [0.0; 4];
    forward::cuTexRefGetBorderColor(&mut colour, id).relay(&mut lock()?)?;
    Ok(colour)
}

/// Handles `cuTexRefGetFormat`.
pub fn format(format: Option<&mut CUarray_format>, channels: Option<&mut i32>, id: TextureRefId) -> Outcome {
    require(format.is_some() || channels.is_some())?;
    forward::cuTexRefGetFormat(format.unwrap_or(&mut 0), channels.unwrap_or(&mut 0), id).relay(&mut lock()?)
}

/// Handles `cuTexRefDestroy`. A reference of some code goes only with that code.
pub fn destroy(id: TextureRefId) -> Outcome {
    let client = &mut lock()?;
    require(!client.textures.references.contains_key(&id.into()))?;
    forward::cuTexRefDestroy(id).relay(client)
}
