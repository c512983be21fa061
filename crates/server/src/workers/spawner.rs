//! Starting worker processes. Spares are kept started, so that a new session need not wait for the driver.
//!
//! Until it has a session, a worker asks the kernel to kill it when the thread that started it ends. So one thread
//! starts all workers, and that thread lasts as long as the server.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use outboard_protocol::supervisor::{Assignment, Channel, Inventory, Sandbox, Setup, Started, arena_from};

use super::environment;
use super::process::ChildProcess;
use super::spares::{SpareKind, SpareKinds};
use super::worker::{Worker, WorkerHandle};
use crate::caches::Caches;
use crate::config::Launcher;
use crate::ids::GpuIndex;
use crate::threads;

/// The pause before each further spare is started. The driver serialises much of its work, so a new spare would slow
/// the start of the session that took the last one.
const SPARE_DELAY: Duration = Duration::from_secs(1);

/// What a worker must have from its start, and a spare lacks.
#[derive(Default)]
pub struct Particulars {
    /// The arena in which a session that moves here has its addresses.
    pub arena: Option<u64>,
    /// The connection to the helper of the tenant's MPS.
    pub mps: Option<Channel>,
}

/// What a worker is wanted for.
enum Purpose {
    /// A session that has these GPUs.
    Session(Vec<GpuIndex>),
    /// A session that has these GPUs, and that no spare would suit.
    Particular(Vec<GpuIndex>, Particulars),
    Probe,
    Trial(Option<Sandbox>),
}

/// A message to the thread that starts workers.
enum Request {
    Take {
        purpose: Purpose,
        reply: Sender<io::Result<Worker>>,
    },
    SetSandbox(Option<Sandbox>),
    SetSimulatedMemory(OwnedFd),
    SetSpareKinds(SpareKinds),
    StartSpares,
    /// The sender is dropped once the spares are gone.
    EndSpares(Sender<()>),
    /// The sender is dropped once the spares are gone.
    Close(Sender<()>),
}

/// The way to the thread that starts workers.
pub struct Spawner {
    requests: Sender<Request>,
}

impl Spawner {
    /// Starts the thread. If the GPUs are simulated, `simulated_memory` is the file in which all workers count memory.
    pub fn start(
        launcher: Launcher,
        setup: Setup,
        caches: Arc<Caches>,
        simulated_memory: Option<OwnedFd>,
    ) -> io::Result<Spawner> {
        let (requests, inbox) = mpsc::channel();
        let thread =
            SpawnerThread { launcher, setup, caches, simulated_memory, spare_kinds: SpareKinds::of(&[], false) };
        threads::spawn("spawner", move || thread.run(&inbox))?;
        Ok(Spawner { requests })
    }

    /// Finds the GPUs with a worker that is outside the sandbox, as the driver may first have to make its devices. The
    /// worker holds a context on each GPU until it is dropped.
    pub fn probe(&self) -> Result<(Worker, Inventory), String> {
        let mut worker = self.fetch(Purpose::Probe)?;
        let inventory = worker.wait_until_started()?;
        Ok((worker, inventory))
    }

    /// Tries the driver out with a worker in `sandbox`, or in none.
    pub fn trial(&self, sandbox: Option<Sandbox>) -> Started {
        self.fetch(Purpose::Trial(sandbox))?.wait_until_started()
    }

    /// Sets the sandbox of the workers that are started from now on.
    pub fn set_sandbox(&self, sandbox: Option<Sandbox>) {
        let _ = self.requests.send(Request::SetSandbox(sandbox));
    }

    /// Sets the file in which the simulators of the workers that are started from now on count memory.
    pub fn set_simulated_memory(&self, file: OwnedFd) {
        let _ = self.requests.send(Request::SetSimulatedMemory(file));
    }

    /// Sets which spares are kept, once the GPUs are known.
    pub fn set_spare_kinds(&self, kinds: SpareKinds) {
        let _ = self.requests.send(Request::SetSpareKinds(kinds));
    }

    /// Ends the spares. The next ones are started when a session has opened, or by [`Spawner::start_spares`].
    pub fn end_spares(&self) {
        let (done, waiting) = mpsc::channel();
        let _ = self.requests.send(Request::EndSpares(done));
        let _ = waiting.recv();
    }

    /// Starts the first spare that is missing now, and the others after it.
    pub fn start_spares(&self) {
        let _ = self.requests.send(Request::StartSpares);
    }

    /// Returns a worker for a session that has `gpus`, once the worker's driver has started.
    pub fn take(&self, gpus: &[GpuIndex], particulars: Particulars) -> Result<(Worker, Inventory), String> {
        if particulars.arena.is_some() || particulars.mps.is_some() {
            return self.take_once(Purpose::Particular(gpus.into(), particulars));
        }
        let take = || self.take_once(Purpose::Session(gpus.into()));
        // The spare may have been killed while it waited, or have started at a bad moment.
        take().or_else(|_| take())
    }

    fn take_once(&self, purpose: Purpose) -> Result<(Worker, Inventory), String> {
        let mut worker = self.fetch(purpose)?;
        let inventory = worker.wait_until_started()?;
        if !worker.process.check_running() {
            return Err("the worker died while it waited".into());
        }
        Ok((worker, inventory))
    }

    /// Ends the spares, and starts no more workers.
    pub fn close(&self) {
        let (done, waiting) = mpsc::channel();
        let _ = self.requests.send(Request::Close(done));
        let _ = waiting.recv();
    }

    fn fetch(&self, purpose: Purpose) -> Result<Worker, String> {
        let (reply, replies) = mpsc::channel();
        let _ = self.requests.send(Request::Take { purpose, reply });
        let worker = replies.recv().map_err(|_| "the server is stopping")?;
        worker.map_err(|error| format!("cannot start a worker: {error}"))
    }
}

/// What the thread that starts workers owns.
struct SpawnerThread {
    launcher: Launcher,
    setup: Setup,
    caches: Arc<Caches>,
    simulated_memory: Option<OwnedFd>,
    spare_kinds: SpareKinds,
}

impl SpawnerThread {
    fn run(mut self, inbox: &Receiver<Request>) {
        let mut spares: Vec<(SpareKind, Worker)> = Vec::new();
        let mut is_spare_due = false;
        loop {
            let timeout = if is_spare_due { SPARE_DELAY } else { Duration::MAX };
            match inbox.recv_timeout(timeout) {
                Ok(Request::Take { purpose: Purpose::Session(gpus), reply }) => {
                    let wanted = self.spare_kinds.for_session(&gpus);
                    let worker = match spares.iter().position(|(kind, _)| *kind == wanted) {
                        Some(position) => Ok(spares.swap_remove(position).1),
                        None => self.launch(Purpose::Session(gpus)),
                    };
                    let _ = reply.send(worker);
                    is_spare_due = true;
                }
                Ok(Request::Take { purpose, reply }) => {
                    let _ = reply.send(self.launch(purpose));
                }
                Ok(Request::SetSandbox(sandbox)) => self.setup.sandbox = sandbox,
                Ok(Request::SetSimulatedMemory(file)) => self.simulated_memory = Some(file),
                Ok(Request::SetSpareKinds(kinds)) => self.spare_kinds = kinds,
                Ok(Request::EndSpares(done)) => {
                    spares.clear();
                    is_spare_due = false;
                    drop(done);
                }
                Ok(Request::StartSpares) | Err(RecvTimeoutError::Timeout) => {
                    let is_missing = |wanted: &&SpareKind| spares.iter().all(|(kind, _)| kind != *wanted);
                    let missing = self.spare_kinds.all().iter().find(is_missing).copied();
                    let launch = |kind| Some((kind, self.launch(Purpose::Session(Vec::from_iter(kind))).ok()?));
                    let started = missing.and_then(launch);
                    is_spare_due = started.is_some();
                    spares.extend(started);
                }
                Ok(Request::Close(done)) => {
                    drop(spares);
                    drop(done);
                    break;
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        // The thread must go on, or the kernel would kill its workers. Dropping a request refuses it.
        for request in inbox {
            drop(request);
        }
    }

    /// Returns the setup for a session. One that moves here must start as it did before, to get the same addresses.
    fn setup_for(&self, gpus: &[GpuIndex], particulars: &Particulars) -> io::Result<Setup> {
        Ok(Setup {
            arena: particulars.arena.unwrap_or(arena_from(u16::from_le_bytes(outboard_base::random()?))),
            warm_gpu: self.spare_kinds.for_session(gpus).map(GpuIndex::number),
            uses_mps: particulars.mps.is_some(),
            ..self.setup.clone()
        })
    }

    fn launch(&self, purpose: Purpose) -> io::Result<Worker> {
        let (orders, workers_orders) = Channel::pair()?;
        let (messages, workers_messages) = Channel::pair()?;
        let (mut setup, mps) = match purpose {
            Purpose::Session(gpus) => (self.setup_for(&gpus, &Particulars::default())?, None),
            Purpose::Particular(gpus, particulars) => (self.setup_for(&gpus, &particulars)?, particulars.mps),
            Purpose::Probe => (Setup { assignment: Assignment::Probe, sandbox: None, ..self.setup.clone() }, None),
            Purpose::Trial(sandbox) => (Setup { assignment: Assignment::Trial, sandbox, ..self.setup.clone() }, None),
        };
        let mut command = (self.launcher)();
        let mut lease = None;
        if let Some(sandbox) = &mut setup.sandbox {
            if sandbox.jit_cache.is_none() {
                (sandbox.spare_jit_cache, lease) = self.caches.spare_jit_folder().unzip();
            }
            environment::restrict(&mut command, sandbox);
        }
        if setup.uses_mps {
            environment::lead_to_mps(&mut command);
        }
        command.stdin(workers_orders);
        let process = ChildProcess::start(command)?;
        let mut files = vec![workers_messages.as_fd()];
        files.extend(mps.as_ref().map(|helper| helper.socket().as_fd()));
        files.extend(self.simulated_memory.as_ref().map(AsFd::as_fd));
        orders.send(&setup, &files)?;
        match setup.warm_gpu {
            Some(gpu) => log::debug!("started worker {} with a context on GPU {gpu}", process.id()),
            None => log::debug!("started worker {}", process.id()),
        }
        let handle = WorkerHandle::new(process.id(), orders, messages)?;
        Ok(Worker { process, handle, arena: setup.arena, _spare_jit_cache: lease })
    }
}
