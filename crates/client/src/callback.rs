//! Functions of the program that run when a stream or a graph reaches them, and destructors of user objects.

use std::ffi::c_void;
use std::ops::Range;

use outboard_protocol::calls::{CallbackId, HostNodeRun, Transfer};
use parking_lot::Mutex;

use crate::host::mirror;
use crate::order::ANYWHERE;
use crate::prelude::*;
use crate::session::Fence;
use crate::stream::Lane;
use crate::threads::{self, CALLBACKS, Servant};

/// What a graph calls. The worker knows it only by a number.
#[derive(Clone, Copy)]
pub enum Callback {
    Program(unsafe extern "C" fn(*mut c_void), u64),
    /// Both sides are in the program's own memory.
    Copy(Transfer),
}

/// Equal callbacks have one number, so that capturing the same step again and again adds nothing.
#[derive(Default)]
struct Registry {
    all: Map<u64, Callback>,
    last_number: u64,
    /// By function and argument.
    functions: Map<(usize, u64), u64>,
    copies: Map<Transfer, u64>,
}

static REGISTRY: Mutex<Option<Registry>> = Mutex::new(None);

impl Callback {
    pub fn of(function: CUhostFn, argument: u64) -> Outcome<Callback> {
        function.map(|function| Callback::Program(function, argument)).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    pub fn register(self) -> CallbackId {
        let mut registry = REGISTRY.lock();
        let Registry { all, last_number, functions, copies } = registry.get_or_insert_default();
        *last_number += 1;
        let next = *last_number;
        let number = match self {
            Callback::Program(function, argument) => *functions.entry((function as usize, argument)).or_insert(next),
            Callback::Copy(transfer) => *copies.entry(transfer).or_insert(next),
        };
        all.insert(number, self);
        CallbackId(number)
    }

    /// For a copy that no graph holds any more.
    pub fn forget_copy(transfer: Transfer) {
        if let Some(registry) = &mut *REGISTRY.lock()
            && let Some(number) = registry.copies.remove(&transfer)
        {
            registry.all.remove(&number);
        }
    }

    pub fn find(CallbackId(number): CallbackId) -> Option<Callback> {
        REGISTRY.lock().as_ref()?.all.get(&number).copied()
    }

    fn run(&self) {
        match *self {
            // SAFETY: the program gave us this function to be called with this argument.
            Callback::Program(function, argument) => threads::call_program(|| unsafe { function(argument as _) }),
            Callback::Copy(transfer) => crate::copy::copy_here(transfer),
        }
    }
}

pub fn run_host_node(session: &'static Session, callback: CallbackId, run: HostNodeRun) {
    CALLBACKS.post(move || {
        Callback::find(callback).inspect(Callback::run);
        mirror::send_after_changes(session.target(), move || calls::HostNodeDone { run }.into());
    });
}

pub fn run_destructor(callback: CallbackId) {
    CALLBACKS.post(move || _ = Callback::find(callback).inspect(Callback::run));
}

impl Client {
    /// Runs `function` on `thread` when the stream gets there, and holds the stream meanwhile. The function may write
    /// the host memory in `writes`.
    pub fn hold_for(
        &mut self,
        lane: Lane,
        thread: &'static Servant,
        writes: Range<u64>,
        function: impl FnOnce() + Send + 'static,
    ) -> Outcome {
        let job = move || {
            function();
            mirror::send_after_changes(lane.target(), || calls::Release.into());
        };
        self.post(lane.target(), &calls::Hold.into(), &[], Fence::Then(Box::new(move || thread.post(job))))?;
        self.note_hold(lane, writes)
    }

    fn call_in_stream(&mut self, lane: Lane, function: impl FnOnce() + Send + 'static) -> Outcome {
        self.hold_for(lane, &CALLBACKS, ANYWHERE, function)
    }

    pub fn queue_callback(&mut self, lane: Lane, callback: Callback) -> Outcome {
        // Another process can wait only for what is in the driver, so nothing may then be parked behind the function.
        if lane.capture.is_none() && !self.order.shares {
            // As with NVIDIA's driver, it does not run in a context that has failed.
            return self.call_in_stream(lane, move || _ = lane.context.check().map(|()| callback.run()));
        }
        self.graphs.has_gates |= lane.capture.is_some();
        self.send(lane.target(), &calls::HostFunction { callback: callback.register() }.into(), &[])?;
        self.note_hold(lane, ANYWHERE)
    }
}

pub fn launch(stream: Id, function: CUhostFn, argument: u64) -> Outcome {
    let (callback, mut client) = (Callback::of(function, argument)?, lock()?);
    let lane = client.work_lane(stream)?;
    client.queue_callback(lane, callback)
}

/// The mode says only how the driver's thread should wait.
pub fn launch_v2(stream: Id, function: CUhostFn, argument: u64, _mode: u32) -> Outcome {
    launch(stream, function, argument)
}

pub fn add(stream: Id, function: CUstreamCallback, argument: u64, flags: u32) -> Outcome {
    let (function, mut client) = (function.filter(|_| flags == 0).ok_or(CUDA_ERROR_INVALID_VALUE)?, lock()?);
    let lane = client.work_lane(stream)?;
    if lane.capture.is_some() {
        return client.forbid_capture_of(lane);
    }
    client.call_in_stream(lane, move || {
        let status = lane.context.check().err().unwrap_or(CUDA_SUCCESS);
        // SAFETY: the program gave us this function to be called with these arguments.
        threads::call_program(|| unsafe { function(stream.0 as _, status, argument as _) });
    })
}

pub fn create_user_object(out: &mut Id, argument: u64, destructor: CUhostFn, count: u32, flags: u32) -> Outcome {
    require(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC && count > 0)?;
    let (callback, mut client) = (Callback::of(destructor, argument)?.register(), lock()?);
    let session = current().map_or(process()?.device(0)?.session, |context| context.session);
    let id = client.new_id(Kind::UserObject, session);
    client
        .ask(session.target_with_context(), calls::CreateUserObject { id: id.typed()?, destructor: callback, count })
        .map(|()| *out = id)
}
