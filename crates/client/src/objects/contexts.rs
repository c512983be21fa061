//! The part of each context that the client's lock guards.

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{ContextId, ContextInfo, EventId};

use crate::errors::Outcome;
use crate::process::context::Context;
use crate::process::current;

/// What the lock guards of one context.
pub struct ContextRecord {
    /// The part that needs no lock.
    pub context: &'static Context,
    /// The context's limits and priorities, once the worker has the context.
    pub info: ContextInfo,
    /// How often a primary context is retained.
    pub retain_count: u32,
    /// How often `cuCtxAttach` has been called, less `cuCtxDetach`.
    pub attach_count: u32,
    /// An event of the client's own, which all future work of the context must follow.
    pub awaited_event: Option<EventId>,
}

impl ContextRecord {
    /// Returns the nearest priority that a stream can have.
    pub fn clamp_priority(&self, priority: i32) -> i32 {
        priority.min(self.info.least_priority).max(self.info.greatest_priority)
    }

    /// Returns a limit of the context, if the driver has told it.
    pub fn limit_mut(&mut self, which: CUlimit) -> Option<&mut u64> {
        self.info.limits.get_mut(which as usize)?.as_mut().ok()
    }
}

/// All contexts that the program has a handle of.
#[derive(Default)]
pub struct Contexts(Map<ContextId, ContextRecord>);

/// The client's lock, held, with access to the [`Contexts`].
pub trait HasContexts {
    /// Returns the contexts.
    fn contexts(&mut self) -> &mut Contexts;
}

impl Contexts {
    /// Adds a context that the worker does not have yet.
    pub fn add(&mut self, context: &'static Context) {
        let info = ContextInfo::default();
        self.0
            .insert(context.id, ContextRecord { context, info, retain_count: 0, attach_count: 0, awaited_event: None });
    }

    /// Forgets a context, so that its handle is no longer valid.
    pub fn remove(&mut self, context: &Context) {
        self.0.remove(&context.id);
        context.session.inbox.expected.lock().failures.remove(&context.id);
    }

    /// Returns a context's record.
    pub fn get(&mut self, id: ContextId) -> Outcome<&mut ContextRecord> {
        self.0.get_mut(&id).ok_or(CUDA_ERROR_INVALID_CONTEXT)
    }

    /// Returns the context that a handle names, or for a null handle the calling thread's. It may not be usable.
    pub fn resolve(&mut self, id: Option<ContextId>) -> Outcome<&'static Context> {
        match id {
            Some(id) => Ok(self.get(id)?.context),
            None => current::peek().ok_or(CUDA_ERROR_INVALID_CONTEXT),
        }
    }

    /// Returns all contexts.
    pub fn iter(&self) -> impl Iterator<Item = &'static Context> {
        self.0.values().map(|record| record.context)
    }
}
