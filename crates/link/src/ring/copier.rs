//! Copies bytes into or out of a ring. In a long transfer a second thread helps, since one core copies less than
//! TLS carries.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use crate::spin::{has_many_cores, spin_briefly};
use crate::thread::spawn_without_signals;

/// A shorter copy is over before another thread could join in.
const MIN_SHARED_BYTES: usize = 512 << 10;
/// The threads take this much at a time.
const SHARE_BYTES: usize = 64 << 10;
/// A transfer gets help after this much. Between shorter ones a program may need all its cores, as a data loader does.
const LONG_TRANSFER_BYTES: usize = 32 << 20;
/// A transfer is over when no large copy has begun for this long.
const PAUSE: Duration = Duration::from_millis(5);

/// One copy, which two threads make together.
struct SharedCopy {
    from: *const u8,
    to: *mut u8,
    len_bytes: usize,
    taken_bytes: AtomicUsize,
    done_bytes: AtomicUsize,
}

// SAFETY: a thread follows the pointers only for a share that it has taken, and `copy_with` waits for every such share.
unsafe impl Send for SharedCopy {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedCopy {}

impl SharedCopy {
    fn take_part(&self) {
        loop {
            let start = self.taken_bytes.fetch_add(SHARE_BYTES, Relaxed);
            if start >= self.len_bytes {
                return;
            }
            let len_bytes = SHARE_BYTES.min(self.len_bytes - start);
            // SAFETY: the share lies within the copy, no other thread has it, and the copy's caller is still waiting.
            unsafe { self.to.add(start).copy_from_nonoverlapping(self.from.add(start), len_bytes) };
            self.done_bytes.fetch_add(len_bytes, Release);
        }
    }
}

/// The way to a thread that helps with copies, and that ends when this is dropped.
struct Helper(SyncSender<Arc<SharedCopy>>);

impl Helper {
    fn start() -> Helper {
        let (sender, copies) = sync_channel(1);
        // Without the thread, the caller makes each copy alone.
        let _ = spawn_without_signals("outboard-copy", move || help(&copies));
        Helper(sender)
    }

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    unsafe fn copy_with(&self, from: *const u8, to: *mut u8, len_bytes: usize) {
        let copy = Arc::new(SharedCopy { from, to, len_bytes, taken_bytes: 0.into(), done_bytes: 0.into() });
        let _ = self.0.try_send(copy.clone());
        copy.take_part();
        while copy.done_bytes.load(Acquire) < len_bytes {
            std::thread::yield_now();
        }
    }
}

fn help(copies: &Receiver<Arc<SharedCopy>>) {
    loop {
        let mut next = None;
        let has_next = || {
            next = copies.try_recv().ok();
            next.is_some()
        };
        spin_briefly(has_next, || false);
        let Some(copy) = next.or_else(|| copies.recv().ok()) else { return };
        copy.take_part();
    }
}

/// Makes the copies of one side of a ring.
#[derive(Default)]
pub(super) struct Copier {
    /// When the last large copy began.
    last_copy: Option<Instant>,
    /// The bytes of the transfer to which that copy belongs.
    transfer_bytes: usize,
    helper: Option<Helper>,
}

impl Copier {
    /// Copies `len_bytes`.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub unsafe fn copy(&mut self, from: *const u8, to: *mut u8, len_bytes: usize) {
        if len_bytes >= MIN_SHARED_BYTES && has_many_cores() && self.is_in_long_transfer(len_bytes, Instant::now()) {
            // SAFETY: the caller vouches for the arguments.
            unsafe { self.helper.get_or_insert_with(Helper::start).copy_with(from, to, len_bytes) }
        } else {
            // SAFETY: the caller vouches for the arguments.
            unsafe { to.copy_from_nonoverlapping(from, len_bytes) }
        }
    }

    /// Counts a large copy that begins `now`, and returns whether its transfer is a long one.
    fn is_in_long_transfer(&mut self, len_bytes: usize, now: Instant) -> bool {
        if self.last_copy.replace(now).is_none_or(|last| now - last > PAUSE) {
            self.transfer_bytes = 0;
        }
        self.transfer_bytes = self.transfer_bytes.saturating_add(len_bytes);
        self.transfer_bytes > LONG_TRANSFER_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_copy_is_whole_when_it_returns_and_touches_nothing_else() {
        let helper = Helper::start();
        for round in 0..if cfg!(miri) { 2 } else { 300 } {
            let len_bytes = (round % 20 + 1) * SHARE_BYTES + round % 3 - 1;
            let from = (0..251).cycle().skip(round).take(251).collect::<Vec<u8>>().repeat(len_bytes / 251 + 1);
            let mut to = vec![255; len_bytes + 1];
            // SAFETY: both vectors have that many bytes.
            unsafe { helper.copy_with(from.as_ptr(), to.as_mut_ptr(), len_bytes) };
            assert!(to[..len_bytes] == from[..len_bytes] && to[len_bytes] == 255, "round {round}");
        }
    }

    #[test]
    fn only_what_follows_the_start_of_a_transfer_without_a_pause_gets_help() {
        let mut copier = Copier::default();
        let mut now = Instant::now();
        let mut helped_mib = |mib| {
            now += 2 * PAUSE;
            (0..mib).filter(|_| copier.is_in_long_transfer(1 << 20, now)).count()
        };
        assert_eq!([20, 20, 100, 32].map(&mut helped_mib), [0, 0, 68, 0]);
    }
}
