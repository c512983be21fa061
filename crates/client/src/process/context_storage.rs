//! What each CUDA runtime in the process keeps in a context. Nearly every runtime call looks it up, without a lock.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, TypedId};
use parking_lot::Mutex;

use crate::errors::Outcome;

/// A runtime's function that frees an entry. It takes the context, the key and the value.
pub type StorageDestructor = Option<extern "C" fn(u64, u64, u64)>;

const VACANT: u64 = u64::MAX;

/// An entry is never freed, only made vacant, so a reader needs no lock.
struct Entry {
    key: AtomicU64,
    value: AtomicU64,
    destructor: Mutex<StorageDestructor>,
    next: OnceLock<Box<Entry>>,
}

/// One context's values, by the keys that the runtimes chose.
#[derive(Default)]
pub struct ContextStorage {
    first: OnceLock<Box<Entry>>,
    writing: Mutex<()>,
}

impl ContextStorage {
    fn entries(&self) -> impl Iterator<Item = &Entry> {
        std::iter::successors(self.first.get(), |entry| entry.next.get()).map(|entry| &**entry)
    }

    fn find(&self, key: u64) -> Option<&Entry> {
        self.entries().find(|entry| entry.key.load(Acquire) == key)
    }

    fn append_vacant(&self) -> &Entry {
        let end = self.entries().last().map_or(&self.first, |last| &last.next);
        end.get_or_init(|| {
            Box::new(Entry { key: VACANT.into(), value: 0.into(), destructor: None.into(), next: OnceLock::new() })
        })
    }

    /// Stores a value, in place of any that the key has.
    pub fn insert(&self, key: u64, value: u64, destructor: StorageDestructor) {
        let _writing = self.writing.lock();
        let entry = self.find(key).or_else(|| self.find(VACANT)).unwrap_or_else(|| self.append_vacant());
        *entry.destructor.lock() = destructor;
        entry.value.store(value, Release);
        entry.key.store(key, Release);
    }

    /// Returns a key's value.
    pub fn get(&self, key: u64) -> Outcome<u64> {
        Ok(self.find(key).ok_or(CUDA_ERROR_INVALID_HANDLE)?.value.load(Acquire))
    }

    /// Removes a key, without running its destructor.
    pub fn remove(&self, key: u64) -> Outcome {
        self.find(key).ok_or(CUDA_ERROR_INVALID_HANDLE)?.key.store(VACANT, Release);
        Ok(())
    }

    /// Removes all keys, and runs their destructors.
    ///
    /// Without this, a runtime never retains a context again after it was reset. Destructors call the driver, so the
    /// caller must not hold the client's lock.
    pub fn run_destructors(&self, context: ContextId) {
        for entry in self.entries() {
            let key = entry.key.load(Acquire);
            let destructor = entry.destructor.lock().take();
            if let Some(destructor) = destructor.filter(|_| key != VACANT) {
                destructor(context.bits(), key, entry.value.load(Acquire));
            }
            entry.key.store(VACANT, Release);
        }
    }
}
