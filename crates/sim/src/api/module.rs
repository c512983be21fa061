//! Modules and libraries.

use std::collections::HashMap;

use super::jit::Options;
use super::*;
use crate::code::{Function, Instance, Variables};
use crate::program::Program;
use crate::state::{Library, Module};

fn load(
    state: &mut State,
    context: Arc<Context>,
    (program, managed): (Arc<Program>, Arc<Variables>),
    library: Option<Handle>,
) -> Result<Handle> {
    let instance = Arc::new(Instance::new(context.home().clone(), program, managed)?);
    Ok(state.modules.add(Module { instance, library, functions: HashMap::new() }))
}

/// A library's module in a context, which is loaded on first use.
fn module_of(state: &mut State, library: Handle, context: Arc<Context>) -> Result<Handle> {
    let context = context.home().clone();
    let Library { program, managed, modules, .. } = state.libraries.get(library)?;
    if let Some(&module) = modules.get(&context.handle).filter(|&&module| state.modules.get(module).is_ok()) {
        return Ok(module);
    }
    let module = load(state, context.clone(), (program.clone(), managed.clone()), Some(library))?;
    state.libraries.get_mut(library)?.modules.insert(context.handle, module);
    Ok(module)
}

fn function_in(state: &mut State, module: Handle, index: usize) -> Result<Arc<Function>> {
    let Module { instance, library, functions } = state.modules.get_mut(module)?;
    let handle = *functions.entry(index).or_insert_with(state::new_handle);
    let library_kernel = library.map(|it| state.libraries.get(it).map(|it| it.kernels[index])).transpose()?;
    let new = || Function {
        handle,
        module,
        library_kernel,
        instance: instance.clone(),
        index,
        constants: Default::default(),
    };
    Ok(state.functions.0.entry(handle).or_insert_with(|| Arc::new(new())).clone())
}

/// A function, or a library's kernel as a function of the context that `context` gives.
pub fn function(
    state: &mut State,
    handle: Handle,
    context: impl FnOnce(&State) -> Result<Arc<Context>>,
) -> Result<Arc<Function>> {
    let Ok(&(library, index)) = state.kernels.get(handle) else { return state.functions.get(handle).cloned() };
    let module = module_of(state, library, context(state)?)?;
    function_in(state, module, index)
}

unsafe fn kernel_index(program: &Program, name: *const c_char) -> Result<usize> {
    let name = text(name)?;
    program.kernels.iter().position(|kernel| *kernel.name == *name).ok_or(CUDA_ERROR_NOT_FOUND)
}

unsafe fn find_global(
    (address, len): (*mut CUdeviceptr, *mut usize),
    program: &Program,
    name: *const c_char,
    address_of: impl Fn(usize) -> Option<u64>,
) -> Result {
    let name = text(name)?.to_bytes();
    let index = program.globals.iter().position(|it| it.name.as_bytes() == name).ok_or(CUDA_ERROR_NOT_FOUND)?;
    offer(address, address_of(index).ok_or(CUDA_ERROR_NOT_FOUND)?);
    offer(len, program.globals[index].len_bytes);
    Ok(())
}

pub unsafe fn cuModuleLoadData(out: *mut CUmodule, start: *const c_void) -> Result {
    cuModuleLoadDataEx(out, start, 0, null_mut(), null_mut())
}

pub unsafe fn cuModuleLoadDataEx(
    out: *mut CUmodule,
    start: *const c_void,
    count: c_uint,
    names: *mut CUjit_option,
    values: *mut *mut c_void,
) -> Result {
    let context = current()?;
    valid(!out.is_null())?;
    let code = Options { count, names, values }.compile(start)?;
    put(out, load(&mut *enter()?, context, code, None)? as CUmodule)
}

pub unsafe fn cuModuleUnload(module: CUmodule) -> Result {
    let mut state = enter()?;
    require(state.modules.get(module.addr())?.library.is_none(), CUDA_ERROR_NOT_PERMITTED)?;
    state.unload(|handle, _| handle == module.addr());
    Ok(())
}

pub unsafe fn cuModuleGetFunction(out: *mut CUfunction, module: CUmodule, name: *const c_char) -> Result {
    let mut state = enter()?;
    let index = kernel_index(&state.modules.get(module.addr())?.instance.program, name)?;
    put(out, function_in(&mut state, module.addr(), index)?.handle as CUfunction)
}

pub unsafe fn cuModuleGetGlobal_v2(
    address: *mut CUdeviceptr,
    len: *mut usize,
    module: CUmodule,
    name: *const c_char,
) -> Result {
    let instance = enter()?.modules.get(module.addr())?.instance.clone();
    find_global((address, len), &instance.program, name, |index| Some(instance.address(index)))
}

pub unsafe fn cuModuleGetFunctionCount(count: *mut c_uint, module: CUmodule) -> Result {
    put(count, enter()?.modules.get(module.addr())?.instance.program.kernels.len() as c_uint)
}

pub unsafe fn cuModuleEnumerateFunctions(out: *mut CUfunction, room: c_uint, module: CUmodule) -> Result {
    let mut state = enter()?;
    let count = state.modules.get(module.addr())?.instance.program.kernels.len().min(room as usize);
    valid(count == 0 || !out.is_null())?;
    (0..count).try_for_each(|it| put(out.add(it), function_in(&mut state, module.addr(), it)?.handle as CUfunction))
}

pub unsafe fn cuLibraryLoadData(
    out: *mut CUlibrary,
    start: *const c_void,
    names: *mut CUjit_option,
    values: *mut *mut c_void,
    count: c_uint,
    _: *mut CUlibraryOption,
    _: *mut *mut c_void,
    _: c_uint,
) -> Result {
    state::usable().and(valid(!out.is_null()))?;
    let (program, managed) = Options { count, names, values }.compile(start)?;
    let (mut state, library) = (enter()?, state::new_handle());
    let kernels = (0..program.kernels.len()).map(|index| state.kernels.add((library, index))).collect();
    state.libraries.0.insert(library, Library { program, managed, kernels, modules: HashMap::new() });
    put(out, library as CUlibrary)
}

pub unsafe fn cuLibraryUnload(library: CUlibrary) -> Result {
    let mut state = enter()?;
    for kernel in state.libraries.remove(library.addr())?.kernels {
        state.kernels.0.remove(&kernel);
        state.attributes.0.remove(&kernel);
    }
    state.unload(|_, module| module.library == Some(library.addr()));
    Ok(())
}

pub unsafe fn cuLibraryGetKernel(out: *mut CUkernel, library: CUlibrary, name: *const c_char) -> Result {
    let state = enter()?;
    let library = state.libraries.get(library.addr())?;
    put(out, library.kernels[kernel_index(&library.program, name)?] as CUkernel)
}

pub unsafe fn cuLibraryGetKernelCount(count: *mut c_uint, library: CUlibrary) -> Result {
    put(count, enter()?.libraries.get(library.addr())?.kernels.len() as c_uint)
}

pub unsafe fn cuLibraryEnumerateKernels(out: *mut CUkernel, room: c_uint, library: CUlibrary) -> Result {
    let state = enter()?;
    let mut kernels = state.libraries.get(library.addr())?.kernels.iter().take(room as usize).enumerate();
    kernels.try_for_each(|(index, &kernel)| put(out.wrapping_add(index), kernel as CUkernel))
}

pub unsafe fn cuLibraryGetModule(out: *mut CUmodule, library: CUlibrary) -> Result {
    let context = current()?;
    put(out, module_of(&mut *enter()?, library.addr(), context)? as CUmodule)
}

pub unsafe fn cuLibraryGetGlobal(
    address: *mut CUdeviceptr,
    len: *mut usize,
    library: CUlibrary,
    name: *const c_char,
) -> Result {
    let mut module = null_mut();
    cuLibraryGetModule(&mut module, library).and_then(|()| cuModuleGetGlobal_v2(address, len, module, name))
}

pub unsafe fn cuLibraryGetManaged(
    address: *mut CUdeviceptr,
    len: *mut usize,
    library: CUlibrary,
    name: *const c_char,
) -> Result {
    let state = enter()?;
    let library = state.libraries.get(library.addr())?;
    find_global((address, len), &library.program, name, |index| library.managed.address(index))
}

pub unsafe fn cuKernelGetFunction(out: *mut CUfunction, kernel: CUkernel) -> Result {
    let mut state = enter()?;
    state.kernels.get(kernel.addr())?;
    put(out, function(&mut state, kernel.addr(), State::current)?.handle as CUfunction)
}
