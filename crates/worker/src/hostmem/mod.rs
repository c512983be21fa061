//! Host memory that the GPU can reach: the program's pinned memory, mirrors of the client's memory, and staging.

mod budget;
mod host_memory;
mod mirrors;
mod staging;

pub use host_memory::HostMemory;
pub use mirrors::{GpuActivity, Mirrors};
