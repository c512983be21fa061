//! Has workers look up the functions and the variables of code, and changes functions' settings.

use std::ffi::CStr;
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, CodeId, FunctionId, Global, KernelId, VariableLookup};

use crate::errors::Outcome;
use crate::hostmem::pinning;
use crate::memory::allocations::{Allocation, Origin};
use crate::objects::code::code_table::{Code, Function, HasCode, KernelHandle, SetOn, Setting, SettingName};
use crate::objects::code::loading;
use crate::process::context::Context;
use crate::process::device::fingerprint;
use crate::process::{connected, current};
use crate::queue::answers::{self, WhenKnown};
use crate::queue::forward;
use crate::queue::send::Validity;
use crate::transport::inbox;

/// Returns the function for a handle of either kind, and sees to it that the worker has that function.
///
/// A kernel's function is the one in `context`, or with `None` in the current context.
pub fn function(
    lock: &mut impl HasCode,
    handle: KernelHandle,
    context: Option<&'static Context>,
) -> Outcome<FunctionId> {
    let id = match handle {
        KernelHandle::Function(id) => id,
        KernelHandle::Kernel(kernel) => lock.code().function_of(kernel, context.map_or_else(current::context, Ok)?)?,
    };
    if !lock.code().function(id)?.is_loaded() {
        load_function(lock, id)?;
    }
    Ok(id)
}

#[cold]
fn load_function(lock: &mut impl HasCode, id: FunctionId) -> Outcome {
    let Function { kernel, context, base_fingerprint, .. } = *lock.code().function(id)?;
    let record = lock.code().kernel(kernel)?;
    let code = record.code;
    let request = calls::FindFunction { code, name: record.name.clone(), id }.into();
    loading::prepare_in(lock, code, context)?;

    let session = context.session;
    let may_fail = lock.credits().is_short(session) || lock.room_for_handle(session) == Validity::Uncertain;
    let when_known = if may_fail { WhenKnown::Wait } else { WhenKnown::QueueWithAnswer };
    let target = context.target().reading(code).writing(id);
    let answer = answers::remember(lock, ("function", base_fingerprint), when_known, target, &request, &[]);
    let summary = &lock.code().get(code)?.summary;
    let info = inbox::decode_answer::<calls::FindFunction>(&answer.map_err(|error| summary.explain(error, session))?)?;

    let function = lock.code().function(id)?;
    // Another thread may have loaded the function while this one waited.
    if function.is_loaded() {
        return Ok(());
    }
    function.attributes = info.attributes;
    function.restricts_block = info.restricts_block;
    let record = lock.code().kernel(kernel)?;
    record.params = Some(info.params);
    for (ordinal, setting) in record.settings.clone() {
        if ordinal == context.ordinal() {
            apply_setting(lock, id, setting, SetOn::Kernel)?;
        }
    }
    Ok(())
}

/// Sets something on a function that the worker has. Setting the value that the function has costs no message.
pub fn apply_setting(lock: &mut impl HasCode, id: FunctionId, setting: Setting, set_on: SetOn) -> Outcome {
    let Setting { name, value } = setting;
    let function = lock.code().function(id)?;
    match function.settings.iter_mut().find(|(old, _)| old.name == name) {
        Some((_, SetOn::Function)) if set_on == SetOn::Kernel => return Ok(()),
        Some((old, old_set_on)) if old.value == value => {
            *old_set_on = set_on;
            return Ok(());
        }
        _ => {}
    }
    // Only a setting that could make a parked launch invalid has to wait behind that launch.
    let may_invalidate_launches = match name {
        SettingName::Attribute(which @ CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) => {
            (0..function.attribute(which).unwrap_or(0)).contains(&value)
        }
        SettingName::Attribute(which) => which > CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
        SettingName::CacheConfig | SettingName::SharedBanks => false,
    };
    let subject = function.fingerprint;
    let target = function.context.target();
    let target = if may_invalidate_launches { target.writing(id) } else { target.reading(id) };
    let call = match name {
        SettingName::Attribute(which) => forward::cuFuncSetAttribute(id, which, value),
        SettingName::CacheConfig => forward::cuFuncSetCacheConfig(id, value as u32),
        SettingName::SharedBanks => forward::cuFuncSetSharedMemConfig(id, value as u32),
    };
    call.remember(lock, target, &subject)?;

    let function = lock.code().function(id)?;
    function.settings.retain(|(old, _)| old.name != name);
    function.settings.push((setting, set_on));
    function.settings.sort_unstable();
    function.fingerprint = fingerprint(&(function.base_fingerprint, &function.settings));
    if let SettingName::Attribute(which) = name
        && let Some(attribute) = function.attributes.get_mut(which as usize)
    {
        *attribute = Some(value);
    }
    Ok(())
}

/// Checks that a library has a kernel. With a current context, the same round trip brings all that a launch will need.
pub fn check_kernel(lock: &mut impl HasCode, kernel: KernelId) -> Outcome {
    let record = lock.code().kernel(kernel)?;
    if record.params.is_some() {
        return Ok(());
    }
    let library = record.code;
    let name = record.name.clone();
    if let Ok(context) = current::context() {
        function(lock, KernelHandle::Kernel(kernel), Some(context))?;
        return Ok(());
    }
    let session = connected::session_of(library)?;
    let question = ("kernel", lock.code().get(library)?.fingerprint, name.clone(), connected::models_of(session));
    let found =
        answers::ask_once(lock, question, session.target().writing(library), calls::CheckKernel { library, name });
    let summary = &lock.code().get(library)?.summary;
    found.map_err(|error| summary.explain(error, session))
}

/// Returns all kernels of a module or library.
pub fn all_kernels(lock: &mut impl HasCode, code: CodeId) -> Outcome<Vec<KernelId>> {
    let Code { context, fingerprint, .. } = *lock.code().get(code)?;
    let session = connected::session_of(code)?;
    let target = context.map_or(current::target_in(session), Context::target).reading(code);
    let question = ("kernels", fingerprint, connected::models_of(session));
    let listed = answers::ask_once(lock, question, target, calls::ListKernels { code })?;
    listed.names.iter().map(|name| lock.code().kernel_named(code, name)).collect()
}

/// Returns the addresses of a variable.
pub fn variable(
    lock: &mut impl HasCode,
    code: CodeId,
    context: &'static Context,
    name: &CStr,
    lookup: VariableLookup,
) -> Outcome<Range<u64>> {
    let key = (code, context.id, name.to_owned());
    if !lock.code().variables.contains_key(&key) {
        loading::prepare_in(lock, code, context)?;
        let found = lock.ask(context.target().writing(code), calls::FindGlobal { code, name: name.into(), lookup });
        let summary = &lock.code().get(code)?.summary;
        let found = found.map_err(|error| summary.explain(error, context.session))?;
        if found.is_managed {
            pinning::add_managed_variable(lock, context, code, &found)?;
        } else {
            lock.allocations().insert(Allocation::in_context(
                found.address,
                found.len_bytes,
                context,
                Origin::Variable,
            ));
        }
        lock.code().variables.insert(key.clone(), found);
    }
    let is_wanted = |found: &&Global| found.is_managed || matches!(lookup, VariableLookup::Any);
    let found = lock.code().variables.get(&key).filter(is_wanted).ok_or(CUDA_ERROR_NOT_FOUND)?;
    Ok(found.address..found.address + found.len_bytes)
}
