//! What can be asked of a kernel or a function, apart from its attributes.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{CodeId, FunctionId, ParamLayout};

use crate::api::context::life;
use crate::api::outputs::set_optional;
use crate::client::root::{Client, lock};
use crate::errors::Outcome;
use crate::objects::code::code_table::{Function, KernelHandle};
use crate::objects::code::{loading, resolving};
use crate::process::current;
use crate::process::ids::Handle;

/// Returns where a kernel's parameters lie. If no worker has told yet, one is asked, even with no current context.
pub fn params(client: &mut Client, handle: KernelHandle) -> Outcome<&[ParamLayout]> {
    let kernel = client.code.kernel_behind(handle)?;
    if client.code.kernel(kernel)?.params.is_none() {
        let context = life::any_on(client, current::device_or_first()?.ordinal)?;
        resolving::function(client, handle, Some(context))?;
    }
    client.code.params_of(handle)
}

/// Handles `cuKernelGetFunction`.
pub fn of_kernel(out: &mut Handle<FunctionId>, kernel: KernelHandle) -> Outcome {
    *out = resolving::function(&mut lock()?, kernel, None)?.into();
    Ok(())
}

/// Handles `cuKernelGetLibrary`.
pub fn library(out: &mut Handle<CodeId>, handle: KernelHandle) -> Outcome {
    let table = &mut lock()?.code;
    let kernel = table.kernel_behind(handle)?;
    *out = table.kernel(kernel)?.code.into();
    Ok(())
}

/// Handles `cuFuncGetModule`.
pub fn module(out: &mut Handle<CodeId>, id: FunctionId) -> Outcome {
    let table = &mut lock()?.code;
    let Function { kernel, context, .. } = *table.function(id)?;
    let code = table.kernel(kernel)?.code;
    let is_module = table.get(code)?.context.is_some();
    *out = if is_module { code } else { table.module_of_library(code, context) }.into();
    Ok(())
}

/// Handles `cuFuncGetName` and `cuKernelGetName`.
pub fn name(out: &mut u64, handle: KernelHandle) -> Outcome {
    let table = &mut lock()?.code;
    let kernel = table.kernel_behind(handle)?;
    *out = table.kernel(kernel)?.name.as_ptr() as u64;
    Ok(())
}

/// Handles `cuFuncGetParamInfo` and `cuKernelGetParamInfo`.
pub fn param(handle: KernelHandle, index: usize, offset: &mut usize, len_bytes: Option<&mut usize>) -> Outcome {
    let layout = *params(&mut lock()?, handle)?.get(index).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    *offset = layout.offset_bytes as usize;
    set_optional(len_bytes, layout.len_bytes as usize);
    Ok(())
}

/// Handles `cuFuncGetParamCount` and `cuKernelGetParamCount`.
pub fn param_count(handle: KernelHandle, out: &mut usize) -> Outcome {
    *out = params(&mut lock()?, handle)?.len();
    Ok(())
}

/// Handles `cuFuncIsLoaded`.
pub fn loading_state(out: &mut CUfunctionLoadingState, id: FunctionId) -> Outcome {
    let is_loaded = lock()?.code.function(id)?.is_loaded() || loading::is_eager();
    *out = if is_loaded { CU_FUNCTION_LOADING_STATE_LOADED } else { CU_FUNCTION_LOADING_STATE_UNLOADED };
    Ok(())
}

/// Handles `cuFuncLoad`.
pub fn load(handle: KernelHandle) -> Outcome {
    resolving::function(&mut lock()?, handle, None)?;
    Ok(())
}
