//! The start of a worker: what the server tells it to set up, and what the worker reports of its driver and sandbox.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::control::Card;

/// A server's first message to a worker.
///
/// Descriptors come with the message: the worker's second socket, its connection to the MPS helper if it uses MPS, and,
/// if there is a simulation, the file in which the simulator counts memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    /// The GPUs to simulate. With `None`, the worker loads NVIDIA's driver.
    pub simulation: Option<Simulation>,
    /// The sandbox to enter, if any.
    pub sandbox: Option<Sandbox>,
    /// What the worker is started for.
    pub assignment: Assignment,
    /// The start of the arena in which the driver is to have its addresses. The server sets it.
    pub arena: u64,
    /// The GPU on which to make a context before the session starts. The server sets it.
    #[serde(default)]
    pub warm_gpu: Option<u32>,
    /// Whether the worker is to be a client of its tenant's MPS. The server sets it.
    #[serde(default)]
    pub uses_mps: bool,
}

/// Returns the start of an arena, from random bits. The arenas lie between a program's heap and its other mappings.
pub fn arena_from(random: u16) -> u64 {
    0x6600_0000_0000 + (u64::from(random) << 27)
}

/// What a worker is started for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Assignment {
    /// To wait as a spare, and then serve one session.
    #[default]
    Session,
    /// To measure each GPU's free memory. No order follows.
    Probe,
    /// To try whether the driver works inside the sandbox. No order follows.
    Trial,
}

/// The GPUs that the simulator is to offer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Simulation {
    /// How many GPUs there are.
    pub devices: usize,
    /// The memory of each GPU.
    pub memory_bytes: u64,
    /// The major and minor numbers of each GPU's compute capability.
    pub compute_capability: (u32, u32),
    /// A number that tells this server's GPUs from those of other servers. The server sets it.
    pub identity: u64,
    /// Whether the launch of a kernel that the simulator cannot run does nothing, where it would otherwise fail.
    pub skip_unknown_kernels: bool,
}

/// How a worker is to confine itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sandbox {
    /// The server's state folder, which the worker must not be able to read.
    pub state_dir: PathBuf,
    /// A cache of compiled code that all tenants share, and then the one folder that the worker may write.
    pub jit_cache: Option<PathBuf>,
    /// Where each tenant has a cache of its own: the folder that this worker uses until it has a tenant. The server
    /// sets it.
    pub spare_jit_cache: Option<PathBuf>,
    /// Whether the server should refuse to start rather than give up a layer.
    pub required: bool,
    /// The layers to apply.
    pub layers: Layers,
}

/// The layers of a sandbox, each of which a machine may lack.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layers {
    /// Whether a worker that is started as root becomes the user `nobody`.
    pub user: bool,
    /// Whether Landlock restricts the worker's files.
    pub files: bool,
    /// Whether seccomp filters the worker's system calls.
    pub calls: bool,
}

impl Layers {
    /// Every layer.
    pub const ALL: Layers = Layers { user: true, files: true, calls: true };
}

/// A worker's first message to its server. An error is one line for the operator.
pub type Started = Result<Inventory, String>;

/// What a worker found when it started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    /// The driver's CUDA version, as `cuDriverGetVersion` gives it.
    pub cuda_version: i32,
    /// The driver's GPUs, in the driver's order.
    pub cards: Vec<Card>,
    /// After a probe of real GPUs: what is free on each beside one context, or why that is not known.
    pub free_bytes: Vec<Result<u64, String>>,
    /// What the kernel enforces, if the worker has entered a sandbox.
    pub confinement: Option<Confinement>,
    /// After a trial: what did not work, if anything.
    pub trial_failure: Option<String>,
}

/// What the kernel enforces of a worker's sandbox.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Confinement {
    /// The user that the worker runs as.
    pub user: u32,
    /// Whether the worker's system calls are filtered.
    pub seccomp: bool,
    /// How far the worker's files are restricted.
    pub landlock: Landlock,
    /// Whether neither Landlock nor permissions keep the worker from the server's files.
    pub reaches_state: bool,
}

/// How much of Landlock applies to a worker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Landlock {
    /// Every rule applies.
    Whole,
    /// The rules on files apply. The kernel lacks some later rules, for which seccomp stands in.
    Older,
    /// The kernel has no Landlock, or the layer was given up.
    Absent,
}

impl fmt::Display for Confinement {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let seccomp = if self.seccomp { "under seccomp" } else { "WITHOUT seccomp" };
        let landlock = match self.landlock {
            Landlock::Whole => "Landlock",
            Landlock::Older => "as much of Landlock as this kernel has",
            Landlock::Absent => "WITHOUT Landlock, so they reach all of that user's files",
        };
        write!(out, "as user {}, {seccomp} and {landlock}", self.user)
    }
}
