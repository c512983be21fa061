//! The calls on modules.

use std::ffi::CStr;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{CodeId, FunctionId, VariableLookup};

use crate::api::code::shared;
use crate::client::root::lock;
use crate::errors::Outcome;
use crate::objects::code::code_table::KernelHandle;
use crate::objects::code::image::{self, ProgramImage};
use crate::objects::code::{loading, resolving};
use crate::process::current;
use crate::process::ids::Handle;
use crate::sys::compiler_options::CompilerOptions;

/// Handles `cuModuleGetLoadingMode`.
pub fn loading_mode(out: &mut CUmoduleLoadingMode) -> Outcome {
    *out = if loading::is_eager() { CU_MODULE_EAGER_LOADING } else { CU_MODULE_LAZY_LOADING };
    Ok(())
}

/// Does the work of `cuModuleLoadDataEx`.
pub fn load(out: &mut Handle<CodeId>, image: ProgramImage<'_>, options: &CompilerOptions) -> Outcome {
    let context = current::context()?;
    context.check()?;
    *out = loading::load(&mut lock()?, Some(context), image, options)?.into();
    Ok(())
}

/// Handles `cuModuleLoad`.
pub fn load_file(out: &mut Handle<CodeId>, path: &CStr) -> Outcome {
    load(out, ProgramImage::alone(&image::from_file(path)?), &CompilerOptions::default())
}

/// Handles `cuModuleUnload`. A module that stands for a library cannot be unloaded by itself.
pub fn unload(module: CodeId) -> Outcome {
    let client = &mut lock()?;
    let (code, _) = client.code.resolve_module(module)?;
    if code == module { shared::unload(client, module) } else { Err(CUDA_ERROR_NOT_PERMITTED) }
}

/// Handles `cuModuleGetFunction`.
pub fn function(out: &mut Handle<FunctionId>, module: CodeId, name: &CStr) -> Outcome {
    let client = &mut lock()?;
    let (code, context) = client.code.resolve_module(module)?;
    let kernel = client.code.kernel_named(code, name)?;
    *out = resolving::function(client, KernelHandle::Kernel(kernel), Some(context))?.into();
    Ok(())
}

/// Does the work of `cuModuleEnumerateFunctions`. The worker is asked for each function when that is first used.
pub fn functions(module: CodeId) -> Outcome<Vec<FunctionId>> {
    let client = &mut lock()?;
    let (code, context) = client.code.resolve_module(module)?;
    let kernels = resolving::all_kernels(client, code)?;
    kernels.into_iter().map(|kernel| client.code.function_of(kernel, context)).collect()
}

/// Handles `cuModuleGetFunctionCount`.
pub fn function_count(out: &mut u32, module: CodeId) -> Outcome {
    *out = functions(module)?.len() as u32;
    Ok(())
}

/// Handles `cuModuleGetGlobal`.
pub fn global(address: Option<&mut u64>, len_bytes: Option<&mut usize>, module: CodeId, name: &CStr) -> Outcome {
    let client = &mut lock()?;
    let (code, context) = client.code.resolve_module(module)?;
    let variable = resolving::variable(client, code, context, name, VariableLookup::Any)?;
    shared::give_variable(variable, address, len_bytes)
}
