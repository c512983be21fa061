//! What can be asked of a kernel or a function, attributes aside. Runtimes pass either kind of handle for the other.

use outboard_protocol::calls::ParamLayout;

use super::{Kernel, explain};
use crate::memo::Effect;
use crate::prelude::*;

impl Client {
    pub(super) fn kernel_behind(&mut self, handle: Id) -> Outcome<Id> {
        if handle.is(Kind::Kernel) {
            self.code.kernel(handle).map(|_| handle)
        } else {
            self.code.function(handle).map(|function| function.kernel)
        }
    }

    /// With a current context, the same round trip brings all that the kernel's launch will need.
    pub(super) fn check_exists(&mut self, kernel: Id) -> Outcome {
        let Kernel { code, name, params: None, .. } = self.code.kernel(kernel)? else { return Ok(()) };
        let (code, name) = (*code, name.clone());
        if let Ok(context) = current() {
            return self.resolve(kernel, Some(context)).map(drop);
        }
        let session = process()?.session_of(code, Kind::Code)?;
        let question = ("kernel", self.code.code(code)?.fingerprint, name.clone(), session.models());
        let request = calls::CheckKernel { library: code.typed()?, name };
        let found = self.remember(question, Effect::None, session.target().writing(code), &request.into(), &[]);
        let contents = &self.code.code(code)?.contents;
        found.map(drop).map_err(|error| explain(error, contents, session))
    }

    /// The offset and size of each parameter.
    pub fn params_of(&mut self, handle: Id) -> Outcome<&[ParamLayout]> {
        let kernel = self.kernel_behind(handle)?;
        if self.code.kernel(kernel)?.params.is_none() {
            let context = self.context_on(current().map_or(0, |context| context.ordinal))?;
            self.resolve(handle, Some(context))?;
        }
        self.code.kernel(kernel)?.params.as_deref().ok_or(CUDA_ERROR_INVALID_HANDLE)
    }
}

pub fn of_kernel(out: &mut Id, kernel: Id) -> Outcome {
    lock()?.resolve(kernel, None).map(|id| *out = id)
}

pub fn library(out: &mut Id, handle: Id) -> Outcome {
    let mut client = lock()?;
    let kernel = client.kernel_behind(handle)?;
    client.code.kernel(kernel).map(|kernel| *out = kernel.code)
}

pub fn module(out: &mut Id, handle: Id) -> Outcome {
    let mut client = lock()?;
    let (kernel, context) = client.code.function(handle).map(|function| (function.kernel, function.context))?;
    let code = client.code.kernel(kernel)?.code;
    *out = if client.code.code(code)?.context.is_some() { code } else { client.view(code, context) };
    Ok(())
}

/// The string lives until its code is unloaded.
pub fn name(out: &mut u64, handle: Id) -> Outcome {
    let mut client = lock()?;
    let kernel = client.kernel_behind(handle)?;
    client.code.kernel(kernel).map(|kernel| *out = kernel.name.as_ptr() as u64)
}

pub fn param(handle: Id, index: usize, offset: &mut usize, size: Option<&mut usize>) -> Outcome {
    let found = *lock()?.params_of(handle)?.get(index).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    *offset = found.offset_bytes as usize;
    size.into_iter().for_each(|out| *out = found.len_bytes as usize);
    Ok(())
}

pub fn param_count(handle: Id, out: &mut usize) -> Outcome {
    lock()?.params_of(handle).map(|params| *out = params.len())
}

pub fn is_loaded(out: &mut CUfunctionLoadingState, handle: Id) -> Outcome {
    let loaded = !lock()?.code.function(handle)?.attributes.is_empty() || super::eager::is_wanted();
    *out = if loaded { CU_FUNCTION_LOADING_STATE_LOADED } else { CU_FUNCTION_LOADING_STATE_UNLOADED };
    Ok(())
}

pub fn load(handle: Id) -> Outcome {
    lock()?.resolve(handle, None).map(drop)
}
