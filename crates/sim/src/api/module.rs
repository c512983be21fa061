//! Modules and libraries: loading them, and finding their kernels and variables.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::OnceLock;

use super::*;
use crate::code::{Function, Instance, LoadedProgram};
use crate::objects::{Library, LibraryKernel, Module};
use crate::program::Program;
use crate::raw::JitLogs;

fn add_module(
    state: &mut State,
    context: &Arc<Context>,
    code: LoadedProgram,
    library: Option<LibraryId>,
) -> Result<ModuleId> {
    let instance = Arc::new(Instance::new(context.resource_owner().clone(), code)?);
    Ok(state.modules.add(Module { instance, library, functions: HashMap::new() }))
}

/// Returns a library's module in a context, and loads it on first use.
fn library_module(state: &mut State, id: LibraryId, context: &Arc<Context>) -> Result<ModuleId> {
    let owner = context.resource_owner().id;
    let library = state.libraries.get(id)?;
    // A primary context that was reset keeps its id, but has lost its modules.
    if let Some(&module) = library.modules.get(&owner)
        && state.modules.contains(module)
    {
        return Ok(module);
    }
    let module = add_module(state, context, library.code.clone(), Some(id))?;
    state.libraries.get_mut(id)?.modules.insert(owner, module);
    Ok(module)
}

/// Returns the function for the kernel at an index of a module's program, and creates it on first use.
fn module_function(state: &mut State, module_id: ModuleId, index: usize) -> Result<Arc<Function>> {
    let module = state.modules.get_mut(module_id)?;
    if let Some(&id) = module.functions.get(&index) {
        return state.functions.get(id).cloned();
    }
    let library_kernel = match module.library {
        Some(library) => Some(state.libraries.get(library)?.kernels[index]),
        None => None,
    };
    let id = FunctionId::fresh();
    let instance = module.instance.clone();
    let function =
        Arc::new(Function { id, module: module_id, library_kernel, instance, index, constants: OnceLock::new() });
    module.functions.insert(index, id);
    state.functions.insert(id, function.clone());
    Ok(function)
}

/// Returns the function that a caller's handle stands for.
///
/// If the handle is a library's kernel, the result is that kernel in `context`, or in the current context if `context`
/// is null.
pub fn resolve_function(state: &mut State, id: FunctionId, context: ContextId) -> Result<Arc<Function>> {
    let Ok(&LibraryKernel { library, index }) = state.kernels.get(id) else { return state.functions.get(id).cloned() };
    let context = state.context(context)?;
    let module = library_module(state, library, &context)?;
    module_function(state, module, index)
}

fn kernel_index(program: &Program, name: Text) -> Result<usize> {
    let name = name.read()?;
    program.kernels.iter().position(|kernel| *kernel.name == *name).ok_or(CUDA_ERROR_NOT_FOUND)
}

fn global_index(program: &Program, name: Text) -> Result<usize> {
    let name = name.read()?.to_bytes();
    program.globals.iter().position(|global| global.name.as_bytes() == name).ok_or(CUDA_ERROR_NOT_FOUND)
}

/// Loads a module into the current context.
///
/// # Safety
/// `image` must be as [`image::compile`] requires.
pub unsafe fn cuModuleLoadData(out: Out<CUmodule>, image: *const c_void) -> Result {
    // SAFETY: the caller vouches for the image, and there are no options.
    unsafe { cuModuleLoadDataEx(out, image, 0, null_mut(), null_mut()) }
}

/// Loads a module into the current context, with options for the JIT.
///
/// # Safety
/// `image` must be as [`image::compile`] requires, and the options as [`JitLogs::new`] requires during this call.
pub unsafe fn cuModuleLoadDataEx(
    out: Out<CUmodule>,
    image: *const c_void,
    option_count: c_uint,
    option_names: *mut CUjit_option,
    option_values: *mut *mut c_void,
) -> Result {
    let context = current_context()?;
    out.check()?;
    // SAFETY: the caller vouches for the image and the options, and `compile` keeps neither.
    let code = unsafe { image::compile(image, JitLogs::new(option_count, option_names, option_values)) }?;
    out.write(add_module(&mut *lock_state()?, &context, code, None)?)
}

/// Unloads a module, unless it belongs to a library.
pub fn cuModuleUnload(module: ModuleId) -> Result {
    let mut state = lock_state()?;
    require(state.modules.get(module)?.library.is_none(), CUDA_ERROR_NOT_PERMITTED)?;
    state.unload_modules(|id, _| id == module);
    Ok(())
}

/// Finds a module's function by name.
pub fn cuModuleGetFunction(out: Out<CUfunction>, module: ModuleId, name: Text) -> Result {
    let mut state = lock_state()?;
    let index = kernel_index(&state.modules.get(module)?.instance.program, name)?;
    out.write(module_function(&mut state, module, index)?.id)
}

/// Finds a module's variable by name.
pub fn cuModuleGetGlobal_v2(address: Out<CUdeviceptr>, len_bytes: Out<usize>, module: ModuleId, name: Text) -> Result {
    let state = lock_state()?;
    let instance = &state.modules.get(module)?.instance;
    let index = global_index(&instance.program, name)?;
    address.write_optional(instance.address(index));
    len_bytes.write_optional(instance.program.globals[index].len_bytes);
    Ok(())
}

/// Returns the number of a module's functions.
pub fn cuModuleGetFunctionCount(count: Out<c_uint>, module: ModuleId) -> Result {
    count.write(lock_state()?.modules.get(module)?.instance.program.kernels.len() as c_uint)
}

/// Lists a module's functions.
///
/// # Safety
/// `out` must be null, or writable for `capacity` elements.
pub unsafe fn cuModuleEnumerateFunctions(out: *mut CUfunction, capacity: c_uint, module: ModuleId) -> Result {
    let mut state = lock_state()?;
    let count = state.modules.get(module)?.instance.program.kernels.len().min(capacity as usize);
    let mut functions = Vec::new();
    for index in 0..count {
        functions.push(module_function(&mut state, module, index)?.id);
    }
    // SAFETY: the caller vouches for the array.
    let out = unsafe { OutArray::new(out, capacity as usize) };
    out.fill(functions)
}

/// Loads a library. The library's own options are ignored.
///
/// # Safety
/// `image` must be as [`image::compile`] requires, and the JIT's options as [`JitLogs::new`] requires during this call.
pub unsafe fn cuLibraryLoadData(
    out: Out<CUlibrary>,
    image: *const c_void,
    option_names: *mut CUjit_option,
    option_values: *mut *mut c_void,
    option_count: c_uint,
    _library_option_names: *mut CUlibraryOption,
    _library_option_values: *mut *mut c_void,
    _library_option_count: c_uint,
) -> Result {
    check_callable()?;
    out.check()?;
    // SAFETY: the caller vouches for the image and the options, and `compile` keeps neither.
    let code = unsafe { image::compile(image, JitLogs::new(option_count, option_names, option_values)) }?;
    let mut state = lock_state()?;
    let library = LibraryId::fresh();
    let mut kernels = Vec::new();
    for index in 0..code.program.kernels.len() {
        kernels.push(state.kernels.add(LibraryKernel { library, index }));
    }
    state.libraries.insert(library, Library { code, kernels, modules: HashMap::new() });
    out.write(library)
}

/// Unloads a library from every context.
pub fn cuLibraryUnload(library: LibraryId) -> Result {
    let mut state = lock_state()?;
    for kernel in state.libraries.remove(library)?.kernels {
        state.kernels.discard(kernel);
    }
    state.unload_modules(|_, module| module.library == Some(library));
    Ok(())
}

/// Finds a library's kernel by name.
pub fn cuLibraryGetKernel(out: Out<CUkernel>, library: LibraryId, name: Text) -> Result {
    let state = lock_state()?;
    let library = state.libraries.get(library)?;
    out.write(library.kernels[kernel_index(&library.code.program, name)?])
}

/// Returns the number of a library's kernels.
pub fn cuLibraryGetKernelCount(count: Out<c_uint>, library: LibraryId) -> Result {
    count.write(lock_state()?.libraries.get(library)?.kernels.len() as c_uint)
}

/// Lists a library's kernels.
///
/// # Safety
/// `out` must be null, or writable for `capacity` elements.
pub unsafe fn cuLibraryEnumerateKernels(out: *mut CUkernel, capacity: c_uint, library: LibraryId) -> Result {
    // SAFETY: the caller vouches for the array.
    let out = unsafe { OutArray::new(out, capacity as usize) };
    out.fill(lock_state()?.libraries.get(library)?.kernels.iter().copied())
}

fn module_in_current_context(library: LibraryId) -> Result<ModuleId> {
    let mut state = lock_state()?;
    let context = state.current_context()?;
    library_module(&mut state, library, &context)
}

/// Returns a library's module in the current context.
pub fn cuLibraryGetModule(out: Out<CUmodule>, library: LibraryId) -> Result {
    out.write(module_in_current_context(library)?)
}

/// Finds a library's variable in the current context by name.
pub fn cuLibraryGetGlobal(address: Out<CUdeviceptr>, len_bytes: Out<usize>, library: LibraryId, name: Text) -> Result {
    cuModuleGetGlobal_v2(address, len_bytes, module_in_current_context(library)?, name)
}

/// Finds a library's managed variable by name.
pub fn cuLibraryGetManaged(address: Out<CUdeviceptr>, len_bytes: Out<usize>, library: LibraryId, name: Text) -> Result {
    let state = lock_state()?;
    let code = &state.libraries.get(library)?.code;
    let index = global_index(&code.program, name)?;
    address.write_optional(code.managed.address(index).ok_or(CUDA_ERROR_NOT_FOUND)?);
    len_bytes.write_optional(code.program.globals[index].len_bytes);
    Ok(())
}

/// Returns a library's kernel as a function of the current context.
pub fn cuKernelGetFunction(out: Out<CUfunction>, kernel: FunctionId) -> Result {
    let mut state = lock_state()?;
    require(state.kernels.contains(kernel), CUDA_ERROR_INVALID_HANDLE)?;
    out.write(resolve_function(&mut state, kernel, ContextId::NULL)?.id)
}
