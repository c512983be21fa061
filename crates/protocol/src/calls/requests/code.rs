//! Requests about modules and libraries, and about the kernels and variables in them.

use std::ffi::CString;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::jit::{JitOptions, JitReport};
use crate::calls::declaration::*;
use crate::calls::id::{CodeId, FunctionId, SurfaceRefId, TextureRefId};

/// Loads a module or a library. The payload is the image. After a fatbin that was linked for the device come the
/// fatbins that it was linked from.
///
/// The call has its answer even if the driver refuses the image.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoadCode {
    /// The id of the new module or library.
    pub id: CodeId,
    /// Which of the two the image becomes.
    pub kind: CodeKind,
    /// The options for the driver's compiler.
    pub options: JitOptions,
}

impl Declaration for LoadCode {
    type Answer = JitReport;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::IndependentWork,
            allocates: Allocates::UnknownAmount,
            payload: Payload::Code,
            stream: None,
        }
    }
}

/// What an image is loaded as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CodeKind {
    /// A module, which belongs to the route's context.
    Module,
    /// A library, which belongs to no context.
    Library,
}

/// Unloads a module or a library. The client has waited for all work that may use it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnloadCode {
    /// The module or library.
    pub id: CodeId,
}

impl Declaration for UnloadCode {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Asks for the names of all kernels in a module or library.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListKernels {
    /// The module or library.
    pub code: CodeId,
}

impl Declaration for ListKernels {
    type Answer = KernelNames;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`ListKernels`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelNames {
    /// The names, in the driver's order.
    pub names: Vec<CString>,
}

/// Checks that a library has a kernel. Unlike [`FindFunction`], this needs no context.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckKernel {
    /// The library.
    pub library: CodeId,
    /// The kernel's name.
    pub name: CString,
}

impl Declaration for CheckKernel {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::IndependentWork,
            allocates: Allocates::UnknownAmount,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Loads a kernel into the route's context, as a function.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindFunction {
    /// The module or library.
    pub code: CodeId,
    /// The kernel's name.
    pub name: CString,
    /// The id of the function.
    pub id: FunctionId,
}

impl Declaration for FindFunction {
    type Answer = FunctionInfo;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::IndependentWork,
            allocates: Allocates::UnknownAmount,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`FindFunction`]: what the client needs to check launches by itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FunctionInfo {
    /// Where each of the kernel's parameters lies.
    pub params: Vec<ParamLayout>,
    /// The function's attributes, by `CUfunction_attribute`. `None` stands where the driver refuses the number.
    pub attributes: Vec<Option<i32>>,
    /// Whether the driver refuses some blocks that the attributes allow, as it does for a kernel with `.reqntid`.
    pub restricts_block: bool,
}

/// Where one parameter lies among all of a kernel's parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParamLayout {
    /// The parameter's offset.
    pub offset_bytes: u32,
    /// The parameter's size.
    pub len_bytes: u32,
}

impl ParamLayout {
    /// Returns the parameter's bytes among those of all parameters.
    pub fn range(&self) -> Range<usize> {
        let start = self.offset_bytes as usize;
        start..start + self.len_bytes as usize
    }
}

/// Loads every kernel of a module or library into the route's context. A kernel that cannot be loaded fails only when
/// it is used.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoadKernels {
    /// The module or library.
    pub code: CodeId,
}

impl Declaration for LoadKernels {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::IndependentWork,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Asks where a variable of a module or library is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindGlobal {
    /// The module or library.
    pub code: CodeId,
    /// The variable's name.
    pub name: CString,
    /// Which variables the program asks among.
    pub lookup: VariableLookup,
}

impl Declaration for FindGlobal {
    type Answer = Global;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::IndependentWork,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Which variables a program looks a name up among.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VariableLookup {
    /// All variables, as `cuModuleGetGlobal` and `cuLibraryGetGlobal` do.
    Any,
    /// Managed variables, as `cuLibraryGetManaged` does.
    Managed,
}

/// The answer to [`FindGlobal`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Global {
    /// The variable's address.
    pub address: u64,
    /// The variable's size.
    pub len_bytes: u64,
    /// The worker's pages that hold the variable, which matter if it is managed.
    pub pages: Range<u64>,
    /// Whether the variable is in managed memory.
    pub is_managed: bool,
}

/// Looks up a texture reference or a surface reference of a module or library.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindReference {
    /// The module or library.
    pub code: CodeId,
    /// The reference's name.
    pub name: CString,
    /// The id that the reference gets, which also says what kind to look for.
    pub id: ReferenceId,
}

impl Declaration for FindReference {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::IndependentWork,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The id of a reference of either kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReferenceId {
    /// A texture reference.
    Texture(TextureRefId),
    /// A surface reference.
    Surface(SurfaceRefId),
}
