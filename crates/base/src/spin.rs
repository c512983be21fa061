//! How long a client or a worker polls before it sleeps.
//!
//! Waking a thread costs tens of microseconds, which is more than a launch and its answer. With few cores, though, a
//! polling thread takes the core from the thread that it waits for.

use std::time::Duration;

/// The fewest cores on which a polling thread is in nobody's way.
const MIN_CORES_TO_POLL: usize = 4;

/// The times for which a thread polls before it sleeps.
#[derive(Clone, Copy, Debug)]
pub struct SpinPolicy {
    /// How long a worker polls for more calls.
    pub idle: Duration,
    /// How long either end polls while the program waits for the GPU.
    pub awaited: Duration,
}

impl SpinPolicy {
    /// Returns the policy that suits this machine's number of cores.
    pub fn for_this_machine() -> SpinPolicy {
        if has_spare_cores() {
            // In a wait of more than 20 ms, two wake-ups are less than 1% of the wait.
            SpinPolicy { idle: Duration::from_millis(2), awaited: Duration::from_millis(20) }
        } else {
            SpinPolicy { idle: Duration::from_micros(20), awaited: Duration::from_micros(20) }
        }
    }
}

/// Whether this process may use enough cores to keep some busy with polling or copying.
pub fn has_spare_cores() -> bool {
    std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= MIN_CORES_TO_POLL)
}
