//! The functions that the driver calls for graphs: host nodes, and the destructors of user objects.
//!
//! Each stands for a function of the client. The driver calls it on a thread of its own, which hands it to the
//! dispatcher through a queue, since only the dispatcher talks to the client.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, OnceLock, PoisonError};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{CallbackId, TypedId, UserObjectId};

use super::handle::{Handle, StreamHandle};
use super::result::{CudaResult, output, status};
use super::table::Driver;

static DUE: Mutex<Vec<DueCallback>> = Mutex::new(Vec::new());
/// Whether `DUE` may hold anything, so that the dispatcher can look without a lock.
static ANY_DUE: AtomicBool = AtomicBool::new(false);
static NOTIFY: OnceLock<fn()> = OnceLock::new();

/// A function of the client that the driver wants run.
pub enum DueCallback {
    /// A graph has reached a host node.
    HostNode(CallbackId, PausedHostNode),
    /// A user object has lost its last reference.
    Destructor(UserObjectId),
}

/// A thread of the driver that waits in a host node. Dropping this value lets the graph go on.
pub struct PausedHostNode {
    _resume_when_dropped: Sender<()>,
}

/// Has `notify` called, on the driver's thread, whenever a callback becomes due.
pub fn notify_of_callbacks(notify: fn()) {
    let _ = NOTIFY.set(notify);
}

/// Whether [`take_due_callbacks`] may return any.
pub fn has_due_callbacks() -> bool {
    ANY_DUE.load(SeqCst)
}

/// Takes the callbacks that are due, oldest first.
pub fn take_due_callbacks() -> Vec<DueCallback> {
    ANY_DUE.store(false, SeqCst);
    std::mem::take(&mut *DUE.lock().unwrap_or_else(PoisonError::into_inner))
}

fn make_due(callback: DueCallback) {
    DUE.lock().unwrap_or_else(PoisonError::into_inner).push(callback);
    ANY_DUE.store(true, SeqCst);
    if let Some(notify) = NOTIFY.get() {
        notify();
    }
}

/// The function of every host node. Its argument is a `CallbackId`, and no pointer.
pub(super) extern "C" fn on_host_node(callback: *mut c_void) {
    let (sender, receiver) = mpsc::channel();
    make_due(DueCallback::HostNode(CallbackId(callback as u64), PausedHostNode { _resume_when_dropped: sender }));
    // Nothing is ever sent, so this returns when the sender is dropped.
    let _ = receiver.recv();
}

/// The destructor of every user object. Its argument is the object's id, and no pointer.
extern "C" fn on_destruction(id: *mut c_void) {
    if let Ok(id) = UserObjectId::from_handle(id as u64) {
        make_due(DueCallback::Destructor(id));
    }
}

impl Driver {
    /// Puts a function of the client into a stream that is being captured, where it becomes a host node.
    pub(crate) fn launch_host_function(&self, stream: StreamHandle, callback: CallbackId) -> CudaResult {
        // SAFETY: the handle is the driver's own, and the function never follows its argument.
        status(unsafe { (self.cuLaunchHostFunc)(stream.0, Some(on_host_node), callback.0 as _) })
    }

    /// Makes a user object with `count` references, whose end is reported under `id`.
    pub(crate) fn create_user_object(&self, id: UserObjectId, count: u32) -> CudaResult<Handle<CUuserObject_st>> {
        let argument = id.bits() as *mut c_void;
        let flags = CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
        // SAFETY: the destructor never follows its argument, and the only other pointer is the output.
        output(|out| unsafe { (self.cuUserObjectCreate)(out, argument, Some(on_destruction), count, flags) })
            .map(Handle)
    }
}
