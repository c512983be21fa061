//! What the scheduler and a worker tell each other. Each message is the sender's whole state, so a newer one makes up
//! for any that was lost. Lists follow the session's own order of devices.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Which of a session's work may go to the driver. None may while any of its memory is off the card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gate {
    #[default]
    Open,
    /// One call at a time in each stream, with this pause after it, since another process's kernel may be waiting.
    Step(Duration),
    Closed,
    /// Closed, and memory beyond the allowance is to leave the card.
    Evict,
}

/// What a worker may do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// Counts up. Terms that are older than the last are ignored.
    pub serial: u64,
    pub gate: Gate,
    /// The gate may close soon, so only a short time's work should be in the driver.
    pub paced: bool,
    /// The worker takes nothing that would bring it above this on the card. Within it, it restores what is swapped.
    pub allowed_bytes: Vec<u64>,
    /// How much it may be told to evict, and should have room ready for.
    pub ready_bytes: u64,
    /// How much of what it evicts may be in host memory, if the rest has a place on disk.
    pub host_bytes: Option<u64>,
}

/// What a worker is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// Of the terms that it keeps to.
    pub serial: u64,
    /// It has work, or had some a moment ago.
    pub wants: bool,
    /// Work is in the driver. Told only while the gate is not open.
    pub working: bool,
    pub devices: Vec<Usage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The program's allocations, wherever they are.
    pub used_bytes: u64,
    pub swapped_bytes: u64,
    /// On the card, with the context.
    pub resident_bytes: u64,
    /// What must be on the card for the next call to run.
    pub need_bytes: u64,
    /// What the card turned out to lack, although the allowance covers it.
    pub short_bytes: u64,
}
