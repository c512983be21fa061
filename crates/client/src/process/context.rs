//! The part of a context that needs no lock.

use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, GreenContextId};
use parking_lot::Mutex;

use crate::errors::Outcome;
use crate::ordering::stream_set::{ContextKey, ContextRole};
use crate::process::context_storage::ContextStorage;
use crate::process::device::Device;
use crate::process::ids;
use crate::transport::session::{Session, Target};

/// A context. It lives for as long as the process, even after the program has destroyed it.
pub struct Context {
    /// The id, which is the program's handle.
    pub id: ContextId,
    /// The context's device.
    pub device: &'static Device,
    /// The session of that device.
    pub session: &'static Session,
    /// How the context was made.
    pub role: ContextRole,
    /// Whether the worker has the context.
    pub exists_in_worker: AtomicBool,
    /// Whether the program may use the context. A primary one is also made just for questions about kernels.
    pub is_active: AtomicBool,
    /// The flags that the program has set.
    pub flags: AtomicU32,
    /// What `cuCtxGetId` answers. It changes when a primary context is made again.
    pub unique_id: AtomicU64,
    /// The error that every query and wait reports from now on, or `CUDA_SUCCESS`.
    pub failure: AtomicU32,
    /// What the CUDA runtimes keep in the context.
    pub storage: ContextStorage,
    /// Held while the context is being made or destroyed. It is taken before the client's lock.
    pub life_lock: Mutex<()>,
}

impl Context {
    /// Makes a context that the worker does not have yet.
    pub fn new(device: &'static Device, role: ContextRole) -> &'static Context {
        let session = device.session;
        let context = Box::leak(Box::new(Context {
            id: ContextId::new(session.number, ids::new_number()),
            device,
            session,
            role,
            exists_in_worker: AtomicBool::new(false),
            is_active: AtomicBool::new(false),
            flags: AtomicU32::new(0),
            unique_id: AtomicU64::new(ids::new_number()),
            failure: AtomicU32::new(CUDA_SUCCESS),
            storage: ContextStorage::default(),
            life_lock: Mutex::new(()),
        }));
        session.inbox.expected.lock().failures.insert(context.id, &context.failure);
        context
    }

    /// Returns the number of the context's device in the program.
    pub fn ordinal(&self) -> CUdevice {
        self.device.ordinal
    }

    /// Whether this is its device's primary context.
    pub fn is_primary(&self) -> bool {
        self.role == ContextRole::Primary
    }

    /// Returns the green context that this one stands for, if any.
    pub fn green(&self) -> Option<GreenContextId> {
        match self.role {
            ContextRole::Green(id) => Some(id),
            ContextRole::Primary | ContextRole::Created => None,
        }
    }

    /// Returns what ordering needs to know of the context.
    pub fn key(&self) -> ContextKey {
        ContextKey { id: self.id, ordinal: self.ordinal(), role: self.role }
    }

    /// Returns the target for a call in this context that belongs to no stream.
    pub fn target(&self) -> Target {
        let mut target = self.session.target();
        target.route.context = Some(self.id);
        target
    }

    /// Reports a sticky error, or the loss of the link.
    pub fn check(&self) -> Outcome {
        match self.failure.load(Acquire) {
            CUDA_SUCCESS => self.session.check(),
            failure => Err(failure),
        }
    }

    /// Returns the context, if the program may use it.
    pub fn usable(&'static self) -> Outcome<&'static Context> {
        if self.is_active.load(Acquire) { Ok(self) } else { Err(CUDA_ERROR_CONTEXT_IS_DESTROYED) }
    }
}
