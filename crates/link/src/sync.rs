//! The standard library's locks, without poisoning.
//!
//! `parking_lot` is not used here. It queues all waiters of a process in one table, whose locks a forked child may
//! inherit in the locked state, and a child may make new links.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The longest wait. It stands for "for ever", where adding more to an `Instant` would overflow.
pub(crate) const FOREVER: Duration = Duration::from_secs(1 << 32);

/// Locks `mutex`, even if a thread has panicked while it held the lock.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits on `condvar` while `condition` holds, and at most until `deadline`.
pub(crate) fn wait_while<'a, T>(
    condvar: &Condvar,
    guard: MutexGuard<'a, T>,
    deadline: Option<Instant>,
    condition: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    let timeout = deadline.map_or(FOREVER, |deadline| deadline.saturating_duration_since(Instant::now()));
    let (guard, _) = condvar.wait_timeout_while(guard, timeout, condition).unwrap_or_else(PoisonError::into_inner);
    guard
}
