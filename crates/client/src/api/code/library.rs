//! The calls on libraries, which belong to the process and not to a context.

use std::ffi::CStr;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{CodeId, KernelId, VariableLookup};

use crate::api::code::shared;
use crate::api::context::life;
use crate::client::root::{Client, lock};
use crate::errors::Outcome;
use crate::objects::code::image::ProgramImage;
use crate::objects::code::{loading, resolving};
use crate::process::current;
use crate::process::ids::Handle;
use crate::sys::compiler_options::CompilerOptions;

/// Takes the client's lock, if `id` is a library.
fn lock_for(id: CodeId) -> Outcome<Client> {
    let mut client = lock()?;
    if client.code.get(id)?.context.is_none() { Ok(client) } else { Err(CUDA_ERROR_INVALID_HANDLE) }
}

/// Does the work of `cuLibraryLoadData` and `cuLibraryLoadFromFile`.
pub fn load(out: &mut Handle<CodeId>, image: ProgramImage<'_>, options: &CompilerOptions) -> Outcome {
    *out = loading::load(&mut lock()?, None, image, options)?.into();
    Ok(())
}

/// Handles `cuLibraryUnload`.
pub fn unload(id: CodeId) -> Outcome {
    shared::unload(&mut lock_for(id)?, id)
}

/// Handles `cuLibraryGetKernel`.
pub fn kernel(out: &mut Handle<KernelId>, id: CodeId, name: &CStr) -> Outcome {
    let client = &mut lock_for(id)?;
    let kernel = client.code.kernel_named(id, name)?;
    resolving::check_kernel(client, kernel)?;
    *out = kernel.into();
    Ok(())
}

/// Does the work of `cuLibraryEnumerateKernels`.
pub fn kernels(id: CodeId) -> Outcome<Vec<KernelId>> {
    resolving::all_kernels(&mut lock_for(id)?, id)
}

/// Handles `cuLibraryGetKernelCount`.
pub fn kernel_count(out: &mut u32, id: CodeId) -> Outcome {
    *out = kernels(id)?.len() as u32;
    Ok(())
}

/// Handles `cuLibraryGetModule`.
pub fn module(out: &mut Handle<CodeId>, id: CodeId) -> Outcome {
    *out = lock_for(id)?.code.module_of_library(id, current::context()?).into();
    Ok(())
}

/// Handles `cuLibraryGetGlobal`.
pub fn global(address: Option<&mut u64>, len_bytes: Option<&mut usize>, id: CodeId, name: &CStr) -> Outcome {
    let variable = resolving::variable(&mut lock_for(id)?, id, current::context()?, name, VariableLookup::Any)?;
    shared::give_variable(variable, address, len_bytes)
}

/// Handles `cuLibraryGetManaged`, which needs no current context.
pub fn managed(address: Option<&mut u64>, len_bytes: Option<&mut usize>, id: CodeId, name: &CStr) -> Outcome {
    let client = &mut lock_for(id)?;
    let context = life::any_on(client, current::device_or_first()?.ordinal)?;
    let variable = resolving::variable(client, id, context, name, VariableLookup::Managed)?;
    shared::give_variable(variable, address, len_bytes)
}
