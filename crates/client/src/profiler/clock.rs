//! The profiler's clock, which is the wall clock unless the profiler gives its own.

use std::ops::Range;

use outboard_base::units::wall_clock;
use parking_lot::Mutex;

use crate::sys::os;
use crate::sys::profiler_hooks::ClockHook;

/// A thread may be interrupted between two clocks, so the closest of so many readings counts.
const READINGS: usize = 3;

/// What the monotonic clock and the profiler's read at one moment.
#[derive(Clone, Copy)]
struct Reading {
    monotonic_ns: u64,
    ticks: u64,
}

/// The profiler's own clock, and the reading from which its rate is measured.
static OWN_CLOCK: Mutex<Option<(ClockHook, Reading)>> = Mutex::new(None);

fn read(ticks: impl Fn() -> u64) -> Reading {
    let mut best = (u64::MAX, Reading { monotonic_ns: 0, ticks: 0 });
    for _ in 0..READINGS {
        let before_ns = os::monotonic_ns();
        let ticks = ticks();
        let took_ns = os::monotonic_ns() - before_ns;
        if took_ns < best.0 {
            best = (took_ns, Reading { monotonic_ns: before_ns + took_ns / 2, ticks });
        }
    }
    best.1
}

/// Returns the wall clock's nanoseconds, as `cuptiGetTimestamp` does.
pub fn wall_clock_ns() -> u64 {
    wall_clock().as_nanos() as u64
}

/// Has records use the profiler's own clock, or else the wall clock.
pub fn set_own(hook: Option<ClockHook>) {
    *OWN_CLOCK.lock() = hook.map(|hook| (hook, read(|| hook.read())));
}

/// Turns recent times of the monotonic clock into the profiler's.
pub struct Conversion {
    now: Reading,
    ticks_per_ns: f64,
}

impl Conversion {
    /// Compares the two clocks now.
    pub fn new() -> Conversion {
        let Some((hook, first)) = *OWN_CLOCK.lock() else {
            return Conversion { now: read(wall_clock_ns), ticks_per_ns: 1.0 };
        };
        let now = read(|| hook.read());
        let passed_ns = (now.monotonic_ns - first.monotonic_ns).max(1);
        Conversion { now, ticks_per_ns: now.ticks.wrapping_sub(first.ticks) as f64 / passed_ns as f64 }
    }

    /// Converts a span.
    pub fn span(&self, span_ns: &Range<u64>) -> Range<u64> {
        let convert = |time_ns: u64| {
            let from_now_ns = time_ns.wrapping_sub(self.now.monotonic_ns) as i64;
            self.now.ticks.wrapping_add_signed((from_now_ns as f64 * self.ticks_per_ns) as i64)
        };
        convert(span_ns.start)..convert(span_ns.end)
    }
}
