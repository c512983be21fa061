//! The handlers of NCCL's network plugin. Each connection is a peer connection between the two ranks' workers.
//!
//! NCCL calls them from its own threads, with the rank's context current.

use std::ops::Range;
use std::time::{Duration, Instant};

use outboard_pool::peers::Rendezvous;
use outboard_protocol::calls::{PeerRole, PeerUse};

use crate::client::root::{Client, lock};
use crate::errors;
use crate::hostmem::network_memory;
use crate::nccl;
use crate::process::current;
use crate::queue::peers::{Message, PeerEnd, PeerOutcome};
use crate::transport::session::Session;

/// How long a rank waits for a connection. NCCL starts to wait only once the other rank has been told where to connect.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(90);
/// How long one attempt to accept may sleep. NCCL tries again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(1);

/// A connection that NCCL has not accepted yet.
pub struct Listener {
    end: Option<PeerEnd>,
    deadline: Option<Instant>,
}

/// One end of a connection.
pub struct Connection {
    end: PeerEnd,
    role: PeerRole,
}

fn lock_client() -> PeerOutcome<Client> {
    lock().map_err(errors::name_of)
}

fn session_of_rank() -> PeerOutcome<&'static Session> {
    nccl::note_network_thread();
    let context =
        current::context().map_err(|error| format!("NCCL's thread has no GPU ({})", errors::name_of(error)))?;
    Ok(context.session)
}

/// Prepares for one connection, and returns what the sending rank needs for it.
pub fn listen() -> PeerOutcome<(Listener, Rendezvous)> {
    let (end, rendezvous) = PeerEnd::listen(&mut lock_client()?, session_of_rank()?, PeerUse::Nccl)?;
    Ok((Listener { end: Some(end), deadline: None }, rendezvous))
}

/// Connects to the rank that has sent `handle`.
pub fn connect(handle: &[u8; Rendezvous::BYTES]) -> PeerOutcome<Connection> {
    let rendezvous = Rendezvous::parse(handle)
        .ok_or("the other rank does not use Outboard's network plugin; set NCCL_NET_PLUGIN=outboard for all ranks")?;
    let end = PeerEnd::connect(&mut lock_client()?, session_of_rank()?, &rendezvous, PeerUse::Nccl)?;
    Ok(Connection { end, role: PeerRole::Sender })
}

impl Listener {
    /// Returns the connection, if the other rank has connected.
    pub fn accept(&mut self) -> PeerOutcome<Option<Connection>> {
        let end = self.end.as_ref().ok_or("the connection has been accepted already")?;
        let now = Instant::now();
        if end.wait_until_connected(Some(now + ACCEPT_PAUSE))? {
            return Ok(self.end.take().map(|end| Connection { end, role: PeerRole::Receiver }));
        }
        if now >= *self.deadline.get_or_insert(now + ACCEPT_TIMEOUT) {
            let (server, seconds) = (end.session.server(), ACCEPT_TIMEOUT.as_secs());
            return Err(format!(
                "no other server has connected to {server} in {seconds} s; see the other ranks' output"
            ));
        }
        Ok(None)
    }

    /// Stops waiting for the connection, unless that has been accepted.
    pub fn close(self) {
        if let (Some(end), Ok(mut client)) = (self.end, lock()) {
            end.close(&mut client.queue);
        }
    }
}

impl Connection {
    /// Notes that messages will lie in a buffer.
    pub fn register(&self, buffer: Range<u64>) -> PeerOutcome {
        let registered = network_memory::register(&mut lock_client()?, self.end.session, buffer, self.role);
        registered.map_err(|_| "NCCL has registered memory that is not a connection's own pinned memory".into())
    }

    /// Sends some memory as the next message, or receives the next message there.
    pub fn pass(&mut self, memory: Range<u64>) -> PeerOutcome<Message> {
        self.end.pass(&mut lock_client()?.queue, memory)
    }

    /// Closes this end.
    pub fn close(self) {
        if let Ok(mut client) = lock() {
            self.end.close(&mut client.queue);
        }
    }
}
