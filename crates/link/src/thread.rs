//! Threads that never receive the signals of the program that they run in.

use std::io;
use std::mem::MaybeUninit;

/// Starts a detached thread that blocks all signals from its first instruction.
pub fn spawn_without_signals(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // A new thread inherits the signal mask of the thread that starts it.
    let _blocked = BlockedSignals::block_all();
    std::thread::Builder::new().name(name.into()).spawn(work)?;
    Ok(())
}

/// A guard that keeps all signals blocked in the calling thread.
struct BlockedSignals {
    previous_mask: libc::sigset_t,
}

impl BlockedSignals {
    fn block_all() -> Self {
        let mut all = MaybeUninit::zeroed();
        let mut previous_mask = MaybeUninit::zeroed();
        // SAFETY: both pointers are to locals of this function, and zeroes are a valid signal set.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), previous_mask.as_mut_ptr());
            Self { previous_mask: previous_mask.assume_init() }
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the new mask is a field of `self`, and the C library accepts null for the old one.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.previous_mask, std::ptr::null_mut()) };
    }
}
