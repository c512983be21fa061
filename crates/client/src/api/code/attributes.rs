//! The attributes of kernels and functions. All came with the function, so reading one costs no message.

use outboard_abi::cuda::*;
use outboard_protocol::calls::FunctionId;

use crate::api::context::life;
use crate::client::root::{Client, lock};
use crate::errors::Outcome;
use crate::objects::code::code_table::{KernelHandle, SetOn, Setting, SettingName};
use crate::objects::code::resolving;

/// Returns a kernel's function in some context on a device.
fn function_on(client: &mut Client, kernel: KernelHandle, ordinal: CUdevice) -> Outcome<FunctionId> {
    let context = life::any_on(client, ordinal)?;
    resolving::function(client, kernel, Some(context))
}

/// Handles `cuFuncGetAttribute`.
pub fn of_function(out: &mut i32, which: CUfunction_attribute, handle: KernelHandle) -> Outcome {
    let client = &mut lock()?;
    let id = resolving::function(client, handle, None)?;
    *out = client.code.function(id)?.attribute(which).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    Ok(())
}

/// Handles `cuKernelGetAttribute`.
pub fn of_kernel(out: &mut i32, which: CUfunction_attribute, kernel: KernelHandle, ordinal: CUdevice) -> Outcome {
    let client = &mut lock()?;
    let id = function_on(client, kernel, ordinal)?;
    *out = client.code.function(id)?.attribute(which).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    Ok(())
}

fn set_on_function(handle: KernelHandle, setting: Setting) -> Outcome {
    let client = &mut lock()?;
    let id = resolving::function(client, handle, None)?;
    resolving::apply_setting(client, id, setting, SetOn::Function)
}

fn set_on_kernel(handle: KernelHandle, ordinal: CUdevice, setting: Setting) -> Outcome {
    let client = &mut lock()?;
    let kernel = client.code.kernel_behind(handle)?;
    if client.code.kernel(kernel)?.settings.contains(&(ordinal, setting)) {
        return Ok(());
    }
    // The driver judges the setting on one function, before the kernel keeps it.
    let first = function_on(client, KernelHandle::Kernel(kernel), ordinal)?;
    resolving::apply_setting(client, first, setting, SetOn::Kernel)?;
    let record = client.code.kernel(kernel)?;
    record.settings.retain(|(device, old)| (*device, old.name) != (ordinal, setting.name));
    record.settings.push((ordinal, setting));
    for (_, id) in record.functions.clone() {
        let function = client.code.function(id)?;
        if function.context.ordinal() == ordinal && function.is_loaded() {
            resolving::apply_setting(client, id, setting, SetOn::Kernel)?;
        }
    }
    Ok(())
}

/// Handles `cuFuncSetAttribute`.
pub fn set_for_function(handle: KernelHandle, which: CUfunction_attribute, value: i32) -> Outcome {
    set_on_function(handle, Setting { name: SettingName::Attribute(which), value })
}

/// Handles `cuFuncSetCacheConfig`.
pub fn set_cache_for_function(handle: KernelHandle, config: CUfunc_cache) -> Outcome {
    set_on_function(handle, Setting { name: SettingName::CacheConfig, value: config as i32 })
}

/// Handles `cuFuncSetSharedMemConfig`.
pub fn set_banks_for_function(handle: KernelHandle, config: CUsharedconfig) -> Outcome {
    set_on_function(handle, Setting { name: SettingName::SharedBanks, value: config as i32 })
}

/// Handles `cuKernelSetAttribute`.
pub fn set_for_kernel(which: CUfunction_attribute, value: i32, kernel: KernelHandle, ordinal: CUdevice) -> Outcome {
    set_on_kernel(kernel, ordinal, Setting { name: SettingName::Attribute(which), value })
}

/// Handles `cuKernelSetCacheConfig`.
pub fn set_cache_for_kernel(kernel: KernelHandle, config: CUfunc_cache, ordinal: CUdevice) -> Outcome {
    set_on_kernel(kernel, ordinal, Setting { name: SettingName::CacheConfig, value: config as i32 })
}
