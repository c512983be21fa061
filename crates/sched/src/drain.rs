//! Brings a set of streams, or of processes, to a point where none has work in the driver.
//!
//! Pausing them all may not be enough: one member's kernel can be spinning on another member's, which has not gone to
//! the driver yet. So when some members stay busy for long, the others go forward one call at a time until those have
//! finished. The timeout doubles with each such round. Otherwise long kernels that have nothing to do with each other
//! would take turns at being stuck for ever.

use std::time::Duration;

/// How long members may stay busy in the first round before they count as stuck.
const FIRST_TIMEOUT: Duration = Duration::from_millis(250);
/// How many pauses after a step fit into a round's timeout.
const PAUSES_PER_TIMEOUT: u32 = 256;

/// The progress of one set of members, of type `T`, towards having no work in the driver.
#[derive(Clone, Debug)]
pub struct Drain<T> {
    round_began: Duration,
    timeout: Duration,
    /// The members that were still busy at this round's timeout, and still are.
    stuck: Vec<T>,
}

impl<T: PartialEq> Drain<T> {
    /// Starts a drain at the time `now`, when all members have just been paused.
    pub fn new(now: Duration) -> Drain<T> {
        Drain { round_began: now, timeout: FIRST_TIMEOUT, stuck: Vec::new() }
    }

    /// Takes in which members have work in the driver at the time `now`.
    pub fn update(&mut self, now: Duration, busy: Vec<T>) {
        if !self.stuck.is_empty() {
            self.stuck.retain(|member| busy.contains(member));
            if self.stuck.is_empty() {
                self.round_began = now;
                self.timeout = self.timeout.saturating_mul(2);
            }
        } else if busy.is_empty() {
            self.round_began = now;
        } else if now.saturating_sub(self.round_began) >= self.timeout {
            self.stuck = busy;
        }
    }

    /// Returns how long a member pauses after each step.
    ///
    /// Without a pause, a member would take its next step before anybody had noticed that the last one was enough, and
    /// would then be stuck itself.
    pub fn step_pause(&self) -> Duration {
        self.timeout / PAUSES_PER_TIMEOUT
    }

    /// Whether a member may go forward, because another is stuck and may be waiting for it.
    pub fn may_step(&self, member: &T) -> bool {
        !self.stuck.is_empty() && !self.stuck.contains(member)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_others_step_while_one_is_stuck_and_the_next_round_is_longer() {
        let mut drain = Drain::new(Duration::ZERO);
        let mut stepping = |now_ms, busy: &[u8]| {
            drain.update(Duration::from_millis(now_ms), busy.into());
            Vec::from_iter([1, 2].into_iter().filter(|member| drain.may_step(member)))
        };
        assert_eq!([stepping(249, &[1]), stepping(250, &[1]), stepping(300, &[1, 2])], [vec![], vec![2], vec![2]]);
        assert_eq!([stepping(400, &[2]), stepping(899, &[2]), stepping(900, &[2])], [vec![], vec![], vec![1]]);
    }
}
