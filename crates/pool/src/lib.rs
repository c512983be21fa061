//! The saved list of servers, talking to them, and choosing GPUs.
//!
//! This crate runs inside other people's processes: it has no async runtime, installs no signal handler, and leaves
//! no thread or descriptor behind when a call returns.
#![forbid(unsafe_code)]

mod attach;
pub mod files;
pub mod logging;
pub mod stats;

pub use attach::{AttachError, Attached, Device, Session, attach};
