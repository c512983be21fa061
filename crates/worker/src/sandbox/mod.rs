//! Confines a worker before the driver starts, since a tenant's kernels may be able to take the process over.
//!
//! The worker gives up root, Landlock limits which files it reaches, and seccomp limits which system calls it makes.

mod calls;
mod confine;
mod files;
mod jit_cache;
#[allow(unsafe_code)]
mod refusals;

pub use confine::{ServerConventions, enter, enter_for_mps};
pub use jit_cache::JitCache;
