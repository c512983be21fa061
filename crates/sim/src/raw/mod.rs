//! Safe types over raw memory, the caller's pointers and the C library.
//!
//! Each `unsafe` constructor here says what its caller must guarantee. All else is safe for every argument.

mod bytes;
mod caller;
mod pages;
pub mod system;

pub use bytes::{Access, Bytes};
pub use caller::{CallerMemory, HostFunction, JitLogs, Verbatim};
pub use pages::{Pages, ReservedPages};
