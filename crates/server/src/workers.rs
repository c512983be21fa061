//! Starting worker processes. One is kept started, so that a new session need not wait for the driver.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use outboard_protocol::control::ReadError;
use outboard_protocol::supervisor::{Assignment, Channel, Inventory, Sandbox, Setup, Started};

use crate::caches::{Caches, Lease};
use crate::child_log::ChildLog;

/// A driver can take long to start on a machine with many GPUs.
const START_TIMEOUT: Duration = Duration::from_secs(100);
/// The driver serialises much of its work, so the next spare would slow the start of the session that took the last.
const SPARE_DELAY: Duration = Duration::from_secs(1);

/// Makes the command that runs one worker.
pub type Launcher = Box<dyn Fn() -> Command + Send>;

/// A child that is killed and reaped when it is dropped.
pub struct Process {
    child: Child,
    log: ChildLog,
}

impl Process {
    /// Starts `command`, with no output, and with its standard error going to the server's log.
    pub fn start(mut command: Command) -> io::Result<Process> {
        let log = ChildLog::attach(&mut command)?;
        Ok(Process { child: command.stdout(Stdio::null()).spawn()?, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns when the process is gone, and with it all that it held.
    pub fn end(&mut self) -> io::Result<ExitStatus> {
        let _ = self.child.kill();
        let status = self.child.wait();
        self.log.finish();
        status
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

pub struct Worker {
    pub process: Process,
    pub orders: Channel,
    pub notices: Channel,
    /// Keeps the folder that its driver compiles into until it has a tenant.
    _spare_jit_cache: Option<Lease>,
}

impl Worker {
    fn started(&mut self) -> Started {
        let socket = self.notices.socket();
        let _ = socket.set_read_timeout(Some(START_TIMEOUT));
        let received = self.notices.receive::<Started>();
        let _ = socket.set_read_timeout(None);
        match received {
            Ok((started, _)) => started,
            Err(ReadError::Io(error)) if error.kind() == ErrorKind::WouldBlock => {
                Err(format!("the driver did not start within {} s", START_TIMEOUT.as_secs()))
            }
            Err(error) => {
                let status = self.process.end().map_or(error.to_string(), |status| status.to_string());
                Err(format!("the worker ended while starting ({status})"))
            }
        }
    }
}

enum Purpose {
    Session,
    Probe,
    Trial(Option<Sandbox>),
}

enum Job {
    Take { purpose: Purpose, to: Sender<io::Result<Worker>> },
    Confine(Option<Sandbox>),
    Restock,
    Close(Sender<()>),
}

/// The one thread that starts workers. A worker asks to be killed when the thread that started it ends, so that
/// thread has to last as long as the server.
pub struct Nursery(Sender<Job>);

impl Nursery {
    /// With a simulation, it also returns the file in which that counts memory.
    pub fn start(launcher: Launcher, setup: Setup, caches: Arc<Caches>) -> io::Result<(Nursery, Option<OwnedFd>)> {
        let counts = || rustix::fs::memfd_create("outboard-simulated-memory", rustix::fs::MemfdFlags::CLOEXEC);
        let simulated_memory = setup.simulation.is_some().then(counts).transpose()?;
        let copy = simulated_memory.as_ref().map(OwnedFd::try_clone).transpose()?;
        let (jobs, inbox) = mpsc::channel();
        crate::spawn("nursery", move || Breeder { launcher, setup, caches, simulated_memory }.work(&inbox))?;
        Ok((Nursery(jobs), copy))
    }

    /// Finds the GPUs with a worker that is outside the sandbox, as the driver may first have to make its devices.
    /// It holds a context on each until it is dropped.
    pub fn probe(&self) -> Result<(Worker, Inventory), String> {
        let mut worker = self.fetch(Purpose::Probe)?;
        worker.started().map(|inventory| (worker, inventory))
    }

    /// Tries the driver out with a worker in this sandbox, or in none.
    pub fn trial(&self, sandbox: Option<Sandbox>) -> Started {
        self.fetch(Purpose::Trial(sandbox))?.started()
    }

    /// Sets the sandbox of the workers that are started from now on.
    pub fn confine(&self, sandbox: Option<Sandbox>) {
        let _ = self.0.send(Job::Confine(sandbox));
    }

    /// Starts a spare now.
    pub fn restock(&self) {
        let _ = self.0.send(Job::Restock);
    }

    /// A worker whose driver has started.
    pub fn take(&self) -> Result<(Worker, Inventory), String> {
        let attempt = || {
            let mut worker = self.fetch(Purpose::Session)?;
            let inventory = worker.started()?;
            let alive = matches!(worker.process.child.try_wait(), Ok(None));
            if alive { Ok((worker, inventory)) } else { Err("the worker died while it waited".into()) }
        };
        // The spare may have been killed while it waited, or have started at a bad moment.
        attempt().or_else(|_: String| attempt())
    }

    /// Ends the spare, and starts no more.
    pub fn close(&self) {
        let (done, wait) = mpsc::channel();
        let _ = self.0.send(Job::Close(done));
        let _ = wait.recv();
    }

    fn fetch(&self, purpose: Purpose) -> Result<Worker, String> {
        let (to, from) = mpsc::channel();
        let _ = self.0.send(Job::Take { purpose, to });
        let worker = from.recv().map_err(|_| "the server is stopping")?;
        worker.map_err(|error| format!("cannot start a worker: {error}"))
    }
}

struct Breeder {
    launcher: Launcher,
    setup: Setup,
    caches: Arc<Caches>,
    simulated_memory: Option<OwnedFd>,
}

impl Breeder {
    fn work(mut self, inbox: &Receiver<Job>) {
        let (mut spare, mut spare_due) = (None, false);
        loop {
            match inbox.recv_timeout(if spare_due { SPARE_DELAY } else { Duration::MAX }) {
                Ok(Job::Take { purpose: Purpose::Session, to }) => {
                    drop(to.send(spare.take().map_or_else(|| self.launch(Purpose::Session), Ok)));
                    spare_due = true;
                }
                Ok(Job::Take { purpose, to }) => drop(to.send(self.launch(purpose))),
                Ok(Job::Confine(sandbox)) => self.setup.sandbox = sandbox,
                Ok(Job::Restock) | Err(RecvTimeoutError::Timeout) => {
                    spare = spare.or_else(|| self.launch(Purpose::Session).ok());
                    spare_due = false;
                }
                Ok(Job::Close(done)) => {
                    drop((spare, done));
                    return inbox.iter().for_each(drop);
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn launch(&self, purpose: Purpose) -> io::Result<Worker> {
        let ((orders, their_orders), (notices, their_notices)) = (Channel::pair()?, Channel::pair()?);
        let mut setup = match purpose {
            Purpose::Session => self.setup.clone(),
            Purpose::Probe => Setup { assignment: Assignment::Probe, sandbox: None, ..self.setup.clone() },
            Purpose::Trial(sandbox) => Setup { assignment: Assignment::Trial, sandbox, ..self.setup.clone() },
        };
        let mut command = (self.launcher)();
        let mut lease = None;
        if let Some(sandbox) = &mut setup.sandbox {
            if sandbox.jit_cache.is_none() {
                (sandbox.spare_jit_cache, lease) = self.caches.spare_jit_folder().unzip();
            }
            crate::confinement::set_environment(&mut command, sandbox);
        }
        command.stdin(their_orders);
        let process = Process::start(command)?;
        let files = [Some(their_notices.as_fd()), self.simulated_memory.as_ref().map(AsFd::as_fd)];
        orders.send(&setup, &files.into_iter().flatten().collect::<Vec<_>>())?;
        // A worker that has stopped reading must not hold up the threads that pass it connections.
        orders.socket().set_write_timeout(Some(Duration::from_secs(1)))?;
        log::debug!("started worker {}", process.id());
        Ok(Worker { process, orders, notices, _spare_jit_cache: lease })
    }
}
