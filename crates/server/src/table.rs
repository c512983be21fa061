//! The session table: all that the server's threads share and change, and the one lock around it.
//!
//! Each part of the table owns its state. The methods here keep the parts in step with each other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_link::{PeerKey, SessionId};
use outboard_protocol::control::{Answer, Process, Reason, Refusal, SessionGpu, SessionInfo};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::agreements::Agreements;
use crate::host_budget::{Held, HostBudget};
use crate::ids::{DeviceIndex, GpuIndex, SessionKey};
use crate::ipc_exports::IpcExports;
use crate::ledger::{Counted, Ledger};
use crate::moves::Moves;
use crate::placement::Placement;
use crate::reservations::Reservations;
use crate::session::{Moving, Parking, Session, SessionState};
use crate::swap::Swap;
use crate::turns::Turns;
use crate::workers::WorkerHandle;

/// How long a new session or an allocation waits for the memory of a program that has just ended. The time covers the
/// 9 s in which a client may dial again, its last calls, and the exit of a worker that has pinned very much.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(50);

/// Whether the server takes new sessions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The server takes new sessions.
    Serving,
    /// The server lets its sessions finish, and takes no new ones.
    Draining,
    /// The server is ending its sessions. No other phase follows.
    Stopping,
}

/// The sessions, and all that has been promised to them.
pub struct Table {
    /// The sessions whose worker has not gone yet.
    pub sessions: BTreeMap<SessionKey, Session>,
    /// Each GPU's memory.
    pub ledger: Ledger,
    /// The scheduler.
    pub turns: Turns,
    /// The room for memory that is swapped out.
    pub swap: Swap,
    /// The jobs that were given GPUs, and have no session yet.
    pub placement: Placement,
    /// The GPUs that are set aside for jobs from the queue.
    pub reservations: Reservations,
    /// The plans that the ranks of jobs have agreed on.
    pub agreements: Agreements,
    /// What sessions share with the other sessions of their tenant.
    pub ipc_exports: IpcExports,
    /// The tickets of moves, and how moves are going.
    pub moves: Moves,
    /// Whether the server takes new sessions.
    pub phase: Phase,
    host_budget: HostBudget,
    last_key: SessionKey,
}

impl Table {
    /// Returns a table with no sessions.
    pub fn new(ledger: Ledger, turns: Turns, swap: Swap, host_budget: HostBudget) -> Table {
        let mut table = Table {
            sessions: BTreeMap::new(),
            ledger,
            turns,
            swap,
            placement: Placement::default(),
            reservations: Reservations::default(),
            agreements: Agreements::default(),
            ipc_exports: IpcExports::default(),
            moves: Moves::default(),
            phase: Phase::Serving,
            host_budget,
            last_key: SessionKey(0),
        };
        table.provide_swap();
        table
    }

    /// Refuses unless the server takes new sessions.
    pub fn require_serving(&self) -> Answer<()> {
        if self.phase != Phase::Serving {
            return Err(Refusal::new(Reason::Draining, "it is draining and takes no new programs; try again later"));
        }
        Ok(())
    }

    /// Adds a session on `gpus`, and returns its key.
    pub fn insert(&mut self, session: Session, gpus: &[GpuIndex]) -> SessionKey {
        let key = SessionKey(self.last_key.0 + 1);
        self.last_key = key;
        let tenant = &session.caller.tenant;
        self.placement.arrived(&session.process.job);
        self.ledger.open(key, &tenant.name, tenant.memory, gpus);
        self.ledger.set_reserve(key, tenant.reserve);
        self.turns.open(key, tenant, &session.process.job, gpus);
        self.turns.set_class(key, session.class());
        self.sessions.insert(key, session);
        key
    }

    /// Notes that a session is ending. Only the first reason is kept.
    pub fn mark_ending(&mut self, key: SessionKey, reason: &str) {
        let Some(session) = self.sessions.get_mut(&key) else { return };
        session.end_reason.get_or_insert_with(|| reason.into());
        self.ledger.begin_closing(key);
        self.turns.begin_closing(key);
    }

    /// Starts to end a session. The session's own thread wakes, kills the worker and removes the session.
    pub fn end(&mut self, key: SessionKey, reason: &str) {
        self.mark_ending(key, reason);
        if let Some(worker) = self.worker(key) {
            worker.hang_up();
        }
    }

    /// Starts to end each session for which `should_end` holds.
    pub fn end_where(&mut self, reason: &str, should_end: impl Fn(&Session) -> bool) {
        let picked = self.sessions.iter().filter(|(_, session)| should_end(session));
        let keys: Vec<SessionKey> = picked.map(|(key, _)| *key).collect();
        for key in keys {
            self.end(key, reason);
        }
    }

    /// Removes a session, and frees all that it was promised. The session's worker must be gone.
    pub fn remove(&mut self, key: SessionKey) {
        self.sessions.remove(&key);
        self.ledger.close(key);
        self.turns.close(key);
        self.provide_swap();
    }

    /// Returns the sessions that are not being ended.
    pub fn live_sessions(&self) -> impl Iterator<Item = (SessionKey, &Session)> {
        self.sessions.iter().filter(|(_, session)| !session.is_ending()).map(|(key, session)| (*key, session))
    }

    /// Returns a session's worker, once that has started.
    pub fn worker(&self, key: SessionKey) -> Option<Arc<WorkerHandle>> {
        self.sessions.get(&key)?.worker.clone()
    }

    /// Returns the worker that takes the call connections which begin with `link`.
    pub fn worker_of_link(&self, link: SessionId) -> Option<Arc<WorkerHandle>> {
        let has_link = |session: &&Session| session.link == Some(link) && session.moving != Some(Moving::Departed);
        let sessions = self.live_sessions().map(|(_, session)| session).filter(has_link);
        // During a move within this server, two sessions have the link.
        sessions.min_by_key(|session| session.moving == Some(Moving::Arriving))?.worker.clone()
    }

    /// Returns the worker that is to receive on the peer connection which begins with `id`.
    pub fn worker_of_peer(&self, id: SessionId) -> Option<Arc<WorkerHandle>> {
        let name = PeerKey::session_of(id);
        let is_here = |session: &Session| !matches!(session.moving, Some(Moving::Arriving | Moving::Departed));
        self.live_sessions().find(|(_, session)| session.id == name && is_here(session))?.1.worker.clone()
    }

    /// Returns since when a client of the same tenant and host as `session` has been connected through a tunnel. That
    /// tunnel is the one of `session` too.
    pub fn tunnel_open_since(&self, session: &Session) -> Option<Instant> {
        let is_neighbour =
            |other: &&Session| other.tenant() == session.tenant() && other.process.host == session.process.host;
        let staying = self.sessions.iter().filter(|(key, _)| !self.ledger.is_leaving(**key)).map(|(_, other)| other);
        staying.filter(is_neighbour).filter_map(|other| other.presence.tunnel_open_since()).min()
    }

    /// Describes a session as an operator sees it.
    pub fn describe(&self, key: SessionKey, session: &Session) -> SessionInfo {
        let gpus = self.ledger.holdings(key).iter().map(|holding| SessionGpu {
            index: holding.gpu.number(),
            used_bytes: holding.used_bytes,
            granted_bytes: holding.granted_bytes,
            resident_bytes: holding.used_bytes - holding.swapped_bytes,
            swapped_bytes: holding.swapped_bytes,
        });
        let state = if session.is_ending() {
            SessionState::Ending
        } else if session.worker.is_none() {
            SessionState::Starting
        } else if session.moving.is_some() {
            SessionState::Moving
        } else if let Parking::Parked(_) = session.parking {
            SessionState::Parked
        } else {
            self.turns.state(key)
        };
        SessionInfo {
            id: session.id.clone(),
            tenant: session.tenant().into(),
            process: Process {
                ancestors: Vec::new(),
                reaches: Vec::new(),
                class: Some(session.class()),
                ..session.process.clone()
            },
            state: state.name().into(),
            connected: session.presence.is_connected(),
            link: if session.link.is_some() { "tls" } else { "shared-memory" }.into(),
            age_seconds: session.opened.elapsed().as_secs(),
            keep_seconds: session.keep.as_secs(),
            worker_pid: session.worker.as_ref().map(|worker| worker.pid),
            gpus: gpus.collect(),
            swap_ins: self.turns.swap_ins(key),
        }
    }

    /// Checks that a session of `tenant` could hold `bytes` of host memory in all, if only the `counted` sessions were
    /// there. The error names the limit, for the user.
    pub fn check_host_memory(&self, key: SessionKey, tenant: &str, bytes: u64, counted: Counted) -> Result<(), String> {
        if self.sessions.get(&key).is_some_and(|session| bytes <= session.host_bytes) {
            return Ok(());
        }
        let swap_bytes = self.swap.host_part_bytes(self.ledger.needed_swap_bytes(counted));
        let mut held = Held { tenant_bytes: 0, total_bytes: swap_bytes };
        for (&other, session) in &self.sessions {
            if other == key || (counted == Counted::Staying && self.ledger.is_leaving(other)) {
                continue;
            }
            held.total_bytes += session.host_bytes;
            if session.tenant() == tenant {
                held.tenant_bytes += session.host_bytes;
            }
        }
        self.host_budget.check(tenant, bytes, held)
    }

    /// Counts the host memory that an adopted session of `tenant` says it holds, as far as the tenant's limit allows.
    pub fn restore_host_memory(&mut self, key: SessionKey, tenant: &str, bytes: u64) {
        let own_sessions = self.sessions.values().filter(|session| session.tenant() == tenant);
        let held_bytes = own_sessions.map(|session| session.host_bytes).sum();
        if let Some(session) = self.sessions.get_mut(&key) {
            session.host_bytes = bytes.min(self.host_budget.tenant_bytes().saturating_sub(held_bytes));
        }
    }

    /// Tells the ledger how much swap there is, and sets aside the disk space that the ledger's promises need. Returns
    /// whether the disk had that space.
    pub fn provide_swap(&mut self) -> bool {
        let pinned_bytes = self.sessions.values().map(|session| session.host_bytes).sum();
        let unpinned_bytes = self.host_budget.unreserved_bytes().saturating_sub(pinned_bytes);
        let provided = self.swap.provide(unpinned_bytes, &mut self.ledger);
        for (key, bytes) in self.swap.host_limits() {
            self.turns.limit_host_memory(key, bytes);
        }
        if let Err(error) = &provided {
            log::debug!("cannot set space aside to spill to: {error}");
        }
        provided.is_ok()
    }

    /// Tells the scheduler what the ledger has promised to a session.
    pub fn pass_on_promises(&mut self, key: SessionKey) {
        for (device, holding) in self.ledger.holdings(key).iter().enumerate() {
            self.turns.promise(key, DeviceIndex(device), holding);
        }
    }
}

/// The table while a thread holds its lock.
pub type TableGuard<'a> = MutexGuard<'a, Table>;

/// The table behind its lock, with the means to wait for a change.
pub struct SharedTable {
    table: Mutex<Table>,
    /// Notified when a session is gone, when a client becomes doubtful or comes back, when parking or a move has an
    /// outcome, and when the server is to stop.
    changed: Condvar,
}

impl SharedTable {
    /// Puts `table` behind a lock.
    pub fn new(table: Table) -> SharedTable {
        SharedTable { table: Mutex::new(table), changed: Condvar::new() }
    }

    /// Locks the table. The caller must not wait on a socket while it holds the lock.
    pub fn lock(&self) -> TableGuard<'_> {
        self.table.lock()
    }

    /// Wakes all threads that wait for a change.
    pub fn notify(&self) {
        self.changed.notify_all();
    }

    /// Tells the server to stop.
    pub fn begin_stopping(&self) {
        self.lock().phase = Phase::Stopping;
        self.notify();
    }

    /// Waits until `is_done` holds or `timeout` has passed, and returns the locked table either way.
    pub fn wait_until(&self, timeout: Duration, is_done: impl Fn(&Table) -> bool) -> TableGuard<'_> {
        let mut table = self.lock();
        self.changed.wait_while_for(&mut table, |table| !is_done(table), timeout);
        table
    }

    /// Has the session `key` wait for the memory of leaving sessions, until `is_decided` holds or [`RELEASE_TIMEOUT`]
    /// has passed. A session that is itself leaving does not wait, as it might be waiting for its own memory.
    pub fn wait_for_release(&self, key: SessionKey, is_decided: impl Fn(&Table) -> bool) -> TableGuard<'_> {
        self.wait_until(RELEASE_TIMEOUT, |table| table.ledger.is_leaving(key) || is_decided(table))
    }

    /// Has the session `key` wait for as long as something does not fit, but would fit without the leaving sessions.
    pub fn wait_for_room(&self, key: SessionKey, fits: impl Fn(&Table, Counted) -> bool) -> TableGuard<'_> {
        self.wait_for_release(key, |table| fits(table, Counted::All) || !fits(table, Counted::Staying))
    }

    /// Has the session `key` wait until each session in `leaving` has gone, or has turned out to stay.
    pub fn wait_for_departure(&self, key: SessionKey, leaving: &[SessionKey]) {
        drop(self.wait_for_release(key, |table| !leaving.iter().any(|&other| table.ledger.is_leaving(other))));
    }
}
