//! Modules, libraries, and their kernels and variables.

use std::ffi::{CStr, CString, c_char};
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{self, FunctionInfo, Global, JitOptions, KernelNames, Kind, ParamLayout};

use crate::handles::Handles;
use crate::id::Id;
use crate::jit::{Jit, Outputs};
use crate::linked::Linked;
use crate::worker::{Outcome, Worker};

#[derive(Clone, Copy)]
enum Code {
    Module(CUmodule),
    Library(CUlibrary),
}

#[derive(Default)]
pub struct Programs {
    code: Map<Id, Code>,
    /// The offset and size of each parameter, by function.
    pub layouts: Map<Id, Vec<ParamLayout>>,
    /// The driver may read these until their code is unloaded.
    linked: Map<Id, Linked>,
    /// By address.
    managed: Map<u64, ManagedVariable>,
}

struct ManagedVariable {
    pages: Range<u64>,
    /// The code and the context that it was first found through.
    owners: [Id; 2],
    /// The start of each mirror that was made for it. Its first or last page may be in a neighbour's.
    mirrors: Vec<u64>,
}

impl Programs {
    pub fn forget_dead(&mut self, handles: &Handles) {
        self.code.retain(|id, _| handles.contains(*id));
        self.linked.retain(|id, _| handles.contains(*id));
        self.layouts.retain(|id, _| handles.contains(*id));
    }
}

/// Copies a name that the driver owns.
fn owned(name: *const c_char) -> CString {
    // SAFETY: the driver has just given this string, which lives as long as its kernel.
    unsafe { CStr::from_ptr(name) }.into()
}

/// `param` gives the offset and size of one parameter, and fails past the last.
fn layout(param: impl Fn(usize, *mut usize, *mut usize) -> Outcome) -> Outcome<Vec<ParamLayout>> {
    let mut params = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        match param(params.len(), &raw mut offset, &raw mut size) {
            Ok(()) => params.push(ParamLayout { offset_bytes: offset as u32, len_bytes: size as u32 }),
            Err(CUDA_ERROR_INVALID_VALUE) => return Ok(params),
            Err(error) => return Err(error),
        }
    }
}

impl Worker {
    fn code(&self, id: Id) -> Outcome<Code> {
        self.programs.code.get(&id).copied().ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    pub fn load_code(&mut self, id: Id, library: bool, options: &JitOptions, image: &[u8]) -> Outcome {
        self.handles.vacant(Kind::Code, id)?;
        // The driver is given no length, and would read past the end of an image that lies about its own.
        outboard_image::validate(image).map_err(|_| CUDA_ERROR_INVALID_IMAGE)?;
        let mut jit = Jit::new(options)?;
        // A library is compiled at its first use, when our logs are gone, so it is given none.
        let (count, names, values) = jit.parts(if library { Outputs::None } else { Outputs::All });
        let (linked, none) = (Linked::new(image)?, std::ptr::null_mut());
        let load = |image| match library {
            true => made!(self.driver, cuLibraryLoadData(_, image, names, values, count, none, none.cast(), 0))
                .map(|raw| (Code::Library(raw), raw as usize, Id::NONE)),
            false => made!(self.driver, cuModuleLoadDataEx(_, image, count, names, values))
                .map(|raw| (Code::Module(raw), raw as usize, self.current)),
        };
        // No driver promises to take a wrapper, so if it does not, the linked image still gets its chance.
        let loaded = linked.as_ref().and_then(|linked| load(linked.wrapper()).ok());
        let loaded = loaded.map_or_else(|| load(image.as_ptr().cast()), Ok);
        self.answer::<calls::LoadCode>(jit.report())?;
        let (code, raw, owner) = loaded?;
        self.programs.linked.extend(linked.map(|linked| (id, linked)));
        self.handles.insert(id, raw, [owner, Id::NONE]);
        self.programs.code.insert(id, code);
        Ok(())
    }

    pub fn unload_code(&mut self, id: Id) -> Outcome {
        let code = self.code(id)?;
        let _until_unloaded = self.programs.linked.remove(&id);
        self.forget_managed_variables(id);
        self.handles.remove(id);
        self.programs.forget_dead(&self.handles);
        match code {
            Code::Module(module) => cu!(self.driver, cuModuleUnload(module)),
            Code::Library(library) => cu!(self.driver, cuLibraryUnload(library)),
        }
    }

    /// Stops mirroring the managed variables of a module, a library or a context that is about to go.
    pub fn forget_managed_variables(&mut self, owner: Id) {
        for (_, variable) in self.programs.managed.extract_if(|_, variable| variable.owners.contains(&owner)) {
            variable.mirrors.into_iter().for_each(|mirror| self.host.forget_mirror(mirror));
        }
    }

    fn kernel_names(&self, code: Id) -> Outcome<Vec<CString>> {
        let driver = self.driver;
        match self.code(code)? {
            Code::Module(module) => {
                let count = made!(driver, cuModuleGetFunctionCount(_, module))?;
                let mut all = vec![std::ptr::null_mut(); count as usize];
                if count > 0 {
                    cu!(driver, cuModuleEnumerateFunctions(all.as_mut_ptr(), count, module))?;
                }
                all.into_iter().map(|function| made!(driver, cuFuncGetName(_, function)).map(owned)).collect()
            }
            Code::Library(library) => {
                let count = made!(driver, cuLibraryGetKernelCount(_, library))?;
                let mut all = vec![std::ptr::null_mut(); count as usize];
                if count > 0 {
                    cu!(driver, cuLibraryEnumerateKernels(all.as_mut_ptr(), count, library))?;
                }
                all.into_iter().map(|kernel| made!(driver, cuKernelGetName(_, kernel)).map(owned)).collect()
            }
        }
    }

    pub fn list_kernels(&mut self, code: Id) -> Outcome {
        self.answer::<calls::ListKernels>(KernelNames { names: self.kernel_names(code)? })
    }

    /// Loads a kernel into the current context.
    fn load_function(&self, code: Id, name: &CStr) -> Outcome<CUfunction> {
        match self.code(code)? {
            Code::Module(module) => made!(self.driver, cuModuleGetFunction(_, module, name.as_ptr())),
            Code::Library(library) => {
                let kernel = made!(self.driver, cuLibraryGetKernel(_, library, name.as_ptr()))?;
                made!(self.driver, cuKernelGetFunction(_, kernel))
            }
        }
    }

    pub fn load_kernels(&mut self, code: Id) -> Outcome {
        // A library may have no code for this GPU, which is an error only for a program that uses it.
        for name in self.kernel_names(code).unwrap_or_default() {
            let _ = self.load_function(code, &name);
        }
        Ok(())
    }

    pub fn check_kernel(&mut self, library: Id, name: &CStr) -> Outcome {
        let Code::Library(library) = self.code(library)? else { return Err(CUDA_ERROR_INVALID_HANDLE) };
        made!(self.driver, cuLibraryGetKernel(_, library, name.as_ptr())).map(|_: CUkernel| ())
    }

    /// Unless the call is `awaited`, the client has the answer already.
    pub fn find_function(&mut self, code: Id, name: &CStr, id: Id, awaited: bool) -> Outcome {
        let driver = self.driver;
        let function = self.load_function(code, name)?;
        let params = layout(|index, offset, size| cu!(driver, cuFuncGetParamInfo(function, index, offset, size)))?;
        let attribute = |which| made!(driver, cuFuncGetAttribute(_, which, function)).ok();
        let attributes = (0..CU_FUNC_ATTRIBUTE_MAX).map(attribute).collect();
        let mut info = FunctionInfo { params, attributes, restricts_block: false };
        // Two threads of the client may ask at once.
        if !self.handles.contains(id) {
            self.handles.vacant(Kind::Function, id)?;
            self.handles.insert(id, function as usize, [code, self.current]);
            self.programs.layouts.insert(id, info.params.clone());
            self.overhead
                .note_function(id, info.attributes[CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES as usize].unwrap_or(0) as u64);
        }
        info.restricts_block = awaited && self.restricts_block(id.typed()?, &info.params);
        self.answer::<calls::FindFunction>(info)
    }

    pub fn find_global(&mut self, code: Id, name: &CStr, managed: bool) -> Outcome {
        let (driver, name, mut len) = (self.driver, name.as_ptr(), 0);
        let address: u64 = match self.code(code)? {
            Code::Module(module) => made!(driver, cuModuleGetGlobal_v2(_, &raw mut len, module, name))?,
            Code::Library(library) if managed => made!(driver, cuLibraryGetManaged(_, &raw mut len, library, name))?,
            Code::Library(library) => made!(driver, cuLibraryGetGlobal(_, &raw mut len, library, name))?,
        };
        let mut is_managed = 0u64;
        let _ =
            cu!(driver, cuPointerGetAttribute((&raw mut is_managed).cast(), CU_POINTER_ATTRIBUTE_IS_MANAGED, address));
        let pages = crate::host::pages(address, len as u64);
        let global = Global { address, len_bytes: len as u64, pages, is_managed: managed || is_managed != 0 };
        if global.is_managed {
            let variable =
                ManagedVariable { pages: global.pages.clone(), owners: [code, self.current], mirrors: Vec::new() };
            self.programs.managed.entry(address).or_insert(variable);
        }
        self.answer::<calls::FindGlobal>(global)
    }

    pub fn find_reference(&mut self, code: Id, name: &CStr, id: Id) -> Outcome {
        let (driver, is_surface) = (self.driver, id.is(Kind::SurfaceRef));
        self.handles.vacant(if is_surface { Kind::SurfaceRef } else { Kind::TextureRef }, id)?;
        let module = match self.code(code)? {
            Code::Module(module) => module,
            Code::Library(library) => made!(driver, cuLibraryGetModule(_, library))?,
        };
        let raw = match is_surface {
            true => made!(driver, cuModuleGetSurfRef(_, module, name.as_ptr())).map(|raw: CUsurfref| raw as usize),
            false => made!(driver, cuModuleGetTexRef(_, module, name.as_ptr())).map(|raw: CUtexref| raw as usize),
        };
        self.handles.insert(id, raw?, [code, self.current]);
        Ok(())
    }

    /// Mirrors pages of a managed variable, once the client has pages of its own there, and sends what they hold.
    pub fn mirror_variable(&mut self, variable: u64, pages: Range<u64>) -> Outcome {
        let variable = self.programs.managed.get_mut(&variable).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let inside = variable.pages.start <= pages.start && pages.start < pages.end && pages.end <= variable.pages.end;
        if !inside || !(pages.start | pages.end).is_multiple_of(8) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        variable.mirrors.push(pages.start);
        // SAFETY: the driver maps whole pages of managed memory for the host, and they are forgotten before their code
        // or context goes.
        unsafe { self.host.mirror(pages.start, pages.end - pages.start) };
        self.host.send_changes_of(pages.start, &mut self.outbox);
        Ok(())
    }
}
