//! Device memory: what the server has granted, what is allocated and mapped, and swapping it off the card and back.

mod accounts;
mod allocations;
mod copy_streams;
mod device_memory;
mod kept_copies;
mod layout;
mod mirror_chunks;
mod overhead;
mod placeholders;
mod swap;
mod swap_store;

pub use accounts::Accounts;
pub use allocations::{Allocation, AllocationId, Provenance};
pub use device_memory::DeviceMemory;
pub use layout::{ImportLayout, Layout};
pub use mirror_chunks::{ChunkParts, ChunkTable, MirrorChunks, PlannedChunk};
pub use overhead::Overhead;
pub use swap::{GpuWork, Swap};
pub use swap_store::post_spill_file;
