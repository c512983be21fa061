//! Gives up blocks of paged mirrors when the GPU gets work, so that neither end has to look for changes in them.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_blocks::{ChangeMask, LINE_RECORD_BYTES, ZEROS};
use outboard_protocol::calls::frame::PIECE_BYTES;
use outboard_protocol::calls::{BLOCK_LEN, BLOCKS_IN_FRAME, CardMessage, WriteForm};

use crate::errors::Outcome;
use crate::hostmem::card::mirror::{CardMirror, Shadow};
use crate::hostmem::card::writes::MAX_LINES_OF_SPARSE_BLOCK;
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::stored_pointers::{self, Moment};
use crate::hostmem::table::{MirrorRef, SessionMirrors};
use crate::queue::send::HasQueue;
use crate::sys::os;
use crate::sys::paging::{PAGING, SLICE_BYTES, Taken};
use crate::sys::rows::Rows;

/// Which held blocks stay.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    /// None.
    Nothing,
    /// Those that the program is likely to read again unchanged.
    Worthwhile,
}

/// What happens to a block that turns out to have changes.
#[derive(Clone, Copy, PartialEq)]
pub enum IfChanged {
    /// They are sent at once, in no order. No work may be able to use the mirror meanwhile.
    Send,
    /// The block stays, so that a later pass sends them in order.
    Stay,
}

/// Returns the highest run of blocks below an address that may be given up, within one slice.
fn next_run(mirror: &CardMirror, below: u64, keep: Keep) -> Option<Range<u64>> {
    let residence = &mirror.paged.as_ref()?.residence;
    let stays = |address: u64| {
        mirror.has_unsent_in(address)
            || (keep == Keep::Worthwhile && !mirror.is_new && residence.is_worth_keeping(address))
    };
    let mut leaving =
        mirror.shadows.range(..below).rev().map(|(address, _)| *address).filter(|address| !stays(*address));
    let highest = leaving.next()?;
    let mut run = highest..highest + BLOCK_LEN;
    while !run.start.is_multiple_of(SLICE_BYTES) && leaving.next() == Some(run.start - BLOCK_LEN) {
        run.start -= BLOCK_LEN;
    }
    Some(run)
}

/// Gives up one run of a mirror's blocks below an address. Returns where the run started, unless there was none.
pub fn evict_next(
    lock: &mut impl HasHostMemory,
    mirror: &MirrorRef,
    below: u64,
    keep: Keep,
    if_changed: IfChanged,
    moment: Moment,
) -> Outcome<Option<u64>> {
    let Some(paging) = PAGING.as_ref() else { return Ok(None) };
    let mut scratch = paging.scratch.lock();
    let mut table = mirror.mirrors.table.lock();
    let Some(card) = table.card_mirror(mirror) else { return Ok(None) };
    if let Err(error) = card.start_paging() {
        // The work that needs this memory may have been queued already.
        os::end_process(format_args!("cannot page managed memory: {error}; raise vm.max_map_count"));
    }
    let Some(run) = next_run(card, below, keep) else { return Ok(None) };
    let put_back_failed = |error| os::end_process(format_args!("cannot put managed memory back: {error}"));
    let taken = paging.take(&mut scratch, &card.pages, &run).unwrap_or_else(put_back_failed);

    let mut gone = Vec::<Range<u64>>::new();
    let mut changed = Vec::new();
    for (address, block) in run.clone().step_by(BLOCK_LEN as usize).zip(taken.blocks()) {
        let shadow = card.shadows.get(&address).and_then(Option::as_deref).unwrap_or(&ZEROS);
        let has_changes = block != shadow;
        if has_changes && if_changed == IfChanged::Stay {
            if let Err(error) = paging.install(address, Some(block)) {
                put_back_failed(error);
            }
            continue;
        }
        let shadow = card.shadows.remove(&address).flatten();
        if has_changes {
            changed.push((address, shadow));
        }
        match gone.last_mut().filter(|last| last.end == address) {
            Some(last) => last.end += BLOCK_LEN,
            None => gone.push(address..address + BLOCK_LEN),
        }
    }
    if let Some(paged) = &mut card.paged {
        gone.iter().for_each(|range| paged.residence.remove(range.clone()));
    }
    drop(table);

    let sent = send_changed(lock, mirror.mirrors, run.start, &taken, changed, moment);
    for range in gone {
        mirror.mirrors.session.send_card_message(&CardMessage::Forget(range), &[])?;
    }
    sent.map(|()| Some(run.start))
}

/// Sends some of the blocks that have been taken from `start` on. `changed` has their addresses and shadow copies.
fn send_changed(
    lock: &mut impl HasHostMemory,
    mirrors: SessionMirrors,
    start: u64,
    taken: &Taken,
    changed: Vec<(u64, Shadow)>,
    moment: Moment,
) -> Outcome {
    // The blocks have left their mirror, so all are sent even if one holds a pointer that is refused.
    let mut outcome = Ok(());
    let blocks = taken.blocks();
    let mut dense = Vec::new();
    let mut lines = Vec::new();
    for (address, shadow) in changed {
        let index = ((address - start) / BLOCK_LEN) as usize;
        let shadow = shadow.as_deref().unwrap_or(&ZEROS);
        if outboard_blocks::differs_in_more_lines(shadow, &blocks[index], MAX_LINES_OF_SPARSE_BLOCK) {
            dense.push(index);
            continue;
        }
        let mut mask = ChangeMask::empty();
        mask.add_differences(shadow, &blocks[index]);
        mask.write_records(address, &blocks[index], &mut lines);
    }
    let address_of = |index: usize| start + index as u64 * BLOCK_LEN;
    for run in dense.chunk_by(|index, next| index + 1 == *next) {
        if run.len() > BLOCKS_IN_FRAME && lock.host().of(mirrors.session).staging.is_some() {
            let rows = taken.rows(run[0]..run[0] + run.len())?;
            outcome = outcome.and(send_staged(lock, mirrors, address_of(run[0]), rows, moment));
            continue;
        }
        for run in run.chunks(BLOCKS_IN_FRAME) {
            let form = WriteForm::Blocks { address: address_of(run[0]) };
            let payload = blocks[run[0]..][..run.len()].as_flattened();
            outcome = outcome.and(stored_pointers::send_card_write(lock, mirrors, form, payload, moment));
        }
    }
    for records in lines.chunks(PIECE_BYTES / LINE_RECORD_BYTES * LINE_RECORD_BYTES) {
        let form = WriteForm::Lines { are_last: false };
        outcome = outcome.and(stored_pointers::send_card_write(lock, mirrors, form, records, moment));
    }
    outcome
}

/// Sends whole blocks by way of the session's staging.
fn send_staged(
    lock: &mut impl HasHostMemory,
    mirrors: SessionMirrors,
    address: u64,
    rows: Rows,
    moment: Moment,
) -> Outcome {
    let len_bytes = rows.len_bytes();
    let filter = lock.host().regions.filter_for_data();
    let mut staging = lock.host().of(mirrors.session).staging.take().ok_or(CUDA_ERROR_UNKNOWN)?;
    let sent = staging.fill(rows, filter).and_then(|pointers| {
        let send = |lock: &mut _| staging.send(HasQueue::queue(lock), mirrors, address, len_bytes);
        stored_pointers::expose_and_send(lock, mirrors, pointers, moment, send)
    });
    lock.host().of(mirrors.session).staging = Some(staging);
    sent
}
