//! Sleeping and waking, also between processes. Publishing to a thread that is awake costs one load, and no fence.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence, fence};
use std::time::{Duration, Instant};

use rustix::thread::futex;

use crate::socket::timespec;

/// [`Event::published`] has no fence, which would stall every send until the other core gave up its cache lines. So a
/// thread that is falling asleep can miss a store still on its way, while the publisher misses that it sleeps. Stores
/// land within about a microsecond: the sleeper looks this many more times, and once more after its first nap.
const SECOND_LOOKS: u32 = 32;
const FIRST_NAP: Duration = Duration::from_millis(5);
/// A peer can write to the futex and so swallow a wake-up. This bounds the harm.
const LONGEST_NAP: Duration = Duration::from_secs(5);

const AMPLE_SPIN: Duration = Duration::from_micros(300);
/// After this long, a wake-up is under 1% of the time.
const LONGEST_SPIN: Duration = Duration::from_millis(15);

/// Keeps a value off its neighbours' cache lines, which processors fetch in pairs.
#[repr(C, align(128))]
pub(crate) struct Apart<T>(pub T);

/// Where one thread at a time sleeps. Any bytes are a valid `Event`, and zeroes are a fresh one.
#[repr(C)]
pub(crate) struct Event {
    asleep: Apart<AtomicU32>,
    mutes: Apart<AtomicU32>,
}

impl Event {
    /// Sleeps until `ready` or the deadline.
    pub fn wait(&self, deadline: Option<Instant>, mut ready: impl FnMut() -> bool) {
        let mut armed_at = None;
        while !ready() {
            let now = Instant::now();
            let left = deadline.map_or(LONGEST_NAP, |deadline| deadline.saturating_duration_since(now));
            if left.is_zero() {
                break;
            }
            if self.asleep.0.swap(1, SeqCst) != 1 {
                armed_at = Some(now);
            }
            fence(SeqCst);
            let settled = now - *armed_at.get_or_insert(now) >= FIRST_NAP;
            let look = |_| {
                std::hint::spin_loop();
                ready()
            };
            if (0..SECOND_LOOKS).any(look) {
                break;
            }
            let nap = left.min(if settled { LONGEST_NAP } else { FIRST_NAP });
            let _ = futex::wait(&self.asleep.0, futex::Flags::empty(), 1, Some(&timespec(nap)));
        }
        if armed_at.is_some() {
            self.asleep.0.store(0, Relaxed);
        }
    }

    /// Wakes the sleeper, unless muted, after a store that it waits for.
    #[inline]
    pub fn published(&self) {
        compiler_fence(SeqCst);
        if self.asleep.0.load(Relaxed) != 0 {
            fence(SeqCst);
            if self.mutes.0.load(Relaxed) == 0 {
                self.wake();
            }
        }
    }

    /// Wakes the sleeper, even if muted.
    pub fn wake(&self) {
        fence(SeqCst);
        if self.asleep.0.load(Relaxed) != 0 && self.asleep.0.swap(0, SeqCst) != 0 {
            self.wake_regardless();
        }
    }

    /// Wakes the sleeper, whatever the peer has written to the futex.
    pub fn wake_regardless(&self) {
        self.asleep.0.swap(0, SeqCst);
        let _ = futex::wake(&self.asleep.0, futex::Flags::empty(), i32::MAX as u32);
    }

    pub fn mute(&self) {
        self.mutes.0.fetch_add(1, SeqCst);
    }

    pub fn is_muted(&self) -> bool {
        self.mutes.0.load(Relaxed) != 0
    }

    /// Returns whether that was the last mute. If so, the caller must look for what was published meanwhile.
    pub fn unmute(&self) -> bool {
        let last = self.mutes.0.fetch_sub(1, SeqCst) == 1;
        fence(SeqCst);
        last
    }
}

/// Polls for about as long as a few wake-ups take, if the machine has cores to spare. Returns whether it became ready.
///
/// With 8 cores or more, that time starts anew whenever `expected` holds, up to [`LONGEST_SPIN`].
pub(crate) fn spin_briefly(mut ready: impl FnMut() -> bool, mut expected: impl FnMut() -> bool) -> bool {
    static BUDGET: OnceLock<Duration> = OnceLock::new();
    let budget = *BUDGET.get_or_init(|| match std::thread::available_parallelism().map_or(1, usize::from) {
        ..4 => Duration::ZERO,
        4..8 => Duration::from_micros(50),
        _ => AMPLE_SPIN,
    });
    let start = Instant::now();
    let mut until = budget;
    while start.elapsed() < until {
        for _ in 0..16 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        // The thread that we wait for may be queued on this very core.
        std::thread::yield_now();
        if budget == AMPLE_SPIN && until < start.elapsed() + budget / 2 && expected() {
            until = (start.elapsed() + budget).min(LONGEST_SPIN);
        }
    }
    false
}
