//! Functions of the client that the driver calls for graphs: host nodes, and the destructors of user objects.
//! The driver's thread hands them to the dispatcher, which alone talks to the client.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_link::LinkHandle;
use outboard_protocol::calls::{CallbackId, HostNodeRun, Kind, Notice};

use crate::id::Id;
use crate::worker::{Outcome, Worker};

/// Each callback's number, and for a host node what it waits on.
static DUE: Mutex<Vec<(CallbackId, Option<Sender<()>>)>> = Mutex::new(Vec::new());
static ANY_DUE: AtomicBool = AtomicBool::new(false);
static LINK: OnceLock<LinkHandle> = OnceLock::new();

pub fn wake_through(link: LinkHandle) {
    let _ = LINK.set(link);
}

/// Wakes the dispatcher, from any thread.
pub fn wake() {
    LINK.get().inspect(|link| link.wake());
}

fn hand_over(callback: *mut c_void, done: Option<Sender<()>>) {
    DUE.lock().unwrap_or_else(PoisonError::into_inner).push((CallbackId(callback as u64), done));
    ANY_DUE.store(true, SeqCst);
    wake();
}

pub extern "C" fn host_node(callback: *mut c_void) {
    let (done, wait) = mpsc::channel();
    hand_over(callback, Some(done));
    // Ends when the sender is dropped.
    let _ = wait.recv();
}

extern "C" fn destructor(callback: *mut c_void) {
    hand_over(callback, None);
}

/// Host nodes that wait for the client.
#[derive(Default)]
pub struct HostNodes {
    /// By the number of the run, with when each began.
    waiting: Map<u64, (Sender<()>, Instant)>,
    runs: u64,
    /// Whether the driver has been given any.
    pub exist: bool,
    /// Whether any instance has had one that other nodes may run beside.
    pub any_parallel: bool,
}

impl HostNodes {
    pub fn longest_wait(&self) -> Option<Duration> {
        self.waiting.values().map(|(_, since)| since.elapsed()).max()
    }

    pub fn finish(&mut self, run: HostNodeRun) -> Outcome {
        self.waiting.remove(&run.0).map(drop).ok_or(CUDA_ERROR_INVALID_VALUE)
    }
}

impl Worker {
    /// Returns whether there were any.
    pub fn relay_callbacks(&mut self) -> bool {
        if !ANY_DUE.load(SeqCst) {
            return false;
        }
        ANY_DUE.store(false, SeqCst);
        let due = std::mem::take(&mut *DUE.lock().unwrap_or_else(PoisonError::into_inner));
        self.report_all();
        for (callback, done) in due {
            let nodes = &mut self.host_nodes;
            let notice = done.map_or(Notice::Destructor { callback }, |done| {
                nodes.runs += 1;
                nodes.waiting.insert(nodes.runs, (done, Instant::now()));
                Notice::HostNode { callback, run: HostNodeRun(nodes.runs) }
            });
            self.outbox.send(&notice, &[]);
        }
        true
    }

    pub fn host_function(&mut self, stream: CUstream, callback: CallbackId) -> Outcome {
        self.host_nodes.exist = true;
        cu!(self.driver, cuLaunchHostFunc(stream, Some(host_node), callback.0 as _))
    }

    pub fn create_user_object(&mut self, id: Id, callback: CallbackId, count: u32) -> Outcome {
        self.handles.vacant(Kind::UserObject, id)?;
        let flags = CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
        let object = made!(self.driver, cuUserObjectCreate(_, callback.0 as _, Some(destructor), count, flags))?;
        self.handles.insert(id, object as usize, Default::default());
        Ok(())
    }
}
