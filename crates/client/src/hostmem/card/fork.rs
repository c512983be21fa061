//! Gives a forked child the managed and pinned memory that its parent had at that moment.
//!
//! The child has no session, and so cannot fetch a block. So all paged memory is brought here before a `fork`.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use crate::hostmem::card::pager;
use crate::hostmem::mirrors::HostMemory;
use crate::hostmem::regions::Region;
use crate::hostmem::table::SessionMirrors;
use crate::sys::child_copies::ChildCopy;
use crate::sys::os;
use crate::sys::pages::{Backing, HostPages};
use crate::sys::paging::{PAGING, Scratch};

/// What lasts from just before a `fork` until just after it.
struct Forking {
    /// Keeps blocks from being given up meanwhile.
    _scratch: Option<MutexGuard<'static, Scratch>>,
    /// The paged memory that the child inherits.
    inherited: Vec<Arc<HostPages>>,
    copies: Vec<ChildCopy>,
}

thread_local! {
    static FORKING: RefCell<Option<Forking>> = const { RefCell::new(None) };
}

/// Whether any memory has been made that needs [`prepare`].
static IS_NEEDED: AtomicBool = AtomicBool::new(false);

/// Notes a new region, which may need [`prepare`].
pub fn note_region(region: &Region) {
    if region.is_paged || region.pages.backing() == Backing::PageFile {
        IS_NEEDED.store(true, Relaxed);
    }
}

/// Whether a `fork` needs [`prepare`], for which it has to wait for the client's lock.
pub fn needs_preparing() -> bool {
    IS_NEEDED.load(Relaxed)
}

/// Prepares for a `fork` by the calling thread.
///
/// Memory that cannot be brought here is left out of the child, which then faults on it and never reads zeros.
pub fn prepare(host: &HostMemory) {
    let sessions = Vec::from_iter(host.session_mirrors());
    let is_paged = |mirrors: &SessionMirrors| mirrors.table.lock().card_mirrors().any(|mirror| mirror.paged.is_some());
    let scratch = sessions.iter().any(is_paged).then(|| PAGING.as_ref().map(|paging| paging.scratch.lock())).flatten();
    let mut inherited = Vec::new();
    // Each block takes memory twice, with its shadow copy.
    let mut room_bytes = os::physical_memory_bytes() / 3;
    for mirrors in &sessions {
        let mut table = mirrors.table.lock();
        let paged =
            table.card_mirrors().filter(|mirror| mirror.paged.as_ref().is_some_and(|paged| paged.is_registered));
        let paged = Vec::from_iter(paged.map(|mirror| (mirror.pages.clone(), mirror.range.clone())));
        drop(table);
        for (pages, range) in paged {
            let Some(rest_bytes) = room_bytes.checked_sub(range.end - range.start) else { continue };
            room_bytes = rest_bytes;
            if scratch.as_ref().is_some_and(|scratch| pager::fetch_all(scratch, *mirrors, &range).is_ok()) {
                pages.set_inherited(true);
                inherited.push(pages);
            }
        }
    }
    // Data loaders fork often beside much pinned memory, and NVIDIA's driver gives their children no copy of it either.
    let in_file = host.regions.iter().filter(|region| region.pages.backing() == Backing::PageFile);
    let copy_of = |region: &Region| {
        if region.is_managed() { ChildCopy::now(&region.pages) } else { ChildCopy::on_write(&region.pages) }
    };
    FORKING.set(Some(Forking { _scratch: scratch, inherited, copies: in_file.map(copy_of).collect() }));
}

/// Ends a `fork` in the parent.
pub fn finish_in_parent() {
    if let Some(forking) = FORKING.take() {
        forking.inherited.iter().for_each(|pages| pages.set_inherited(false));
    }
}

/// Ends a `fork` in the child. This takes no lock and frees nothing.
pub fn finish_in_child() {
    if let Some(mut forking) = FORKING.take() {
        forking.copies.drain(..).for_each(ChildCopy::take_over);
        std::mem::forget(forking);
    }
}
