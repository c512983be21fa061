//! What a running job knows of each of its servers, from the checks of that server's watcher.

use std::time::Instant;

use outboard_link::Address;

use crate::groups::GpuGroup;
use crate::queue::Room;
use crate::watch::{Health, Status, Watcher};

/// One server of a running job.
pub struct Server {
    /// The server's address.
    pub address: Address,
    /// The thread that checks the server.
    pub watcher: Watcher,
    /// When the server last took programs.
    pub last_up: Instant,
    /// When the server was last up or draining.
    pub last_answered: Instant,
    /// What the last check found.
    status: Status,
}

impl Server {
    /// Returns a server that counts as up until its first check.
    pub fn new(address: Address, watcher: Watcher) -> Server {
        let now = Instant::now();
        let status = Status::of_health(Health::Up);
        Server { address, watcher, last_up: now, last_answered: now, status }
    }

    /// Records the result of a check. Returns a note for the user if the server's health has changed.
    pub fn set_status(&mut self, status: Status) -> Option<String> {
        let address = &self.address;
        let note = match (&self.status.health, &status.health) {
            (Health::Up | Health::Draining, Health::Down(why)) => Some(format!("lost a server: {why}")),
            (Health::Up | Health::Down(_), Health::Draining) => Some(format!("{address} is draining")),
            (Health::Draining | Health::Down(_), Health::Up) => Some(format!("{address} is back")),
            _ if status.taken.iter().any(|gpu| !self.status.taken.contains(gpu)) => Some(format!(
                "starting no tasks on GPUs {:?} of {address} for now, for the queue or for your limit on GPUs",
                status.taken
            )),
            _ => None,
        };
        self.status = status;
        if self.status.health == Health::Up {
            self.last_up = Instant::now();
        }
        if !self.is_down() {
            self.last_answered = Instant::now();
        }
        note
    }

    /// Returns whether the server did not answer its last check.
    pub fn is_down(&self) -> bool {
        matches!(self.status.health, Health::Down(_))
    }
}

/// Returns those of `servers` that have a GPU of `group`.
pub fn servers_of<'a>(group: &'a GpuGroup, servers: &'a [Server]) -> impl Iterator<Item = &'a Server> {
    servers.iter().filter(|server| group.uses(&server.address))
}

/// Returns the health of a group, which is up only if all its servers are.
pub fn health_of(group: &GpuGroup, servers: &[Server]) -> Health {
    let mut healths = servers_of(group, servers).map(|server| &server.status.health);
    healths.find(|health| **health != Health::Up).cloned().unwrap_or(Health::Up)
}

/// Returns whether a task on `group` would wait for its GPUs, or keep a job in the queue waiting.
pub fn is_taken(group: &GpuGroup, servers: &[Server]) -> bool {
    group.gpus().iter().any(|chosen| {
        servers.iter().any(|server| server.address == chosen.address && server.status.taken.contains(&chosen.gpu.index))
    })
}

/// Returns the room on the fullest GPU of a group, of those whose room is known.
pub fn room_of(group: &GpuGroup, servers: &[Server]) -> Option<Room> {
    let rooms = group.gpus().iter().filter_map(|chosen| {
        let server = servers.iter().find(|server| server.address == chosen.address)?;
        let (_, room) = server.status.rooms.iter().find(|(index, _)| *index == chosen.gpu.index)?;
        Some(*room)
    });
    rooms.min_by_key(|room| room.free_bytes)
}
