//! A reference that one thread sets and all threads read without a lock.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// An optional `&'static T`. Unlike a `OnceLock`, it can be replaced, which a forked child needs.
pub struct Published<T>(AtomicPtr<T>);

impl<T: Sync> Published<T> {
    /// Makes one that holds nothing.
    pub const fn new() -> Published<T> {
        Published(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// Publishes a value, which is never freed.
    pub fn set(&self, value: T) {
        self.0.store(Box::into_raw(Box::new(value)), Release);
    }

    /// Returns the value that was published last.
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null, or `set` has leaked what it points to.
        unsafe { self.0.load(Acquire).as_ref() }
    }
}
