//! Holds notices back until the client has what the GPU wrote to card mirrors.
//!
//! A notice that reveals the end of some work must follow that work's stores. Finding those stores takes a *refresh*,
//! which runs on the GPU while the dispatcher goes on. So such a notice, and all after it, wait here.

use std::collections::VecDeque;

use outboard_protocol::calls::Notice;

/// A notice that waits for a refresh.
struct Waiting {
    /// The number of that refresh.
    refresh: u64,
    notice: Notice,
    payload: Vec<u8>,
}

/// The notices that wait, and the count of refreshes. Refreshes are numbered from 1.
#[derive(Default)]
pub struct Gate {
    /// Whether the client holds any block of a card mirror, or has asked for one.
    pub has_holder: bool,
    /// How many calls have given the GPU work.
    work_count: u64,
    /// The value of `work_count` when a refresh last began with the GPU idle.
    refreshed_work_count: u64,
    wanted: u64,
    begun: u64,
    finished: u64,
    waiting: VecDeque<Waiting>,
    waiting_bytes: usize,
}

impl Gate {
    /// Counts a call that gives the GPU work.
    #[inline]
    pub fn count_work(&mut self) {
        self.work_count += 1;
    }

    /// Returns a number that changes whenever the GPU gets work.
    pub fn work_count(&self) -> u64 {
        self.work_count
    }

    /// Whether the GPU may have stored something that no refresh so far will find.
    pub fn is_stale(&self) -> bool {
        self.work_count != self.refreshed_work_count
    }

    /// Makes all later notices follow the GPU's stores so far.
    pub fn await_refresh(&mut self) {
        if self.has_holder {
            self.wanted = self.wanted.max(self.begun + u64::from(self.is_stale()));
        }
    }

    /// Whether notices are waiting for a refresh that has not begun.
    pub fn wants_refresh(&self) -> bool {
        self.wanted > self.begun
    }

    /// Notes that a refresh begins.
    pub fn begin_refresh(&mut self, is_gpu_idle: bool) {
        self.begun += 1;
        if is_gpu_idle {
            self.refreshed_work_count = self.work_count;
        }
    }

    /// Whether a notice has to wait.
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.wanted > self.finished
    }

    /// Returns the size of the waiting notices' payloads.
    pub(super) fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }

    /// Keeps a notice until the last wanted refresh has finished.
    pub(super) fn hold(&mut self, notice: Notice, payload: &[u8]) {
        self.waiting_bytes += payload.len();
        self.waiting.push_back(Waiting { refresh: self.wanted, notice, payload: payload.to_vec() });
    }

    /// Notes that the last refresh to begin has finished, and passes on the notices that were waiting for it.
    pub(super) fn finish_refresh(&mut self, mut send: impl FnMut(&Notice, &[u8])) {
        self.finished = self.begun;
        while let Some(next) = self.waiting.pop_front_if(|next| next.refresh <= self.finished) {
            self.waiting_bytes -= next.payload.len();
            send(&next.notice, &next.payload);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finish(gate: &mut Gate) -> Vec<u8> {
        let mut sent = Vec::new();
        gate.finish_refresh(|_, payload| sent.extend(payload));
        sent
    }

    #[test]
    fn a_notice_waits_for_a_refresh_that_began_after_its_work() {
        let mut gate = Gate { has_holder: true, ..Gate::default() };
        gate.count_work();
        gate.await_refresh();
        gate.hold(Notice::Piece, &[1]);
        gate.begin_refresh(true);
        gate.await_refresh();
        gate.hold(Notice::Piece, &[2]);
        gate.count_work();
        gate.await_refresh();
        gate.hold(Notice::Piece, &[3]);
        assert_eq!(finish(&mut gate), [1, 2]);
        assert!(gate.is_closed() && gate.wants_refresh());
        gate.begin_refresh(true);
        assert_eq!(finish(&mut gate), [3]);
        gate.await_refresh();
        assert!(!gate.is_closed());
    }
}
