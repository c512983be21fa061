//! Texture and surface objects, and the references that programs built with CUDA 11 and older use.

use std::ffi::CString;

use outboard_abi::flat;
use outboard_base::Map;
use outboard_protocol::calls::{AnyId, CodeId, ContextId};

use crate::process::context::Context;

/// Whether something is a texture or a surface.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum TextureKind {
    /// A texture.
    Texture,
    /// A surface.
    Surface,
}

/// A setting of a texture reference.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ReferenceSetting {
    /// The address mode along an axis.
    AddressMode(i32),
    /// The filter mode.
    Filter,
    /// The filter mode between levels.
    LevelFilter,
    /// The bias of levels.
    LevelBias,
    /// The range of levels.
    LevelClamp,
    /// The greatest anisotropy.
    Anisotropy,
    /// The border colour.
    Border,
    /// The flags.
    Flags,
    /// The format of elements.
    Format,
}

/// A reference in a module or library.
pub struct Reference {
    /// The module or library.
    pub code: CodeId,
    /// The context in which the reference was looked up.
    pub context: &'static Context,
    /// The arguments with which each setting was last made.
    pub settings: Map<ReferenceSetting, Vec<u8>>,
}

/// All objects and references.
#[derive(Default)]
pub struct Textures {
    /// What each object was made of, by its kind, its context and its value.
    pub objects: Map<(TextureKind, ContextId, u64), flat::CUDA_RESOURCE_DESC>,
    /// The references of modules and libraries. One from `cuTexRefCreate` is not here, and no kernel can use it.
    pub references: Map<AnyId, Reference>,
    /// The same references, by code, context, name and kind.
    pub references_by_name: Map<(CodeId, ContextId, CString, TextureKind), AnyId>,
}

impl Textures {
    /// Forgets the references of a module or library that has been unloaded.
    pub fn forget_code(&mut self, code: CodeId) {
        self.references.retain(|_, reference| reference.code != code);
        self.references_by_name.retain(|(owner, ..), _| *owner != code);
    }

    /// Forgets all of a context that has been destroyed.
    pub fn forget_context(&mut self, context: ContextId) {
        self.objects.retain(|(_, owner, _), _| *owner != context);
        self.references.retain(|_, reference| reference.context.id != context);
        self.references_by_name.retain(|(_, owner, ..), _| *owner != context);
    }
}
