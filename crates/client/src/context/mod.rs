//! Contexts. What the most frequent calls read is in atomics of a record that lives for ever, so they take no lock.

pub mod current;
pub mod green;
pub mod life;
pub mod primary;
pub mod settings;

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*};

use outboard_protocol::calls::{ContextId, ContextInfo, Route, TypedId};
use parking_lot::Mutex;

use crate::client::State;
use crate::device::Device;
use crate::prelude::*;
use crate::private::storage::Storage;

pub struct Context {
    /// The program's handle.
    pub id: Id,
    pub session: &'static Session,
    pub ordinal: CUdevice,
    pub is_primary: bool,
    /// The green context that this one stands for.
    pub green: Id,
    /// Whether the worker has it.
    pub alive: AtomicBool,
    /// Whether the program may use it. A primary context is also made for questions about its device's kernels.
    pub active: AtomicBool,
    pub flags: AtomicU32,
    /// Changes when a primary context is made again.
    pub unique_id: AtomicU64,
    /// The error that every query and wait reports from now on.
    pub failure: AtomicU32,
    /// The devices whose memory its kernels or graphs may use, by [`Device::bit`].
    pub peers: AtomicU64,
    pub storage: Storage,
    /// Held while it is being made or destroyed. Taken before the client's lock.
    pub life: Mutex<()>,
}

/// What the client's lock guards of a context.
pub struct Record {
    pub context: &'static Context,
    pub info: ContextInfo,
    pub legacy_stream: Id,
    pub retained: u32,
    /// By `cuCtxAttach`.
    pub attached: u32,
    pub slots: crate::copy::bounce::Slots,
    /// An event of ours that all its future work must follow.
    pub awaited: Id,
}

impl Context {
    pub fn new(
        state: &mut State,
        session: &'static Session,
        ordinal: CUdevice,
        is_primary: bool,
        green: Id,
    ) -> &'static Context {
        let id = state.new_id(Kind::Context, session);
        let (alive, active, flags, failure, storage, life) = Default::default();
        let unique_id = state.new_number().into();
        let context = Context {
            id,
            session,
            ordinal,
            is_primary,
            green,
            alive,
            active,
            flags,
            unique_id,
            failure,
            peers: AtomicU64::new(0),
            storage,
            life,
        };
        let context = &*Box::leak(Box::new(context));
        state.contexts.insert(
            id,
            Record {
                context,
                info: Default::default(),
                legacy_stream: Id::NONE,
                retained: 0,
                attached: 0,
                slots: Default::default(),
                awaited: Id::NONE,
            },
        );
        session.inbox.lock().contexts.insert(id, context);
        context
    }

    pub fn primary(state: &mut State, session: &'static Session, ordinal: CUdevice) -> &'static Context {
        Context::new(state, session, ordinal, true, Id::NONE)
    }

    pub fn device(&self) -> Outcome<&'static Device> {
        process()?.device(self.ordinal)
    }

    pub fn target(&self) -> Target {
        Target::new(self.session, Route { context: ContextId::from_bits(self.id.0), ..Default::default() })
    }

    /// Reports a sticky error, or the loss of the link.
    pub fn check(&self) -> Outcome {
        match self.failure.load(Acquire) {
            CUDA_SUCCESS => self.session.check(),
            failure => Err(failure),
        }
    }

    pub fn usable(&'static self) -> Outcome<&'static Context> {
        if self.active.load(Acquire) { Ok(self) } else { Err(CUDA_ERROR_CONTEXT_IS_DESTROYED) }
    }
}

/// The calling thread's context, if it can be used.
pub fn current() -> Outcome<&'static Context> {
    current::peek().ok_or(CUDA_ERROR_INVALID_CONTEXT)?.usable()
}

/// The context that a handle names, or for a null one the calling thread's. It may not be usable.
pub fn named(handle: Id) -> Outcome<&'static Context> {
    match current::peek().filter(|context| handle == Id::NONE || handle == context.id) {
        Some(context) => Ok(context),
        None => lock()?.context(handle),
    }
}

impl State {
    pub fn record(&mut self, id: Id) -> Outcome<&mut Record> {
        self.contexts.get_mut(&id).ok_or(CUDA_ERROR_INVALID_CONTEXT)
    }

    /// As [`named`].
    pub fn context(&mut self, handle: Id) -> Outcome<&'static Context> {
        match handle.some() {
            Some(id) => self.record(id).map(|record| record.context),
            None => current::peek().ok_or(CUDA_ERROR_INVALID_CONTEXT),
        }
    }
}

impl Session {
    /// With the calling thread's context, if that is this session's.
    pub fn target_with_context(&'static self) -> Target {
        current().ok().filter(|context| context.session.number == self.number).map_or(self.target(), Context::target)
    }
}
