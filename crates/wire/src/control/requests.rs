//! Every control request, and its reply. A field may be added, but never renamed, retyped or given a new meaning.

use serde::{Deserialize, Serialize};

requests! {
    "ping" Ping -> Done;
    "gpus" ListGpus -> GpuList;
    "place" Place -> Placed;
    "open" Open -> Opened;
    "sessions" ListSessions -> SessionList;
    "kill" Kill -> Done;
    "drain" Drain -> Drained;
    "stop" Stop -> Done;
}

messages! {
    pub struct Done {}

    pub struct Ping {}

    pub struct ListGpus {}

    pub struct GpuList {
        /// As `cuDriverGetVersion` gives it.
        pub cuda_version: i32,
        pub draining: bool,
        pub gpus: Vec<Gpu>,
    }

    /// One GPU, as the tenant that asks sees it.
    pub struct Gpu {
        /// Its number on this server.
        pub index: u32,
        pub card: Card,
        /// The size that this tenant's programs see as the card's.
        pub memory_bytes: u64,
        /// What a new program of this tenant could allocate now, with nobody swapped out for it.
        pub free_bytes: u64,
        /// What it could allocate with others swapped out for it.
        pub room_bytes: u64,
        /// What the programs of all tenants have on the card.
        pub used_bytes: u64,
        /// The size that a tenant with no limit sees as the card's.
        pub pool_bytes: u64,
        pub sessions: u32,
        /// Those of them that have had no work for a while, and so are in nobody's way.
        pub resting: u32,
        /// Programs that were placed here and have not yet opened a session.
        pub expected: u32,
    }

    /// What never changes about a GPU.
    pub struct Card {
        pub name: String,
        pub uuid: [u8; 16],
        /// Domain, bus and device.
        pub pci: [u32; 3],
        pub total_bytes: u64,
        pub simulated: bool,
        /// By `CUdevice_attribute`. None where the driver refuses the number.
        pub attributes: Vec<Option<i32>>,
    }

    /// Has the server pick the best `count` of `candidates`, and count them as busier until the job arrives. Programs
    /// that start together thus spread out, though each may take seconds to reach its first CUDA call.
    pub struct Place {
        pub candidates: Vec<u32>,
        pub count: u32,
        pub job: String,
    }

    pub struct Placed {
        pub gpus: Vec<u32>,
    }

    /// Starts a session on the given GPUs, which it numbers in this order.
    pub struct Open {
        pub gpus: Vec<u32>,
        pub process: Process,
        /// How long the session should outlive a broken connection. The server's default if absent.
        pub keep_seconds: Option<u64>,
    }

    /// What a client says about itself. It is shown, and never trusted.
    pub struct Process {
        pub command: String,
        pub host: String,
        pub pid: u32,
        /// The inode of its process-id namespace: `pid` means something only there.
        pub pid_namespace: u64,
        /// The same for all processes under one `run`.
        pub job: String,
    }

    pub struct Opened {
        pub session: String,
        /// Over TLS, what the link needs to reach the worker. On one host a socket comes with this reply instead.
        pub ticket: Secret,
        /// What the server allows of the time that was asked.
        pub keep_seconds: u64,
        pub cards: Vec<Card>,
    }

    /// An operator gets all sessions, a tenant its own, and a program token its tenant's on its GPUs.
    pub struct ListSessions {}

    pub struct SessionList {
        /// The oldest first.
        pub sessions: Vec<SessionInfo>,
    }

    pub struct SessionInfo {
        pub id: String,
        pub tenant: String,
        pub process: Process,
        /// "starting", "running", "waiting", "idle", "swapped" or "ending". A newer server may have more states.
        pub state: String,
        /// "shared-memory" or "tls".
        pub link: String,
        pub age_seconds: u64,
        pub keep_seconds: u64,
        /// Told to operators only.
        pub worker_pid: Option<u32>,
        pub gpus: Vec<SessionGpu>,
        pub swap_ins: SwapIns,
    }

    /// How often a session's memory has been brought back to the card, and the last time's size and length.
    pub struct SwapIns {
        pub count: u64,
        pub last_bytes: u64,
        pub last_seconds: f64,
    }

    pub struct SessionGpu {
        pub index: u32,
        pub used_bytes: u64,
        /// What is set aside for the session: its allocations, and its credit for more.
        pub granted_bytes: u64,
        /// Of what is used: what is on the card, and what is not.
        pub resident_bytes: u64,
        pub swapped_bytes: u64,
    }

    /// Ends a session. Answered when its memory is free.
    pub struct Kill {
        pub session: String,
    }

    /// Stops new sessions, or with `cancel` takes them again.
    pub struct Drain {
        pub cancel: bool,
    }

    pub struct Drained {
        /// How many are left.
        pub sessions: u32,
    }

    /// Ends all sessions and the server.
    pub struct Stop {}
}

/// A value that `Debug` does not show.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Secret(pub serde_json::Value);

impl std::fmt::Debug for Secret {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("(secret)")
    }
}

impl Gpu {
    /// How many programs a new one may have to take turns with.
    pub fn rivals(&self) -> u32 {
        self.sessions.saturating_sub(self.resting).saturating_add(self.expected)
    }

    /// How short of room a new program would be, for ranking GPUs: 0 if it could have three quarters of the size that
    /// it sees, and 1 more for each halving. The steps are coarse so that load decides among GPUs with similar room.
    pub fn shortage(&self) -> u32 {
        let ample_bytes = self.memory_bytes / 4 * 3;
        if self.room_bytes >= ample_bytes { 0 } else { 1 + (ample_bytes / self.room_bytes.max(1)).ilog2() }
    }
}

impl Card {
    pub fn attribute(&self, attribute: outboard_abi::cuda::CUdevice_attribute) -> Option<i32> {
        *self.attributes.get(attribute as usize)?
    }

    /// Major and minor.
    pub fn compute_capability(&self) -> (i32, i32) {
        use outboard_abi::cuda::*;
        let part = |attribute| self.attribute(attribute).unwrap_or(0);
        (part(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR), part(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR))
    }
}
