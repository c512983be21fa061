//! Opening a session: it is entered in the table, given a worker, and left to a thread of its own.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_base::units::{hex, wall_clock};
use outboard_link::{DEFAULT_GRACE, SessionId, WorkerCredentials};
use outboard_protocol::control::moves::{MoveId, NewPlace, Traveller};
use outboard_protocol::control::{Answer, Open, Opened, Process, Reason, Refusal, Secret, Version};
use outboard_protocol::supervisor::{self, GrantedDevice, Order};

use super::group::require_ancestors_settled;
use super::registration::RegisteredSession;
use super::thread::{SessionThread, WorkerProcess};
use crate::caches::Lease;
use crate::config::Limits;
use crate::ids::{ConnectionId, GpuIndex, SessionKey};
use crate::mps_programs::MpsPrograms;
use crate::occupancy;
use crate::presence::Presence;
use crate::session::{Moving, Parking, Session, clip};
use crate::session_files::{SessionFiles, SessionRecord};
use crate::shared::Shared;
use crate::table::Table;
use crate::threads;
use crate::tokens::{Caller, Tenant};
use crate::workers::{Particulars, ProcessIdentity, Worker, WorkerHandle};

/// A session's id is so many random bytes, in hexadecimal.
pub(super) const ID_BYTES: usize = 4;
/// The most ancestors that are kept of a process.
const MAX_ANCESTORS: usize = 64;
/// The most servers that are kept of those that a process reaches, and the longest name of one.
const MAX_REACHED: usize = 32;
const MAX_REACHED_BYTES: usize = 80;

/// How a session's calls will reach its worker.
#[derive(Clone, Copy)]
pub enum Transport<'a> {
    /// The client is on this host.
    SharedMemory,
    /// The client will dial the server's port again. `opener` is its control connection.
    Tls { opener: ConnectionId },
    /// The session comes from another worker, and brings its link along.
    Moved(&'a Arrival<'a>),
}

/// A session that is about to come from another worker.
pub struct Arrival<'a> {
    /// The session, as its source describes it.
    pub traveller: &'a Traveller,
    /// The id that all sessions of its group have.
    pub id: MoveId,
    /// What its client is to be told.
    pub new_place: NewPlace,
}

/// What a worker is told of its session.
struct Start<'a> {
    tenant: &'a Tenant,
    gpus: &'a [GpuIndex],
    keep: Duration,
    /// The worker's end of the session's TLS, unless the client is on this host.
    credentials: Option<WorkerCredentials>,
    /// The socket on which the worker listens for the next server, unless the session is to end with this one.
    listener: Option<UnixListener>,
    /// What the client is to be told, if the session comes from another worker.
    new_place: Option<NewPlace>,
    /// Whether the client is on another host.
    is_remote: bool,
}

/// Opens a session. Also returns the socket for a client on this host, or for the worker that the session comes from.
pub fn open(
    shared: &Arc<Shared>,
    caller: &Caller,
    request: Open,
    transport: Transport,
) -> Answer<(Opened, Option<OwnedFd>)> {
    let _no_restart = shared.opening.read();
    shared.audience.admit(caller)?;
    let gpus = shared.check_gpus(&request.gpus)?;
    let tenant = &caller.tenant;
    if let Some(Err(too_high)) = request.process.class.map(|class| class.require_at_most(caller.highest_class())) {
        return Err(Refusal::new(Reason::Forbidden, too_high.to_string()));
    }
    if tenant.mps {
        MpsPrograms::find().map_err(|cause| Refusal::new(Reason::Other, cause.to_string()))?;
    }
    let Process { command, host, job, ancestors, reaches, .. } = &request.process;
    let ancestors = ancestors.iter().copied().take(MAX_ANCESTORS).collect();
    let reaches = reaches.iter().filter(|name| name.len() <= MAX_REACHED_BYTES).take(MAX_REACHED).cloned().collect();
    let process =
        Process { command: clip(command), host: clip(host), job: clip(job), ancestors, reaches, ..request.process };
    let asked_keep = request.keep_seconds.map_or(DEFAULT_GRACE, |seconds| Duration::from_secs(seconds.max(1)));
    let keep = asked_keep.min(shared.limits.keep);
    let (presence, credentials) = match transport {
        Transport::SharedMemory => (Presence::Local, None),
        Transport::Tls { opener } => {
            (Presence::Awaited { opener }, Some(outboard_link::session_credentials().map_err(fault)?))
        }
        Transport::Moved(Arrival { traveller: Traveller { link: None, .. }, .. }) => (Presence::Local, None),
        Transport::Moved(_) => (Presence::Elsewhere { since: Instant::now() }, None),
    };
    let (client_credentials, worker_credentials) = credentials.unzip();
    let arrival = if let Transport::Moved(arrival) = transport { Some(arrival) } else { None };
    let traveller = arrival.map(|it| it.traveller);
    let new_id = hex(&outboard_base::random::<ID_BYTES>().map_err(fault)?);
    let id = traveller.map_or(new_id.clone(), |it| it.session.id.clone());
    let age = Duration::from_secs(traveller.map_or(0, |it| it.session.age_seconds));
    let own_link = client_credentials.as_ref().map(|credentials| credentials.session);
    let program = program_name(&process.command);
    let summary = format!("{} on {} (pid {}), GPUs {gpus:?}: {program}", tenant.name, process.host, process.pid);

    let session = Session {
        id: id.clone(),
        files_name: new_id,
        caller: caller.clone(),
        process,
        opened: Instant::now().checked_sub(age).unwrap_or_else(Instant::now),
        keep,
        link: traveller.map_or(own_link, |it| it.link.map(SessionId)),
        worker: None,
        end_reason: None,
        host_bytes: 0,
        presence,
        arena: 0,
        release: Version::ours().to_string(),
        parking: Parking::NotTried,
        moving: traveller.map(|_| Moving::Arriving),
        arrival: arrival.map(|it| it.id),
        imported_from: BTreeSet::new(),
        has_busy_words: false,
    };
    let is_remote = session.link.is_some();
    // On any failure below, the worker is dropped before this is.
    let session = register(shared, session, &gpus)?;
    let taken = take_worker(shared, session.key, tenant, &gpus, traveller.map(|it| it.arena));
    let Worker { process, handle, arena, .. } = taken.map_err(fault)?;
    let mut listener = None;
    if !shared.is_private() {
        let warn = |error: &_| log::warn!("session {id} would not outlive this server: {error}");
        listener = record(&session, &gpus, handle.pid, arena).inspect_err(warn).ok();
    }
    let start = Start {
        tenant,
        gpus: &gpus,
        keep,
        credentials: worker_credentials,
        listener,
        new_place: arrival.map(|it| it.new_place.clone()),
        is_remote,
    };
    let (client_socket, caches) = send_start(shared, &handle, start)?;
    let worker = Arc::new(handle);
    attach_worker(&mut shared.table.lock(), session.key, worker.clone(), arena)?;
    log::info!("session {id} opened by {summary}");
    let thread = SessionThread {
        process: WorkerProcess::Child(process),
        worker,
        session,
        shared: shared.clone(),
        _caches: caches,
    };
    threads::spawn("session", move || thread.run()).map_err(fault)?;

    let opened = Opened {
        session: id,
        credentials: Secret(serde_json::to_value(client_credentials).unwrap_or_default()),
        keep_seconds: keep.as_secs(),
        cards: gpus.iter().map(|gpu| shared.cards[gpu.0].clone()).collect(),
    };
    Ok((opened, client_socket))
}

/// Enters a session in the table, unless the server takes no more.
fn register(shared: &Arc<Shared>, session: Session, gpus: &[GpuIndex]) -> Answer<RegisteredSession> {
    let id = session.id.clone();
    let tenant = session.tenant().to_owned();
    let files = SessionFiles::new(&shared.state_dir, &session.files_name);
    let mut table = shared.table.lock();
    table.require_serving()?;
    check_limits(&table, &shared.limits, &tenant)?;
    // A session that is moving here still has its old GPUs.
    let excess_gpus = if session.arrival.is_some() { gpus.len() } else { 0 };
    occupancy::expire_reservations(&mut table);
    occupancy::admit(&table, &session.caller.tenant, Some(&session.process.job), gpus, excess_gpus)?;
    if session.arrival.is_none() {
        require_ancestors_settled(&table, &tenant, &session.process, gpus)?;
    }
    let key = table.insert(session, gpus);
    Ok(RegisteredSession { table: shared.table.clone(), key, id, tenant, files })
}

/// Stores what the next server needs to adopt a session, and returns the socket on which its worker is to listen.
fn record(registered: &RegisteredSession, gpus: &[GpuIndex], worker_pid: u32, arena: u64) -> io::Result<UnixListener> {
    let worker = ProcessIdentity::of(worker_pid)?;
    let table = registered.table.lock();
    let session = &table.sessions[&registered.key];
    let record = SessionRecord {
        id: session.id.clone(),
        release: session.release.clone(),
        arena,
        has_moved_here: session.moving.is_some(),
        worker_version: supervisor::VERSION,
        worker,
        caller: session.caller.clone(),
        process: session.process.clone(),
        gpus: gpus.iter().map(|gpu| gpu.number()).collect(),
        opened: wall_clock().saturating_sub(session.opened.elapsed()),
        keep: session.keep,
        link: session.link,
    };
    drop(table);
    registered.files.create(record)
}

fn check_limits(table: &Table, limits: &Limits, tenant: &str) -> Answer<()> {
    let refuse = |whose: &str, limit: usize, flag: &str| {
        let message = format!("{whose} is at the limit of {limit} sessions (serve {flag}); wait for one to end");
        Err(Refusal::new(Reason::Limit, message))
    };
    if table.live_sessions().count() >= limits.sessions {
        return refuse("the server", limits.sessions, "--max-sessions");
    }
    let own_sessions = table.live_sessions().filter(|(_, session)| session.tenant() == tenant);
    if own_sessions.count() >= limits.sessions_per_tenant {
        return refuse(tenant, limits.sessions_per_tenant, "--max-tenant-sessions");
    }
    Ok(())
}

/// Returns a worker for the session `key`, once the programs that have just ended have left room on its GPUs.
///
/// On a local GPU, a program's memory is free when the program has exited. The next program in a script counts on that.
fn take_worker(
    shared: &Arc<Shared>,
    key: SessionKey,
    tenant: &Tenant,
    gpus: &[GpuIndex],
    arena: Option<u64>,
) -> Result<Worker, String> {
    let take = || {
        let mps = tenant.mps.then(|| shared.mps_helpers.join(&tenant.name)).transpose();
        let mps = mps.map_err(|cause| format!("cannot start MPS: {cause}"))?;
        shared.spawner.take(gpus, Particulars { arena, mps })
    };
    let table = shared.table.lock();
    let in_the_way: Vec<SessionKey> = gpus.iter().flat_map(|&gpu| table.ledger.in_the_way(gpu)).collect();
    drop(table);
    shared.table.wait_for_departure(key, &in_the_way);

    let mut taken = take();
    if taken.is_err() {
        // The driver starts on all of the machine's GPUs, and may have lacked memory on another.
        let table = shared.table.lock();
        let leaving: Vec<SessionKey> =
            table.sessions.keys().copied().filter(|&other| table.ledger.is_leaving(other)).collect();
        drop(table);
        if !leaving.is_empty() {
            shared.table.wait_for_departure(key, &leaving);
            taken = take();
        }
    }
    let (worker, inventory) = taken?;
    if !inventory.cards.iter().map(|card| card.uuid).eq(shared.cards.iter().map(|card| card.uuid)) {
        return Err("the machine's GPUs have changed, so the server needs a restart".into());
    }
    Ok(worker)
}

/// Orders a worker to serve a session. Returns the socket for a client on this host, and the lease on the caches.
fn send_start(shared: &Arc<Shared>, worker: &WorkerHandle, start: Start) -> Answer<(Option<OwnedFd>, Option<Lease>)> {
    let Start { tenant, gpus, keep, credentials, listener, new_place, is_remote } = start;
    let table = shared.table.lock();
    let grant = |&gpu: &GpuIndex| GrantedDevice {
        ordinal: gpu.0 as i32,
        memory_bytes: table.ledger.visible_bytes(gpu, tenant.memory),
        context_bytes: table.ledger.budget(gpu).context_bytes,
    };
    let devices = gpus.iter().map(grant).collect();
    drop(table);

    let caches = shared.caches.of_tenant(&tenant.name);
    let mut files = Vec::new();
    let mut client_socket = None;
    if credentials.is_none() {
        let (workers_end, clients_end) = UnixStream::pair().map_err(fault)?;
        files.push(OwnedFd::from(workers_end));
        client_socket = Some(OwnedFd::from(clients_end));
    }
    if let Some(caches) = caches.as_ref().filter(|_| is_remote) {
        files.extend(caches.open_pieces());
    }
    let jit_folder = match &caches {
        Some(caches) if shared.has_jit_caches => caches.open_jit(),
        _ => None,
    };
    let order = Order::Start {
        devices,
        credentials,
        grace: keep,
        cache_bytes: shared.caches.tenant_bytes(),
        max_handles: shared.limits.handles,
        has_jit_cache: jit_folder.is_some(),
        new_place,
        max_outage: listener.is_some().then_some(shared.limits.outage),
    };
    files.extend(jit_folder);
    files.extend(listener.map(OwnedFd::from));
    worker.order(&order, &files).map_err(fault)?;
    Ok((client_socket, caches.map(|caches| caches.lease)))
}

/// Gives a session its worker, unless the session was ended while the worker started.
fn attach_worker(table: &mut Table, key: SessionKey, worker: Arc<WorkerHandle>, arena: u64) -> Answer<()> {
    if let Some(session) = table.sessions.get_mut(&key) {
        if let Some(reason) = &session.end_reason {
            return Err(Refusal::new(Reason::Other, reason.clone()));
        }
        session.worker = Some(worker);
        session.arena = arena;
    }
    Ok(())
}

/// Returns all of a command line that may be logged. Arguments may hold secrets, and a log outlasts its sessions.
fn program_name(command: &str) -> &str {
    let path = command.split(' ').next().unwrap_or_default();
    path.rsplit('/').next().unwrap_or_default()
}

/// Logs a failure of the server's own, and returns the refusal that tells the client of it.
fn fault(cause: impl ToString) -> Refusal {
    let cause = cause.to_string();
    log::error!("cannot open a session: {cause}");
    Refusal::new(Reason::Other, format!("{cause}; tell the server's operator"))
}
