//! The server: it checks tokens, starts a worker for each session, and shares out the GPUs' memory.
//!
//! It never loads CUDA and never sees a call. Each connection and each session has a blocking thread, and all of them
//! decide under the one lock of [`Shared::table`], which is never held while a socket is waited on. Only the tokens' file
//! and the allocation of spill files touch a disk under it.
#![forbid(unsafe_code)]

mod audit;
pub mod caches;
mod child_log;
mod confinement;
mod control;
mod door;
mod history;
mod host_budget;
mod ledger;
mod machine;
mod monitor;
mod parcels;
mod placement;
mod requests;
mod reserve;
mod sessions;
mod spill;
mod startup;
pub mod state_dir;
pub mod tokens;
mod turns;
mod web;
mod workers;

use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use outboard_base::units::Size;
use outboard_link::Endpoint;
use outboard_protocol::control::Card;

pub use confinement::{Audience, WORKER_USER};
pub use startup::StartError;
pub use turns::Sharing;
pub use workers::Launcher;

/// The port that a server takes if it is given none.
pub const DEFAULT_PORT: u16 = 7462;

pub struct Config {
    pub state_dir: state_dir::StateDir,
    /// Where to take TCP connections: the first of these that can be bound. If empty, only the Unix socket is offered.
    pub listen: Vec<SocketAddr>,
    /// The host that clients should dial, given the address that was bound.
    pub advertise: Box<dyn FnOnce(SocketAddr) -> Endpoint>,
    /// How much of each real GPU the pool may use. By default, what is free at the start.
    pub gpu_memory: Option<Size>,
    pub worker: outboard_protocol::supervisor::Setup,
    pub launcher: Launcher,
    /// Makes the command of the process that reads NVML.
    pub meter: Launcher,
    /// What stands in for NVML when simulated GPUs are audited.
    pub simulated_holders: audit::SimulatedHolders,
    pub limits: Limits,
    pub sharing: Sharing,
}

#[derive(Clone, Debug)]
pub struct Limits {
    pub sessions: usize,
    pub sessions_per_tenant: usize,
    /// The longest that a client may ask a session to outlive its connection.
    pub keep: Duration,
    /// The most that is kept on disk of each tenant's uploads and code.
    pub cache_bytes: u64,
    /// The most for all tenants' caches together. They never take more than half of their disk's room either.
    pub total_cache_bytes: Option<u64>,
    /// The most of this machine's memory that one tenant's sessions may pin or mirror.
    pub host_memory: Size,
    /// The most that all sessions together may pin, mirror and swap to. By default, nearly all of it.
    pub total_host_memory: Option<Size>,
    /// The most objects of the driver that one session may have.
    pub handles: usize,
}

/// A running server. Its threads last as long as the process.
#[derive(Clone)]
pub struct Server {
    shared: Arc<Shared>,
}

struct Shared {
    state_dir: state_dir::StateDir,
    _state_lock: std::fs::File,
    record: state_dir::Record,
    cuda_version: i32,
    cards: Vec<Card>,
    limits: Limits,
    caches: Arc<caches::Caches>,
    /// Whether workers expect their tenant's folder for compiled code.
    jit_caches: bool,
    audience: Audience,
    tokens: tokens::Watched,
    history: history::History,
    nursery: workers::Nursery,
    monitor: monitor::Monitor,
    table: Mutex<sessions::Table>,
    /// Rung when a session is gone, when the word on its client changes, and when the server is told to stop.
    changed: Condvar,
}

/// A thread that panics ends its own connection or session, and must not take the others with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

impl Shared {
    /// Waits until `done` holds or `patience` has passed.
    fn wait_until(
        &self,
        patience: Duration,
        mut done: impl FnMut(&sessions::Table) -> bool,
    ) -> MutexGuard<'_, sessions::Table> {
        let waited = self.changed.wait_timeout_while(lock(&self.table), patience, |table| !done(table));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn stop(&self) {
        lock(&self.table).stopping = true;
        self.changed.notify_all();
    }
}

impl Server {
    /// Finds the GPUs, opens the sockets, and returns once clients can connect.
    pub fn start(config: Config) -> Result<Server, StartError> {
        startup::start(config).map(|shared| Server { shared })
    }

    pub fn record(&self) -> &state_dir::Record {
        &self.shared.record
    }

    /// Who may run programs here.
    pub fn audience(&self) -> Audience {
        self.shared.audience
    }

    /// Each GPU, with the most memory that one program can have of it.
    pub fn gpus(&self) -> Vec<(Card, u64)> {
        let table = lock(&self.shared.table);
        let cards = self.shared.cards.iter().enumerate();
        cards.map(|(gpu, card)| (card.clone(), table.ledger.visible_bytes(gpu, None))).collect()
    }

    /// Makes [`Server::run`] return.
    pub fn stop(&self) {
        self.shared.stop();
    }

    /// Serves until told to stop, and then ends every session and worker.
    pub fn run(&self) {
        /// How soon a session ends once its token or its client is known to be gone.
        const CHECK_EVERY: Duration = Duration::from_secs(1);
        let shared = &self.shared;
        while !shared.wait_until(CHECK_EVERY, |table| table.stopping).stopping {
            sessions::end_those_without_a_token(shared);
            sessions::review_clients(shared);
        }
        let _ = std::fs::remove_file(shared.state_dir.socket());
        lock(&shared.table).end_where("the server is stopping", |_| true);
        shared.nursery.close();
        drop(shared.wait_until(Duration::from_secs(10), |table| table.sessions.is_empty()));
        shared.state_dir.reserve().lend(|| shared.history.save());
    }
}
