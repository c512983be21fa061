//! Loaded modules and libraries, and the functions and managed variables that have been found in them.

use std::cell::OnceCell;
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{AnyId, CodeId, ContextId, FunctionId};

use super::handles::Handles;
use crate::driver::{Code, CudaResult, Function, HostVisible, LoadedCode};

struct ManagedVariable {
    pages: HostVisible,
    /// The code and the context through which the variable was first found.
    code: CodeId,
    context: Option<ContextId>,
    /// The start of each mirror that was made for the variable. Its first or last page may be in a neighbour's mirror.
    mirrors: Vec<u64>,
}

struct KnownCode {
    loaded: LoadedCode,
    /// This is found only when it is needed, since that means decompressing the image.
    may_use_device_runtime: OnceCell<bool>,
}

/// The table of a session's code.
#[derive(Default)]
pub struct CodeTable {
    code: Map<CodeId, KnownCode>,
    functions: Map<FunctionId, (Function, CodeId)>,
    /// The managed variables, by address.
    managed_variables: Map<u64, ManagedVariable>,
}

impl CodeTable {
    /// Records a module or a library.
    pub fn insert(&mut self, id: CodeId, code: LoadedCode) {
        self.code.insert(id, KnownCode { loaded: code, may_use_device_runtime: OnceCell::new() });
    }

    /// Returns the handle of a module or a library.
    pub fn get(&self, id: CodeId) -> CudaResult<Code> {
        self.code.get(&id).map(|known| known.loaded.code()).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Takes out a module or a library that is about to be unloaded.
    pub fn remove(&mut self, id: CodeId) -> CudaResult<LoadedCode> {
        self.code.remove(&id).map(|known| known.loaded).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Records a function of some code.
    pub fn insert_function(&mut self, id: FunctionId, function: Function, code: CodeId) {
        self.functions.insert(id, (function, code));
    }

    /// Returns a function.
    #[inline]
    pub fn function(&self, id: FunctionId) -> CudaResult<&Function> {
        self.functions.get(&id).map(|(function, _)| function).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Whether a function's code may call CUDA's device runtime. `image_of` gives the image of some code.
    pub fn may_use_device_runtime<'a>(&self, id: FunctionId, image_of: impl Fn(CodeId) -> Option<&'a [u8]>) -> bool {
        let Some((_, code)) = self.functions.get(&id) else { return true };
        let search = || image_of(*code).is_none_or(outboard_image::may_use_device_runtime);
        self.code.get(code).is_none_or(|known| *known.may_use_device_runtime.get_or_init(search))
    }

    /// Forgets the code and the functions that `handles` has forgotten. This follows each removal of code or a context.
    pub fn forget_dead(&mut self, handles: &Handles) {
        self.code.retain(|id, _| handles.contains(*id));
        self.functions.retain(|id, _| handles.contains(*id));
    }

    /// Records the managed variable at `address`, unless it has been found before.
    pub fn note_managed_variable(
        &mut self,
        address: u64,
        pages: HostVisible,
        code: CodeId,
        context: Option<ContextId>,
    ) {
        self.managed_variables.entry(address).or_insert(ManagedVariable { pages, code, context, mirrors: Vec::new() });
    }

    /// Whether a range lies in the pages of a managed variable.
    pub fn is_managed(&self, range: &Range<u64>) -> bool {
        self.managed_variables.values().any(|variable| variable.pages.part(range.clone()).is_some())
    }

    /// Notes that some pages of the managed variable at `address` are to be mirrored, and returns those pages.
    pub fn note_mirror(&mut self, address: u64, pages: Range<u64>) -> CudaResult<HostVisible> {
        let variable = self.managed_variables.get_mut(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let pages = variable.pages.part(pages).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        variable.mirrors.push(pages.start());
        Ok(pages)
    }

    /// Forgets the managed variables of code or of a context that is about to go. Returns the starts of their mirrors.
    pub fn forget_managed_variables(&mut self, owner: impl Into<AnyId>) -> Vec<u64> {
        let owner = owner.into();
        let is_owned = |variable: &ManagedVariable| {
            AnyId::from(variable.code) == owner || variable.context.map(AnyId::from) == Some(owner)
        };
        let forgotten = self.managed_variables.extract_if(|_, variable| is_owned(variable));
        forgotten.flat_map(|(_, variable)| variable.mirrors).collect()
    }
}
