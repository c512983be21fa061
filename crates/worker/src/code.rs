//! Modules, libraries, and their kernels and variables.

use std::ffi::{CStr, CString, c_char};

use outboard_abi::cuda::*;
use outboard_wire::shapes::{FunctionInfo, Global, JitOptions};
use outboard_wire::{Id, Kind, Map};

use crate::handles::Handles;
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
    pub layouts: Map<Id, Vec<(u32, u32)>>,
    /// The driver may read these until their code is unloaded.
    linked: Map<Id, Linked>,
    /// Mirrored pages of managed variables, with the code and the context that each was first found through.
    managed_pages: Map<u64, [Id; 2]>,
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
fn layout(param: impl Fn(usize, *mut usize, *mut usize) -> Outcome) -> Outcome<Vec<(u32, u32)>> {
    let mut params = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        match param(params.len(), &raw mut offset, &raw mut size) {
            Ok(()) => params.push((offset as u32, size as u32)),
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
        self.answer(jit.report())?;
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
        let pages = self.programs.managed_pages.extract_if(|_, owners| owners.contains(&owner));
        pages.for_each(|(page, _)| self.host.forget_mirror(page));
    }

    pub fn list_kernels(&mut self, code: Id) -> Outcome {
        let driver = self.driver;
        let names: Outcome<Vec<_>> = match self.code(code)? {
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
        };
        self.answer(names?)
    }

    pub fn find_function(&mut self, code: Id, name: &CStr, id: Id) -> Outcome {
        let driver = self.driver;
        let function = match self.code(code)? {
            Code::Module(module) => made!(driver, cuModuleGetFunction(_, module, name.as_ptr()))?,
            Code::Library(library) => {
                let kernel = made!(driver, cuLibraryGetKernel(_, library, name.as_ptr()))?;
                if id == Id::NONE {
                    return Ok(());
                }
                made!(driver, cuKernelGetFunction(_, kernel))?
            }
        };
        let params = layout(|index, offset, size| cu!(driver, cuFuncGetParamInfo(function, index, offset, size)))?;
        let attribute = |which| made!(driver, cuFuncGetAttribute(_, which, function)).ok();
        let info = FunctionInfo { params, attributes: (0..CU_FUNC_ATTRIBUTE_MAX).map(attribute).collect() };
        // Two threads of the client may ask at once.
        if !self.handles.contains(id) {
            self.handles.vacant(Kind::Function, id)?;
            self.handles.insert(id, function as usize, [code, self.current]);
            self.programs.layouts.insert(id, info.params.clone());
            self.overhead
                .note_function(id, info.attributes[CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES as usize].unwrap_or(0) as u64);
        }
        self.answer(info)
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
        let mut global =
            Global { address, len_bytes: len as u64, pages: Vec::new(), managed: managed || is_managed != 0 };
        if global.managed {
            let page_bytes = rustix::param::page_size() as u64;
            for page in crate::host::pages(address, len as u64).step_by(page_bytes as usize) {
                self.programs.managed_pages.entry(page).or_insert([code, self.current]);
                global.pages.push((page, page_bytes));
            }
        }
        self.answer(global)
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

    /// Mirrors a page of a managed variable, once the client has a page of its own there, and sends what it holds.
    pub fn mirror_variable(&mut self, page: u64) -> Outcome {
        self.programs.managed_pages.get(&page).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        // SAFETY: the driver maps whole pages of managed memory for the host, and they are forgotten before their code
        // or context goes.
        unsafe { self.host.mirror(page, rustix::param::page_size() as u64) };
        self.report_all();
        Ok(())
    }
}
