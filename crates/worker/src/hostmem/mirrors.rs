//! Mirrors: the worker's copies of host memory of the client, which patches in both directions keep in step.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use outboard_protocol::calls::shadow::{POLLED_BYTES, ShadowCopy};
use outboard_protocol::calls::{Malformed, Notice, PatchRound};

use crate::connection::ClientLink;
use crate::driver::HostVisible;

/// How often small mirrors are sent while kernels run.
const POLL_EVERY: Duration = Duration::from_millis(1);

/// Whether the session has work in the driver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GpuActivity {
    /// All work has been seen to finish.
    Idle,
    /// Some work may be unfinished.
    Busy,
}

/// The state of keeping small mirrors in step while kernels run.
#[derive(Clone, Copy)]
struct Polling {
    next_send: Instant,
    /// What the client has been told of the GPU.
    reported: GpuActivity,
}

/// The table of a session's mirrors.
#[derive(Default)]
pub struct Mirrors {
    /// The shadow copy of each mirror, by its address.
    shadows: BTreeMap<u64, ShadowCopy>,
    complete_round: PatchRound,
    polling: Option<Polling>,
}

impl Mirrors {
    /// Keeps memory in step with the client from now on.
    pub fn insert(&mut self, memory: &HostVisible) {
        self.shadows.entry(memory.start()).or_insert_with(|| memory.shadow_copy());
    }

    /// Whether a mirror starts at an address.
    pub fn contains(&self, address: u64) -> bool {
        self.shadows.contains_key(&address)
    }

    /// Forgets the mirror at an address, if there is one. This must come before its memory is unmapped.
    pub fn forget(&mut self, address: u64) {
        self.shadows.remove(&address);
    }

    /// Stores the client's changes. A patch for a mirror that has gone, with its module for instance, is dropped.
    pub fn apply_patch(&mut self, address: u64, patch: &[u8]) -> Result<(), Malformed> {
        match self.shadows.get_mut(&address) {
            Some(shadow) => shadow.apply(patch),
            None => Ok(()),
        }
    }

    /// Notes that all patches of one of the client's rounds have arrived.
    pub fn end_round(&mut self, round: PatchRound) {
        self.complete_round = round;
    }

    /// Returns the last round of the client's patches that has arrived whole.
    pub fn complete_round(&self) -> PatchRound {
        self.complete_round
    }

    /// Sends what the GPU has changed in any mirror.
    pub fn send_all_changes(&mut self, client: &mut ClientLink) {
        for (address, shadow) in &mut self.shadows {
            send_patches(*address, shadow, client);
        }
    }

    /// Sends what the GPU has changed in one mirror.
    pub fn send_changes_of(&mut self, address: u64, client: &mut ClientLink) {
        if let Some(shadow) = self.shadows.get_mut(&address) {
            send_patches(address, shadow, client);
        }
    }

    /// While kernels run for long, keeps small mirrors moving in both directions, as either side may be polling one.
    pub fn poll(&mut self, gpu: GpuActivity, client: &mut ClientLink) {
        let gpu = if self.shadows.is_empty() { GpuActivity::Idle } else { gpu };
        let Some(polling) = self.polling else {
            if gpu == GpuActivity::Busy {
                self.polling = Some(Polling { next_send: Instant::now() + POLL_EVERY, reported: GpuActivity::Idle });
            }
            return;
        };
        if gpu == GpuActivity::Busy && Instant::now() < polling.next_send {
            return;
        }
        for (address, shadow) in &mut self.shadows {
            if shadow.len_bytes() <= POLLED_BYTES {
                send_patches(*address, shadow, client);
            }
        }
        if gpu != polling.reported {
            client.send(&Notice::GpuActivity { is_busy: gpu == GpuActivity::Busy }, &[]);
        }
        self.polling = match gpu {
            GpuActivity::Busy => Some(Polling { next_send: Instant::now() + POLL_EVERY, reported: gpu }),
            GpuActivity::Idle => None,
        };
    }
}

fn send_patches(address: u64, shadow: &mut ShadowCopy, client: &mut ClientLink) {
    let mut patch = Vec::new();
    for words in shadow.pieces() {
        shadow.diff(words, &mut patch);
        if !patch.is_empty() {
            client.send(&Notice::PatchMirror { address }, &patch);
            patch.clear();
        }
    }
}
