//! Sums up each round of the dispatcher for the scheduler: whether the session has work, and what it waits for.

use std::time::{Duration, Instant};

use super::conditions::MemoryRequest;
use super::readiness::Readiness;

/// A session counts as having work for this long after its last.
const WORK_LINGERS_FOR: Duration = Duration::from_millis(25);
/// A session that has waited for other sessions this long tells its user why.
const EXPLAIN_AFTER: Duration = Duration::from_secs(3);

/// Why the scheduler holds a session back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitReason {
    /// The tenant is ahead of its share of the time.
    TimeShare,
    /// Other sessions hold the memory that this one needs.
    Memory,
}

/// What one round has shown.
pub struct RoundSummary {
    /// Whether the session has work, or had some a moment ago.
    pub has_work: bool,
    /// The memory that a parked call needs beyond what the session has.
    pub wanted_memory: Option<MemoryRequest>,
    /// The reason for a long wait. It is given once in a session's life.
    pub reason_to_explain: Option<WaitReason>,
}

/// What has been seen in the current round.
#[derive(Default)]
struct Round {
    has_allowed: bool,
    has_held_back: bool,
    wanted_memory: Option<MemoryRequest>,
}

/// The record of how a session's calls have fared with the scheduler.
#[derive(Default)]
pub struct Activity {
    round: Round,
    /// When the session last had work, unless that is longer ago than [`WORK_LINGERS_FOR`].
    last_work: Option<Instant>,
    is_waiting: bool,
    /// Since when the session has done nothing but wait for other sessions.
    waiting_for_others_since: Option<Instant>,
    has_explained: bool,
}

impl Activity {
    /// Records how a call has been judged. Returns whether the call may be made.
    #[inline]
    pub fn record(&mut self, readiness: Readiness) -> bool {
        match readiness {
            Readiness::Ready => true,
            Readiness::Waiting => false,
            Readiness::Allowed => {
                self.round.has_allowed = true;
                true
            }
            Readiness::HeldBack(request) => {
                self.round.has_held_back = true;
                self.round.wanted_memory = request.or(self.round.wanted_memory);
                false
            }
        }
    }

    /// Ends a round at the time `now`.
    pub fn end_round(&mut self, now: Instant, gpu: GpuState) -> RoundSummary {
        let round = std::mem::take(&mut self.round);
        let is_running = round.has_allowed || gpu.is_in_use;
        if is_running || round.has_held_back {
            self.last_work = Some(now);
        } else if self.last_work.is_some_and(|last| now - last >= WORK_LINGERS_FOR) {
            self.last_work = None;
        }

        self.is_waiting = round.has_held_back && !is_running;
        let mut reason_to_explain = None;
        if self.is_waiting && !gpu.is_swapping_unhindered {
            let since = *self.waiting_for_others_since.get_or_insert(now);
            if now - since >= EXPLAIN_AFTER && !self.has_explained {
                self.has_explained = true;
                let lacks_memory = !gpu.is_all_resident || round.wanted_memory.is_some();
                reason_to_explain = Some(if lacks_memory { WaitReason::Memory } else { WaitReason::TimeShare });
            }
        } else {
            self.waiting_for_others_since = None;
        }
        RoundSummary { has_work: self.last_work.is_some(), wanted_memory: round.wanted_memory, reason_to_explain }
    }

    /// Whether the session did nothing but wait for the scheduler in the last round.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    /// Returns when the session will stop counting as having work, unless it gets more.
    pub fn work_expiry(&self) -> Option<Instant> {
        Some(self.last_work? + WORK_LINGERS_FOR)
    }
}

/// What the session has on the GPU at the end of a round.
#[derive(Clone, Copy)]
pub struct GpuState {
    /// Whether work in the driver may be touching device memory.
    pub is_in_use: bool,
    /// Whether all of the session's device memory is on the card.
    pub is_all_resident: bool,
    /// Whether that memory is leaving the card to be parked, or has room and is coming back.
    pub is_swapping_unhindered: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: GpuState = GpuState { is_in_use: false, is_all_resident: true, is_swapping_unhindered: false };

    #[test]
    fn a_session_has_work_until_shortly_after_its_last_call() {
        let start = Instant::now();
        let mut activity = Activity::default();
        activity.record(Readiness::Ready);
        assert!(!activity.end_round(start, IDLE).has_work, "a call that asks nothing of the scheduler is no work");
        activity.record(Readiness::Allowed);
        assert!(activity.end_round(start, IDLE).has_work);
        assert!(activity.end_round(start + Duration::from_millis(24), IDLE).has_work);
        assert!(!activity.end_round(start + Duration::from_millis(25), IDLE).has_work);
    }

    #[test]
    fn a_long_wait_is_explained_once() {
        let start = Instant::now();
        let request = MemoryRequest { device: 0, bytes: 1 };
        let mut activity = Activity::default();
        let mut reason_after = |seconds| {
            activity.record(Readiness::HeldBack(Some(request)));
            let summary = activity.end_round(start + Duration::from_secs(seconds), IDLE);
            assert_eq!(summary.wanted_memory, Some(request));
            summary.reason_to_explain
        };
        let reasons = [reason_after(0), reason_after(2), reason_after(3), reason_after(9)];
        assert_eq!(reasons, [None, None, Some(WaitReason::Memory), None]);
    }

    #[test]
    fn a_slow_return_to_the_card_is_not_blamed_on_other_sessions() {
        let start = Instant::now();
        let mut activity = Activity::default();
        let mut reason_after = |seconds, is_swapping_unhindered| {
            activity.record(Readiness::HeldBack(None));
            let gpu = GpuState { is_all_resident: false, is_swapping_unhindered, ..IDLE };
            let summary = activity.end_round(start + Duration::from_secs(seconds), gpu);
            assert!(activity.is_waiting());
            summary.reason_to_explain
        };
        let reasons = [reason_after(0, true), reason_after(9, true), reason_after(10, false), reason_after(13, false)];
        assert_eq!(reasons, [None, None, None, Some(WaitReason::Memory)]);
    }
}
