//! Card mirrors: large allocations of managed and pinned memory whose mirror is device memory.
//!
//! The client *holds* a block if its pages are in this process. It holds all blocks of most mirrors. Of a *paged*
//! mirror it holds only what the program has touched lately, and fetches any other block when that is touched.

pub mod eviction;
pub mod fork;
pub mod life;
pub mod mirror;
pub mod pager;
pub mod receiving;
pub mod residence;
pub mod staging;
pub mod writes;
