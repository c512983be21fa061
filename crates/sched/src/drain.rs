//! Getting a set of streams, or of processes, to a point where none has work in the driver.
//!
//! Closing all their gates may not do: one's kernel can be spinning on another's, which has not gone in yet. So when
//! some stay busy for long, the others step forward until those have finished. The patience doubles with each round,
//! or long kernels that have nothing to do with each other would take it in turns for ever.

use std::time::Duration;

const FIRST_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Drain<T> {
    round_began: Duration,
    patience: Duration,
    stuck: Vec<T>,
}

impl<T: PartialEq> Drain<T> {
    pub fn new(now: Duration) -> Drain<T> {
        Drain { round_began: now, patience: FIRST_PATIENCE, stuck: Vec::new() }
    }

    pub fn update(&mut self, now: Duration, busy: Vec<T>) {
        if busy.is_empty() && self.stuck.is_empty() {
            self.round_began = now;
        } else if !self.stuck.is_empty() {
            self.stuck.retain(|member| busy.contains(member));
            if self.stuck.is_empty() {
                (self.round_began, self.patience) = (now, self.patience.saturating_mul(2));
            }
        } else if now.saturating_sub(self.round_began) >= self.patience {
            self.stuck = busy;
        }
    }

    /// The pause after each step. Without one, the next step would be taken before anybody had noticed that the last
    /// was enough, and the stepper would be stuck in its turn.
    pub fn step_pause(&self) -> Duration {
        self.patience / 256
    }

    pub fn may_step(&self, member: &T) -> bool {
        !self.stuck.is_empty() && !self.stuck.contains(member)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_others_step_while_one_is_stuck_and_the_next_round_is_longer() {
        let (mut drain, at) = (Drain::new(Duration::ZERO), Duration::from_millis);
        let mut stepping = |now, busy: &[u8]| {
            drain.update(at(now), busy.into());
            Vec::from_iter([1, 2].into_iter().filter(|member| drain.may_step(member)))
        };
        assert_eq!([stepping(249, &[1]), stepping(250, &[1]), stepping(300, &[1, 2])], [vec![], vec![2], vec![2]]);
        assert_eq!([stepping(400, &[2]), stepping(899, &[2]), stepping(900, &[2])], [vec![], vec![], vec![1]]);
    }
}
