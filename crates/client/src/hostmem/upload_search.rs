//! Searches the parts of an upload for pointers to host memory, ahead of the thread that sends them.
//!
//! One core reads memory little faster than the link can send it. So other threads search a large upload.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};

use outboard_protocol::calls::{Side, frame};

use crate::hostmem::pointer_filter::PointerFilter;
use crate::sys::rows::{self, Rows};
use crate::threads::COPY_THREADS;

/// The search of one upload.
pub struct UploadSearch {
    filter: Option<PointerFilter>,
    destination: Side,
    /// They take the parts in turns. The first has the next part.
    helpers: VecDeque<Helper>,
}

/// A thread that is searching its share of the parts, in their order.
struct Helper {
    results: Receiver<Vec<u64>>,
    is_cancelled: Arc<AtomicBool>,
}

impl UploadSearch {
    /// Starts to search `from`, in parts of one frame each. With no filter, nothing is searched.
    pub fn start(filter: Option<PointerFilter>, from: &Rows, destination: Side) -> UploadSearch {
        let is_large = from.len_bytes() > 2 * frame::PIECE_BYTES as u64;
        let start_helper =
            |number| Some(Helper::start(number, filter.filter(|_| is_large)?, from.clone(), destination));
        UploadSearch { filter, destination, helpers: (0..COPY_THREADS.len()).filter_map(start_helper).collect() }
    }

    /// Returns the words of the next part that may be pointers. `bytes` is that part.
    pub fn search_next(&mut self, bytes: &[u8]) -> Vec<u64> {
        let Some(filter) = self.filter else { return Vec::new() };
        let found = self.helpers.front().and_then(|helper| helper.results.recv().ok());
        self.helpers.rotate_left(self.helpers.len().min(1));
        found.unwrap_or_else(|| filter.search_upload(bytes, self.destination))
    }
}

impl Helper {
    fn start(number: usize, filter: PointerFilter, from: Rows, destination: Side) -> Helper {
        let (sender, results) = mpsc::channel();
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let helper = Helper { results, is_cancelled: is_cancelled.clone() };
        COPY_THREADS[number].post(move || {
            let mut buffer = Vec::new();
            let parts =
                rows::split_extent(from.extent(), frame::PIECE_BYTES as u64).skip(number).step_by(COPY_THREADS.len());
            for (at, extent) in parts.take_while(|_| !is_cancelled.load(Relaxed)) {
                let _ = sender.send(filter.search_upload(from.part(at, extent).read(&mut buffer), destination));
            }
        });
        helper
    }
}

impl Drop for Helper {
    /// Waits until the thread has stopped reading, since the program may free its memory once the call has returned.
    fn drop(&mut self) {
        self.is_cancelled.store(true, Relaxed);
        while self.results.recv().is_ok() {}
    }
}
