//! Each tenant's caches in the state folder: a file of uploads and code in `caches/`, and a folder of compiled code in
//! `jit/`. A worker is given its own tenant's caches and no others, so no tenant can learn what another has sent.
//!
//! A cache is named after its token. So a new token of the same name starts with no cache, and a cache that no token
//! accounts for can be deleted, however long ago its token went.

mod folders;
mod owner;
mod store;
mod sweep;

pub(crate) use store::{Caches, Lease};
pub(crate) use sweep::Sweeper;
pub use sweep::delete_orphans;
