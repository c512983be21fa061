//! Building for the pool's architectures, and running tasks on all its GPUs.
//!
//! A job is a command [`template`] and one task for each of its [`inputs`]. The [`runner`] gives tasks to GPUs as its
//! `queue` decides, has a [`keeper`] process run each, and writes what happened to the [`store`].
#![deny(unsafe_code)]

pub mod arch;
pub mod compile;
mod database;
pub mod fingerprint;
pub mod hosts;
pub mod inputs;
mod interpreters;
pub mod keeper;
pub mod kubernetes;
mod queue;
pub mod report;
pub mod resume;
pub mod runner;
pub mod store;
pub mod template;
mod watch;
