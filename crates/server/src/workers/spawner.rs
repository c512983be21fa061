//! Starting worker processes. One spare is kept started, so that a new session need not wait for the driver.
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
use super::worker::{Worker, WorkerHandle};
use crate::caches::Caches;
use crate::config::Launcher;
use crate::threads;

/// The pause before the next spare is started. The driver serialises much of its work, so a new spare would slow the
/// start of the session that took the last one.
const SPARE_DELAY: Duration = Duration::from_secs(1);

/// What a worker is wanted for.
enum Purpose {
    Session,
    /// A session that moves here, and that has its addresses in this arena.
    Arrival(u64),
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
    StartSpare,
    /// The sender is dropped once the spare is gone.
    EndSpare(Sender<()>),
    /// The sender is dropped once the spare is gone.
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
        let thread = SpawnerThread { launcher, setup, caches, simulated_memory };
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

    /// Ends the spare. The next one is started when a session has opened, or by [`Spawner::start_spare`].
    pub fn end_spare(&self) {
        let (done, waiting) = mpsc::channel();
        let _ = self.requests.send(Request::EndSpare(done));
        let _ = waiting.recv();
    }

    /// Starts a spare now, unless there is one.
    pub fn start_spare(&self) {
        let _ = self.requests.send(Request::StartSpare);
    }

    /// Returns a worker for a session, once the worker's driver has started.
    pub fn take(&self) -> Result<(Worker, Inventory), String> {
        // The spare may have been killed while it waited, or have started at a bad moment.
        self.take_once(Purpose::Session).or_else(|_| self.take_once(Purpose::Session))
    }

    /// Starts a worker for a session that moves here. No spare will do, since the worker needs the session's arena.
    pub fn start_in(&self, arena: u64) -> Result<(Worker, Inventory), String> {
        self.take_once(Purpose::Arrival(arena))
    }

    fn take_once(&self, purpose: Purpose) -> Result<(Worker, Inventory), String> {
        let mut worker = self.fetch(purpose)?;
        let inventory = worker.wait_until_started()?;
        if !worker.process.check_running() {
            return Err("the worker died while it waited".into());
        }
        Ok((worker, inventory))
    }

    /// Ends the spare, and starts no more workers.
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
}

impl SpawnerThread {
    fn run(mut self, inbox: &Receiver<Request>) {
        let mut spare = None;
        let mut is_spare_due = false;
        loop {
            let timeout = if is_spare_due { SPARE_DELAY } else { Duration::MAX };
            match inbox.recv_timeout(timeout) {
                Ok(Request::Take { purpose: Purpose::Session, reply }) => {
                    let worker = match spare.take() {
                        Some(worker) => Ok(worker),
                        None => self.launch(Purpose::Session),
                    };
                    let _ = reply.send(worker);
                    is_spare_due = true;
                }
                Ok(Request::Take { purpose, reply }) => {
                    let _ = reply.send(self.launch(purpose));
                }
                Ok(Request::SetSandbox(sandbox)) => self.setup.sandbox = sandbox,
                Ok(Request::SetSimulatedMemory(file)) => self.simulated_memory = Some(file),
                Ok(Request::EndSpare(done)) => {
                    spare = None;
                    is_spare_due = false;
                    drop(done);
                }
                Ok(Request::StartSpare) | Err(RecvTimeoutError::Timeout) => {
                    if spare.is_none() {
                        spare = self.launch(Purpose::Session).ok();
                    }
                    is_spare_due = false;
                }
                Ok(Request::Close(done)) => {
                    drop(spare);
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

    fn launch(&self, purpose: Purpose) -> io::Result<Worker> {
        let (orders, workers_orders) = Channel::pair()?;
        let (messages, workers_messages) = Channel::pair()?;
        let mut setup = match purpose {
            Purpose::Session => {
                Setup { arena: arena_from(u16::from_le_bytes(outboard_base::random()?)), ..self.setup.clone() }
            }
            Purpose::Arrival(arena) => Setup { arena, ..self.setup.clone() },
            Purpose::Probe => Setup { assignment: Assignment::Probe, sandbox: None, ..self.setup.clone() },
            Purpose::Trial(sandbox) => Setup { assignment: Assignment::Trial, sandbox, ..self.setup.clone() },
        };
        let mut command = (self.launcher)();
        let mut lease = None;
        if let Some(sandbox) = &mut setup.sandbox {
            if sandbox.jit_cache.is_none() {
                (sandbox.spare_jit_cache, lease) = self.caches.spare_jit_folder().unzip();
            }
            environment::restrict(&mut command, sandbox);
        }
        command.stdin(workers_orders);
        let process = ChildProcess::start(command)?;
        let mut files = vec![workers_messages.as_fd()];
        files.extend(self.simulated_memory.as_ref().map(AsFd::as_fd));
        orders.send(&setup, &files)?;
        log::debug!("started worker {}", process.id());
        let handle = WorkerHandle::new(process.id(), orders, messages)?;
        Ok(Worker { process, handle, arena: setup.arena, _spare_jit_cache: lease })
    }
}
