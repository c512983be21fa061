//! Modules, libraries, their kernels and variables, and the linker.

use std::ffi::{CStr, CString, c_char, c_void};

use outboard_abi::cuda::*;
use outboard_wire::shapes::{FunctionInfo, Global, JitOptions, JitReport};
use outboard_wire::{Id, Kind, Map};

use crate::handles::Handles;
use crate::linked::Linked;
use crate::worker::{Outcome, Worker};

const MAX_LOG_BYTES: u32 = 16 << 20;

/// Options in the driver's form. The driver keeps writing to a linker's for as long as the linker lives.
struct Jit {
    options: Vec<CUjit_option>,
    values: Vec<*mut c_void>,
    logs: [Vec<u8>; 2],
}

impl Jit {
    fn new(wanted: &JitOptions) -> Outcome<Jit> {
        if !wanted.values.iter().all(|(option, _)| JitOptions::is_plain(*option)) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let mut logs =
            [wanted.info_log_bytes, wanted.error_log_bytes].map(|len| vec![0; len.min(MAX_LOG_BYTES) as usize]);
        let mut all = vec![(CU_JIT_WALL_TIME, 0)];
        for (log, option) in logs.iter_mut().zip([CU_JIT_INFO_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER]) {
            if !log.is_empty() {
                // Each buffer's option is followed by the one for its size.
                all.extend([(option, log.as_mut_ptr() as u64), (option + 1, log.len() as u64)]);
            }
        }
        let (options, values) =
            all.iter().chain(&wanted.values).map(|&(option, value)| (option, value as *mut c_void)).unzip();
        Ok(Jit { options, values, logs })
    }

    fn parts(&mut self) -> (u32, *mut CUjit_option, *mut *mut c_void) {
        (self.options.len() as u32, self.options.as_mut_ptr(), self.values.as_mut_ptr())
    }

    fn report(&self) -> JitReport {
        let text = |log: &Vec<u8>| log.iter().copied().take_while(|byte| *byte != 0).collect();
        let milliseconds = f32::from_bits(self.values[0] as usize as u32);
        JitReport { milliseconds, info_log: text(&self.logs[0]), error_log: text(&self.logs[1]) }
    }
}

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
    linkers: Map<Id, Jit>,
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
        let outputs = if library { jit.options.len() - options.values.len() } else { 0 };
        let (count, names, values) = jit.parts();
        let (count, names, values) =
            (count - outputs as u32, names.wrapping_add(outputs), values.wrapping_add(outputs));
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

    fn linker(&self, id: Id) -> Outcome<CUlinkState> {
        self.handles.raw(Kind::Linker, id).map(|raw| raw as _)
    }

    fn answer_linker_report(&mut self, id: Id) -> Outcome {
        self.answer(self.programs.linkers.get(&id).map(Jit::report).unwrap_or_default())
    }

    pub fn create_linker(&mut self, id: Id, options: &JitOptions) -> Outcome {
        self.handles.vacant(Kind::Linker, id)?;
        let (mut jit, mut linker) = (Jit::new(options)?, std::ptr::null_mut());
        let (count, names, values) = jit.parts();
        cu!(self.driver, cuLinkCreate_v2(count, names, values, &raw mut linker))?;
        self.handles.insert(id, linker as usize, Default::default());
        self.programs.linkers.insert(id, jit);
        self.answer_linker_report(id)
    }

    pub fn add_to_linker(
        &mut self,
        id: Id,
        kind: u32,
        name: Option<&CStr>,
        options: &JitOptions,
        input: &mut Vec<u8>,
    ) -> Outcome {
        let (linker, mut jit, len) = (self.linker(id)?, Jit::new(options)?, input.len());
        // PTX is read up to its NUL, whatever its length is said to be.
        input.push(0);
        let (name, (count, names, values)) = (name.map_or(std::ptr::null(), CStr::as_ptr), jit.parts());
        // The time is an option of the linker as a whole.
        let (count, names, values) = (count - 1, names.wrapping_add(1), values.wrapping_add(1));
        let added = cu!(
            self.driver,
            cuLinkAddData_v2(linker, kind, input.as_mut_ptr().cast(), len, name, count, names, values)
        );
        self.answer_linker_report(id)?;
        self.answer(jit.report()).and(added)
    }

    pub fn complete_linker(&mut self, id: Id) -> Outcome {
        let (linker, mut image, mut len) = (self.linker(id)?, std::ptr::null_mut(), 0);
        let completed = cu!(self.driver, cuLinkComplete(linker, &raw mut image, &raw mut len));
        self.answer_linker_report(id).and(completed)?;
        // SAFETY: the linker owns these bytes until it is destroyed.
        self.answer.extend_from_slice(unsafe { std::slice::from_raw_parts(image.cast::<u8>(), len) });
        Ok(())
    }

    pub fn destroy_linker(&mut self, id: Id) -> Outcome {
        let linker = self.linker(id)?;
        self.handles.remove(id);
        cu!(self.driver, cuLinkDestroy(linker))?;
        self.programs.linkers.remove(&id);
        Ok(())
    }
}
