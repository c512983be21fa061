//! Starting a server. Whatever is wrong with its folder, its port or its driver is an error here, and not later.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use outboard_link::Address;
use outboard_protocol::control::pool::Peer;
use outboard_protocol::supervisor::Setup;
use parking_lot::{Mutex, RwLock};
use rustix::process::{Resource, Rlimit};

use crate::caches::{Caches, Sweeper};
use crate::config::{Config, Origin};
use crate::etcd::{Etcd, EtcdNodes};
use crate::head::Head;
use crate::history::History;
use crate::listener::Listener;
use crate::listening_sockets::ListeningSockets;
use crate::membership::Membership;
use crate::pooling::JoinError;
use crate::reservations::Reservations;
use crate::shared::Shared;
use crate::start_error::StartError;
use crate::state_dir::{Record, StateDir};
use crate::table::{Phase, SharedTable};
use crate::tokens::WatchedTokens;
use crate::{audit, equipment, pooling, scheduling, session_files, sessions};

/// Takes the state folder, finds the GPUs, adopts the sessions of the last server, and starts the server's threads.
pub fn start(mut config: Config) -> Result<Arc<Shared>, StartError> {
    let state_dir = config.state_dir.clone();
    let is_private = config.is_private();
    raise_descriptor_limit();
    let state_lock = state_dir.claim()?;
    let socket_error = |cause| StartError::Socket { path: state_dir.socket(), cause };
    // The socket is made last, as it shows that the server is ready. Its path is checked now, before the slow steps.
    std::os::unix::net::SocketAddr::from_pathname(state_dir.socket()).map_err(socket_error)?;
    // In a restart it is there from the start, and clients are told to wait for the server.
    let is_restart = config.origin != Origin::Command;
    let mut sockets = ListeningSockets::inherit(std::mem::take(&mut config.inherited_sockets), &state_dir);
    let listener = Listener::default();
    sockets.bind_tcp(&config.listen)?;
    if is_restart {
        sockets.bind_unix(&state_dir, is_private).map_err(socket_error)?;
        listener.start(&sockets)?;
    }

    let tokens = WatchedTokens::open(state_dir.tokens())?;
    let (mut head, mut membership) = load_pool(&state_dir)?;
    let reservations = Reservations::load(&state_dir, Instant::now())?;
    let caches = Arc::new(Caches::new(state_dir.clone(), config.limits.cache_bytes, config.limits.total_cache_bytes));
    // The first sweep comes before anything is written, since it makes room on a full disk.
    let mut sweeper = Sweeper::new(caches.clone());
    sweeper.sweep();

    let mut record = Record { pid: std::process::id(), ..Record::default() };
    let mut tls = None;
    if let Some(tcp) = &sockets.tcp {
        tls = Some(load_identity(&state_dir, &mut config.worker)?);
        let address = tcp.local_addr()?;
        record.listen = Some(address);
        record.advertise = Some((config.advertise)(address).to_string());
    }

    let orphans = session_files::find_orphans(&state_dir)?;
    let mut equipment = equipment::examine(&config, caches.clone(), &orphans)?;
    if config.origin == Origin::RestartWhileDraining {
        equipment.table.phase = Phase::Draining;
    }
    equipment.table.reservations = reservations;
    // An invitation works once, so it is used only when all else has gone well.
    if let Some(invitation) = &config.invitation {
        membership = Some(join_pool(&state_dir, &record, invitation, &head, membership)?);
    }
    let is_founding = membership.is_none() && config.store.is_some();
    membership = with_store(&state_dir, &record, config.store.as_ref(), &head, membership)?;
    if membership.is_some() {
        head = Head::none(&state_dir);
    }
    state_dir.save_record(&record)?;
    if !is_private {
        equipment.capacity.save(&state_dir);
    }
    sockets.bind_unix(&state_dir, is_private).map_err(socket_error)?;
    let shared = Arc::new(Shared {
        history: Arc::new(History::new(state_dir.path().join("usage"))),
        state_dir,
        _state_lock: state_lock,
        sockets,
        record,
        tls,
        cuda_version: equipment.inventory.cuda_version,
        cards: equipment.inventory.cards,
        limits: config.limits,
        audience: equipment.audience,
        caches,
        has_jit_caches: equipment.has_jit_caches,
        tokens,
        spawner: equipment.spawner,
        mover: config.mover,
        nvml_helper: equipment.nvml_helper,
        mps_helpers: equipment.mps_helpers,
        table: Arc::new(SharedTable::new(equipment.table)),
        head: Mutex::new(head),
        membership: Mutex::new(membership.clone()),
        head_until: Mutex::new(None),
        certificate: OnceLock::new(),
        successor: Mutex::new(config.successor),
        opening: RwLock::new(()),
    });

    match membership {
        Some(membership) => shared.tokens.set_pooled(membership.tokens()),
        None if is_private => {}
        None => shared.tokens.set_pooled(shared.head_entry().into_iter().collect()),
    }

    // Nothing may be promised or decided before the table has all that the adopted sessions hold.
    let orphans_simulated_memory = sessions::adopt(&shared, orphans);
    if let (Some(theirs), audit::Source::Simulator(ours, _)) = (orphans_simulated_memory, &mut equipment.audit_source) {
        shared.spawner.set_simulated_memory(theirs.try_clone()?);
        *ours = theirs.into();
    }
    scheduling::start_timer(shared.table.clone())?;
    audit::start(shared.table.clone(), equipment.audit_source, equipment.audited_gpus)?;
    if !is_private {
        shared.history.start_recording(shared.table.clone())?;
        shared.state_dir.reserve().fill();
        sweeper.start()?;
        pooling::start(&shared, config.rebalances, is_founding)?;
    }
    listener.begin_serving(shared.clone());
    if !is_restart {
        listener.start(&shared.sockets)?;
    }
    // The spare comes last. After a failed start, it would get no orders and log an error of its own.
    shared.spawner.start_spares();
    Ok(shared)
}

/// Finds out whether a server with `config` could take the place of the one that runs in its state folder.
pub fn check(mut config: Config) -> Result<(), StartError> {
    let state_dir = config.state_dir.clone();
    // The running server will give its own port up.
    let taken_port = state_dir.record()?.listen.map(|address| address.port());
    for address in config.listen.iter_mut().filter(|address| Some(address.port()) == taken_port) {
        address.set_port(0);
    }
    ListeningSockets::default().bind_tcp(&config.listen)?;
    WatchedTokens::open(state_dir.tokens())?;
    if let ((_, None), Some(nodes)) = (load_pool(&state_dir)?, &config.store) {
        // The new server would have to put the records there.
        Etcd::new(nodes.clone()).get("/outboard").map_err(|error| StartError::Records(error.to_string()))?;
    }
    Reservations::load(&state_dir, Instant::now())?;
    load_identity(&state_dir, &mut config.worker)?;
    // The running server would delete the caches of workers that it does not know.
    let no_caches = Arc::new(Caches::new(state_dir.clone(), 0, None));
    equipment::examine(&config, no_caches, &session_files::find_orphans(&state_dir)?)?;
    Ok(())
}

/// Reads what the server has stored as a head, and as a member of another's pool.
fn load_pool(state_dir: &StateDir) -> Result<(Head, Option<Membership>), StartError> {
    let loaded = Head::load(state_dir).and_then(|head| Ok((head, Membership::load(state_dir)?)));
    loaded.map_err(|error| StartError::Records(error.to_string()))
}

/// Joins the pool of `invitation`, and stores the membership.
fn join_pool(
    state_dir: &StateDir,
    record: &Record,
    invitation: &Address,
    head: &Head,
    present: Option<Membership>,
) -> Result<Membership, StartError> {
    let failed = |error: JoinError| StartError::Join(error.to_string());
    if head.members.iter().next().is_some() {
        return Err(failed(JoinError::IsHead));
    }
    let membership = pooling::join(invitation, own_peer(state_dir, record)?, present).map_err(failed)?;
    membership.save(state_dir)?;
    Ok(membership)
}

/// Returns the server's membership with `store` in it. A head that is given a store puts its records there.
fn with_store(
    state_dir: &StateDir,
    record: &Record,
    store: Option<&EtcdNodes>,
    head: &Head,
    membership: Option<Membership>,
) -> Result<Option<Membership>, StartError> {
    let Some(mut membership) = membership else {
        let Some(nodes) = store else { return Ok(None) };
        let founded = pooling::found(state_dir, nodes, own_peer(state_dir, record)?, head);
        return founded.map(Some).map_err(|error| StartError::Records(format!("{error:#}")));
    };
    match (store, &membership.roster.store_key) {
        (Some(_), None) => log::warn!("--store has no effect until the pool's head, {}, has it too", membership.head),
        (None, Some(_)) => {
            log::warn!("the pool's records are in etcd; without --store, this server cannot be its head")
        }
        _ => {}
    }
    if membership.store.as_ref() != store {
        membership.store = store.cloned();
        membership.save(state_dir)?;
    }
    Ok(Some(membership))
}

fn own_peer(state_dir: &StateDir, record: &Record) -> Result<Peer, StartError> {
    let fingerprint = state_dir.identity()?.fingerprint().map_err(io::Error::other)?.to_string();
    Ok(Peer { endpoint: record.advertise.clone().unwrap_or_default(), fingerprint, token: None })
}

/// Takes all descriptors that the system allows. Each session needs a few, and memory shared between processes many.
fn raise_descriptor_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Loads the server's key, and returns the settings of TLS. Simulated GPUs get their identity from the key, so that
/// they differ from those of other servers.
fn load_identity(state_dir: &StateDir, setup: &mut Setup) -> Result<Arc<rustls::ServerConfig>, StartError> {
    let identity = state_dir.identity()?;
    if let Some(simulation) = &mut setup.simulation {
        let fingerprint = identity.fingerprint().map_err(io::Error::other)?.0;
        simulation.identity = u64::from_le_bytes(std::array::from_fn(|index| fingerprint[index]));
    }
    Ok(Arc::new(identity.server_config().map_err(io::Error::other)?))
}
