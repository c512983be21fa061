//! Estimates how many calls of a stream make a short time's work.

use std::time::Duration;

/// How much work a paced stream may have in the driver.
const TARGET: Duration = Duration::from_millis(50);
/// Two calls are enough to keep the GPU fed with long ones.
const MIN_CALLS: u32 = 2;

/// How many of a stream's calls take about [`TARGET`].
#[derive(Clone, Copy)]
pub struct Window {
    calls: u32,
}

impl Default for Window {
    fn default() -> Window {
        Window { calls: 8 }
    }
}

impl Window {
    /// Returns the estimate.
    pub fn calls(self) -> u32 {
        self.calls
    }

    /// Learns from `calls` that were in the driver together, and took `time` to finish.
    pub fn observe(&mut self, calls: u32, time: Duration) {
        if time > TARGET {
            let fitting_calls = (f64::from(calls) * TARGET.div_duration_f64(time)) as u32;
            self.calls = self.calls.min(fitting_calls).max(MIN_CALLS);
        } else if time < TARGET / 2 {
            self.calls = self.calls.max(calls * 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_follows_the_length_of_the_calls_and_grows_only_when_used() {
        let mut window = Window::default();
        let mut after = |calls, milliseconds| {
            window.observe(calls, Duration::from_millis(milliseconds));
            window.calls()
        };
        assert_eq!(
            [after(1, 1), after(8, 1), after(16, 1), after(32, 40), after(32, 160), after(10, 9000)],
            [8, 16, 32, 32, 10, 2]
        );
    }
}
