//! Manners in someone else's process: threads that take no signals, and descriptors that a forked child gives up.

use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

const FREE: i32 = -1;
/// A fixed table, because a fork handler may neither lock nor allocate. Descriptors beyond it stay open in a child.
static TRACKED: [AtomicI32; 1024] = [const { AtomicI32::new(FREE) }; 1024];
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Closes the descriptors of every link and control connection in a forked child, with no goodbye. Async-signal-safe.
/// The child may make new links; the inherited ones report that they have ended.
pub fn forget_after_fork() {
    FORKS.fetch_add(1, SeqCst);
    for slot in &TRACKED {
        let descriptor = slot.swap(FREE, SeqCst);
        if descriptor != FREE {
            // SAFETY: a `Tracked` owned it, and neither uses nor closes it once `FORKS` has moved.
            unsafe { libc::close(descriptor) };
        }
    }
}

/// Remembers the process in which something was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    forks: u32,
    pid: u32,
}

impl Origin {
    pub fn here() -> Self {
        Self { forks: FORKS.load(Relaxed), pid: std::process::id() }
    }

    #[inline]
    pub fn is_forgotten(self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }

    /// Costs a system call, and also notices a child of a raw `clone`, which runs no fork handlers.
    pub fn is_here(self) -> bool {
        !self.is_forgotten() && self.pid == std::process::id()
    }
}

/// A descriptor that [`forget_after_fork`] closes.
#[derive(Debug)]
pub(crate) struct Tracked {
    descriptor: ManuallyDrop<OwnedFd>,
    slot: Option<&'static AtomicI32>,
    pub origin: Origin,
}

impl Tracked {
    pub fn new(descriptor: OwnedFd) -> Self {
        let raw = descriptor.as_raw_fd();
        let slot = TRACKED.iter().find(|slot| slot.compare_exchange(FREE, raw, SeqCst, Relaxed).is_ok());
        Self { descriptor: ManuallyDrop::new(descriptor), slot, origin: Origin::here() }
    }
}

impl AsFd for Tracked {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        match self.slot {
            Some(_) if self.origin.is_forgotten() => return,
            Some(slot) => slot.store(FREE, SeqCst),
            None => {}
        }
        // SAFETY: it is still open, and this is its last use.
        unsafe { ManuallyDrop::drop(&mut self.descriptor) };
    }
}

/// Starts a detached thread that blocks all signals from its first instruction.
pub fn spawn_without_signals(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and `pthread_sigmask` initialises `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
    // SAFETY: `before` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    spawned.map(drop)
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
