//! Finds pointers to host memory in the data that goes to a worker, since a kernel may follow them.
//!
//! A running kernel may follow such a pointer as soon as it arrives. So the memory is exposed, and its contents are
//! sent, before the data that points to it. Those contents are searched in turn.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, shadow};

use crate::errors::Outcome;
use crate::hostmem::exposure;
use crate::hostmem::mirrors::HasHostMemory;
use crate::transport::inbox::FenceAction;
use crate::transport::session::Session;

/// Sends a patch for the mirror at `address`, once the GPU can reach the host memory that the patch points to.
pub fn send_patch(lock: &mut impl HasHostMemory, session: &'static Session, address: u64, patch: &[u8]) -> Outcome {
    let pointers = search_patch(lock, patch);
    expose_targets(lock, session, pointers)?;
    send_searched_patch(lock, session, address, patch)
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
pub fn expose_targets(lock: &mut impl HasHostMemory, session: &'static Session, mut words: Vec<u64>) -> Outcome {
    let table = lock.host().of(session).mirrors.table;
    while let Some(word) = words.pop() {
        let address = match exposure::expose_to_kernels(lock, session, word) {
            Ok(Some(new_mirror)) => new_mirror,
            // No kernel may ever follow this word, so a lack of room is no reason to fail. One that does will fault.
            Ok(None) | Err(CUDA_ERROR_OUT_OF_MEMORY) => continue,
            Err(error) => return Err(error),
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
    Ok(())
}
