//! The ids that a profiler gives to what a thread is doing, such as one operator of PyTorch. Each kind has a stack.

use std::cell::RefCell;

use crate::profiler::results::{CuptiResult, Error};

/// CUPTI numbers the kinds from 1.
const KIND_COUNT: usize = 5;

thread_local! {
    static STACKS: RefCell<[Vec<u64>; KIND_COUNT]> = RefCell::default();
}

fn with_stack<T>(kind: u32, change: impl FnOnce(&mut Vec<u64>) -> T) -> CuptiResult<T> {
    let index = (kind as usize).wrapping_sub(1);
    let changed = STACKS.try_with(|stacks| stacks.borrow_mut().get_mut(index).map(change));
    changed.ok().flatten().ok_or(Error::InvalidParameter)
}

/// Handles `cuptiActivityPushExternalCorrelationId`.
pub fn push(kind: u32, id: u64) -> CuptiResult {
    with_stack(kind, |stack| stack.push(id))
}

/// Handles `cuptiActivityPopExternalCorrelationId`.
pub fn pop(kind: u32, out: Option<&mut u64>) -> CuptiResult {
    let id = with_stack(kind, Vec::pop)?.ok_or(Error::QueueEmpty)?;
    if let Some(out) = out {
        *out = id;
    }
    Ok(())
}

/// Returns each kind of which the calling thread has an id, with the newest id.
pub fn newest() -> impl Iterator<Item = (u32, u64)> {
    (1..=KIND_COUNT as u32).filter_map(|kind| Some((kind, with_stack(kind, |stack| stack.last().copied()).ok()??)))
}
