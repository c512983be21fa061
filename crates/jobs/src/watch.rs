//! Watching one server during a job. Each server has a thread of its own, so a silent one delays nothing else.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use outboard_link::Address;
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::{Gpu, ListGpus, ListSessions, SessionInfo};

use crate::ids::SlotIndex;
use crate::queue::Room;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Whether a server takes programs.
#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    /// It takes programs.
    Up,
    /// It lets its programs finish, and takes no new ones.
    Draining,
    /// It did not answer, for this reason.
    Down(String),
}

/// What one check of a server found.
pub struct Status {
    /// Whether the server takes programs.
    pub health: Health,
    /// The room on each GPU, by the GPU's number on the server. It is empty if the server is down.
    pub rooms: Vec<(u32, Room)>,
    /// The GPUs on which no task should start: a job in the queue has them or waits for them, or they are past the
    /// tenant's limit.
    pub taken: Vec<u32>,
}

impl Status {
    /// Returns a status that says nothing of the server's GPUs.
    pub fn of_health(health: Health) -> Status {
        Status { health, rooms: Vec::new(), taken: Vec::new() }
    }
}

/// The handle of the thread that watches a server. The thread ends when this is dropped.
pub struct Watcher {
    requests: Sender<SlotIndex>,
}

impl Watcher {
    /// Starts checking `server`: now, then regularly, and whenever a slot asks.
    ///
    /// `on_status` gets each result, with the slots that asked for that check. The server knows the job's own
    /// programs by ids that begin with `job_id`.
    pub fn start(
        server: Address,
        job_id: String,
        on_status: impl Fn(Status, Vec<SlotIndex>) + Send + 'static,
    ) -> Watcher {
        let (requests, received) = mpsc::channel();
        std::thread::spawn(move || {
            let mut checker = Checker { server, job_id, connection: None };
            on_status(checker.check(), Vec::new());
            while let Some(slots) = wait_for_next_check(&received) {
                on_status(checker.check(), slots);
            }
        });
        Watcher { requests }
    }

    /// Asks for a check that begins after now. Returns `false` if none will come, as the thread has gone.
    pub fn request_check(&self, slot: SlotIndex) -> bool {
        self.requests.send(slot).is_ok()
    }
}

/// Waits until a check is due, and returns the slots that asked for it. Returns `None` if the watcher was dropped.
fn wait_for_next_check(requests: &Receiver<SlotIndex>) -> Option<Vec<SlotIndex>> {
    match requests.recv_timeout(CHECK_INTERVAL) {
        Ok(first) => Some([first].into_iter().chain(requests.try_iter()).collect()),
        Err(RecvTimeoutError::Timeout) => Some(Vec::new()),
        Err(RecvTimeoutError::Disconnected) => None,
    }
}

struct Checker {
    server: Address,
    job_id: String,
    /// The connection of the last check, if that succeeded.
    connection: Option<Connection>,
}

impl Checker {
    /// A broken connection counts as down even if a new one would work, since the server may have been restarted.
    fn check(&mut self) -> Status {
        self.ask().unwrap_or_else(|error| Status::of_health(Health::Down(error.to_string())))
    }

    fn ask(&mut self) -> Result<Status, ControlError> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => Connection::open(&self.server)?,
        };
        // Sessions are listed before GPUs, so that a failed task whose session ends in between is not taken for
        // another program that holds memory.
        let mut own_sessions = connection.ask(&ListSessions {})?.sessions;
        own_sessions.retain(|session| session.process.job.starts_with(&self.job_id));
        let list = connection.ask(&ListGpus {})?;
        self.connection = Some(connection);

        let health = if list.draining { Health::Draining } else { Health::Up };
        let rooms = list.gpus.iter().map(|gpu| (gpu.index, room_on(gpu, &own_sessions))).collect();
        let taken = list.gpus.iter().filter(|gpu| gpu.occupied || gpu.awaited).map(|gpu| gpu.index).collect();
        Ok(Status { health, rooms, taken })
    }
}

/// Returns what a task could allocate on `gpu` if the job's own sessions were gone.
fn room_on(gpu: &Gpu, own_sessions: &[SessionInfo]) -> Room {
    let holdings = own_sessions.iter().flat_map(|session| &session.gpus).filter(|holding| holding.index == gpu.index);
    let own_bytes: u64 = holdings.map(|holding| holding.granted_bytes).sum();
    let left_bytes = gpu.room_bytes.max(gpu.free_bytes);
    Room { total_bytes: gpu.memory_bytes, free_bytes: gpu.memory_bytes.min(left_bytes + own_bytes) }
}
