//! A session's life: it is opened, its worker's questions are answered, and when the worker is gone, however that
//! came about, all that it held is given back.

mod attendant;
mod presence;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use outboard_base::units::hex;
use outboard_link::{ConnectionEvent, DEFAULT_GRACE, SessionId};
use outboard_protocol::control::{Open, Opened, Process, Reason, Refusal, Secret};
use outboard_protocol::supervisor::{Channel, GrantedDevice, Inventory, Order};

use self::presence::{Presence, Verdict};
use crate::caches::TenantCaches;
use crate::host_budget::HostBudget;
use crate::ledger::Ledger;
use crate::parcels::Parcels;
use crate::placement::Placement;
use crate::tokens::Caller;
use crate::turns::Turns;
use crate::{Shared, lock, workers};

/// How long a new session or an allocation waits for the memory of a program that has just ended. It covers
/// the 9 s in which a client may dial again, its last calls, and the exit of a worker that has pinned very much.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(50);
/// How long a worker may go on after its client has gone. One call that never returns would keep its memory for ever.
const LAST_CALLS: Duration = Duration::from_secs(10);
const MAX_TEXT_CHARS: usize = 512;

/// Counts up, so it orders sessions by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionKey(pub u64);

/// All that the server's threads share and change.
pub struct Table {
    pub sessions: BTreeMap<SessionKey, Session>,
    pub ledger: Ledger,
    pub turns: Turns,
    pub host_budget: HostBudget,
    pub placement: Placement,
    parcels: Parcels,
    pub draining: bool,
    pub stopping: bool,
    opened: u64,
}

pub struct Session {
    /// What users call it. Random, so that it is unique across a pool.
    pub id: String,
    pub caller: Caller,
    pub process: Process,
    pub opened: Instant,
    pub keep: Duration,
    /// What its call connections open with. Absent on one host.
    pub link: Option<SessionId>,
    /// Absent while the worker starts.
    pub worker: Option<Arc<WorkerHandle>>,
    /// Why it is being ended.
    pub ending: Option<String>,
    /// What it has pinned or mirrored of this machine's memory.
    pub host_bytes: u64,
    presence: Presence,
}

pub struct WorkerHandle {
    pub pid: u32,
    orders: Mutex<Channel>,
    notices: Channel,
}

impl WorkerHandle {
    pub fn order(&self, order: &Order, files: &[OwnedFd]) -> io::Result<()> {
        lock(&self.orders).send(order, files)
    }
}

impl Table {
    pub fn new(ledger: Ledger, turns: Turns, host_budget: HostBudget) -> Table {
        let (sessions, placement, parcels) = Default::default();
        Table { sessions, ledger, turns, host_budget, placement, parcels, draining: false, stopping: false, opened: 0 }
    }

    /// Starts to end the sessions that `pick` names, and returns them. Each one's own thread does the rest.
    pub fn end_where(&mut self, why: &str, pick: impl Fn(&Session) -> bool) -> Vec<SessionKey> {
        let picked = self.sessions.iter_mut().filter(|(_, session)| pick(session));
        let ended = picked.map(|(&key, session)| {
            session.ending.get_or_insert_with(|| why.into());
            session.worker.iter().for_each(|worker| worker.notices.shut_down());
            self.ledger.begin_closing(key);
            self.turns.begin_closing(key);
            key
        });
        ended.collect()
    }

    pub fn worker_of_link(&self, link: SessionId) -> Option<Arc<WorkerHandle>> {
        self.sessions.values().find(|session| session.link == Some(link) && session.ending.is_none())?.worker.clone()
    }

    pub fn check_open(&self) -> Result<(), Refusal> {
        match self.draining || self.stopping {
            true => Err(Refusal::new(Reason::Draining, "it is draining and takes no new programs; try again later")),
            false => Ok(()),
        }
    }

    /// Since when another program of the same tenant and host has been connected through a tunnel, which is then the
    /// tunnel of `session` too.
    fn tunnel_open_since(&self, session: &Session) -> Option<Instant> {
        let is_neighbour = |other: &&Session| {
            other.caller.tenant.name == session.caller.tenant.name && other.process.host == session.process.host
        };
        let live = self.sessions.iter().filter(|(key, _)| !self.ledger.is_leaving(**key)).map(|(_, other)| other);
        live.filter(is_neighbour).filter_map(|other| other.presence.tunnel_open_since()).min()
    }

    fn check_limits(&self, limits: &crate::Limits, tenant: &str) -> Result<(), Refusal> {
        let live = || self.sessions.values().filter(|session| session.ending.is_none());
        let (whose, limit, flag) = if live().count() >= limits.sessions {
            ("the server", limits.sessions, "--max-sessions")
        } else if live().filter(|session| session.caller.tenant.name == tenant).count() >= limits.sessions_per_tenant {
            (tenant, limits.sessions_per_tenant, "--max-tenant-sessions")
        } else {
            return Ok(());
        };
        let message = format!("{whose} is at the limit of {limit} sessions (serve {flag}); wait for one to end");
        Err(Refusal::new(Reason::Limit, message))
    }
}

/// A session's row in the table. Dropping it gives everything back, so the worker must be gone first.
struct Row {
    shared: Arc<Shared>,
    key: SessionKey,
    id: String,
    tenant: String,
}

impl Drop for Row {
    fn drop(&mut self) {
        let parcels = lock(&self.shared.table).parcels.withdraw_all(&self.tenant, self.key);
        drop(parcels);
        let mut table = lock(&self.shared.table);
        table.sessions.remove(&self.key);
        table.ledger.close(self.key);
        table.turns.close(self.key);
        table.provide_swap();
        self.shared.changed.notify_all();
    }
}

pub fn clip(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}

/// All of a command line that may be logged. Its arguments may hold secrets, and a log outlasts its sessions.
fn program_name(command: &str) -> &str {
    let path = command.split(' ').next().unwrap_or_default();
    path.rsplit('/').next().unwrap_or_default()
}

/// Checks that `gpus` are distinct GPUs of this server.
pub fn check_gpus(shared: &Shared, gpus: &[u32]) -> Result<Vec<usize>, Refusal> {
    let count = shared.cards.len();
    if let Some(gpu) = gpus.iter().find(|&&gpu| gpu as usize >= count) {
        return Err(Refusal::new(Reason::NotFound, format!("it has {count} GPUs, so no GPU {gpu}; choose again")));
    }
    if gpus.is_empty() || (1..gpus.len()).any(|index| gpus[..index].contains(&gpus[index])) {
        return Err(Refusal::new(Reason::Malformed, "name at least one GPU, and none twice"));
    }
    Ok(gpus.iter().map(|&gpu| gpu as usize).collect())
}

fn fault(cause: impl ToString) -> Refusal {
    let cause = cause.to_string();
    log::error!("cannot open a session: {cause}");
    Refusal::new(Reason::Other, format!("{cause}; tell the server's operator"))
}

/// Opens a session. For a client on this host, it also returns the socket on which the link is made.
pub fn open(
    shared: &Arc<Shared>,
    caller: &Caller,
    request: Open,
    same_host: bool,
) -> Result<(Opened, Option<OwnedFd>), Refusal> {
    shared.audience.admit(caller)?;
    let gpus = check_gpus(shared, &request.gpus)?;
    let tenant = &caller.tenant;
    let Process { command, host, job, .. } = &request.process;
    let process = Process { command: clip(command), host: clip(host), job: clip(job), ..request.process };
    let keep = request.keep_seconds.map_or(DEFAULT_GRACE, |seconds| Duration::from_secs(seconds.max(1)));
    let keep = keep.min(shared.limits.keep);
    let credentials = (!same_host).then(outboard_link::session_credentials).transpose().map_err(fault)?;
    let (ticket, credentials) = credentials.unzip();
    let id = hex(&outboard_base::random::<4>().map_err(fault)?);
    let program = program_name(&process.command);
    let summary = format!("{} on {} (pid {}), GPUs {gpus:?}: {program}", tenant.name, process.host, process.pid);

    let mut table = lock(&shared.table);
    table.check_open()?;
    table.check_limits(&shared.limits, &tenant.name)?;
    table.opened += 1;
    let key = SessionKey(table.opened);
    table.placement.arrived(&process.job);
    table.ledger.open(key, &tenant.name, tenant.memory, &gpus);
    table.turns.open(key, tenant, &process.job, &gpus);
    let device = |&gpu| GrantedDevice {
        ordinal: gpu as i32,
        memory_bytes: table.ledger.visible_bytes(gpu, tenant.memory),
        context_bytes: table.ledger.budgets()[gpu].context_bytes,
    };
    let devices = gpus.iter().map(device).collect();
    let (caller, link, opened) = (caller.clone(), ticket.as_ref().map(|ticket| ticket.session), Instant::now());
    let presence = if same_host { Presence::Local } else { Presence::Awaited { opener: std::thread::current().id() } };
    let session = Session {
        id: id.clone(),
        caller,
        process,
        opened,
        keep,
        link,
        worker: None,
        ending: None,
        host_bytes: 0,
        presence,
    };
    table.sessions.insert(key, session);
    drop(table);
    let row = Row { shared: shared.clone(), key, id: id.clone(), tenant: tenant.name.clone() };

    let (workers::Worker { process, orders, notices, .. }, inventory) =
        take_worker(shared, key, &gpus).map_err(fault)?;
    if !inventory.cards.iter().map(|card| card.uuid).eq(shared.cards.iter().map(|card| card.uuid)) {
        return Err(fault("the machine's GPUs have changed, so the server needs a restart"));
    }
    let sockets = same_host.then(UnixStream::pair).transpose().map_err(fault)?;
    let (ours, theirs) = sockets.map(|(ours, theirs)| (OwnedFd::from(ours), OwnedFd::from(theirs))).unzip();
    let caches = shared.caches.of_tenant(&tenant.name);
    let cache_bytes = shared.caches.tenant_bytes();
    let file = ours.or_else(|| caches.as_ref()?.open_pieces());
    let jit_folder = caches.as_ref().filter(|_| shared.jit_caches).and_then(TenantCaches::open_jit);
    let (max_handles, jit_cache) = (shared.limits.handles, jit_folder.is_some());
    let start = Order::Start { devices, credentials, grace: keep, cache_bytes, max_handles, has_jit_cache: jit_cache };
    orders.send(&start, &Vec::from_iter(file.into_iter().chain(jit_folder))).map_err(fault)?;
    let worker = Arc::new(WorkerHandle { pid: process.id(), orders: Mutex::new(orders), notices });
    match lock(&shared.table).sessions.get_mut(&key) {
        Some(Session { ending: Some(why), .. }) => return Err(Refusal::new(Reason::Other, why.clone())),
        session => session.into_iter().for_each(|session| session.worker = Some(worker.clone())),
    }
    log::info!("session {id} opened by {summary}");
    let attendant = attendant::Attendant { process, worker, row, _caches: caches.map(|caches| caches.lease) };
    crate::spawn("session", move || attendant.run()).map_err(fault)?;

    let ticket = Secret(serde_json::to_value(ticket).unwrap_or_default());
    let cards = gpus.iter().map(|&gpu| shared.cards[gpu].clone()).collect();
    Ok((Opened { session: id, credentials: ticket, keep_seconds: keep.as_secs(), cards }, theirs))
}

/// A worker for the session `key`, once the programs that have just ended have left room on its GPUs. On a local GPU a
/// program's memory is free when it has exited, and the next one in a script counts on that.
fn take_worker(shared: &Shared, key: SessionKey, gpus: &[usize]) -> Result<(workers::Worker, Inventory), String> {
    await_departure(shared, key, |table| gpus.iter().flat_map(|&gpu| table.ledger.in_the_way(gpu)).collect());
    shared.nursery.take().or_else(|error| {
        // The driver starts on all of the machine's GPUs, and may have lacked memory on another.
        let leaving =
            |table: &Table| table.sessions.keys().copied().filter(|&it| table.ledger.is_leaving(it)).collect();
        if await_departure(shared, key, leaving) { shared.nursery.take() } else { Err(error) }
    })
}

/// Waits, up to [`RELEASE_TIMEOUT`], until `settled` holds. A session that is itself leaving does not, as it might be
/// waiting for its own memory.
pub fn await_release(shared: &Shared, key: SessionKey, settled: impl Fn(&Table) -> bool) -> MutexGuard<'_, Table> {
    shared.wait_until(RELEASE_TIMEOUT, |table| table.ledger.is_leaving(key) || settled(table))
}

/// Waits until the sessions that `pick` names now have gone or turned out to stay. Returns whether it named any.
pub fn await_departure(shared: &Shared, key: SessionKey, pick: impl FnOnce(&Table) -> Vec<SessionKey>) -> bool {
    let awaited = pick(&lock(&shared.table));
    drop(await_release(shared, key, |table| !awaited.iter().any(|&other| table.ledger.is_leaving(other))));
    !awaited.is_empty()
}

/// Notes that the control connection which this thread served has closed. Each connection has a thread of its own.
pub fn note_closed_control_connection(shared: &Shared) {
    let this_thread = std::thread::current().id();
    for session in lock(&shared.table).sessions.values_mut() {
        if matches!(session.presence, Presence::Awaited { opener } if opener == this_thread) {
            session.presence = Presence::Abandoned { since: Instant::now() };
        }
    }
}

fn note_contact(shared: &Shared, key: SessionKey, contact: ConnectionEvent) {
    if let Some(session) = lock(&shared.table).sessions.get_mut(&key) {
        session.presence = Presence::Reported { contact, since: Instant::now() };
    }
    review_clients(shared);
}

/// Ends the sessions whose client has died, and tells the ledger whose client probably has.
pub fn review_clients(shared: &Shared) {
    let mut table = lock(&shared.table);
    let now = Instant::now();
    let verdict = |session: &Session| session.presence.verdict(now, || table.tunnel_open_since(session));
    let verdicts = Vec::from_iter(table.sessions.iter().map(|(&key, session)| (key, verdict(session))));
    for (key, verdict) in verdicts {
        if let Verdict::Gone(why) = verdict {
            let id = table.sessions[&key].id.clone();
            table.end_where(why, |session| session.id == id);
        } else if table.ledger.set_doubtful(key, verdict == Verdict::Doubtful) {
            shared.changed.notify_all();
        }
    }
}

pub fn end_those_without_a_token(shared: &Shared) {
    let mut table = lock(&shared.table);
    if !table.sessions.is_empty() {
        // Read under the lock, or a session could open with a token that is newer than the snapshot.
        let tokens = shared.tokens.current();
        table.end_where("its token was revoked or has expired", |session| tokens.confirm(&session.caller).is_err());
    }
}
