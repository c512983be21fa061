//! Estimates how many calls of a stream make a short time's work.

use std::time::Duration;

use outboard_protocol::supervisor::Directive;

/// How much of each stream's work may be in the driver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pacing {
    /// Only the driver's own limit applies.
    Unpaced,
    /// The session may be paused soon.
    Paced,
    /// A session of a higher class may have work at any moment.
    Tight,
}

impl Pacing {
    /// Returns the pacing that a directive asks for.
    #[inline]
    pub fn of(directive: &Directive) -> Pacing {
        match (directive.gives_way_to.is_empty(), directive.is_paced) {
            (false, _) => Pacing::Tight,
            (true, true) => Pacing::Paced,
            (true, false) => Pacing::Unpaced,
        }
    }
}

/// How many of a stream's calls take about `target`.
#[derive(Clone, Copy)]
struct Window {
    target: Duration,
    min_calls: u32,
    calls: u32,
}

impl Window {
    fn observe(&mut self, calls: u32, time: Duration) {
        if time > self.target {
            let fitting_calls = (f64::from(calls) * self.target.div_duration_f64(time)) as u32;
            self.calls = self.calls.min(fitting_calls).max(self.min_calls);
        } else if time < self.target / 2 {
            self.calls = self.calls.max(calls * 2);
        }
    }
}

/// A stream's window for each kind of pacing.
#[derive(Clone, Copy)]
pub struct Windows {
    paced: Window,
    tight: Window,
}

impl Default for Windows {
    fn default() -> Windows {
        Windows {
            // Two calls are enough to keep the GPU fed with long ones.
            paced: Window { target: Duration::from_millis(50), min_calls: 2, calls: 8 },
            tight: Window { target: Duration::from_micros(300), min_calls: 1, calls: 1 },
        }
    }
}

impl Windows {
    /// Returns how many calls a paced stream may have in the driver.
    #[inline]
    pub fn calls(&self, pacing: Pacing) -> u32 {
        if pacing == Pacing::Tight { self.tight.calls } else { self.paced.calls }
    }

    /// Learns from `calls` that were in the driver together, and took `time` to finish.
    pub fn observe(&mut self, calls: u32, time: Duration) {
        self.paced.observe(calls, time);
        self.tight.observe(calls, time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_follows_the_length_of_the_calls_and_grows_only_when_used() {
        let mut windows = Windows::default();
        let mut after = |calls, milliseconds| {
            windows.observe(calls, Duration::from_millis(milliseconds));
            windows.calls(Pacing::Paced)
        };
        assert_eq!(
            [after(1, 1), after(8, 1), after(16, 1), after(32, 40), after(32, 160), after(10, 9000)],
            [8, 16, 32, 32, 10, 2]
        );
    }

    #[test]
    fn a_tight_window_holds_many_short_calls_or_one_long_one() {
        let mut windows = Windows::default();
        let mut after = |calls, microseconds| {
            windows.observe(calls, Duration::from_micros(microseconds));
            windows.calls(Pacing::Tight)
        };
        assert_eq!([after(1, 200), after(1, 20), after(16, 100), after(32, 200), after(32, 9000)], [1, 2, 32, 32, 1]);
    }
}
