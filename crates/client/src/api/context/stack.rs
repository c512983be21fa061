//! The calls on each thread's stack of contexts.

use outboard_abi::cuda::*;
use outboard_protocol::calls::ContextId;

use crate::api::outputs::set_optional;
use crate::client::root::lock;
use crate::errors::{Outcome, require};
use crate::process::context::Context;
use crate::process::current;
use crate::process::ids::Handle;

/// Returns the context that a handle names, or for a null handle the calling thread's. It may not be usable.
///
/// This takes the client's lock only for a context that is not current.
pub fn named(id: Option<ContextId>) -> Outcome<&'static Context> {
    match current::peek().filter(|context| id.is_none_or(|id| id == context.id)) {
        Some(context) => Ok(context),
        None => lock()?.contexts.resolve(id),
    }
}

/// Handles `cuCtxGetCurrent`.
pub fn get(out: &mut Handle<ContextId>) -> Outcome {
    *out = current::peek().map(|context| context.id).into();
    Ok(())
}

/// Handles `cuCtxSetCurrent`. The context need not be usable: CUDA's runtime sets a primary one before it retains it.
pub fn set(id: Option<ContextId>) -> Outcome {
    if id.is_some() {
        current::set(Some(named(id)?));
    } else {
        current::pop();
    }
    Ok(())
}

/// Handles `cuCtxPushCurrent`.
pub fn push(id: Option<ContextId>) -> Outcome {
    require(id.is_some())?;
    current::push(named(id)?);
    Ok(())
}

/// Handles `cuCtxPopCurrent`.
pub fn pop(out: Option<&mut Handle<ContextId>>) -> Outcome {
    let popped = current::pop().ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    set_optional(out, popped.id.into());
    Ok(())
}
