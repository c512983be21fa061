//! What the worker knows of the clock of a client that traces, and the pauses that the client is to hear of.

use std::time::Instant;

use outboard_base::Map;
use outboard_protocol::calls::{Notice, PauseReason};

/// Two clocks are taken to drift apart by at most one part in so many.
const DRIFT_DIVISOR: i128 = 20_000;

/// The client's clock, and the pauses that have not ended. It does no I/O.
#[derive(Default)]
pub struct Timeline {
    /// A moment, and what the client's clock read then.
    reading: Option<(Instant, u64)>,
    pauses: Map<PauseReason, Instant>,
}

impl Timeline {
    /// Whether the client has told the time.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.reading.is_some()
    }

    /// Notes that the client's clock reads at least `client_ns` at `now`.
    ///
    /// A request that was held up gives too low a reading, so the highest counts. That one fades as fast as clocks
    /// drift, or a client whose clock is slow would stay ahead of itself.
    pub fn sync(&mut self, now: Instant, client_ns: u64) {
        let expected_ns = self.reading.map_or(0, |(then, reading_ns)| {
            let passed_ns = nanoseconds_between(then, now);
            saturate(i128::from(reading_ns) + passed_ns - passed_ns / DRIFT_DIVISOR)
        });
        self.reading = Some((now, client_ns.max(expected_ns)));
    }

    /// Returns what the client's clock reads `later_ns` after `moment`.
    pub fn client_ns(&self, moment: Instant, later_ns: i64) -> u64 {
        let Some((then, reading_ns)) = self.reading else { return 0 };
        saturate(i128::from(reading_ns) + nanoseconds_between(then, moment) + i128::from(later_ns))
    }

    /// Notes whether a reason for a pause holds at `now`. Returns the notice of a pause that has ended.
    pub fn note_pause(&mut self, now: Instant, reason: PauseReason, holds: bool) -> Option<Notice> {
        if holds {
            self.pauses.entry(reason).or_insert(now);
            return None;
        }
        let start = self.pauses.remove(&reason)?;
        Some(Notice::Pause { reason, span_ns: self.client_ns(start, 0)..self.client_ns(now, 0) })
    }
}

fn nanoseconds_between(from: Instant, to: Instant) -> i128 {
    to.saturating_duration_since(from).as_nanos() as i128 - from.saturating_duration_since(to).as_nanos() as i128
}

fn saturate(nanoseconds: i128) -> u64 {
    nanoseconds.clamp(0, u64::MAX.into()) as u64
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_fastest_request_tells_the_time_until_it_has_faded() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let mut timeline = Timeline::default();
        timeline.sync(at(0), 5_000_000_000);
        timeline.sync(at(1), 5_002_000_000);
        assert_eq!(timeline.client_ns(at(0), 7), 5_001_000_007);
        timeline.sync(at(1001), 5_500_000_000);
        assert_eq!(timeline.client_ns(at(1001), 0), 6_001_950_000);
    }

    #[test]
    fn a_pause_is_reported_once_when_it_ends() {
        let start = Instant::now();
        let mut timeline = Timeline::default();
        timeline.sync(start, 100);
        let reason = PauseReason::Parked;
        let steps = [(0, false), (10, true), (20, true), (30, false), (40, false)];
        let notices = steps.map(|(at, holds)| timeline.note_pause(start + Duration::from_nanos(at), reason, holds));
        assert_eq!(notices, [None, None, None, Some(Notice::Pause { reason, span_ns: 110..130 }), None]);
    }
}
