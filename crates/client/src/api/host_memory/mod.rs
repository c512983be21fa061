//! The calls on host memory.

pub mod managed;
pub mod pinned;
