//! The conversations between a server and its own child processes: its workers, and the helpers for NVML and MPS.
//!
//! A tenant may be able to take over its worker, so the server trusts nothing that a worker sends. A worker can outlive
//! its server and be adopted by a later release, so all that follows the start of a session has a [`VERSION`].
//!
//! A worker has two sockets, so that an order never waits behind a question:
//! - On the first, which is the worker's standard input, the server sends a [`Setup`] and then `Order`s.
//! - On the second, the worker sends [`Started`] and then `WorkerMessage`s, and reads the answer to those that have
//!   one.
//!
//! The sockets, and the messages that name the link's types, need the crate's feature `channel`.

mod adoption;
#[cfg(feature = "channel")]
mod channel;
mod directive;
#[cfg(feature = "channel")]
mod messages;
mod mps;
mod parking;
mod setup;

pub use adoption::*;
#[cfg(feature = "channel")]
pub use channel::{Channel, MAX_FILES};
pub use directive::*;
#[cfg(feature = "channel")]
pub use messages::*;
pub use mps::*;
pub use parking::*;
pub use setup::*;

/// The version of the conversation with a worker that has a session. A server adopts only workers of its own version.
///
/// A new field with a default needs no new version. Nor does a new message that only newer workers send or are sent.
pub const VERSION: u32 = 2;
