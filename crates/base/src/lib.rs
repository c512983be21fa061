//! What every part of Outboard needs, and that knows nothing of GPUs or of the protocol: logging, units, text, files
//! and a few choices about threads.
//!
//! This crate also runs inside users' programs. It installs no signal handler, and starts a thread only in functions
//! that say so.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod collections;
pub mod descriptors;
pub mod files;
pub mod folders;
pub mod logging;
mod random;
pub mod spin;
pub mod stored;
pub mod text;
pub mod threads;
pub mod units;

pub use collections::{Map, Set};
pub use random::random;
