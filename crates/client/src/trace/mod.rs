//! Records what a program does, for `run --trace` and for profilers. While nobody listens, a call pays one load for it.

pub mod calls;
pub mod file;
pub mod listeners;
pub mod operations;
