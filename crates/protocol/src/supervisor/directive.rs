//! What the scheduler and a worker tell each other.
//!
//! Each message is the sender's whole state, so a newer message makes up for any that was lost. Lists follow the
//! session's own order of devices.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Which of a session's work may go to the driver. In no state may any go while some of its memory is off the card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunState {
    /// All work may go.
    #[default]
    Running,
    /// Each stream may make one call at a time, with this pause after each. The session is meant to stop, but a kernel
    /// of another process in its gang may be waiting for its work.
    Stepping(Duration),
    /// No work may go.
    Paused,
    /// No work may go, and the memory beyond the allowance is to leave the card.
    Evicting,
}

/// What the scheduler allows a worker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Directive {
    /// A number that grows with each new directive. A worker ignores a directive that is older than its last.
    pub serial: u64,
    /// Which work may go to the driver.
    pub run_state: RunState,
    /// Whether the session may be paused soon, so that only a short time's work should be in the driver.
    pub is_paced: bool,
    /// The allowance on each device. The worker takes no memory that would bring it above the allowance on the card.
    /// Within the allowance, the worker brings back what is swapped out.
    pub allowed_bytes: Vec<u64>,
    /// How much memory the worker may be told to evict, and so should have host memory ready for.
    pub ready_bytes: u64,
    /// How much of the evicted memory may stay in host memory, if the rest has a place on disk.
    pub host_bytes: Option<u64>,
    /// The busy word in which the worker is to show whether it has work.
    #[serde(default)]
    pub own_word: Option<BusyWord>,
    /// The busy words of the sessions that go first. While there are any, very little work should be in the driver.
    /// While one of them is set, no work should go there.
    #[serde(default)]
    pub gives_way_to: Vec<BusyWord>,
}

impl Directive {
    /// Returns the allowance on one of the session's devices.
    pub fn allowed_bytes_on(&self, device: u32) -> u64 {
        self.allowed_bytes.get(device as usize).copied().unwrap_or(0)
    }
}

/// The number of a word in a page that a server's workers share. The word is 1 while its session has work, and else 0.
///
/// A worker that gives way reads these words itself, since a message through the server would take too long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BusyWord(pub u16);

impl BusyWord {
    /// How many words the page has.
    pub const COUNT: u16 = 1024;
}

/// What a worker is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The serial of the directive that the worker follows.
    pub serial: u64,
    /// Whether the session has work, or had some a moment ago.
    pub has_work: bool,
    /// Whether any work is in the driver. The worker reports that only in states other than [`RunState::Running`].
    pub has_work_in_driver: bool,
    /// The session's memory on each device.
    pub devices: Vec<Usage>,
    /// For how much of the last moments the session's busy word was set, in percent.
    #[serde(default)]
    pub busy_percent: u8,
}

/// A session's memory on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The program's allocations, wherever they are.
    pub used_bytes: u64,
    /// The part of the allocations that is off the card, or still on its way back.
    pub swapped_bytes: u64,
    /// What the session has on the card, its context included.
    pub resident_bytes: u64,
    /// What must be on the card for the next call to run.
    pub need_bytes: u64,
    /// What the card turned out to lack, although the allowance covers it.
    pub short_bytes: u64,
}
