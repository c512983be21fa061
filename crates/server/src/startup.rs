//! Starting a server. Whatever is wrong with its folder, its port or its driver is an error here, and not later.

use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};

use outboard_base::stored::StoreError;
use outboard_base::units::{Size, show_bytes};
use outboard_protocol::control::Card;
use rustix::process::{Resource, Rlimit};

use crate::audit::Source;
use crate::caches::{Caches, Sweeper};
use crate::door::Door;
use crate::host_budget::HostBudget;
use crate::ledger::{Budget, Ledger};
use crate::sessions::Table;
use crate::state_dir::{Record, StateError};
use crate::turns::Turns;
use crate::workers::Nursery;
use crate::{Audience, Config, Shared, tokens};

/// What NVIDIA's driver takes of a GPU for one process: 526 MiB for a bare context on an H200, and some for code.
const CONTEXT_BYTES: u64 = 600 << 20;
/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    State(#[from] StateError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot listen on {address}: {cause}; give another --listen, where port 0 takes any free one")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot make the socket {}: {cause}; give a --state-dir with a short path on a local disk", path.display())]
    Socket { path: PathBuf, cause: io::Error },
    #[error("no usable GPU: {0}; to try Outboard without one, give --simulate 1")]
    NoDriver(String),
    #[error("the simulated GPU did not start: {0}")]
    Simulator(String),
    #[error("the whole sandbox does not work here: {0}; give --sandbox auto for as much as does, or --sandbox off")]
    Sandbox(String),
    #[error("--gpu-memory is {asked}, but GPU {gpu} ({name}) allows more than {least} and at most {most}")]
    Memory { asked: String, gpu: usize, name: String, least: String, most: String },
    #[error("--swap is {asked}, but this machine has {most} of memory; give less, and add --spill DIR for the rest")]
    Swap { asked: String, most: String },
    #[error("cannot spill to {}: {cause}; give --spill a folder on a local disk that can be written", path.display())]
    Spill { path: PathBuf, cause: io::Error },
    #[error("cannot start the server: {0}")]
    Local(#[from] io::Error),
}

pub fn start(config: Config) -> Result<Arc<Shared>, StartError> {
    let Config {
        state_dir,
        listen,
        advertise,
        gpu_memory,
        worker: mut setup,
        launcher,
        meter,
        simulated_holders,
        limits,
        sharing,
    } = config;
    // Each session takes a few descriptors, and memory shared between processes takes many.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let state_lock = state_dir.claim()?;
    // The socket is made last, as it shows that the server is ready. A path that cannot work need not wait for the driver.
    let path = state_dir.socket();
    std::os::unix::net::SocketAddr::from_pathname(&path).map_err(|cause| StartError::Socket { path, cause })?;
    let tokens = tokens::Watched::open(state_dir.tokens())?;
    let caches = Arc::new(Caches::new(state_dir.clone(), limits.cache_bytes, limits.total_cache_bytes));
    // Before anything is written, since this makes room on a full disk.
    let mut sweeper = Sweeper::new(caches.clone());
    sweeper.sweep();
    let mut record = Record { pid: std::process::id(), ..Record::default() };
    let mut tcp = None;
    if let Some(listener) = bind_first(&listen)? {
        let identity = state_dir.identity()?;
        let address = listener.local_addr()?;
        (record.listen, record.advertise) = (Some(address), Some(advertise(address).to_string()));
        if let Some(simulation) = &mut setup.simulation {
            let fingerprint = identity.fingerprint().map_err(io::Error::other)?.0;
            simulation.identity = u64::from_le_bytes(std::array::from_fn(|index| fingerprint[index]));
        }
        tcp = Some((listener, identity.server_config().map_err(io::Error::other)?));
    }

    let (simulated, sandbox) = (setup.simulation.is_some(), setup.sandbox.clone());
    let (nursery, simulated_memory) = Nursery::start(launcher, setup, caches.clone())?;
    let (probe, inventory) =
        nursery.probe().map_err(if simulated { StartError::Simulator } else { StartError::NoDriver })?;
    let monitor = crate::monitor::Monitor::new(meter);
    let source = simulated_memory.map_or(Source::Nvml, |file| Source::Simulator(file.into(), simulated_holders));
    // A server with no port is private to one program, which has nobody to cheat.
    let (pid, audited) = (probe.process.id(), if tcp.is_some() { &inventory.cards[..] } else { &[] });
    let shown_alive = source.shows(&monitor, audited, pid);
    drop(probe);
    let budgets = inventory.cards.iter().enumerate().map(|(gpu, card)| match inventory.free_bytes.get(gpu) {
        Some(free_bytes) => {
            let held_bytes =
                if outboard_protocol::supervisor::spare_holds_context(&inventory.cards) { CONTEXT_BYTES } else { 0 };
            budget(gpu, card, &free_bytes.clone().map(|free| free.saturating_sub(held_bytes)), gpu_memory)
        }
        None => Ok(Budget { pool_bytes: card.total_bytes, context_bytes: 0 }),
    });
    let ledger = Ledger::new(budgets.collect::<Result<_, _>>()?);
    let turns = Turns::new(sharing, &ledger)?;
    let (machine_bytes, _) = crate::machine::host_memory()?;
    let host_budget =
        HostBudget::new(machine_bytes, limits.host_memory, limits.total_host_memory, turns.most_swap_bytes());
    let mut table = Table::new(ledger, turns, host_budget);
    table.provide_swap();
    let mut jit_caches = false;
    let mut audience = Audience::Everyone;
    if let Some(sandbox) = sandbox {
        let settled = crate::confinement::settle(&nursery, &sandbox, &inventory).map_err(StartError::Sandbox)?;
        jit_caches = settled.sandboxed && sandbox.jit_cache.is_none();
        audience = settled.audience;
    }

    let audited = crate::audit::auditable(&shown_alive, &source.shows(&monitor, audited, pid));
    state_dir.save_record(&record)?;
    let path = state_dir.socket();
    let unix = bind_unix(&path).map_err(|cause| StartError::Socket { path, cause })?;
    let shared = Arc::new(Shared {
        history: crate::history::History::new(state_dir.path().join("usage")),
        state_dir,
        _state_lock: state_lock,
        record,
        cuda_version: inventory.cuda_version,
        cards: inventory.cards,
        limits,
        caches,
        jit_caches,
        audience,
        tokens,
        nursery,
        monitor,
        table: Mutex::new(table),
        changed: Condvar::new(),
    });
    crate::turns::keep_time(shared.clone())?;
    crate::audit::start(shared.clone(), source, audited)?;
    // A server with no port is private to one program, and its folder goes when that ends.
    if tcp.is_some() {
        crate::history::record(&shared)?;
        shared.state_dir.reserve().fill();
        sweeper.start()?;
    }
    Door::open(shared.clone(), unix, tcp)?;
    // Last, or a start that fails could leave a worker without orders, which would add an error of its own.
    shared.nursery.restock();
    Ok(shared)
}

fn bind_first(addresses: &[SocketAddr]) -> Result<Option<TcpListener>, StartError> {
    let mut failure = None;
    for &address in addresses {
        match TcpListener::bind(address) {
            Ok(listener) => {
                rustix::net::listen(&listener, BACKLOG).map_err(io::Error::from)?;
                return Ok(Some(listener));
            }
            Err(cause) => failure = failure.or(Some(StartError::Listen { address, cause })),
        }
    }
    failure.map_or(Ok(None), Err)
}

/// The caller holds the folder's lock, so a socket that is there was left by a server that is dead.
fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    std::fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    let listener = UnixListener::bind(path)?;
    std::fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// `free_bytes` was measured beside the probe's own context. That much stays out of the pool, as a reserve for what
/// the driver allocates unseen: code, stacks and page tables.
fn budget(
    gpu: usize,
    card: &Card,
    free_bytes: &Result<u64, String>,
    asked: Option<Size>,
) -> Result<Budget, StartError> {
    if let Err(cause) = free_bytes {
        log::warn!("cannot measure the free memory of GPU {gpu}: {cause}");
    }
    let free_bytes = free_bytes.clone().unwrap_or(0);
    let pool_bytes = asked.map_or(free_bytes, |size| size.of(card.total_bytes));
    if asked.is_some() && !(CONTEXT_BYTES + 1..=card.total_bytes).contains(&pool_bytes) {
        let [asked, least, most] = [pool_bytes, CONTEXT_BYTES, card.total_bytes].map(show_bytes);
        return Err(StartError::Memory { asked, gpu, name: card.name.clone(), least, most });
    }
    if pool_bytes > free_bytes {
        log::warn!("GPU {gpu} has only {} free, so allocations may fail early", show_bytes(free_bytes));
    } else if asked.is_none() && free_bytes < card.total_bytes / 2 {
        log::warn!("other programs hold most of GPU {gpu}; to offer more than is free now, give --gpu-memory");
    }
    Ok(Budget { pool_bytes, context_bytes: CONTEXT_BYTES })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_gpus_pool_is_what_is_free_or_what_is_asked() {
        let card = Card { name: "Card".into(), total_bytes: 80 << 30, ..Card::default() };
        let pool = |asked: Option<&str>| {
            let budget = budget(0, &card, &Ok(70 << 30), asked.map(|text| text.parse().unwrap()));
            budget.map(|budget| budget.pool_bytes >> 30).map_err(|error| error.to_string())
        };
        assert_eq!([None, Some("8G"), Some("50%")].map(pool), [Ok(70), Ok(8), Ok(40)]);
        let refusal = "--gpu-memory is 81 GiB, but GPU 0 (Card) allows more than 600 MiB and at most 80 GiB";
        assert_eq!(pool(Some("81G")), Err(refusal.into()));
        assert!(pool(Some("512M")).is_err());
    }
}
