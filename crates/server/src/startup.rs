//! Starting a server. Whatever is wrong with its folder, its port or its driver is an error here, and not later.

use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use outboard_base::stored::StoreError;
use outboard_base::units::{Size, show_bytes};
use outboard_protocol::control::Card;
use outboard_protocol::supervisor::{Inventory, Setup, spare_holds_context};
use outboard_sched::{Scheduler, Settings};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit};

use crate::caches::{Caches, Sweeper};
use crate::config::{Config, Limits, Sharing};
use crate::confinement::{self, Audience};
use crate::history::History;
use crate::host_budget::HostBudget;
use crate::ledger::{Budget, Ledger};
use crate::nvml_helper::NvmlHelper;
use crate::shared::Shared;
use crate::spill::Spill;
use crate::state_dir::{Record, StateDir, StateError};
use crate::swap::Swap;
use crate::table::{SharedTable, Table};
use crate::tokens::WatchedTokens;
use crate::turns::Turns;
use crate::workers::Spawner;
use crate::{audit, listener, machine, scheduling};

/// What NVIDIA's driver takes of a GPU for one process: 526 MiB for a bare context on an H200, and some for code.
const CONTEXT_BYTES: u64 = 600 << 20;
/// How many connections may wait to be accepted. The kernel lowers this to its own limit.
const BACKLOG: i32 = 4096;

/// Why a server did not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The state folder cannot be used.
    #[error(transparent)]
    State(#[from] StateError),
    /// One of the state folder's files cannot be read or written.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The TCP port cannot be bound.
    #[error("cannot listen on {address}: {cause}; give another --listen, where port 0 takes any free one")]
    Listen {
        /// The address to listen on.
        address: SocketAddr,
        /// The system's error.
        cause: io::Error,
    },
    /// The Unix socket cannot be made.
    #[error("cannot make the socket {}: {cause}; give a --state-dir with a short path on a local disk", path.display())]
    Socket {
        /// The socket's path.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// NVIDIA's driver did not start, or found no GPU.
    #[error("no usable GPU: {0}; to try Outboard without one, give --simulate 1")]
    NoDriver(String),
    /// The simulator did not start.
    #[error("the simulated GPU did not start: {0}")]
    Simulator(String),
    /// The whole sandbox is required, and does not work.
    #[error("the whole sandbox does not work here: {0}; give --sandbox auto for as much as does, or --sandbox off")]
    Sandbox(String),
    /// A GPU cannot give the pool the size that was asked for.
    #[error("--gpu-memory is {asked}, but GPU {gpu} ({name}) allows more than {least} and at most {most}")]
    Memory {
        /// The size that was asked for.
        asked: String,
        /// The GPU's index.
        gpu: usize,
        /// The GPU's name.
        name: String,
        /// The size of one context, which the pool must pass.
        least: String,
        /// The size of the card.
        most: String,
    },
    /// More swap was asked for than the machine has memory.
    #[error("--swap is {asked}, but this machine has {most} of memory; give less, and add --spill DIR for the rest")]
    Swap {
        /// The size that was asked for.
        asked: String,
        /// The machine's memory.
        most: String,
    },
    /// The folder for spill files cannot be used.
    #[error("cannot spill to {}: {cause}; give --spill a folder on a local disk that can be written", path.display())]
    Spill {
        /// The folder.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The system refused something else, such as a thread.
    #[error("cannot start the server: {0}")]
    Local(#[from] io::Error),
}

/// Takes the state folder, finds the GPUs, chooses the sandbox, and starts the server's threads.
pub fn start(config: Config) -> Result<Arc<Shared>, StartError> {
    let Config { state_dir, limits, worker: mut setup, .. } = config;
    raise_descriptor_limit();
    let state_lock = state_dir.claim()?;
    // The socket is made last, as it shows that the server is ready. Its path is checked now, before the slow steps.
    let socket_path = state_dir.socket();
    let socket_error = |cause| StartError::Socket { path: socket_path.clone(), cause };
    std::os::unix::net::SocketAddr::from_pathname(&socket_path).map_err(socket_error)?;
    let tokens = WatchedTokens::open(state_dir.tokens())?;
    let caches = Arc::new(Caches::new(state_dir.clone(), limits.cache_bytes, limits.total_cache_bytes));
    // The first sweep comes before anything is written, since it makes room on a full disk.
    let mut sweeper = Sweeper::new(caches.clone());
    sweeper.sweep();

    let tcp = bind_first(&config.listen)?;
    // A server with no port is private to one program. That program has nobody to cheat, and no use for records.
    let is_private = tcp.is_none();
    let mut record = Record { pid: std::process::id(), ..Record::default() };
    let mut tls = None;
    if let Some(tcp) = &tcp {
        tls = Some(load_identity(&state_dir, &mut setup)?);
        let address = tcp.local_addr()?;
        record.listen = Some(address);
        record.advertise = Some((config.advertise)(address).to_string());
    }

    let wanted_sandbox = setup.sandbox.clone();
    let simulated_memory = create_simulated_memory(&setup)?;
    let workers_copy = simulated_memory.as_ref().map(OwnedFd::try_clone).transpose()?;
    let spawner = Spawner::start(config.launcher, setup, caches.clone(), workers_copy)?;
    let no_gpu = if simulated_memory.is_some() { StartError::Simulator } else { StartError::NoDriver };
    let (probe, inventory) = spawner.probe().map_err(no_gpu)?;
    let nvml_helper = Arc::new(NvmlHelper::new(config.nvml_helper, inventory.cards.clone()));

    // The probe also shows whether the audit can find a worker by its process id.
    let audit_source = match simulated_memory {
        Some(file) => audit::Source::Simulator(file.into(), config.simulated_holders),
        None => audit::Source::Nvml(nvml_helper.clone()),
    };
    let audited_count = if is_private { 0 } else { inventory.cards.len() };
    let probe_pid = probe.process.id();
    let listed_while_alive = audit_source.listings(audited_count, probe_pid);
    drop(probe);

    let table = new_table(budgets(&inventory, config.gpu_memory)?, config.sharing, &limits)?;
    let mut has_jit_caches = false;
    let mut audience = Audience::Everyone;
    if let Some(sandbox) = wanted_sandbox {
        let isolation = confinement::choose_sandbox(&spawner, &sandbox, &inventory).map_err(StartError::Sandbox)?;
        has_jit_caches = isolation.is_sandboxed && sandbox.jit_cache.is_none();
        audience = isolation.audience;
    }
    let audited_gpus = audit::auditable(&listed_while_alive, &audit_source.listings(audited_count, probe_pid));

    state_dir.save_record(&record)?;
    let unix = bind_unix(&socket_path).map_err(socket_error)?;
    let shared = Arc::new(Shared {
        history: Arc::new(History::new(state_dir.path().join("usage"))),
        state_dir,
        _state_lock: state_lock,
        record,
        tls,
        cuda_version: inventory.cuda_version,
        cards: inventory.cards,
        limits,
        audience,
        caches,
        has_jit_caches,
        tokens,
        spawner,
        nvml_helper,
        table: Arc::new(SharedTable::new(table)),
        certificate: OnceLock::new(),
    });
    scheduling::start_timer(shared.table.clone())?;
    audit::start(shared.table.clone(), audit_source, audited_gpus)?;
    if !is_private {
        shared.history.start_recording(shared.table.clone())?;
        shared.state_dir.reserve().fill();
        sweeper.start()?;
    }
    listener::start(&shared, unix, tcp)?;
    // The spare comes last. After a failed start, it would get no orders and log an error of its own.
    shared.spawner.start_spare();
    Ok(shared)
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

/// Creates the file in which all workers count the memory of simulated GPUs, unless the GPUs are real.
fn create_simulated_memory(setup: &Setup) -> io::Result<Option<OwnedFd>> {
    if setup.simulation.is_none() {
        return Ok(None);
    }
    Ok(Some(memfd_create("outboard-simulated-memory", MemfdFlags::CLOEXEC)?))
}

fn new_table(budgets: Vec<Budget>, sharing: Sharing, limits: &Limits) -> Result<Table, StartError> {
    let memory = machine::host_memory()?;
    let swap_bytes = sharing.swap.map_or(memory.free_bytes / 2, |size| size.of(memory.total_bytes));
    if swap_bytes > memory.total_bytes {
        return Err(StartError::Swap { asked: show_bytes(swap_bytes), most: show_bytes(memory.total_bytes) });
    }
    let spill = match sharing.spill {
        Some(path) => Some(Spill::open(&path, swap_bytes).map_err(|cause| StartError::Spill { path, cause })?),
        None => None,
    };
    let settings = Settings { longest_turn: sharing.longest_turn, deadline: sharing.deadline };
    let scheduler = Scheduler::new(budgets.iter().map(|budget| budget.pool_bytes), settings);
    let host_budget = HostBudget::new(memory.total_bytes, limits.host_memory, limits.total_host_memory, swap_bytes);
    Ok(Table::new(Ledger::new(budgets), Turns::new(scheduler), Swap::new(swap_bytes, spill), host_budget))
}

/// Listens on the first of `addresses` that can be bound. If none can, the error is that of the first.
fn bind_first(addresses: &[SocketAddr]) -> Result<Option<TcpListener>, StartError> {
    let mut first_error = None;
    for &address in addresses {
        match TcpListener::bind(address) {
            Ok(listener) => {
                rustix::net::listen(&listener, BACKLOG).map_err(io::Error::from)?;
                return Ok(Some(listener));
            }
            Err(cause) => {
                first_error.get_or_insert(StartError::Listen { address, cause });
            }
        }
    }
    first_error.map_or(Ok(None), Err)
}

/// Makes the server's own socket. The caller holds the folder's lock, so any socket there was left by a dead server.
fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    if let Err(error) = std::fs::remove_file(path)
        && error.kind() != ErrorKind::NotFound
    {
        return Err(error);
    }
    let listener = UnixListener::bind(path)?;
    std::fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Returns how much of each GPU the pool may use. `asked` is the operator's `--gpu-memory`.
fn budgets(inventory: &Inventory, asked: Option<Size>) -> Result<Vec<Budget>, StartError> {
    let spares_bytes = if spare_holds_context(&inventory.cards) { CONTEXT_BYTES } else { 0 };
    let mut budgets = Vec::new();
    for (gpu, card) in inventory.cards.iter().enumerate() {
        // The probe measures only real GPUs.
        let Some(measured) = inventory.free_bytes.get(gpu) else {
            budgets.push(Budget { pool_bytes: card.total_bytes, context_bytes: 0 });
            continue;
        };
        let free_bytes = measured.clone().map(|bytes| bytes.saturating_sub(spares_bytes));
        budgets.push(budget(gpu, card, &free_bytes, asked)?);
    }
    Ok(budgets)
}

/// Returns the budget of a real GPU.
///
/// `free_bytes` was measured beside the probe's own context. So the size of one context stays out of the pool, as a
/// reserve for what the driver allocates unseen: code, stacks and page tables.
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
