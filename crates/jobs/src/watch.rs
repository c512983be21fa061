//! Watching one server during a job, on a thread of its own, so that a silent server delays nothing else.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use outboard_link::Address;
use outboard_pool::{Connection, ControlError};
use outboard_wire::control::{Gpu, ListGpus, ListSessions};
use outboard_wire::nvml::Usage;

use crate::queue::Room;

const INTERVAL: Duration = Duration::from_secs(1);

/// Whether a server takes programs.
#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Up,
    Draining,
    /// With the reason.
    Down(String),
}

/// The result of one look at a server.
pub struct Look {
    pub health: Health,
    /// By the GPUs' indexes on the server. It is empty if the server did not say.
    pub rooms: Vec<(u32, Room)>,
    /// The slots that asked for this look.
    pub slots: Vec<usize>,
}

/// Looks at the server now, then regularly, and at once for each slot that is sent. It ends when the sender is dropped.
/// The server knows the job's own programs by ids that begin with `job_id`.
pub fn start(server: Address, job_id: String, report: impl Fn(Look) + Send + 'static) -> Sender<usize> {
    let (sender, asking) = mpsc::channel();
    std::thread::spawn(move || {
        let mut kept: Option<Connection> = None;
        let mut slots = Vec::new();
        loop {
            // A connection that broke counts, even if a new one would work: the server may have been restarted.
            let connection = kept.take().map_or_else(|| Connection::open(&server), Ok);
            match connection.and_then(|mut it| Ok((it.ask(&ListGpus {})?, it))) {
                Ok((list, mut connection)) => {
                    let health = if list.draining { Health::Draining } else { Health::Up };
                    let rooms = rooms(&mut connection, &list.gpus, &job_id).unwrap_or_default();
                    kept = Some(connection);
                    report(Look { health, rooms, slots });
                }
                Err(error) => report(Look { health: Health::Down(error.to_string()), rooms: Vec::new(), slots }),
            }
            slots = match asking.recv_timeout(INTERVAL) {
                Ok(first) => [first].into_iter().chain(asking.try_iter()).collect(),
                Err(RecvTimeoutError::Timeout) => Vec::new(),
                Err(RecvTimeoutError::Disconnected) => return,
            };
        }
    });
    sender
}

/// What a task could allocate on each GPU, if the job's other tasks were gone.
fn rooms(connection: &mut Connection, gpus: &[Gpu], job_id: &str) -> Result<Vec<(u32, Room)>, ControlError> {
    let mut sessions = connection.ask(&ListSessions {})?.sessions;
    sessions.retain(|session| session.process.job.starts_with(job_id));
    let mut rooms = Vec::new();
    for gpu in gpus {
        // The list of GPUs leaves out what could be had by swapping others out.
        let free_bytes = match gpu.free_bytes == gpu.memory_bytes {
            true => gpu.free_bytes,
            false => connection.ask(&Usage { gpu: gpu.index, ..Usage::default() })?.free_bytes,
        };
        let own = sessions.iter().flat_map(|session| &session.gpus).filter(|held| held.index == gpu.index);
        let own_bytes: u64 = own.map(|held| held.used_bytes).sum();
        let total_bytes = gpu.memory_bytes;
        rooms.push((gpu.index, Room { total_bytes, free_bytes: total_bytes.min(free_bytes + own_bytes) }));
    }
    Ok(rooms)
}
