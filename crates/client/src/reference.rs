//! Texture and surface references, which programs built with CUDA 11 and older use.
//!
//! A launch takes a reference as it is when the driver gets the launch, and launches may be parked in the worker. So a
//! change is ordered after all work of its context. CUDA's runtime repeats every setting before each launch, which
//! costs nothing here: a setting that the reference has is not sent.

use std::ffi::{CStr, CString};

use outboard_protocol::calls::ReferenceId;

use crate::order::Scope;
use crate::prelude::*;
use crate::remote::Forward;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Setting {
    AddressMode(i32),
    Filter,
    LevelFilter,
    LevelBias,
    LevelClamp,
    Anisotropy,
    Border,
    Flags,
    Format,
}

struct Reference {
    code: Id,
    context: &'static Context,
    /// The arguments that each was last set with.
    settings: Map<Setting, Vec<u8>>,
}

#[derive(Default)]
pub struct References {
    all: Map<Id, Reference>,
    /// By code, context, name, and whether it is a surface.
    named: Map<(Id, Id, CString, bool), Id>,
}

impl References {
    /// For code or a context that has gone.
    pub fn forget(&mut self, owner: Id) {
        self.all.retain(|_, reference| ![reference.code, reference.context.id].contains(&owner));
        self.named.retain(|_, id| self.all.contains_key(id));
    }
}

impl Client {
    /// The session of `context` has the code.
    pub fn find_reference(&mut self, code: Id, context: &'static Context, name: &CStr, kind: Kind) -> Outcome<Id> {
        let key = (code, context.id, name.to_owned(), kind == Kind::SurfaceRef);
        if let Some(id) = self.references.named.get(&key) {
            return Ok(*id);
        }
        let id = self.new_id(kind, context.session);
        let reference = if kind == Kind::SurfaceRef {
            ReferenceId::Surface(id.typed()?)
        } else {
            ReferenceId::Texture(id.typed()?)
        };
        self.ask(
            context.target().writing(code),
            calls::FindReference { code: code.typed()?, name: name.into(), id: reference },
        )?;
        self.references.all.insert(id, Reference { code, context, settings: Map::default() });
        Ok(*self.references.named.entry(key).or_insert(id))
    }

    /// A reference that is not of any code was made by `cuTexRefCreate`, and no kernel can use it.
    fn change_reference(&mut self, id: Id, call: Forward<'_>) -> Outcome {
        let Some(&Reference { context, .. }) = self.references.all.get(&id) else { return call.wait_there(self) };
        self.wait_if_visible(Scope::Context(context))?;
        call.wait(self, context.target())
    }
}

fn set(id: Id, setting: Setting, call: Forward<'_>) -> Outcome {
    let (mut client, arguments) = (lock()?, call.question().to_vec());
    if client.references.all.get(&id).and_then(|it| it.settings.get(&setting)) == Some(&arguments) {
        return Ok(());
    }
    client.change_reference(id, call)?;
    client.references.all.entry(id).and_modify(|it| _ = it.settings.insert(setting, arguments));
    Ok(())
}

/// `address` is that of linear memory, if the reference is bound to any.
fn bind(id: Id, address: u64, call: Forward<'_>) -> Outcome {
    let mut client = lock()?;
    if let Some(reference) = client.references.all.get_mut(&id) {
        // Binding may set the format too.
        reference.settings.remove(&Setting::Format);
        let session = reference.context.session;
        client.reach_address(session, address)?;
    }
    client.change_reference(id, call)
}

pub fn bind_line(offset: Option<&mut usize>, id: Id, address: u64, len_bytes: usize) -> Outcome {
    bind(id, address, remote::cuTexRefSetAddress_v2(offset.unwrap_or(&mut 0), id, address, len_bytes))
}

pub fn bind_plane(id: Id, shape: &CUDA_ARRAY_DESCRIPTOR, address: u64, pitch: usize) -> Outcome {
    bind(id, address, remote::cuTexRefSetAddress2D_v3(id, shape, address, pitch))
}

pub fn bind_array(id: Id, array: Id, flags: u32) -> Outcome {
    bind(id, 0, remote::cuTexRefSetArray(id, array, flags))
}

pub fn bind_mipmap(id: Id, mipmap: Id, flags: u32) -> Outcome {
    bind(id, 0, remote::cuTexRefSetMipmappedArray(id, mipmap, flags))
}

pub fn bind_surface(id: Id, array: Id, flags: u32) -> Outcome {
    bind(id, 0, remote::cuSurfRefSetArray(id, array, flags))
}

pub fn set_format(id: Id, format: CUarray_format, channels: i32) -> Outcome {
    set(id, Setting::Format, remote::cuTexRefSetFormat(id, format, channels))
}

pub fn set_address_mode(id: Id, axis: i32, mode: CUaddress_mode) -> Outcome {
    set(id, Setting::AddressMode(axis), remote::cuTexRefSetAddressMode(id, axis, mode))
}

pub fn set_filter(id: Id, mode: CUfilter_mode) -> Outcome {
    set(id, Setting::Filter, remote::cuTexRefSetFilterMode(id, mode))
}

pub fn set_level_filter(id: Id, mode: CUfilter_mode) -> Outcome {
    set(id, Setting::LevelFilter, remote::cuTexRefSetMipmapFilterMode(id, mode))
}

pub fn set_level_bias(id: Id, bias: f32) -> Outcome {
    set(id, Setting::LevelBias, remote::cuTexRefSetMipmapLevelBias(id, bias))
}

pub fn set_level_clamp(id: Id, least: f32, most: f32) -> Outcome {
    set(id, Setting::LevelClamp, remote::cuTexRefSetMipmapLevelClamp(id, least, most))
}

pub fn set_anisotropy(id: Id, most: u32) -> Outcome {
    set(id, Setting::Anisotropy, remote::cuTexRefSetMaxAnisotropy(id, most))
}

pub fn set_flags(id: Id, flags: u32) -> Outcome {
    set(id, Setting::Flags, remote::cuTexRefSetFlags(id, flags))
}

pub fn set_border(id: Id, colour: Items<f32>) -> Outcome {
    let mut colour = [colour.get(0)?, colour.get(1)?, colour.get(2)?, colour.get(3)?];
    set(id, Setting::Border, remote::cuTexRefSetBorderColor(id, &mut colour))
}

pub fn border(out: Items<f32>, id: Id) -> Outcome {
    let mut colour = [0.0; 4];
    remote::cuTexRefGetBorderColor(&mut colour, id).relay().and_then(|()| out.write(colour))
}

pub fn format(format: Option<&mut CUarray_format>, channels: Option<&mut i32>, id: Id) -> Outcome {
    require(format.is_some() || channels.is_some())?;
    remote::cuTexRefGetFormat(format.unwrap_or(&mut 0), channels.unwrap_or(&mut 0), id).relay()
}

/// A reference of some code goes only with that code.
pub fn destroy(id: Id) -> Outcome {
    let mut client = lock()?;
    require(!client.references.all.contains_key(&id))?;
    remote::cuTexRefDestroy(id).wait_there(&mut client)
}
