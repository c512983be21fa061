//! Searches the parts of an upload for pointers to host memory, ahead of the thread that sends them.
//!
//! One core reads memory little faster than the link can send it. So other threads search a large upload. The sender
//! never waits for their results, since a program's own threads may be keeping them off the cores.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use outboard_protocol::calls::{Side, frame};

use crate::hostmem::pointer_filter::PointerFilter;
use crate::sys::rows::{self, Rows};
use crate::threads::COPY_THREADS;

/// The sender searches an upload of up to this size alone. Between such uploads a data loader needs all the cores, and
/// other threads would cost it more than they save.
const MAX_UNHELPED_BYTES: u64 = 32 << 20;

/// The search of one upload.
pub struct UploadSearch {
    filter: Option<PointerFilter>,
    destination: Side,
    next_part: usize,
    /// What the helping threads share, if the upload is large enough to have any.
    help: Option<Arc<Help>>,
}

#[derive(Default)]
struct Help {
    /// The number of the first part that no thread has taken.
    first_untaken: AtomicUsize,
    /// What has been found in the parts that helpers have finished, by their numbers.
    found: Mutex<BTreeMap<usize, Vec<u64>>>,
    /// A helper holds this while it reads the program's memory.
    is_over: RwLock<bool>,
}

impl UploadSearch {
    /// Starts to search `from`, in parts of one frame each. With no filter, nothing is searched.
    pub fn start(filter: Option<PointerFilter>, from: &Rows, destination: Side) -> UploadSearch {
        let is_large = from.len_bytes() > MAX_UNHELPED_BYTES;
        let help = filter.filter(|_| is_large).map(|filter| {
            let help = Arc::new(Help::default());
            for thread in &COPY_THREADS {
                let (help, from) = (help.clone(), from.clone());
                thread.post(move || help.search_ahead(filter, &from, destination));
            }
            help
        });
        UploadSearch { filter, destination, next_part: 0, help }
    }

    /// Returns the words of the next part that may be pointers. `bytes` is that part.
    pub fn search_next(&mut self, bytes: &[u8]) -> Vec<u64> {
        let Some(filter) = self.filter else { return Vec::new() };
        let part = self.next_part;
        self.next_part += 1;
        let found = self.help.as_ref().and_then(|help| {
            help.first_untaken.fetch_max(part + 1, Relaxed);
            help.found.lock().unwrap_or_else(PoisonError::into_inner).remove(&part)
        });
        found.unwrap_or_else(|| filter.search_upload(bytes, self.destination))
    }
}

impl Help {
    fn search_ahead(&self, filter: PointerFilter, from: &Rows, destination: Side) {
        let mut buffer = Vec::new();
        let mut parts = rows::split_extent(from.extent(), frame::PIECE_BYTES as u64).enumerate();
        loop {
            let is_over = self.is_over.read().unwrap_or_else(PoisonError::into_inner);
            let taken = self.first_untaken.fetch_add(1, Relaxed);
            let Some((_, (at, extent))) = parts.find(|(number, _)| *number == taken).filter(|_| !*is_over) else {
                return;
            };
            let found = filter.search_upload(from.part(at, extent).read(&mut buffer), destination);
            self.found.lock().unwrap_or_else(PoisonError::into_inner).insert(taken, found);
        }
    }
}

impl Drop for UploadSearch {
    /// Waits for helpers that are reading a part, since the program may free its memory once the call has returned.
    fn drop(&mut self) {
        if let Some(help) = &self.help {
            *help.is_over.write().unwrap_or_else(PoisonError::into_inner) = true;
        }
    }
}
