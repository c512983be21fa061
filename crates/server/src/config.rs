//! The settings with which a server is started.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use outboard_base::units::Size;
use outboard_link::{Address, Endpoint};
use outboard_protocol::supervisor::Setup;

use crate::etcd::EtcdNodes;
use crate::state_dir::StateDir;

/// The port that a server takes if it is given none.
pub const DEFAULT_PORT: u16 = 7462;
/// The user and group that workers become if the server is root: `nobody`.
pub const WORKER_USER: u32 = 65534;

/// A function that makes the command of a child process.
pub type Launcher = Arc<dyn Fn() -> Command + Send + Sync>;

/// A function that lists the id and the bytes of each process on one simulated GPU. Its arguments are the file in which
/// the simulator counts memory, and the GPU's index.
pub type SimulatedHolders = fn(&File, usize) -> io::Result<Vec<(u32, u64)>>;

/// Everything that a server needs to start.
pub struct Config {
    /// The folder of the server's key, tokens and socket.
    pub state_dir: StateDir,
    /// The TCP addresses to try, in order. The server listens on the first that it can bind. With none, the server is
    /// private to one program, and offers only its Unix socket.
    pub listen: Vec<SocketAddr>,
    /// A function that gives the endpoint which clients should dial, from the address that was bound.
    pub advertise: Box<dyn Fn(SocketAddr) -> Endpoint>,
    /// How much of each real GPU the pool may use. By default, that is what is free at the start.
    pub gpu_memory: Option<Size>,
    /// What each worker is told to set up.
    pub worker: Setup,
    /// The maker of a worker's command.
    pub launcher: Launcher,
    /// The maker of the NVML helper's command.
    pub nvml_helper: Launcher,
    /// The maker of an MPS helper's command.
    pub mps_helper: Launcher,
    /// The maker of the command `outboard move`, with which the server rebalances, and moves for the dashboard.
    pub mover: Launcher,
    /// Whether the server rebalances while it is a head.
    pub rebalances: bool,
    /// The invitation with which the server is to join a pool.
    pub invitation: Option<Address>,
    /// The etcd in which the pool's records are. With it, the server can become the pool's head.
    pub store: Option<EtcdNodes>,
    /// What the audit asks in place of NVML, if the GPUs are simulated.
    pub simulated_holders: SimulatedHolders,
    /// The limits on what tenants may take.
    pub limits: Limits,
    /// How sessions share a GPU.
    pub sharing: Sharing,
    /// How the server came to start.
    pub origin: Origin,
    /// In a restart, the sockets on which the last server listened.
    pub inherited_sockets: Vec<OwnedFd>,
    /// The program that replaces the server in a restart.
    pub successor: Box<dyn Successor>,
}

impl Config {
    /// Returns whether the server is private to one program. That program has nobody to cheat, and no use for records.
    pub(crate) fn is_private(&self) -> bool {
        self.listen.is_empty()
    }
}

/// How a server came to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A user or another program started the server.
    Command,
    /// The server replaces another, which took new sessions.
    Restart,
    /// The server replaces another, which was draining.
    RestartWhileDraining,
}

/// The program that replaces a server in a restart. With no `options`, it gets those of the running server. An error is
/// one line for the operator.
pub trait Successor: Send {
    /// Finds out whether the program would start, and could adopt the sessions.
    fn check(&self, options: Option<&[String]>) -> Result<(), String>;

    /// Replaces this process with the program, which inherits the listening `sockets`. Returns only if that fails.
    fn exec(&self, options: Option<&[String]>, origin: Origin, sockets: Vec<OwnedFd>) -> String;
}

/// The limits on what tenants may take of a server.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The most sessions at once.
    pub sessions: usize,
    /// The most sessions of one tenant at once.
    pub sessions_per_tenant: usize,
    /// The longest that a client may ask a session to outlive its connection.
    pub keep: Duration,
    /// How long a client may be silent before its session is parked.
    pub park_silent_after: Duration,
    /// How long a session must have had no work before it may be parked to make room for another.
    pub park_idle_after: Duration,
    /// How long a session outlives its server.
    pub outage: Duration,
    /// How long a member that cannot reach its head opens sessions for the pool's tokens.
    pub isolation: Duration,
    /// The most that is kept on disk of each tenant's uploads and code.
    pub cache_bytes: u64,
    /// The most for all tenants' caches together. They never take more than half of their disk's room either.
    pub total_cache_bytes: Option<u64>,
    /// The most of this machine's memory that one tenant's sessions may pin or mirror.
    pub host_memory: Size,
    /// The most that all sessions together may pin, mirror and swap to. By default, that is nearly all of the memory.
    pub total_host_memory: Option<Size>,
    /// The most driver objects that one session may have.
    pub handles: usize,
}

/// How sessions share a GPU on which their memory does not fit together.
#[derive(Clone, Debug)]
pub struct Sharing {
    /// The host memory for what is swapped out. By default, that is half of what is free.
    pub swap: Option<Size>,
    /// The folder for swapped memory that does not fit in `swap`.
    pub spill: Option<PathBuf>,
    /// The longest that a turn is made, to make up for the time that swapping takes.
    pub longest_turn: Duration,
    /// How long a session may keep others from a GPU's memory, once its turn is over.
    pub deadline: Duration,
}
