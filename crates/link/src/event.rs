//! Sleeping and waking on a futex, also between processes.
//!
//! Publishing to a thread that is awake costs one load, with no fence and no system call.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence, fence};
use std::time::{Duration, Instant};

use rustix::thread::futex;

use crate::socket::timespec;

/// How many more times a thread tests its condition after it has announced that it will sleep.
///
/// [`Event::notify`] has no fence, which would stall every send until the other core gave up its cache lines. So a
/// thread that is falling asleep can miss a store that is still on its way, while the publisher misses that the thread
/// sleeps. Stores land within about a microsecond, so the rechecks find them, or else the test after [`FIRST_SLEEP`].
const RECHECKS: u32 = 32;
const FIRST_SLEEP: Duration = Duration::from_millis(5);
/// A peer can write to the futex and so swallow a wake-up. This bounds the harm.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

const AWAKE: u32 = 0;
const ASLEEP: u32 = 1;

/// A value that shares no cache line with its neighbours. Processors fetch lines of 64 bytes in pairs.
#[repr(C, align(128))]
pub(crate) struct CachePadded<T>(pub T);

/// Something that one thread at a time can sleep on. Any bytes are a valid `Event`, and zeroes are a new one.
#[repr(C)]
pub(crate) struct Event {
    /// The futex: [`ASLEEP`] from just before a thread sleeps until somebody wakes it.
    sleeper: CachePadded<AtomicU32>,
    /// While this count is above zero, [`Event::notify`] wakes nobody.
    mutes: CachePadded<AtomicU32>,
}

impl Event {
    /// Sleeps until `ready` returns true or `deadline` passes.
    pub fn wait(&self, deadline: Option<Instant>, mut ready: impl FnMut() -> bool) {
        let mut announced_at = None;
        while !ready() {
            let now = Instant::now();
            let time_left = deadline.map_or(LONGEST_SLEEP, |deadline| deadline.saturating_duration_since(now));
            if time_left.is_zero() {
                break;
            }
            let was_announced = self.sleeper.0.swap(ASLEEP, SeqCst) == ASLEEP;
            fence(SeqCst);
            let since = announced_at.filter(|_| was_announced).unwrap_or(now);
            announced_at = Some(since);
            if recheck(&mut ready) {
                break;
            }
            let longest = if now - since >= FIRST_SLEEP { LONGEST_SLEEP } else { FIRST_SLEEP };
            let timeout = timespec(time_left.min(longest));
            // Whatever ends the wait, the loop tests the condition again.
            let _ = futex::wait(&self.sleeper.0, futex::Flags::empty(), ASLEEP, Some(&timeout));
        }
        if announced_at.is_some() {
            self.sleeper.0.store(AWAKE, Relaxed);
        }
    }

    /// Wakes the sleeper, unless the event is muted. Call it after the store that the sleeper waits for.
    #[inline]
    pub fn notify(&self) {
        compiler_fence(SeqCst);
        if self.sleeper.0.load(Relaxed) != AWAKE {
            fence(SeqCst);
            if !self.is_muted() {
                self.wake();
            }
        }
    }

    /// Wakes the sleeper, even if the event is muted.
    pub fn wake(&self) {
        fence(SeqCst);
        if self.sleeper.0.load(Relaxed) == AWAKE {
            return;
        }
        if self.sleeper.0.swap(AWAKE, SeqCst) != AWAKE {
            self.force_wake();
        }
    }

    /// Wakes the sleeper, whatever the peer has written to the futex. Always costs a system call.
    pub fn force_wake(&self) {
        self.sleeper.0.swap(AWAKE, SeqCst);
        let _ = futex::wake(&self.sleeper.0, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Makes [`Event::notify`] do nothing until the matching [`Event::unmute`].
    pub fn mute(&self) {
        self.mutes.0.fetch_add(1, SeqCst);
    }

    /// Whether some thread has muted the event.
    #[inline]
    pub fn is_muted(&self) -> bool {
        self.mutes.0.load(Relaxed) != 0
    }

    /// Undoes one [`Event::mute`], and returns whether it was the last. If so, the caller must look for what was
    /// published meanwhile.
    pub fn unmute(&self) -> bool {
        let was_last = self.mutes.0.fetch_sub(1, SeqCst) == 1;
        fence(SeqCst);
        was_last
    }
}

/// Returns whether `ready` becomes true within [`RECHECKS`] tries.
fn recheck(ready: &mut impl FnMut() -> bool) -> bool {
    for _ in 0..RECHECKS {
        std::hint::spin_loop();
        if ready() {
            return true;
        }
    }
    false
}
