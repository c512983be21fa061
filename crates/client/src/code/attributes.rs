//! Attributes of kernels and functions. All came with the function, so reading one costs no message, and neither does
//! setting one to the value that it has.

use serde::Serialize;

use super::fingerprint;
use crate::prelude::*;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Knob {
    Attribute(CUfunction_attribute),
    CacheConfig,
    SharedBanks,
}

pub type Setting = (Knob, i32);

impl Client {
    /// Sets something on a function that the worker has. What is set on the function itself (`own`) wins over what is
    /// set on its kernel.
    pub(super) fn apply_setting(&mut self, id: Id, (knob, value): Setting, own: bool) -> Outcome {
        let function = self.code.function(id)?;
        match function.settings.iter_mut().find(|((set, _), _)| *set == knob) {
            Some((_, true)) if !own => return Ok(()),
            Some(((_, set), was_own)) if *set == value => {
                *was_own |= own;
                return Ok(());
            }
            _ => {}
        }
        // Only a setting that could make a parked launch invalid has to wait behind it.
        let may_invalidate = match knob {
            Knob::Attribute(which @ CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) => {
                (0..function.attribute(which).unwrap_or(0)).contains(&value)
            }
            Knob::Attribute(which) => which > CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            Knob::CacheConfig | Knob::SharedBanks => false,
        };
        let subject = function.fingerprint;
        let target = function.context.target();
        let target = if may_invalidate { target.writing(id) } else { target.reading(id) };
        let call = match knob {
            Knob::Attribute(which) => remote::cuFuncSetAttribute(id, which, value),
            Knob::CacheConfig => remote::cuFuncSetCacheConfig(id, value as u32),
            Knob::SharedBanks => remote::cuFuncSetSharedMemConfig(id, value as u32),
        };
        call.remember(self, target, &subject)?;

        let function = self.code.function(id)?;
        function.settings.retain(|((set, _), _)| *set != knob);
        function.settings.push(((knob, value), own));
        function.settings.sort_unstable();
        function.fingerprint = fingerprint(&(function.unset, &function.settings));
        if let Knob::Attribute(which) = knob {
            function.attributes.get_mut(which as usize).into_iter().for_each(|known| *known = Some(value));
        }
        Ok(())
    }

    fn function_on(&mut self, kernel: Id, ordinal: CUdevice) -> Outcome<Id> {
        let context = self.context_on(ordinal)?;
        self.resolve(kernel, Some(context))
    }

    fn read_attribute(&mut self, id: Id, which: CUfunction_attribute, out: &mut i32) -> Outcome {
        self.code.function(id)?.attribute(which).map(|value| *out = value).ok_or(CUDA_ERROR_INVALID_VALUE)
    }
}

fn set_on_function(handle: Id, setting: Setting) -> Outcome {
    let mut client = lock()?;
    let id = client.resolve(handle, None)?;
    client.apply_setting(id, setting, true)
}

fn set_on_kernel(handle: Id, ordinal: CUdevice, setting: Setting) -> Outcome {
    let mut client = lock()?;
    let kernel = client.kernel_behind(handle)?;
    if client.code.kernel(kernel)?.settings.contains(&(ordinal, setting)) {
        return Ok(());
    }
    let first = client.function_on(kernel, ordinal)?;
    client.apply_setting(first, setting, false)?;
    let record = client.code.kernel(kernel)?;
    record.settings.retain(|(device, (knob, _))| (*device, *knob) != (ordinal, setting.0));
    record.settings.push((ordinal, setting));
    for (_, id) in record.functions.clone() {
        let function = client.code.function(id)?;
        if function.context.ordinal == ordinal && !function.attributes.is_empty() {
            client.apply_setting(id, setting, false)?;
        }
    }
    Ok(())
}

pub fn of_function(out: &mut i32, which: CUfunction_attribute, handle: Id) -> Outcome {
    let mut client = lock()?;
    let id = client.resolve(handle, None)?;
    client.read_attribute(id, which, out)
}

pub fn of_kernel(out: &mut i32, which: CUfunction_attribute, kernel: Id, ordinal: CUdevice) -> Outcome {
    let mut client = lock()?;
    let id = client.function_on(kernel, ordinal)?;
    client.read_attribute(id, which, out)
}

pub fn set_for_function(handle: Id, which: CUfunction_attribute, value: i32) -> Outcome {
    set_on_function(handle, (Knob::Attribute(which), value))
}

pub fn set_cache_for_function(handle: Id, config: CUfunc_cache) -> Outcome {
    set_on_function(handle, (Knob::CacheConfig, config as i32))
}

pub fn set_banks_for_function(handle: Id, config: CUsharedconfig) -> Outcome {
    set_on_function(handle, (Knob::SharedBanks, config as i32))
}

pub fn set_for_kernel(which: CUfunction_attribute, value: i32, kernel: Id, ordinal: CUdevice) -> Outcome {
    set_on_kernel(kernel, ordinal, (Knob::Attribute(which), value))
}

pub fn set_cache_for_kernel(kernel: Id, config: CUfunc_cache, ordinal: CUdevice) -> Outcome {
    set_on_kernel(kernel, ordinal, (Knob::CacheConfig, config as i32))
}
