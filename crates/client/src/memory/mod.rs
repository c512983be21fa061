//! Device memory. The client chooses every address, and keeps the one table of what lies where.
//!
//! All memory is paid from a device's [`credit`]. Most allocations are cut from the device's [`heap`]. When neither has
//! enough, [`reclaim`] looks for memory that is no longer needed, and only then is a call out of memory.

pub mod allocations;
pub mod allocator;
pub mod credit;
pub mod deferred;
pub mod graph_allocator;
pub mod graph_holdings;
pub mod graph_pages;
pub mod heap;
pub mod host_pools;
pub mod location;
pub mod mappings;
pub mod pools;
pub mod reclaim;
