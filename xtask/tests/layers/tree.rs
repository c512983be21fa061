//! A crate as it is written: its files, its modules, and the names and paths in each module.

use std::path::PathBuf;

/// An index into [`Tree::files`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId(pub usize);

/// An index into [`Tree::modules`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModuleId(pub usize);

/// The module of `lib.rs` or `main.rs`.
pub const ROOT: ModuleId = ModuleId(0);

/// One crate, without its tests.
pub struct Tree {
    pub files: Vec<File>,
    pub modules: Vec<Module>,
    /// The lines of the crate's own doc comment.
    pub doc: Vec<String>,
}

impl Tree {
    pub fn file(&self, id: FileId) -> &File {
        &self.files[id.0]
    }

    pub fn module(&self, id: ModuleId) -> &Module {
        &self.modules[id.0]
    }

    pub fn module_ids(&self) -> impl Iterator<Item = ModuleId> + use<> {
        (0..self.modules.len()).map(ModuleId)
    }

    /// Whether `inner` is `outer` or lies inside it, and so sees its private names.
    pub fn is_within(&self, inner: ModuleId, outer: ModuleId) -> bool {
        inner == outer || self.module(inner).parent.is_some_and(|parent| self.is_within(parent, outer))
    }
}

/// One source file.
pub struct File {
    pub path: PathBuf,
    /// The top-level module that the file is part of. The crate's root has none.
    pub top_module: Option<String>,
}

/// One module. What a function's body defines or imports counts as the module's.
pub struct Module {
    pub parent: Option<ModuleId>,
    pub file: FileId,
    pub definitions: Vec<Definition>,
    pub uses: Vec<Use>,
    /// The paths in expressions, types, patterns and macros.
    pub mentions: Vec<WrittenPath>,
    /// The types that have an `impl` block here.
    pub implemented: Vec<WrittenPath>,
}

/// A name that a module defines.
pub struct Definition {
    pub name: String,
    pub kind: Kind,
    pub is_private: bool,
}

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Module(ModuleId),
    Type,
    Trait,
    /// A function, a constant or a static.
    Value,
    Macro,
    /// Something that a macro's invocation seems to define. Macros are not expanded, so this is a guess.
    FromMacro,
}

/// One leaf of a `use` tree.
pub struct Use {
    /// The name that it binds. A glob has none.
    pub name: Option<String>,
    pub path: WrittenPath,
    /// False for a re-export.
    pub is_private: bool,
}

/// A path, and where it stands. A macro's name ends in `!` here, which keeps it apart from a function's.
#[derive(Clone)]
pub struct WrittenPath {
    pub segments: Vec<String>,
    pub line: usize,
}
