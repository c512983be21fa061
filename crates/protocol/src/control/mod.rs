//! The control conversation: what clients and commands ask of a server.
//!
//! A message is a 32-bit little-endian length and that much JSON. The client sends a [`Hello`], and then any number
//! of requests without having to wait. The server gives one [`Answer`] to each, in order.
//!
//! Both ends must speak the same [`PROTOCOL_VERSION`]. Within one version, this conversation can grow in two ways:
//! - A new field. Every message has defaults for the fields that it lacks, and ignores those that it does not know.
//!   A field is never renamed, retyped or given a new meaning.
//! - A new request. A server that lacks the request refuses it by name, and the connection goes on.

#[macro_use]
mod macros;

mod class;
mod encoding;
pub mod gang;
mod gpus;
mod hello;
pub mod history;
pub mod moves;
pub mod nvml;
pub mod peers;
pub mod pods;
pub mod pool;
pub mod queue;
mod request;
mod server;
mod sessions;
pub mod tokens;

pub use class::*;
pub use encoding::*;
pub use gpus::*;
pub use hello::*;
pub use request::*;
pub use server::*;
pub use sessions::*;
