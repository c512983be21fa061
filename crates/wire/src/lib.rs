//! How calls, replies and control messages are encoded.

#![forbid(unsafe_code)]

pub mod control;
pub mod copies;
pub mod frame;
mod id;
pub mod notice;
pub mod nvml;
pub mod objects;
pub mod request;
pub mod shapes;
pub mod squeeze;
pub mod twin;

pub use id::{Id, Kind, Map, Set};

/// How long either end polls before it sleeps. Waking a thread costs tens of microseconds, more than a launch and its
/// answer; but with few cores, a polling thread takes the core of the thread that it waits for.
pub fn spin_time() -> std::time::Duration {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::time::Duration::from_micros(if cores >= 4 { 2000 } else { 20 })
}
