//! Finds pointers to host memory in the data that goes to a worker, since a kernel may follow them.
//!
//! A running kernel may follow such a pointer as soon as it arrives. So the memory is exposed, and its contents are
//! sent, before the data that points to it. Those contents are searched in turn.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, shadow};

use crate::errors::Outcome;
use crate::hostmem::exposure;
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::regions::{self, GpuAccess};
use crate::ordering::host_writes::ANY_ADDRESS;
use crate::transport::inbox::FenceAction;
use crate::transport::session::Session;

/// When a pointer is found.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    /// In a call of the program's, before any work that can follow the pointer has been queued.
    AtCall,
    /// On the sender thread. Such work may have been queued already, behind a held stream.
    Later,
}

/// Whether a search could expose memory that an unfinished download writes.
pub fn may_find_download(lock: &mut impl HasHostMemory) -> bool {
    regions::any_is_unexposed() && has_download(lock, &ANY_ADDRESS)
}

fn has_download(lock: &mut impl HasHostMemory, addresses: &Range<u64>) -> bool {
    lock.queue().host_writes.find_writers(addresses).any(|(_, written)| *written != ANY_ADDRESS)
}

/// Whether a mirror of the memory at an address would lack a download that queued kernels must see.
fn is_too_late_for(lock: &mut impl HasHostMemory, address: u64) -> bool {
    let unexposed = lock.host().regions.find(address).filter(|(region, _)| region.access == GpuAccess::None);
    let Some(range) = unexposed.map(|(region, _)| region.range()) else { return false };
    lock.queue().host_writes.may_hold_a_stream() && has_download(lock, &range)
}

/// Sends a patch for the mirror at `address`, once the GPU can reach the host memory that the patch points to.
pub fn send_patch(
    lock: &mut impl HasHostMemory,
    session: &'static Session,
    address: u64,
    patch: &[u8],
    moment: Moment,
) -> Outcome {
    let pointers = search_patch(lock, patch);
    // The patch has left its mirror, so it must be sent in any case.
    let exposed = expose_targets(lock, session, pointers, moment);
    send_searched_patch(lock, session, address, patch)?;
    if moment == Moment::AtCall { exposed } else { Ok(()) }
}

fn search_patch(lock: &mut impl HasHostMemory, patch: &[u8]) -> Vec<u64> {
    match lock.host().regions.filter_for_data() {
        Some(filter) => shadow::changed_words(patch).filter(|word| filter.passes(*word)).collect(),
        None => Vec::new(),
    }
}

fn send_searched_patch(
    lock: &mut impl HasHostMemory,
    session: &'static Session,
    address: u64,
    patch: &[u8],
) -> Outcome {
    lock.queue().send_call(session.target(), &calls::PatchMirror { address }.into(), patch, FenceAction::None)?;
    Ok(())
}

/// Exposes and sends all host memory that can be reached from some words, which may or may not be pointers.
pub fn expose_targets(
    lock: &mut impl HasHostMemory,
    session: &'static Session,
    mut words: Vec<u64>,
    moment: Moment,
) -> Outcome {
    let table = lock.host().of(session).mirrors.table;
    let mut outcome = Ok(());
    while let Some(word) = words.pop() {
        if moment == Moment::Later && is_too_late_for(lock, word) {
            // A kernel that follows the pointer faults, which is better than reading stale bytes.
            continue;
        }
        let address = match exposure::expose_to_kernels(lock, session, word) {
            Ok(Some(new_mirror)) => new_mirror,
            // No kernel may ever follow this word, so a lack of room is no reason to fail. One that does will fault.
            Ok(None) | Err(CUDA_ERROR_OUT_OF_MEMORY) => continue,
            // The memory that has been exposed so far may point to more, which must still be sent.
            Err(error) => {
                outcome = Err(error);
                continue;
            }
        };
        if let Some(mirror) = table.lock().all.get_mut(&address) {
            mirror.memory.collect_all();
        }
        let take_patch = || table.lock().all.get_mut(&address)?.memory.take_patch();
        while let Some(patch) = take_patch() {
            words.extend(search_patch(lock, &patch));
            send_searched_patch(lock, session, address, &patch)?;
        }
    }
    outcome
}
