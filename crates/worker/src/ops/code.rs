//! Modules and libraries, and their kernels and variables.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    CheckKernel, CodeId, CodeKind, FindFunction, FindGlobal, FindReference, FunctionInfo, Global, KernelNames,
    LoadCode, ReferenceId,
};

use super::answer::Answer;
use super::launch::restricts_block;
use crate::driver::{Code, CudaResult, Driver};
use crate::hostmem::Mirrors;
use crate::objects::{Caller, CodeTable, Objects, Owners};
use crate::vram::Overhead;

/// Loads an image. The answer holds the compiler's logs, even if the driver refuses the image.
pub fn load(
    driver: &Driver,
    objects: &mut Objects,
    request: &LoadCode,
    image: &[u8],
    answer: &mut Answer,
) -> CudaResult {
    objects.handles.check_vacant(request.id)?;
    let compiled = driver.load_code(request.kind, &request.options, image)?;
    answer.set(request, compiled.report);
    let loaded = compiled.result?;
    let owners = match request.kind {
        CodeKind::Module => Owners::parent(objects.contexts.current()),
        CodeKind::Library => Owners::NONE,
    };
    objects.handles.insert(request.id, loaded.code(), owners);
    objects.code.insert(request.id, loaded);
    Ok(())
}

/// Unloads a module or a library, and forgets all that was found in it.
pub fn unload(driver: &Driver, objects: &mut Objects, mirrors: &mut Mirrors, id: CodeId) -> CudaResult {
    let loaded = objects.code.remove(id)?;
    for mirror in objects.code.forget_managed_variables(id) {
        mirrors.forget(mirror);
    }
    objects.handles.remove(id);
    objects.code.forget_dead(&objects.handles);
    driver.unload_code(loaded)
}

/// Returns the names of the kernels in some code.
pub fn list_kernels(driver: &Driver, table: &CodeTable, id: CodeId) -> CudaResult<KernelNames> {
    Ok(KernelNames { names: driver.kernel_names(table.get(id)?)? })
}

/// Loads all kernels of some code into the current context, as far as the driver can.
///
/// A library may have no code for this GPU, which is an error only for a program that uses that library.
pub fn load_kernels(driver: &Driver, table: &CodeTable, id: CodeId) -> CudaResult {
    let Ok(code) = table.get(id) else { return Ok(()) };
    for name in driver.kernel_names(code).unwrap_or_default() {
        let _ = driver.load_function(code, &name);
    }
    Ok(())
}

/// Checks that a library has a kernel, without loading the kernel.
pub fn check_kernel(driver: &Driver, table: &CodeTable, request: &CheckKernel) -> CudaResult {
    let Code::Library(library) = table.get(request.library)? else { return Err(CUDA_ERROR_INVALID_HANDLE) };
    driver.find_kernel(library, &request.name)?;
    Ok(())
}

/// Loads a kernel into the current context, and describes it. A client that does not wait has the description already.
pub fn find_function(
    driver: &Driver,
    objects: &mut Objects,
    overhead: &mut Overhead,
    request: &FindFunction,
    caller: Caller,
) -> CudaResult<FunctionInfo> {
    let id = request.id;
    let handle = driver.load_function(objects.code.get(request.code)?, &request.name)?;
    let function = driver.describe_function(handle)?;
    let params = function.params().to_vec();
    let attributes =
        Vec::from_iter((0..CU_FUNC_ATTRIBUTE_MAX).map(|which| driver.function_attribute(&function, which).ok()));
    // Two threads of the client may ask for one function at once.
    if !objects.handles.contains(id) {
        objects.handles.check_room()?;
        let owners = Owners::parent_and_context(request.code, objects.contexts.current());
        objects.handles.insert(id, function.handle(), owners);
        objects.code.insert_function(id, function, request.code);
        let stack_bytes = attributes[CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES as usize].unwrap_or(0);
        overhead.note_function(id, stack_bytes as u64);
    }
    let restricts_block = caller == Caller::Waits && restricts_block(driver, objects, id);
    Ok(FunctionInfo { params, attributes, restricts_block })
}

/// Finds a variable. A managed one can be mirrored afterwards.
pub fn find_global(driver: &Driver, objects: &mut Objects, request: &FindGlobal) -> CudaResult<Global> {
    let variable = driver.find_variable(objects.code.get(request.code)?, &request.name, request.lookup)?;
    if let Some(pages) = variable.managed_pages {
        objects.code.note_managed_variable(variable.global.address, pages, request.code, objects.contexts.current());
    }
    Ok(variable.global)
}

/// Finds a texture reference or a surface reference.
pub fn find_reference(driver: &Driver, objects: &mut Objects, request: &FindReference) -> CudaResult {
    match request.id {
        ReferenceId::Texture(id) => objects.handles.check_vacant(id)?,
        ReferenceId::Surface(id) => objects.handles.check_vacant(id)?,
    }
    let module = driver.module_of(objects.code.get(request.code)?)?;
    let owners = Owners::parent_and_context(request.code, objects.contexts.current());
    let name = &request.name;
    match request.id {
        ReferenceId::Texture(id) => objects.handles.insert(id, driver.find_texture_reference(module, name)?, owners),
        ReferenceId::Surface(id) => objects.handles.insert(id, driver.find_surface_reference(module, name)?, owners),
    }
    Ok(())
}
