//! The control connections to one server, which all threads share.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use outboard_abi::nvml::NVML_ERROR_GPU_IS_LOST;
use outboard_base::descriptors;
use outboard_link::Address;
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::Request;
use outboard_protocol::control::nvml::{Describe, Description};

use crate::outcome::Outcome;

const MAX_IDLE_CONNECTIONS: usize = 4;

/// A server that has some of this process's GPUs.
pub struct Server {
    /// The server's address.
    pub address: Address,
    /// The server's GPUs and driver, as they were at the first initialisation.
    pub description: Description,
    /// The connections that no thread is using. These locks are only tried and never waited for, since a forked
    /// child may inherit one that is held.
    idle: [Mutex<Option<IdleConnection>>; MAX_IDLE_CONNECTIONS],
    /// Whether the last request failed. The user is warned once for each run of failures.
    is_failing: AtomicBool,
}

struct IdleConnection {
    /// The process that opened the connection. A forked child must neither use nor close its parent's.
    owner_pid: u32,
    connection: Connection,
}

impl Server {
    /// Connects to the server at `address`, and asks for its description.
    pub fn connect(address: &Address) -> Result<Server, ControlError> {
        let mut connection = Connection::open(address)?;
        let server = Server {
            address: address.clone(),
            description: connection.ask(&Describe {})?,
            idle: Default::default(),
            is_failing: AtomicBool::new(false),
        };
        server.put_idle(connection);
        Ok(server)
    }

    /// Returns the server to which a session has moved from this one. A move needs GPUs and a driver of the same kind.
    pub fn alike_at(&self, address: Address) -> Server {
        Server {
            address,
            description: self.description.clone(),
            idle: Default::default(),
            is_failing: AtomicBool::new(false),
        }
    }

    /// Sends a request and returns its reply. Any failure is reported to the program as a lost GPU.
    pub fn ask<R: Request>(&self, request: &R) -> Outcome<R::Reply> {
        let reply = self.ask_on_any_connection(request);
        let was_failing = self.is_failing.swap(reply.is_err(), SeqCst);
        if let Err(error) = &reply
            && !was_failing
        {
            log::warn!("NVML: {error}");
        }
        reply.map_err(|_| NVML_ERROR_GPU_IS_LOST)
    }

    /// Closes the connections that no thread is using.
    pub fn close_idle(&self) {
        while let Some(connection) = self.take_idle() {
            drop(connection);
        }
    }

    fn ask_on_any_connection<R: Request>(&self, request: &R) -> Result<R::Reply, ControlError> {
        // The program may have closed a standard descriptor, and an idle connection may have to dial again too.
        descriptors::fill_standard();
        let mut connection = self.take_idle().map_or_else(|| Connection::open(&self.address), Ok)?;
        let reply = connection.ask(request)?;
        self.put_idle(connection);
        Ok(reply)
    }

    fn take_idle(&self) -> Option<Connection> {
        for slot in &self.idle {
            let Ok(mut slot) = slot.try_lock() else { continue };
            let Some(idle) = slot.take() else { continue };
            if idle.owner_pid == std::process::id() {
                return Some(idle.connection);
            }
            // This child may since have closed the descriptor, and opened something else under the same number.
            std::mem::forget(idle);
        }
        None
    }

    /// Keeps `connection` for the next request, or closes it if enough are kept.
    fn put_idle(&self, connection: Connection) {
        for slot in &self.idle {
            if let Ok(mut slot) = slot.try_lock()
                && slot.is_none()
            {
                *slot = Some(IdleConnection { owner_pid: std::process::id(), connection });
                return;
            }
        }
    }
}
