//! Each thread's stack of contexts. Nothing here has a destructor, since programs call CUDA from exit handlers.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use crate::prelude::*;

struct Covered {
    context: &'static Context,
    below: Option<Box<Covered>>,
}

thread_local! {
    static TOP: Cell<Option<&'static Context>> = const { Cell::new(None) };
    static COVERED: ManuallyDrop<Cell<Option<Box<Covered>>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

pub fn peek() -> Option<&'static Context> {
    TOP.get()
}

/// For a forked child.
pub fn forget() {
    TOP.set(None);
}

pub fn push_context(context: &'static Context) {
    if let Some(context) = TOP.replace(Some(context)) {
        COVERED.with(|covered| covered.set(Some(Box::new(Covered { context, below: covered.take() }))));
    }
}

pub fn pop_context() -> Option<&'static Context> {
    let uncovered = COVERED.with(|covered| {
        let Covered { context, below } = *covered.take()?;
        covered.set(below);
        Some(context)
    });
    TOP.replace(uncovered)
}

pub fn get(out: &mut Id) -> Outcome {
    *out = peek().map_or(Id::NONE, |context| context.id);
    Ok(())
}

/// CUDA's runtime makes a primary context current before it retains it.
pub fn set(handle: Id) -> Outcome {
    match handle.some() {
        Some(handle) => TOP.set(Some(super::named(handle)?)),
        None => drop(pop_context()),
    }
    Ok(())
}

pub fn push(handle: Id) -> Outcome {
    super::named(handle.some().ok_or(CUDA_ERROR_INVALID_VALUE)?).map(push_context)
}

pub fn pop(out: Option<&mut Id>) -> Outcome {
    let popped = pop_context().ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    out.into_iter().for_each(|out| *out = popped.id);
    Ok(())
}
