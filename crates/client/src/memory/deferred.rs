//! Cleanups that must wait for unfinished work, while their caller does not. They run in some later call.

use crate::errors::Outcome;
use crate::memory::allocations::{self, Allocation};
use crate::memory::graph_pages::{self, HasGraphPages};
use crate::queue::forward::PackedCall;
use crate::transport::session::{Target, Ticket};

/// Something to free.
pub enum Cleanup {
    /// A call that destroys an object.
    Destroy(PackedCall<'static>, Target),
    /// Another process's memory, which has been taken out of the table of allocations.
    UnmapImport(Allocation),
    /// An empty page of graph memory, by its address.
    RemoveGraphPage(u64),
}

/// The cleanups that have not run, each with the fences that it waits for.
#[derive(Default)]
pub struct DeferredCleanups(Vec<(Vec<Ticket>, Cleanup)>);

/// The client's lock, held, with access to the [`DeferredCleanups`].
pub trait HasDeferredCleanups: HasGraphPages {
    /// Returns the cleanups.
    fn cleanups(&mut self) -> &mut DeferredCleanups;
}

fn run(lock: &mut impl HasGraphPages, cleanup: Cleanup) -> Outcome {
    match cleanup {
        Cleanup::Destroy(call, target) => call.queue(lock, target),
        Cleanup::UnmapImport(allocation) => allocations::unmap_import(lock, &allocation),
        Cleanup::RemoveGraphPage(address) => graph_pages::remove_page(lock, address),
    }
}

/// Runs a cleanup now if some fences are done, and else in some later call.
pub fn run_after(lock: &mut impl HasDeferredCleanups, fences: Vec<Ticket>, cleanup: Cleanup) -> Outcome {
    if fences.iter().all(Ticket::is_done) {
        return run(lock, cleanup);
    }
    // The list is searched only when it is full, so the cost for each cleanup is constant.
    if lock.cleanups().0.len() == lock.cleanups().0.capacity() {
        run_due(lock)?;
        let pending = &mut lock.cleanups().0;
        pending.reserve(pending.len());
    }
    lock.cleanups().0.push((fences, cleanup));
    Ok(())
}

/// Runs the cleanups whose fences are done. Returns whether there were any.
pub fn run_due(lock: &mut impl HasDeferredCleanups) -> Outcome<bool> {
    let due = Vec::from_iter(lock.cleanups().0.extract_if(.., |(fences, _)| fences.iter().all(Ticket::is_done)));
    let had_any = !due.is_empty();
    for (_, cleanup) in due {
        run(lock, cleanup)?;
    }
    Ok(had_any)
}

/// Waits until every cleanup has run. Returns whether there were any.
pub fn wait_for_all(lock: &mut impl HasDeferredCleanups) -> Outcome<bool> {
    let fences = Vec::from_iter(lock.cleanups().0.iter().flat_map(|(fences, _)| fences).copied());
    if fences.is_empty() {
        return Ok(false);
    }
    lock.wait_for(&fences)?;
    run_due(lock)?;
    Ok(true)
}
