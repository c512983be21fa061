//! Finds pointers to host memory in the data that goes to a worker, since a kernel may follow them.
//!
//! A running kernel may follow such a pointer as soon as it arrives. So the memory is exposed, and its contents are
//! sent, before the data that points to it. Those contents are searched in turn.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, CardMessage, CardWrite, WriteForm, shadow};

use crate::errors::Outcome;
use crate::hostmem::exposure;
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::regions::{self, GpuAccess};
use crate::hostmem::table::{Patch, SessionMirrors};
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

/// Sends a patch, once the GPU can reach the host memory that the patch points to.
pub fn send_patch(lock: &mut impl HasHostMemory, mirrors: SessionMirrors, patch: Patch, moment: Moment) -> Outcome {
    let pointers = search_patch(lock, &patch);
    expose_and_send(lock, mirrors, pointers, moment, |lock| send_searched_patch(lock, mirrors, patch))
}

/// As [`send_patch`], for a write to blocks that are no longer held.
pub fn send_card_write(
    lock: &mut impl HasHostMemory,
    mirrors: SessionMirrors,
    form: WriteForm,
    payload: &[u8],
    moment: Moment,
) -> Outcome {
    let write = mirrors.table.lock().log.describe(form);
    let pointers = search_words(lock, payload);
    expose_and_send(lock, mirrors, pointers, moment, |_| send_searched_write(mirrors, write, payload))
}

/// Exposes what some words point to, and then has `send` send the changes in which those words were found.
pub fn expose_and_send<L: HasHostMemory>(
    lock: &mut L,
    mirrors: SessionMirrors,
    pointers: Vec<u64>,
    moment: Moment,
    send: impl FnOnce(&mut L) -> Outcome,
) -> Outcome {
    // The changes have left their mirror, so they must be sent in any case.
    let exposed = expose_targets(lock, mirrors.session, pointers, moment);
    send(lock)?;
    if moment == Moment::AtCall { exposed } else { Ok(()) }
}

fn search_patch(lock: &mut impl HasHostMemory, patch: &Patch) -> Vec<u64> {
    match (patch, lock.host().regions.filter_for_data()) {
        (Patch::Host(_, patch), Some(filter)) => {
            shadow::changed_words(patch).filter(|word| filter.passes(*word)).collect()
        }
        (Patch::Host(..), None) => Vec::new(),
        (Patch::Card(patch), _) => search_words(lock, &patch.payload),
    }
}

/// Searches the payload of a write to a card mirror, in which all words are aligned.
fn search_words(lock: &mut impl HasHostMemory, payload: &[u8]) -> Vec<u64> {
    lock.host().regions.filter_for_data().map(|filter| filter.search(payload)).unwrap_or_default()
}

fn send_searched_patch(lock: &mut impl HasHostMemory, mirrors: SessionMirrors, patch: Patch) -> Outcome {
    match patch {
        Patch::Host(address, patch) => {
            let request = calls::PatchMirror { address }.into();
            lock.queue().send_call(mirrors.session.target(), &request, &patch, FenceAction::None).map(drop)
        }
        Patch::Card(patch) => send_searched_write(mirrors, patch.write, &patch.payload),
    }
}

/// Sends a write. The caller holds the client's lock, so writes go out in the order of their numbers.
fn send_searched_write(mirrors: SessionMirrors, mut write: CardWrite, payload: &[u8]) -> Outcome {
    mirrors.table.lock().log.note_sending(&write);
    let packed = mirrors.session.compress(payload);
    write.unpacked_bytes = packed.is_some().then_some(payload.len() as u32);
    mirrors.session.send_card_message(&CardMessage::Write(write), packed.as_deref().unwrap_or(payload))
}

/// Exposes and sends all host memory that can be reached from some words, which may or may not be pointers.
pub fn expose_targets(
    lock: &mut impl HasHostMemory,
    session: &'static Session,
    mut words: Vec<u64>,
    moment: Moment,
) -> Outcome {
    let mirrors = lock.host().of(session).mirrors;
    let mut outcome = Ok(());
    while let Some(word) = words.pop() {
        if moment == Moment::Later && is_too_late_for(lock, word) {
            // A kernel that is queued already faults if it follows the pointer, which is better than reading stale bytes.
            lock.host().of(session).postponed_pointers.insert(word);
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
        let Some(mirror) = mirrors.at(address) else { continue };
        mirror.collect();
        let take_patch = || mirrors.table.lock().take_patch(&mirror, false);
        while let Some(patch) = take_patch() {
            words.extend(search_patch(lock, &patch));
            send_searched_patch(lock, mirrors, patch)?;
        }
        mirror.note_sent();
    }
    outcome
}
