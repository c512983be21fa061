//! What the client runs when a stream or a graph reaches a host function, and when a user object is destroyed.

use std::sync::LazyLock;

use outboard_base::Map;
use outboard_protocol::calls::{self, CallbackId, HostNodeRun, Transfer};
use parking_lot::Mutex;

use crate::errors::Outcome;
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::patches;
use crate::hostmem::table::SessionMirrors;
use crate::ordering::host_writes::ANY_ADDRESS;
use crate::queue::stream_ref::StreamRef;
use crate::sys::functions::HostFunction;
use crate::sys::rows::RowCopy;
use crate::threads::CALLBACK_THREAD;

/// Work that the worker asks the client for. The worker knows it only by a number.
#[derive(Clone)]
pub enum Callback {
    /// A function of the program.
    Program(HostFunction),
    /// A graph's copy, or part of one, with both sides in this process's memory.
    Copy(RowCopy),
}

/// Equal callbacks have one number, so that capturing the same step again and again adds nothing.
#[derive(Default)]
struct Registry {
    all: Map<CallbackId, Callback>,
    last_number: u64,
    /// By function and argument.
    functions: Map<(usize, u64), CallbackId>,
    copies: Map<Transfer, CallbackId>,
}

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

impl Callback {
    /// Returns the number by which the worker can ask for this callback.
    pub fn register(self) -> CallbackId {
        let mut registry = REGISTRY.lock();
        registry.last_number += 1;
        let unused = CallbackId(registry.last_number);
        let id = match &self {
            Callback::Program(function) => *registry.functions.entry(function.key()).or_insert(unused),
            Callback::Copy(copy) => *registry.copies.entry(copy.transfer()).or_insert(unused),
        };
        registry.all.insert(id, self);
        id
    }

    /// Forgets a copy that no graph holds any more.
    pub fn forget_copy(transfer: Transfer) {
        let mut registry = REGISTRY.lock();
        if let Some(id) = registry.copies.remove(&transfer) {
            registry.all.remove(&id);
        }
    }

    /// Returns the callback that has a number.
    pub fn find(id: CallbackId) -> Option<Callback> {
        REGISTRY.lock().all.get(&id).cloned()
    }

    /// Does the work, on the calling thread.
    pub fn run(&self) {
        match self {
            Callback::Program(function) => function.call(),
            Callback::Copy(copy) => copy.run_on_cpu(),
        }
    }
}

/// Queues a callback in a stream, or in the stream's capture.
pub fn enqueue(lock: &mut impl HasHostMemory, stream: StreamRef, callback: Callback) -> Outcome {
    // Another process can wait only for what is in the driver, so nothing may then be parked behind the function.
    if stream.is_captured() || lock.queue().work.is_shared() {
        lock.queue().send(stream.target(), calls::HostFunction { callback: callback.register() })?;
        return lock.queue().note_hold(stream, ANY_ADDRESS);
    }
    patches::run_in_stream(lock, stream, &CALLBACK_THREAD, ANY_ADDRESS, move || {
        // As with NVIDIA's driver, the function does not run in a context that has failed.
        if stream.context.check().is_ok() {
            callback.run();
        }
    })
}

/// Runs a host node that a graph has reached, and then lets the graph go on.
pub fn run_host_node<L: HasHostMemory>(mirrors: SessionMirrors, id: CallbackId, run: HostNodeRun) {
    CALLBACK_THREAD.post(move || {
        run_registered(id);
        patches::send_after_changes::<L>(mirrors, mirrors.session.target(), calls::HostNodeDone { run }.into());
    });
}

/// Runs the destructor of a user object.
pub fn run_destructor(id: CallbackId) {
    CALLBACK_THREAD.post(move || run_registered(id));
}

fn run_registered(id: CallbackId) {
    if let Some(callback) = Callback::find(id) {
        callback.run();
    }
}
