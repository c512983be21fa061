//! Each thread's stack of contexts. Nothing here has a destructor, since programs call CUDA from exit handlers.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use outboard_abi::cuda::*;

use crate::errors::Outcome;
use crate::process::connected::device;
use crate::process::context::Context;
use crate::process::device::Device;
use crate::transport::session::{Session, Target};

/// A context below the top of the stack.
struct Covered {
    context: &'static Context,
    below: Option<Box<Covered>>,
}

thread_local! {
    static TOP: Cell<Option<&'static Context>> = const { Cell::new(None) };
    static COVERED: ManuallyDrop<Cell<Option<Box<Covered>>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

/// Returns the calling thread's context, which may not be usable.
pub fn peek() -> Option<&'static Context> {
    TOP.get()
}

/// Returns the calling thread's context, if the program may use it.
pub fn context() -> Outcome<&'static Context> {
    peek().ok_or(CUDA_ERROR_INVALID_CONTEXT)?.usable()
}

/// Returns the device of the calling thread's context, or else the first device.
pub fn device_or_first() -> Outcome<&'static Device> {
    match context() {
        Ok(context) => Ok(context.device),
        Err(_) => device(0),
    }
}

/// Returns the target for a call in a session. It has the calling thread's context, if that is in the session.
pub fn target_in(session: &'static Session) -> Target {
    match context() {
        Ok(context) if context.session.number == session.number => context.target(),
        _ => session.target(),
    }
}

/// Replaces the top of the calling thread's stack.
pub fn set(context: Option<&'static Context>) {
    TOP.set(context);
}

/// Makes a context current, above the one that was.
pub fn push(context: &'static Context) {
    if let Some(context) = TOP.replace(Some(context)) {
        COVERED.with(|covered| covered.set(Some(Box::new(Covered { context, below: covered.take() }))));
    }
}

/// Takes the current context off the stack, and returns it.
pub fn pop() -> Option<&'static Context> {
    let uncovered = COVERED.with(|covered| {
        let Covered { context, below } = *covered.take()?;
        covered.set(below);
        Some(context)
    });
    TOP.replace(uncovered)
}
