//! Modules, libraries and the linker.

use std::collections::HashMap;

use outboard_image::Kind;

use super::*;
use crate::code::{self, Choice, Function, Instance, Refusal, Variables};
use crate::program::Program;
use crate::state::{Library, Link, Module};
use crate::work::Given;

/// The bytes of an image, for which load calls give no length.
unsafe fn image<'a>(mut start: *const c_void) -> Result<&'a [u8]> {
    valid(!start.is_null())?;
    let kind = |start: *const c_void| {
        // Text may be shorter than a magic number, none of which holds a zero.
        let (mut magic, len) = ([0; 4], libc::strnlen(start.cast(), 4));
        magic.as_mut_ptr().copy_from(start.cast(), len);
        outboard_image::kind(magic)
    };
    if kind(start) == Kind::Wrapper {
        start = get(start.byte_add(8).cast())?;
        require(!start.is_null(), CUDA_ERROR_INVALID_IMAGE)?;
    }
    if kind(start) == Kind::Ptx {
        return Ok(CStr::from_ptr(start.cast()).to_bytes());
    }
    let read = |offset, buffer: &mut [u8]| {
        buffer.as_mut_ptr().copy_from(start.byte_add(offset).cast(), buffer.len());
        true
    };
    list(start.cast(), outboard_image::measure(read).or(Err(CUDA_ERROR_INVALID_IMAGE))?)
}

/// For the wrapper of device-linked code, the fatbins that were linked. `image` has accepted `start`.
unsafe fn parts<'a>(start: *const c_void, whole: &[u8]) -> Result<Vec<&'a [u8]>> {
    if whole.as_ptr() == start.cast() || get(start.cast::<u64>())? != outboard_image::LINKED_WRAPPER {
        return Ok(Vec::new());
    }
    let list: *const *const c_void = get(start.byte_add(16).cast())?;
    (0..)
        .map_while(|index| get(list.wrapping_add(index)).ok().filter(|part| !part.is_null()))
        .map(|part| image(part))
        .collect()
}

/// The caller's JIT options. Only the logs and the time mean anything here.
#[derive(Clone, Copy)]
struct Options {
    count: c_uint,
    names: *mut CUjit_option,
    values: *mut *mut c_void,
}

impl Options {
    unsafe fn value(self, name: CUjit_option) -> Option<*mut *mut c_void> {
        let index = list(self.names, self.count as usize).ok()?.iter().position(|&it| it == name)?;
        (!self.values.is_null()).then(|| self.values.add(index))
    }

    /// The sizes of the buffers of the information log and the error log.
    unsafe fn log_sizes(self) -> [usize; 2] {
        let size = |name| self.value(name).map_or(0, |value| (*value).addr() as c_uint as usize);
        [CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES].map(size)
    }

    unsafe fn report<T>(self, sizes: [usize; 2], outcome: std::result::Result<T, Refusal>) -> Result<T> {
        let error = outcome.as_ref().err().map_or(String::new(), |Refusal(_, line)| format!("simulated JIT, {line}\n"));
        let logs = [
            (CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, ""),
            (CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, &error),
        ];
        for ((buffer, size, text), room) in logs.into_iter().zip(sizes) {
            let written = self.value(buffer).and_then(|buffer| put_text((*buffer).cast(), room, text).ok());
            self.value(size).inspect(|&size| offer(size, written.unwrap_or(0) as *mut c_void));
        }
        self.value(CU_JIT_WALL_TIME).inspect(|&time| offer(time, null_mut()));
        outcome.map_err(|Refusal(code, line)| {
            log::info!("the simulated GPU refused a code image: {line}");
            code
        })
    }

    unsafe fn compile(self, start: *const c_void) -> Result<(Arc<Program>, Arc<Variables>)> {
        let whole = image(start)?;
        let program = code::link(&parts(start, whole)?).map_or_else(|| code::compile(whole), Ok);
        let program = self.report(self.log_sizes(), program)?;
        let managed = Variables::new(&program, true)?;
        Ok((Arc::new(program), Arc::new(managed)))
    }
}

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

pub unsafe fn cuLinkCreate_v2(
    count: c_uint,
    names: *mut CUjit_option,
    values: *mut *mut c_void,
    out: *mut CUlinkState,
) -> Result {
    current().and(valid(!out.is_null()))?;
    let log_sizes = Options { count, names, values }.log_sizes();
    let link = Link { text: String::new(), output: Vec::new(), options: Given((count, names, values)), log_sizes };
    put(out, enter()?.links.add(link) as CUlinkState)
}

unsafe fn report<T>(link: &Link, outcome: std::result::Result<T, Refusal>) -> Result<T> {
    let (count, names, values) = link.options.0;
    Options { count, names, values }.report(link.log_sizes, outcome)
}

pub unsafe fn cuLinkAddData_v2(
    link: CUlinkState,
    kind: CUjitInputType,
    data: *mut c_void,
    len: usize,
    _name: *const c_char,
    _: c_uint,
    _: *mut CUjit_option,
    _: *mut *mut c_void,
) -> Result {
    let mut state = enter()?;
    let link = state.links.get_mut(link.addr())?;
    valid(kind < CU_JIT_NUM_INPUT_TYPES && len > 0)?;
    let data = list(data.cast(), len)?;
    let text = match matches!(kind, CU_JIT_INPUT_PTX | CU_JIT_INPUT_FATBINARY).then(|| code::choose(data)) {
        Some(Ok(Choice::Ptx(text))) => code::check(&text).map(|()| text),
        Some(Err(Refusal(CUDA_ERROR_INVALID_IMAGE, line))) if kind == CU_JIT_INPUT_PTX => {
            Err(Refusal(CUDA_ERROR_INVALID_PTX, line))
        }
        Some(Err(refusal)) => Err(refusal),
        _ => Err(Refusal(CUDA_ERROR_NOT_SUPPORTED, "the simulated GPU links only PTX".into())),
    };
    report(link, text).map(|text| link.text.extend([&text, "\n"]))
}

/// The result is the inputs one after another, which the simulator loads as one module.
pub unsafe fn cuLinkComplete(link: CUlinkState, out: *mut *mut c_void, len: *mut usize) -> Result {
    let mut state = enter()?;
    let link = state.links.get_mut(link.addr())?;
    report(link, code::compile(link.text.as_bytes()))?;
    link.output = [link.text.as_bytes(), b"\0"].concat();
    offer(len, link.output.len());
    put(out, link.output.as_mut_ptr().cast())
}

pub unsafe fn cuLinkDestroy(link: CUlinkState) -> Result {
    enter()?.links.remove(link.addr()).map(drop)
}
