//! The recent states of sessions, in bounded memory. This module reads no clock.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use outboard_protocol::control::SessionInfo;
use outboard_protocol::control::history::Span;

use super::tally::gpus_in_use;

const KEPT_MS: u64 = 15 * 60 * 1000;
const MAX_SPANS: usize = 20_000;

/// The timeline. A span is a time in which one session had one state on one GPU.
#[derive(Default)]
pub struct Spans {
    /// The spans that are over, in the order of their ends.
    closed: VecDeque<Span>,
    /// The spans that go on, by the session's id and the GPU.
    open: BTreeMap<(String, u32), Span>,
}

impl Spans {
    /// Adds a sample, which says that `sessions` were the same from `from_ms` to `to_ms`.
    pub fn extend(&mut self, sessions: &[SessionInfo], from_ms: u64, to_ms: u64) {
        let mut earlier = std::mem::take(&mut self.open);
        for session @ SessionInfo { id, tenant, state, .. } in sessions {
            for gpu in gpus_in_use(session).map(|gpu| gpu.index) {
                let span = match earlier.entry((id.clone(), gpu)) {
                    Entry::Occupied(same) if same.get().state == *state => Span { to_ms, ..same.remove() },
                    _ => {
                        Span { session: id.clone(), tenant: tenant.clone(), gpu, state: state.clone(), from_ms, to_ms }
                    }
                };
                self.open.insert((id.clone(), gpu), span);
            }
        }
        self.closed.extend(earlier.into_values());
        let too_old = self.closed.partition_point(|span| span.to_ms + KEPT_MS < to_ms);
        let too_many = self.closed.len().saturating_sub(MAX_SPANS);
        self.closed.drain(..too_old.max(too_many));
    }

    /// Returns the spans that end after `start_ms`, cut off there.
    pub fn since(&self, start_ms: u64) -> impl Iterator<Item = Span> {
        let recent = self.closed.iter().chain(self.open.values()).filter(move |span| span.to_ms > start_ms);
        recent.map(move |span| Span { from_ms: span.from_ms.max(start_ms), ..span.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::super::tally::tests::session;
    use super::*;

    #[test]
    fn a_span_lasts_while_the_state_does() {
        let mut spans = Spans::default();
        let looks = [["running", "waiting"], ["running", "waiting"], ["waiting", "running"], ["ending", "running"]];
        for (at, [a, b]) in (0..).step_by(10).zip(looks) {
            spans.extend(&[session("a", a, &[1]), session("b", b, &[1])], at, at + 10);
        }
        let shown = spans.since(5).map(|it| format!("{} {} {}-{}", it.tenant, it.state, it.from_ms, it.to_ms));
        assert_eq!(Vec::from_iter(shown), ["a running 5-20", "b waiting 5-20", "a waiting 20-30", "b running 20-40"]);
    }

    #[test]
    fn old_spans_go_and_their_number_is_bounded() {
        let mut spans = Spans::default();
        for at in 0..MAX_SPANS as u64 + 50 {
            spans.extend(&[session("a", ["running", "idle"][at as usize % 2], &[1])], at, at + 1);
        }
        assert_eq!(spans.since(0).count(), MAX_SPANS + 1);
        spans.extend(&[], 2 * KEPT_MS, 2 * KEPT_MS + 1);
        assert_eq!(spans.since(0).count(), 0);
    }
}
