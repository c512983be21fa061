//! Mirrors: the worker's copies of host memory of the client, which patches in both directions keep in step.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use outboard_abi::cuda::CUDA_ERROR_INVALID_VALUE;
use outboard_protocol::calls::polling::{Pass, PollSchedule};
use outboard_protocol::calls::shadow::{self, ShadowCopy};
use outboard_protocol::calls::{Malformed, Notice, PatchRound};

use crate::connection::ClientLink;
use crate::driver::{CudaResult, HostVisible};

/// Whether the session has work in the driver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GpuActivity {
    /// All work has been seen to finish.
    Idle,
    /// Some work may be unfinished.
    Busy,
}

/// The state of keeping mirrors in step while kernels run.
#[derive(Clone, Copy)]
struct Polling {
    schedule: PollSchedule,
    /// The GPU's activity in the dispatcher's last round.
    last_seen: GpuActivity,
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
    /// Whether the GPU has been busy since all mirrors were last compared.
    may_have_changes: bool,
    /// How many mirrors send their counters last.
    with_counters: usize,
}

impl Mirrors {
    /// Keeps memory in step with the client from now on.
    pub fn insert(&mut self, memory: &HostVisible) {
        self.shadows.entry(memory.start()).or_insert_with(|| memory.shadow_copy());
    }

    /// As [`Mirrors::insert`], for memory of which the client has these bytes already.
    pub fn insert_known(&mut self, memory: &HostVisible, bytes: &[u8]) {
        self.shadows.entry(memory.start()).or_insert_with(|| memory.shadow_copy()).start_from(bytes);
    }

    /// As [`Mirrors::insert`], for memory whose counters go last. No other mirror may have a part of it.
    pub fn insert_with_counters(&mut self, memory: &HostVisible) {
        self.shadows.insert(memory.start(), memory.shadow_copy().with_counters_last());
        self.with_counters += 1;
    }

    /// Whether a mirror has counters, for whose next step a kernel may be waiting.
    pub fn has_counters(&self) -> bool {
        self.with_counters > 0
    }

    /// Returns the address and the length of each mirror that has a part of a range.
    pub fn overlapping(&self, range: &Range<u64>) -> Vec<(u64, u64)> {
        let before_end = self.shadows.range(..range.end).rev().map(|(start, it)| (*start, it.len_bytes() as u64));
        before_end.take_while(|(start, len_bytes)| start + len_bytes > range.start).collect()
    }

    /// Whether a mirror starts at an address.
    pub fn contains(&self, address: u64) -> bool {
        self.shadows.contains_key(&address)
    }

    /// Forgets the mirror at an address, if there is one. This must come before its memory is unmapped.
    pub fn forget(&mut self, address: u64) {
        if self.shadows.remove(&address).is_some_and(|shadow| shadow.has_counters()) {
            self.with_counters -= 1;
        }
    }

    /// Returns the address and the length of each mirror.
    pub fn list(&self) -> Vec<(u64, usize)> {
        self.shadows.iter().map(|(address, shadow)| (*address, shadow.len_bytes())).collect()
    }

    /// Returns a part of the mirror at an address, as both ends know it.
    pub fn known_bytes(&self, address: u64, part: Range<usize>) -> Vec<u8> {
        self.shadows.get(&address).map(|shadow| shadow.known_bytes(part)).unwrap_or_default()
    }

    /// Stores bytes that the client has already, in the mirror at an address.
    pub fn overwrite(&mut self, address: u64, offset: usize, bytes: &[u8]) -> CudaResult {
        let shadow = self.shadows.get_mut(&address);
        shadow.and_then(|shadow| shadow.overwrite(offset, bytes)).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Sends the last stores of a GPU that has become idle, without waiting for the next pass.
    pub fn come_to_rest(&mut self, client: &mut ClientLink) {
        if let Some(polling) = self.polling.take() {
            self.send_all_changes(client);
            if polling.reported == GpuActivity::Busy {
                client.send(&Notice::GpuActivity { is_busy: false }, &[]);
            }
        }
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
        self.send_changes(Pass::All, client);
    }

    /// Sends what the GPU has changed in one mirror.
    pub fn send_changes_of(&mut self, address: u64, client: &mut ClientLink) {
        if let Some(shadow) = self.shadows.get_mut(&address) {
            shadow.collect_all();
            send_collected(address, shadow, client);
        }
    }

    /// Keeps mirrors moving in both directions while kernels run, as either side may be polling one.
    ///
    /// The program may poll for a kernel's last store without ever waiting. So the passes go on until all mirrors have
    /// been compared with the GPU idle.
    pub fn poll(&mut self, gpu: GpuActivity, has_card_mirrors: bool, client: &mut ClientLink) {
        let gpu = if self.shadows.is_empty() && !has_card_mirrors { GpuActivity::Idle } else { gpu };
        let is_busy = gpu == GpuActivity::Busy;
        self.may_have_changes |= is_busy;
        let Some(mut polling) = self.polling else {
            if is_busy {
                let total_bytes = self.shadows.values().map(ShadowCopy::len_bytes).sum();
                let schedule = PollSchedule::new(Instant::now(), total_bytes);
                self.polling = Some(Polling { schedule, last_seen: gpu, reported: GpuActivity::Idle });
            }
            return;
        };
        if self.has_counters() {
            polling.schedule.hurry_for_counters();
        }
        let start = Instant::now();
        let has_just_stopped = !is_busy && polling.last_seen == GpuActivity::Busy;
        polling.last_seen = gpu;
        if has_just_stopped || start >= polling.schedule.next_due() {
            if gpu != polling.reported {
                client.send(&Notice::GpuActivity { is_busy }, &[]);
                polling.reported = gpu;
            }
            if self.may_have_changes {
                let pass = polling.schedule.pass_at(start);
                self.send_changes(pass, client);
                polling.schedule.note_pass(pass, start, Instant::now());
            }
            // A kernel that is running may have stored something during the pass.
            self.may_have_changes |= is_busy;
        }
        let is_finished = !self.may_have_changes && polling.reported == GpuActivity::Idle;
        self.polling = if is_finished { None } else { Some(polling) };
    }

    /// Returns how soon [`Mirrors::poll`] has something to do, if ever.
    pub fn poll_timeout(&self) -> Option<Duration> {
        Some(self.polling?.schedule.next_due().saturating_duration_since(Instant::now()))
    }

    /// Sends the changes that a pass finds, in the order that lets data arrive before its flag.
    fn send_changes(&mut self, pass: Pass, client: &mut ClientLink) {
        let mut mirrors = Vec::from_iter(&mut self.shadows);
        mirrors.sort_by_key(|(address, shadow)| shadow::reading_order(**address, shadow.len_bytes()));
        let mut has_changes = false;
        for (_, shadow) in &mut mirrors {
            if pass.ends_before(shadow.len_bytes(), has_changes) {
                return;
            }
            has_changes |= shadow.collect_all();
        }
        if has_changes {
            // A change may be a flag for data in a card mirror.
            client.gate.await_refresh();
        }
        for (address, shadow) in mirrors.into_iter().rev() {
            send_collected(*address, shadow, client);
        }
        self.may_have_changes = false;
    }
}

fn send_collected(address: u64, shadow: &mut ShadowCopy, client: &mut ClientLink) {
    while let Some(patch) = shadow.take_patch() {
        client.send(&Notice::PatchMirror { address }, &patch);
    }
}
