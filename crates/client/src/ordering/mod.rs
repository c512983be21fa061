//! What work is unfinished, and what follows from that for waits and for back-pressure.
//!
//! This layer only decides. It has no socket, thread or clock: it is told of each call that was sent, and asks
//! [`Progress`](progress::Progress) whether a fence is done. So its tests run against a model of CUDA's ordering.

pub mod host_writes;
#[cfg(test)]
mod model_tests;
pub mod progress;
pub mod stream_set;
pub mod tracker;
pub mod upload_window;
