//! Watching one server during a job, on a thread of its own, so that a silent server delays nothing else.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use outboard_link::Address;
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::{Gpu, ListGpus, ListSessions, SessionInfo};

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
    /// By the GPUs' indexes on the server. It is empty if the server is down.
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
            match connection.and_then(|mut it| Ok((ask(&mut it, &job_id)?, it))) {
                Ok(((health, rooms), connection)) => {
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

fn ask(connection: &mut Connection, job_id: &str) -> Result<(Health, Vec<(u32, Room)>), ControlError> {
    // In this order, a failed task whose session ends in between is not taken for another program.
    let mut own_sessions = connection.ask(&ListSessions {})?.sessions;
    own_sessions.retain(|session| session.process.job.starts_with(job_id));
    let list = connection.ask(&ListGpus {})?;
    let health = if list.draining { Health::Draining } else { Health::Up };
    Ok((health, list.gpus.iter().map(|gpu| (gpu.index, room(gpu, &own_sessions))).collect()))
}

/// What a task could allocate on `gpu`, if the job's own sessions were gone.
fn room(gpu: &Gpu, own_sessions: &[SessionInfo]) -> Room {
    let holdings = own_sessions.iter().flat_map(|session| &session.gpus).filter(|held| held.index == gpu.index);
    let own_bytes: u64 = holdings.map(|held| held.granted_bytes).sum();
    // A server that does not know `room_bytes` leaves it 0, and must not look full for that.
    let left_bytes = gpu.room_bytes.max(gpu.free_bytes);
    Room { total_bytes: gpu.memory_bytes, free_bytes: gpu.memory_bytes.min(left_bytes + own_bytes) }
}
