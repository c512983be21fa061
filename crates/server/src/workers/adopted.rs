//! Making contact with a worker that an earlier server started, and hearing what it holds.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use outboard_protocol::calls::IpcKey;
use outboard_protocol::control::ReadError;
use outboard_protocol::supervisor::{Adopt, Channel, Holdings, Restated};

use super::child_log::ChildLog;
use super::orphan::OrphanProcess;
use super::worker::WorkerHandle;

/// How long a worker may take to restate what it holds. The server serves nobody meanwhile.
const RESTATE_TIMEOUT: Duration = Duration::from_secs(20);
/// The most descriptors and exports that one worker may restate, which is what a whole tenant may have.
const MAX_RESTATED: usize = 2 * 16_384;

/// What a worker says that it holds. None of it has been checked.
#[derive(Default)]
pub struct Restatement {
    /// All that needs no descriptor.
    pub holdings: Holdings,
    /// The key, the note and the descriptors of each IPC export.
    pub exports: Vec<(IpcKey, Vec<u8>, Vec<OwnedFd>)>,
    /// The session's spill file.
    pub spill_file: Option<OwnedFd>,
    /// The file in which the simulator counts memory.
    pub simulated_memory: Option<OwnedFd>,
}

/// A worker that has answered this server.
pub struct AdoptedWorker {
    /// The worker's process.
    pub process: AdoptedProcess,
    /// The worker's sockets.
    pub handle: WorkerHandle,
    /// What the worker says that it holds.
    pub restatement: Restatement,
}

/// The process of an adopted worker, which is killed when this is dropped.
pub struct AdoptedProcess {
    process: OrphanProcess,
    log: ChildLog,
}

impl AdoptedProcess {
    /// Kills the process, and returns when it is gone with all that it held.
    pub fn end(&self) {
        self.process.end_within(Duration::MAX);
        self.log.finish();
    }
}

impl Drop for AdoptedProcess {
    fn drop(&mut self) {
        self.end();
    }
}

impl AdoptedWorker {
    /// Adopts the worker that listens on `socket`. A worker that fails to answer in time is killed.
    pub fn contact(process: OrphanProcess, socket: &Path, max_outage: Duration) -> Result<AdoptedWorker, String> {
        let (done, waiting) = mpsc::channel::<()>();
        let greeted = std::thread::scope(|scope| {
            let process = &process;
            // The time limit of a socket would not do, as it starts again with each byte.
            let kill_if_late = move || {
                if waiting.recv_timeout(RESTATE_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
                    process.kill();
                }
            };
            std::thread::Builder::new().spawn_scoped(scope, kill_if_late)?;
            let _done = done;
            greet(process.id(), socket, max_outage)
        });
        match greeted {
            Ok((handle, log, restatement)) => {
                Ok(AdoptedWorker { process: AdoptedProcess { process, log }, handle, restatement })
            }
            Err(error) => {
                process.end_within(RESTATE_TIMEOUT);
                Err(format!("its worker did not answer the new server: {error}"))
            }
        }
    }
}

fn greet(pid: u32, socket: &Path, max_outage: Duration) -> Result<(WorkerHandle, ChildLog, Restatement), ReadError> {
    let orders = Channel::from(OwnedFd::from(UnixStream::connect(socket)?));
    // A worker that is stuck in the driver does not close its socket even when it is killed.
    orders.socket().set_read_timeout(Some(RESTATE_TIMEOUT))?;
    let (messages, workers_messages) = Channel::pair()?;
    let (log, workers_log) = ChildLog::start()?;
    orders.send(&Adopt { max_outage }, &[workers_messages.as_fd(), workers_log.as_fd()])?;
    let restatement = receive_restatement(&orders)?;
    Ok((WorkerHandle::new(pid, orders, messages)?, log, restatement))
}

fn receive_restatement(worker: &Channel) -> Result<Restatement, ReadError> {
    let mut restatement = Restatement::default();
    let mut count = 0;
    while count <= MAX_RESTATED {
        let (part, mut files) = worker.receive()?;
        match part {
            Restated::Export { key, note } => {
                // A long note counts as many, so that the bound holds for memory too.
                count += files.len().max(1) + note.len() / 4096;
                restatement.exports.push((key, note, files));
            }
            Restated::SpillFile => restatement.spill_file = files.pop(),
            Restated::SimulatedMemory => restatement.simulated_memory = files.pop(),
            Restated::Holdings(holdings) => return Ok(Restatement { holdings, ..restatement }),
        }
    }
    Err(io::Error::other("it has too many exports").into())
}
