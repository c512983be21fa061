//! The server's end of one worker: its process and its two sockets.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::Duration;

use outboard_protocol::control::ReadError;
use outboard_protocol::supervisor::{Channel, Order, Started};
use parking_lot::Mutex;

use super::process::ChildProcess;
use crate::caches::Lease;

/// How long a worker's driver may take to start. That can be long on a machine with many GPUs.
const START_TIMEOUT: Duration = Duration::from_secs(100);
/// How long sending an order may block. A worker that has stopped reading must not hold up the server's threads.
const ORDER_TIMEOUT: Duration = Duration::from_secs(1);

/// A worker that has no session yet.
pub struct Worker {
    /// The worker's process.
    pub process: ChildProcess,
    /// The worker's sockets.
    pub handle: WorkerHandle,
    /// The start of the arena in which the worker's driver has its addresses.
    pub arena: u64,
    /// The lease on the folder that the worker's driver compiles into until the worker has a tenant.
    pub(super) _spare_jit_cache: Option<Lease>,
}

impl Worker {
    /// Waits for the worker's first message, which says whether its driver has started.
    pub(super) fn wait_until_started(&mut self) -> Started {
        let socket = self.handle.messages.socket();
        let _ = socket.set_read_timeout(Some(START_TIMEOUT));
        let received = self.handle.messages.receive::<Started>();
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

/// The sockets to a worker. Any thread may send it orders.
pub struct WorkerHandle {
    /// The worker's process id.
    pub pid: u32,
    orders: Mutex<Channel>,
    /// The socket on which the worker asks and reports. Only its session's thread reads and answers there.
    pub messages: Channel,
}

impl WorkerHandle {
    pub(super) fn new(pid: u32, orders: Channel, messages: Channel) -> io::Result<WorkerHandle> {
        orders.socket().set_write_timeout(Some(ORDER_TIMEOUT))?;
        Ok(WorkerHandle { pid, orders: Mutex::new(orders), messages })
    }

    /// Sends the worker an order, with the descriptors that belong to it.
    pub fn order(&self, order: &Order, files: &[OwnedFd]) -> io::Result<()> {
        self.orders.lock().send(order, files)
    }

    /// Shuts the socket of the worker's messages, which wakes the session's thread.
    pub fn hang_up(&self) {
        self.messages.shut_down();
    }
}
