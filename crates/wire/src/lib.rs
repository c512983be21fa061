//! How calls, replies and control messages are encoded.

#![forbid(unsafe_code)]

#[macro_use]
mod macros;

pub mod control;
pub mod copies;
pub mod frame;
pub mod gang;
pub mod history;
mod id;
pub mod notice;
pub mod nvml;
pub mod objects;
pub mod request;
pub mod shapes;
pub mod squeeze;
pub mod twin;

use std::time::Duration;

pub use id::{Id, Kind, Map, Set};

/// How long either end polls before it sleeps. Waking a thread costs tens of microseconds, more than a launch and its
/// answer; but with few cores, a polling thread takes the core of the thread that it waits for.
#[derive(Clone, Copy)]
pub struct Spin {
    /// For more calls.
    pub idle: Duration,
    /// While the program waits for the GPU. After this long, two wake-ups are 1% of the wait.
    pub awaited: Duration,
}

impl Spin {
    pub fn for_this_machine() -> Spin {
        let [idle, awaited] = if has_spare_cores() { [2000, 20_000] } else { [20, 20] }.map(Duration::from_micros);
        Spin { idle, awaited }
    }
}

pub fn has_spare_cores() -> bool {
    std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= 4)
}
