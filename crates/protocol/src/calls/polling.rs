//! When an end compares its mirrors while kernels run, since the other end may be polling one of them.
//!
//! Small mirrors are compared often. A change there may be a flag, so the large mirrors are then compared too.
//! Otherwise the large ones get only a small share of the time.

use std::time::{Duration, Instant};

/// The size of the largest mirror that counts as small.
pub const SMALL_BYTES: usize = 64 << 10;
/// The shortest pause between two passes over the mirrors.
const MIN_PAUSE: Duration = Duration::from_millis(1);
/// The same, where a mirror has counters. Each step of NCCL's transfers waits for a pass at both ends.
const MIN_PAUSE_WITH_COUNTERS: Duration = Duration::from_micros(100);
/// How many times longer than its own duration a pass over all mirrors waits for the next, if no flag calls for one.
const LARGE_PAUSE_FACTOR: u32 = 8;

/// Returns how long to wait before looking for changes in large mirrors of `total_bytes`, if no flag calls for it.
///
/// `last_time` is how long that took before. Most kernels end before the pause does, so that their intermediate results
/// are never sent.
pub fn pause_for_large(total_bytes: usize, last_time: Duration) -> Duration {
    // A comparison reads about eight bytes in a nanosecond, so this is the usual pause after one.
    Duration::from_nanos(total_bytes as u64).max(last_time * LARGE_PAUSE_FACTOR).max(MIN_PAUSE)
}

/// Which mirrors a pass compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// The small ones, and the others only if a small one has changed.
    Small,
    /// All.
    All,
}

impl Pass {
    /// Whether this pass ends before a mirror, given whether it has found changes in the smaller ones.
    pub fn ends_before(self, len_bytes: usize, has_changes: bool) -> bool {
        self == Pass::Small && len_bytes > SMALL_BYTES && !has_changes
    }
}

/// The times of one end's next passes.
#[derive(Clone, Copy)]
pub struct PollSchedule {
    small_due: Instant,
    all_due: Instant,
    min_pause: Duration,
}

impl PollSchedule {
    /// Starts the schedule for mirrors of `total_bytes`. Most kernels end before their first pass is due.
    pub fn new(now: Instant, total_bytes: usize) -> PollSchedule {
        let all_due = now + pause_for_large(total_bytes, Duration::ZERO);
        PollSchedule { small_due: now + MIN_PAUSE, all_due, min_pause: MIN_PAUSE }
    }

    /// Shortens the pauses from now on, since a mirror has counters. They may come while kernels keep running.
    pub fn hurry_for_counters(&mut self) {
        self.min_pause = MIN_PAUSE_WITH_COUNTERS;
    }

    /// Returns the time of the next pass.
    pub fn next_due(&self) -> Instant {
        self.small_due
    }

    /// Returns what a pass that starts now compares.
    pub fn pass_at(&self, now: Instant) -> Pass {
        if now >= self.all_due { Pass::All } else { Pass::Small }
    }

    /// Notes a pass that has been made.
    pub fn note_pass(&mut self, pass: Pass, start: Instant, end: Instant) {
        let duration = end - start;
        self.small_due = end + duration.max(self.min_pause);
        if pass == Pass::All {
            self.all_due = end + duration * LARGE_PAUSE_FACTOR;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_mirrors_take_a_ninth_of_the_time() {
        let start = Instant::now();
        let mut schedule = PollSchedule::new(start, 800_000_000);
        let mut large_starts_ms = Vec::new();
        while large_starts_ms.len() < 3 {
            let now = schedule.next_due();
            let pass = schedule.pass_at(now);
            let mut duration = Duration::ZERO;
            if pass == Pass::All {
                large_starts_ms.push((now - start).as_millis());
                duration = Duration::from_millis(100);
            }
            schedule.note_pass(pass, now, now + duration);
        }
        assert_eq!(large_starts_ms, [800, 1700, 2600]);
    }
}
