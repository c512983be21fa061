//! Copies within this process that several threads make together.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, LazyLock};

use outboard_protocol::calls::Side;
use parking_lot::Mutex;

use crate::hostmem::pointer_filter::PointerFilter;
use crate::sys::rows::RowCopy;
use crate::threads::COPY_THREADS;

/// The threads take this much at a time.
const SHARE_BYTES: u64 = 256 << 10;

/// A search of an upload for pointers to host memory. It is made with the copy, while the bytes are in the CPU's cache.
#[derive(Clone, Copy)]
pub struct Search {
    /// What to look for.
    pub filter: PointerFilter,
    /// Where the bytes are going, which decides the alignment of their words.
    pub destination: Side,
}

/// A copy that several threads make together.
struct SharedCopy {
    parts: Vec<RowCopy>,
    search: Option<Search>,
    found: Mutex<Vec<u64>>,
    taken_count: AtomicUsize,
    done_count: AtomicUsize,
}

impl SharedCopy {
    fn take_part(&self) {
        while let Some(part) = self.parts.get(self.taken_count.fetch_add(1, Relaxed)) {
            part.run_on_cpu();
            if let Some(Search { filter, destination }) = self.search {
                let mut found = Vec::new();
                part.to.for_each_row(|row| found.extend(filter.search_upload(row, destination)));
                self.found.lock().extend(found);
            }
            self.done_count.fetch_add(1, Release);
        }
    }
}

/// Makes a copy with several threads, since one core copies far less than the bus carries. Returns what the search
/// found.
///
/// The caller copies too, so it never waits for a thread to wake.
pub fn run(copy: &RowCopy, search: Option<Search>) -> Vec<u64> {
    static HAS_SPARE_CORES: LazyLock<bool> = LazyLock::new(outboard_base::spin::has_spare_cores);
    let parts = copy.parts(SHARE_BYTES).collect();
    let shared = Arc::new(SharedCopy {
        parts,
        search,
        found: Mutex::default(),
        taken_count: AtomicUsize::new(0),
        done_count: AtomicUsize::new(0),
    });
    if *HAS_SPARE_CORES {
        for thread in &COPY_THREADS {
            let shared = shared.clone();
            thread.post(move || shared.take_part());
        }
    }
    shared.take_part();
    while shared.done_count.load(Acquire) < shared.parts.len() {
        std::thread::yield_now();
    }
    std::mem::take(&mut shared.found.lock())
}
