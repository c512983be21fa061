//! Other programs of this machine: finding their files, starting them, and ending what they leave behind.

#![deny(unsafe_code)]
#![warn(missing_docs)]

pub mod children;
mod files;
mod start;

pub use files::{content_hash, find_program};
pub use start::{spawn_in_own_session, this_program};
