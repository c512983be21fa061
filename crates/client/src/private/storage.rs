//! What each runtime in the process keeps in a context. It is looked up in nearly every runtime call, without a lock.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::*};

use parking_lot::Mutex;

use crate::context::named;
use crate::prelude::*;

/// Takes the context, the key and the value.
pub type Destructor = Option<extern "C" fn(u64, u64, u64)>;

const VACANT: u64 = u64::MAX;

/// Entries are never freed, only vacated, so a reader needs no lock.
struct Entry {
    key: AtomicU64,
    value: AtomicU64,
    destructor: Mutex<Destructor>,
    next: OnceLock<Box<Entry>>,
}

#[derive(Default)]
pub struct Storage {
    first: OnceLock<Box<Entry>>,
    writing: Mutex<()>,
}

impl Storage {
    fn entries(&self) -> impl Iterator<Item = &Entry> {
        std::iter::successors(self.first.get(), |entry| entry.next.get()).map(|entry| &**entry)
    }

    fn find(&self, key: u64) -> Outcome<&Entry> {
        self.entries().find(|entry| entry.key.load(Acquire) == key).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Without this, a runtime never retains a context again after it was reset. Destructors call the driver, so no
    /// lock is held.
    pub fn run_destructors(&self, context: &Context) {
        for entry in self.entries() {
            let (key, destructor) = (entry.key.load(Acquire), entry.destructor.lock().take());
            if let Some(destructor) = destructor.filter(|_| key != VACANT) {
                destructor(context.id.0, key, entry.value.load(Acquire));
            }
            entry.key.store(VACANT, Release);
        }
    }
}

/// A null or all-ones handle means the current context.
fn storage(handle: Id) -> Outcome<&'static Storage> {
    named(if handle.0 == u64::MAX { Id::NONE } else { handle }).map(|context| &context.storage)
}

pub fn insert(context: Id, key: u64, value: u64, destructor: Destructor) -> Outcome {
    let storage = storage(context)?;
    let _writing = storage.writing.lock();
    let entry = storage.find(key).or_else(|_| storage.find(VACANT)).unwrap_or_else(|_| {
        let new =
            || Box::new(Entry { key: VACANT.into(), value: 0.into(), destructor: None.into(), next: OnceLock::new() });
        storage.entries().last().map_or(&storage.first, |last| &last.next).get_or_init(new)
    });
    *entry.destructor.lock() = destructor;
    entry.value.store(value, Release);
    entry.key.store(key, Release);
    Ok(())
}

pub fn delete(context: Id, key: u64) -> Outcome {
    storage(context)?.find(key).map(|entry| entry.key.store(VACANT, Release))
}

pub fn look_up(out: &mut u64, context: Id, key: u64) -> Outcome {
    storage(context)?.find(key).map(|entry| *out = entry.value.load(Acquire))
}
