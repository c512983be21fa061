//! What happens to links when the process forks.
//!
//! A child inherits its parent's sockets and rings, and none of the threads that serve them. The child must not use
//! or close its parent's links. It must also give up their sockets, or the peer would not notice the parent's death.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Every [`TrackedFd`], as an [`Entry`]. Whoever takes an entry out of the table closes its descriptor.
///
/// The table has a fixed size, because a fork handler may neither lock nor allocate. A descriptor that finds no slot
/// stays open in a child.
static TRACKED: [AtomicU64; 1024] = [const { AtomicU64::new(FREE_SLOT) }; 1024];
const FREE_SLOT: u64 = u64::MAX;

/// How often [`forget_after_fork`] has run, in this process and its ancestors.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Gives up every inherited link and control connection in a forked child. Async-signal-safe.
///
/// Their descriptors are closed with no goodbye to the peer, and they report that they have ended. The child may make
/// new links. Descriptors that the calling process opened itself are left to their owners.
pub fn forget_after_fork() {
    FORKS.fetch_add(1, SeqCst);
    let own_pid = std::process::id();
    for slot in &TRACKED {
        let bits = slot.load(SeqCst);
        let entry = Entry::from_bits(bits);
        if bits != FREE_SLOT && entry.pid != own_pid && entry.remove_from(slot) {
            // SAFETY: removing the entry made this function the descriptor's owner. The threads that were using the
            // descriptor stayed in the parent, and `TrackedFd::get` refuses now that `FORKS` has changed.
            unsafe { rustix::io::close(entry.descriptor) };
        }
    }
}

/// A descriptor, and the process that opened it.
#[derive(Clone, Copy)]
struct Entry {
    pid: u32,
    descriptor: RawFd,
}

impl Entry {
    fn from_bits(bits: u64) -> Self {
        Self { pid: (bits >> 32) as u32, descriptor: bits as RawFd }
    }

    fn to_bits(self) -> u64 {
        u64::from(self.pid) << 32 | u64::from(self.descriptor as u32)
    }

    /// Returns the slot that now holds the entry, unless the table is full.
    fn insert(self) -> Option<&'static AtomicU64> {
        let try_to_take = |slot: &&AtomicU64| slot.compare_exchange(FREE_SLOT, self.to_bits(), SeqCst, Relaxed).is_ok();
        TRACKED.iter().find(try_to_take)
    }

    /// Frees `slot` if it still holds the entry, and returns whether it did.
    fn remove_from(self, slot: &AtomicU64) -> bool {
        slot.compare_exchange(self.to_bits(), FREE_SLOT, SeqCst, SeqCst).is_ok()
    }
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    forks: u32,
    pid: u32,
}

impl Origin {
    /// The calling process.
    pub fn current() -> Self {
        Self { forks: FORKS.load(Relaxed), pid: std::process::id() }
    }

    /// Whether [`forget_after_fork`] has run since. Costs one load.
    #[inline]
    pub fn is_forgotten(self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }

    /// Whether this is the calling process. Costs a system call, and so also notices the child of a raw `clone`,
    /// which runs no fork handlers.
    pub fn is_current(self) -> bool {
        !self.is_forgotten() && self.pid == std::process::id()
    }
}

/// An owned descriptor that [`forget_after_fork`] closes in a child.
#[derive(Debug)]
pub(crate) struct TrackedFd {
    descriptor: ManuallyDrop<OwnedFd>,
    slot: Option<&'static AtomicU64>,
    origin: Origin,
}

impl TrackedFd {
    /// Takes over `descriptor`.
    pub fn new(descriptor: OwnedFd) -> Self {
        let origin = Origin::current();
        let slot = Entry { pid: origin.pid, descriptor: descriptor.as_raw_fd() }.insert();
        Self { descriptor: ManuallyDrop::new(descriptor), slot, origin }
    }

    /// The descriptor. Fails in a forked child, where its number may by now belong to another file.
    pub fn get(&self) -> io::Result<BorrowedFd<'_>> {
        if self.origin.is_forgotten() {
            return Err(io::Error::other("the connection belongs to the parent process"));
        }
        Ok(self.descriptor.as_fd())
    }
}

impl Drop for TrackedFd {
    fn drop(&mut self) {
        let entry = Entry { pid: self.origin.pid, descriptor: self.descriptor.as_raw_fd() };
        if let Some(slot) = self.slot
            && !entry.remove_from(slot)
        {
            // `forget_after_fork` has closed the descriptor.
            return;
        }
        // SAFETY: the descriptor is not in the table, so nobody else closes it, and the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.descriptor) };
    }
}
