//! Modules and libraries, and their kernels and variables.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;

use outboard_abi::cuda::*;
use outboard_image::fatbin;
use outboard_protocol::calls::{CodeKind, Global, JitOptions, ParamLayout, VariableLookup};

use super::address_space::pages_of;
use super::handle::{AnyHandle, Handle};
use super::host_visible::HostVisible;
use super::jit::{Compiled, Jit, JitOutputs, RawOptions};
use super::result::{CudaResult, output, status};
use super::table::Driver;

/// The handle of loaded code.
#[derive(Clone, Copy)]
pub enum Code {
    /// A module, which belongs to one context.
    Module(Handle<CUmod_st>),
    /// A library, which all contexts share.
    Library(Handle<CUlib_st>),
}

impl From<Code> for AnyHandle {
    fn from(code: Code) -> AnyHandle {
        match code {
            Code::Module(module) => module.into(),
            Code::Library(library) => library.into(),
        }
    }
}

/// Loaded code, with the bytes that the driver may read until the code is unloaded.
pub struct LoadedCode {
    code: Code,
    _linked: Option<LinkedFatbins>,
}

impl LoadedCode {
    /// Returns the code's handle.
    pub fn code(&self) -> Code {
        self.code
    }
}

/// Code that was linked for the device, with the fatbins that it was linked from.
///
/// If the code has no machine code for the GPU, the driver links it again from the PTX of those fatbins. The driver
/// takes them in the wrapper that CUDA's runtime would give it.
struct LinkedFatbins {
    /// The magic number and version, the address of the linked fatbin, and the address of the list of the others. That
    /// list follows, and ends in a null.
    wrapper: Box<[u64]>,
    _fatbins: Vec<u8>,
}

impl LinkedFatbins {
    /// Returns `None` unless `image` is a fatbin that others follow.
    fn new(image: &[u8]) -> CudaResult<Option<LinkedFatbins>> {
        let starts = fatbin::starts(image).map_err(|_| CUDA_ERROR_INVALID_IMAGE)?;
        if starts.len() < 2 {
            return Ok(None);
        }
        let fatbins = image.to_vec();
        let head = [outboard_image::LINKED_WRAPPER, fatbins.as_ptr() as u64, 0];
        let others = starts[1..].iter().map(|start| fatbins[*start..].as_ptr() as u64);
        let mut wrapper = Box::<[u64]>::from_iter(head.into_iter().chain(others).chain([0]));
        wrapper[2] = wrapper[head.len()..].as_ptr() as u64;
        Ok(Some(LinkedFatbins { wrapper, _fatbins: fatbins }))
    }
}

/// A kernel in one context, with the layout that the driver has given for its parameters.
pub struct Function {
    pub(super) handle: Handle<CUfunc_st>,
    pub(super) params: Vec<ParamLayout>,
}

impl Function {
    /// Returns the function's handle.
    pub fn handle(&self) -> Handle<CUfunc_st> {
        self.handle
    }

    /// Returns the offset and size of each parameter.
    pub fn params(&self) -> &[ParamLayout] {
        &self.params
    }
}

/// A variable of loaded code.
pub struct Variable {
    /// The variable as the client is told of it.
    pub global: Global,
    /// The variable's pages, if the driver has confirmed that they are managed memory.
    pub managed_pages: Option<HostVisible>,
}

/// Runs a driver call whose output is a name that the driver owns, and copies that name.
///
/// # Safety
/// If `call` succeeds, it must have written a pointer to a string that is valid now.
unsafe fn copied_name(call: impl FnOnce(*mut *const c_char) -> CUresult) -> CudaResult<CString> {
    let name = output(call)?;
    // SAFETY: the caller vouches for the string.
    Ok(unsafe { CStr::from_ptr(name) }.into())
}

impl Driver {
    /// Loads an image. An error means that the image or the options were refused before the driver was called.
    pub(crate) fn load_code(
        &self,
        kind: CodeKind,
        options: &JitOptions,
        image: &[u8],
    ) -> CudaResult<Compiled<LoadedCode>> {
        // The driver is given no length, and would read past the end of an image that lies about its own.
        outboard_image::validate(image).map_err(|_| CUDA_ERROR_INVALID_IMAGE)?;
        let mut jit = Jit::new(options)?;
        let options = jit.raw(match kind {
            CodeKind::Module => JitOutputs::TimeAndLogs,
            // The driver compiles a library at its first use, when the buffers for the logs are gone.
            CodeKind::Library => JitOutputs::Nothing,
        });
        let linked = LinkedFatbins::new(image)?;
        let from_wrapper = match &linked {
            // SAFETY: the wrapper points only into a copy of the validated image, which the code keeps.
            Some(linked) => unsafe { self.load_image(kind, linked.wrapper.as_ptr().cast(), options) }.ok(),
            None => None,
        };
        // No driver promises to take a wrapper, so the linked image itself is tried next.
        let loaded = match from_wrapper {
            Some(code) => Ok(code),
            // SAFETY: the image has been validated.
            None => unsafe { self.load_image(kind, image.as_ptr().cast(), options) },
        };
        Ok(Compiled { report: jit.report(), result: loaded.map(|code| LoadedCode { code, _linked: linked }) })
    }

    /// # Safety
    /// `image` must be an image that the driver can read to its end, and the `Jit` of `options` must be alive.
    unsafe fn load_image(&self, kind: CodeKind, image: *const c_void, options: RawOptions) -> CudaResult<Code> {
        let RawOptions { count, names, values } = options;
        match kind {
            CodeKind::Module => {
                // SAFETY: the caller vouches for the image and the options.
                let module = output(|out| unsafe { (self.cuModuleLoadDataEx)(out, image, count, names, values) })?;
                Ok(Code::Module(Handle(module)))
            }
            CodeKind::Library => {
                // SAFETY: the caller vouches for the image and the options, and the library's own options are empty.
                let library = output(|out| unsafe {
                    (self.cuLibraryLoadData)(out, image, names, values, count, null_mut(), null_mut(), 0)
                })?;
                Ok(Code::Library(Handle(library)))
            }
        }
    }

    /// Loads PTX as a module, with no options.
    pub(crate) fn load_ptx(&self, ptx: &CStr) -> CudaResult<Code> {
        outboard_image::validate(ptx.to_bytes_with_nul()).map_err(|_| CUDA_ERROR_INVALID_IMAGE)?;
        // SAFETY: the image has been validated, and the only other pointer is the output.
        let module = output(|module| unsafe { (self.cuModuleLoadData)(module, ptx.as_ptr().cast()) })?;
        Ok(Code::Module(Handle(module)))
    }

    /// Unloads code. The mirrors of its managed variables must be forgotten first.
    pub(crate) fn unload_code(&self, loaded: LoadedCode) -> CudaResult {
        // SAFETY: the handle is the driver's own, and this call consumes it.
        let code = unsafe {
            match loaded.code {
                Code::Module(module) => (self.cuModuleUnload)(module.0),
                Code::Library(library) => (self.cuLibraryUnload)(library.0),
            }
        };
        status(code)
    }

    /// Counts and lists the kernels of some code, and returns their names.
    pub(crate) fn kernel_names(&self, code: Code) -> CudaResult<Vec<CString>> {
        match code {
            Code::Module(module) => self.module_kernel_names(module),
            Code::Library(library) => self.library_kernel_names(library),
        }
    }

    fn module_kernel_names(&self, module: Handle<CUmod_st>) -> CudaResult<Vec<CString>> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        let count = output(|count| unsafe { (self.cuModuleGetFunctionCount)(count, module.0) })?;
        let mut functions = vec![null_mut(); count as usize];
        if count > 0 {
            // SAFETY: the list has room for `count` functions.
            status(unsafe { (self.cuModuleEnumerateFunctions)(functions.as_mut_ptr(), count, module.0) })?;
        }
        // SAFETY: the driver has just listed the function, and its name lives as long as the module.
        let name_of = |function| unsafe { copied_name(|name| (self.cuFuncGetName)(name, function)) };
        functions.into_iter().map(name_of).collect()
    }

    fn library_kernel_names(&self, library: Handle<CUlib_st>) -> CudaResult<Vec<CString>> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        let count = output(|count| unsafe { (self.cuLibraryGetKernelCount)(count, library.0) })?;
        let mut kernels = vec![null_mut(); count as usize];
        if count > 0 {
            // SAFETY: the list has room for `count` kernels.
            status(unsafe { (self.cuLibraryEnumerateKernels)(kernels.as_mut_ptr(), count, library.0) })?;
        }
        // SAFETY: the driver has just listed the kernel, and its name lives as long as the library.
        let name_of = |kernel| unsafe { copied_name(|name| (self.cuKernelGetName)(name, kernel)) };
        kernels.into_iter().map(name_of).collect()
    }

    /// Finds a kernel of a library, without loading it into any context.
    pub(crate) fn find_kernel(&self, library: Handle<CUlib_st>, name: &CStr) -> CudaResult<Handle<CUkern_st>> {
        // SAFETY: the handle is the driver's own, and the other pointers are a string and the output.
        output(|kernel| unsafe { (self.cuLibraryGetKernel)(kernel, library.0, name.as_ptr()) }).map(Handle)
    }

    /// Finds a kernel, and loads it into the current context.
    pub(crate) fn load_function(&self, code: Code, name: &CStr) -> CudaResult<Handle<CUfunc_st>> {
        match code {
            Code::Module(module) => {
                // SAFETY: the handle is the driver's own, and the other pointers are a string and the output.
                output(|function| unsafe { (self.cuModuleGetFunction)(function, module.0, name.as_ptr()) }).map(Handle)
            }
            Code::Library(library) => {
                let kernel = self.find_kernel(library, name)?;
                // SAFETY: the handle is the driver's own, and the only other pointer is the output.
                output(|function| unsafe { (self.cuKernelGetFunction)(function, kernel.0) }).map(Handle)
            }
        }
    }

    /// Asks for each parameter of a function in turn, which makes the function ready for launches.
    pub(crate) fn describe_function(&self, handle: Handle<CUfunc_st>) -> CudaResult<Function> {
        let mut params = Vec::new();
        loop {
            let mut offset = 0;
            let mut size = 0;
            // SAFETY: the handle is the driver's own, and the other pointers are to locals.
            let code = unsafe { (self.cuFuncGetParamInfo)(handle.0, params.len(), &mut offset, &mut size) };
            match code {
                CUDA_SUCCESS => params.push(ParamLayout { offset_bytes: offset as u32, len_bytes: size as u32 }),
                // This is the driver's answer past the last parameter.
                CUDA_ERROR_INVALID_VALUE => return Ok(Function { handle, params }),
                error => return Err(error),
            }
        }
    }

    /// Returns one attribute of a function.
    pub(crate) fn function_attribute(&self, function: &Function, which: CUfunction_attribute) -> CudaResult<i32> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        output(|value| unsafe { (self.cuFuncGetAttribute)(value, which, function.handle.0) })
    }

    /// Finds a variable, and asks whether it is managed memory.
    pub(crate) fn find_variable(&self, code: Code, name: &CStr, lookup: VariableLookup) -> CudaResult<Variable> {
        let name = name.as_ptr();
        let mut len = 0;
        // SAFETY: the handle is the driver's own, and the other pointers are a string, a local and the output.
        let address = output(|address| unsafe {
            match (code, lookup) {
                (Code::Module(module), _) => (self.cuModuleGetGlobal_v2)(address, &mut len, module.0, name),
                (Code::Library(library), VariableLookup::Managed) => {
                    (self.cuLibraryGetManaged)(address, &mut len, library.0, name)
                }
                (Code::Library(library), VariableLookup::Any) => {
                    (self.cuLibraryGetGlobal)(address, &mut len, library.0, name)
                }
            }
        })?;
        let mut managed_attribute = 0u64;
        let attribute_out = (&raw mut managed_attribute).cast();
        // SAFETY: this attribute takes at most 8 bytes. If the call fails, the value stays 0.
        unsafe { (self.cuPointerGetAttribute)(attribute_out, CU_POINTER_ATTRIBUTE_IS_MANAGED, address) };

        let was_asked_as_managed = lookup == VariableLookup::Managed;
        let is_confirmed = managed_attribute != 0 || (was_asked_as_managed && matches!(code, Code::Library(_)));
        let pages = pages_of(address, len as u64);
        // SAFETY: the driver maps whole pages of managed memory for the host, until their code or context goes.
        let managed_pages = is_confirmed.then(|| unsafe { HostVisible::new(pages.clone()) });
        let is_managed = was_asked_as_managed || is_confirmed;
        Ok(Variable { global: Global { address, len_bytes: len as u64, pages, is_managed }, managed_pages })
    }

    /// Returns the module that stands for some code in the current context.
    pub(crate) fn module_of(&self, code: Code) -> CudaResult<Handle<CUmod_st>> {
        match code {
            Code::Module(module) => Ok(module),
            Code::Library(library) => {
                // SAFETY: the handle is the driver's own, and the only other pointer is the output.
                output(|module| unsafe { (self.cuLibraryGetModule)(module, library.0) }).map(Handle)
            }
        }
    }

    /// Finds a texture reference.
    pub(crate) fn find_texture_reference(&self, module: Handle<CUmod_st>, name: &CStr) -> CudaResult<AnyHandle> {
        // SAFETY: the handle is the driver's own, and the other pointers are a string and the output.
        let reference = output(|out| unsafe { (self.cuModuleGetTexRef)(out, module.0, name.as_ptr()) })?;
        Ok(Handle(reference).into())
    }

    /// Finds a surface reference.
    pub(crate) fn find_surface_reference(&self, module: Handle<CUmod_st>, name: &CStr) -> CudaResult<AnyHandle> {
        // SAFETY: the handle is the driver's own, and the other pointers are a string and the output.
        let reference = output(|out| unsafe { (self.cuModuleGetSurfRef)(out, module.0, name.as_ptr()) })?;
        Ok(Handle(reference).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_not_mirrored_only_because_the_client_calls_it_managed() {
        let driver = Driver::simulated(outboard_sim::Config::default());
        driver.init().unwrap();
        driver.set_current_context(driver.retain_primary_context(0).unwrap()).unwrap();
        let ptx = c".version 6.0\n.target sm_50\n.address_size 64\n.global .u32 plain;\n\
            .global .attribute(.managed) .u32 managed;\n.visible .entry nothing() { ret; }\n";
        let module = driver.load_ptx(ptx).unwrap();
        let can_be_mirrored = |name| {
            let variable = driver.find_variable(module, name, VariableLookup::Managed).unwrap();
            variable.managed_pages.is_some()
        };
        assert!(can_be_mirrored(c"managed"));
        assert!(!can_be_mirrored(c"plain"));
    }
}
