//! Control requests about a server's GPUs: listing them, and choosing among them.

use outboard_abi::cuda::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CUdevice_attribute,
};

use super::class::Class;
use super::request::Request;

requests! {
    "gpus" ListGpus -> GpuList, repeatable;
    "place" PlaceJob -> JobPlacement, repeatable;
}

messages! {
    /// Asks for the GPUs that the tenant may use.
    pub struct ListGpus {}

    /// The reply to [`ListGpus`].
    pub struct GpuList {
        /// The CUDA version of the server's driver, as `cuDriverGetVersion` gives it.
        pub cuda_version: i32,
        /// Whether the server refuses new sessions.
        pub draining: bool,
        /// The highest class that the caller's programs may ask for.
        pub highest_class: Class,
        /// The GPUs, in the server's order.
        pub gpus: Vec<Gpu>,
    }

    /// One GPU, as the tenant that asks sees it.
    pub struct Gpu {
        /// The GPU's number on this server.
        pub index: u32,
        /// What never changes about the GPU.
        pub card: Card,
        /// The size that this tenant's programs see as the card's.
        pub memory_bytes: u64,
        /// What a new program of this tenant could allocate now, with nobody swapped out for it.
        pub free_bytes: u64,
        /// What such a program could allocate with others swapped out for it.
        pub room_bytes: u64,
        /// What the programs of all tenants have on the card.
        pub used_bytes: u64,
        /// The size that a tenant with no limit sees as the card's.
        pub pool_bytes: u64,
        /// How many sessions of all tenants use the GPU.
        pub sessions: u32,
        /// How many of those sessions have had no work for a while, and so are in nobody's way.
        pub resting: u32,
        /// How many programs were placed on the GPU and have not yet opened a session.
        pub expected: u32,
        /// Whether a new job of this tenant would have to wait: another job has the GPU exclusively, or the tenant is at
        /// its limit on GPUs.
        pub occupied: bool,
        /// Whether a job in the queue waits for the GPU.
        pub awaited: bool,
    }

    /// What never changes about a GPU.
    pub struct Card {
        /// The product's name, as `cuDeviceGetName` gives it.
        pub name: String,
        /// The card's UUID.
        pub uuid: [u8; 16],
        /// The card's PCI domain, bus and device.
        pub pci: [u32; 3],
        /// All of the card's memory.
        pub total_bytes: u64,
        /// Whether the card is the simulator's.
        pub simulated: bool,
        /// The card's attributes, by `CUdevice_attribute`. `None` stands where the driver refuses the number.
        pub attributes: Vec<Option<i32>>,
    }

    /// Has the server choose GPUs for a job, and count them as busier until the job arrives.
    ///
    /// Programs that start together thus spread out, though each may take seconds to reach its first CUDA call.
    pub struct PlaceJob {
        /// The numbers of the GPUs to choose from.
        pub candidates: Vec<u32>,
        /// How many GPUs the job needs.
        pub count: u32,
        /// The job's id, which its sessions will show.
        pub job: String,
    }

    /// The reply to [`PlaceJob`].
    pub struct JobPlacement {
        /// The numbers of the chosen GPUs.
        pub gpus: Vec<u32>,
    }
}

impl Gpu {
    /// Returns how many programs a new one may have to take turns with.
    pub fn rivals(&self) -> u32 {
        self.sessions.saturating_sub(self.resting).saturating_add(self.expected)
    }

    /// Returns how short of memory a new program would be, for ranking GPUs.
    ///
    /// The result is 0 if the program could have three quarters of the size that it sees, and 1 more for each halving.
    /// The steps are coarse so that load decides among GPUs with similar room. A GPU that the queue waits for counts as
    /// one step worse, and an occupied one as worse than any other.
    pub fn shortage(&self) -> u32 {
        if self.occupied {
            return 2 * u64::BITS;
        }
        let ample_bytes = self.memory_bytes / 4 * 3;
        let steps = if self.room_bytes >= ample_bytes { 0 } else { 1 + (ample_bytes / self.room_bytes.max(1)).ilog2() };
        steps + u32::from(self.awaited)
    }
}

impl Card {
    /// Returns one of the card's attributes, if the driver knows it.
    pub fn attribute(&self, attribute: CUdevice_attribute) -> Option<i32> {
        *self.attributes.get(attribute as usize)?
    }

    /// Returns the major and minor numbers of the card's compute capability.
    pub fn compute_capability(&self) -> (i32, i32) {
        let major = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR).unwrap_or(0);
        let minor = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR).unwrap_or(0);
        (major, minor)
    }
}
