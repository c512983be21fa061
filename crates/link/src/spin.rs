//! Busy-waiting before a thread sleeps, on machines that have cores to spare.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// How long a thread spins with 4 to 7 cores.
const SHORT_SPIN: Duration = Duration::from_micros(50);
/// How long a thread spins with 8 cores or more: about as long as a few wake-ups take.
const LONG_SPIN: Duration = Duration::from_micros(300);
/// The bound on a spin that is extended. After this long, a wake-up adds under 1% to the wait.
const LONGEST_SPIN: Duration = Duration::from_millis(15);
const POLLS_BETWEEN_YIELDS: u32 = 16;

/// How long a thread of this process spins.
static BUDGET: LazyLock<Duration> =
    LazyLock::new(|| match std::thread::available_parallelism().map_or(1, usize::from) {
        ..4 => Duration::ZERO,
        4..8 => SHORT_SPIN,
        _ => LONG_SPIN,
    });

/// Whether this process may use 8 cores or more.
pub(crate) fn has_many_cores() -> bool {
    *BUDGET == LONG_SPIN
}

/// Polls `ready` for a moment, and returns whether it became true.
///
/// With 8 cores or more, the moment starts anew whenever `likely_soon` returns true, up to [`LONGEST_SPIN`].
pub(crate) fn spin_briefly(mut ready: impl FnMut() -> bool, mut likely_soon: impl FnMut() -> bool) -> bool {
    let budget = *BUDGET;
    let start = Instant::now();
    let mut until = budget;
    while start.elapsed() < until {
        for _ in 0..POLLS_BETWEEN_YIELDS {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        // The thread that this one waits for may be queued on the same core.
        std::thread::yield_now();
        let may_extend = budget == LONG_SPIN && until < start.elapsed() + budget / 2;
        if may_extend && likely_soon() {
            until = (start.elapsed() + budget).min(LONGEST_SPIN);
        }
    }
    false
}

/// Makes a function that tells whether `position` has changed since the function was last called.
pub(crate) fn growth_detector(position: impl Fn() -> u64) -> impl FnMut() -> bool {
    let mut last_seen = 0;
    move || {
        let now = position();
        let has_grown = now != last_seen;
        last_seen = now;
        has_grown
    }
}
