//! The saved list of servers, talking to them, choosing GPUs, and the tokens that programs get for those.
//!
//! This crate runs inside other people's processes: it has no async runtime, installs no signal handler, and keeps
//! no thread or descriptor beyond the values that it returns, one note of the GPUs that it chose, and a lock for
//! each tunnel that it uses.
#![forbid(unsafe_code)]

mod attach;
pub mod choose;
mod connection;
pub mod container;
pub mod job;
mod note;

pub mod servers;
pub mod stats;

pub use attach::{AttachError, Attached, Device, Session, attach, chosen, distinct_ids};
pub use connection::{Connection, ControlError};
pub use outboard_program_token as program_token;
