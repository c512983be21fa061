//! Puts the blocks that a worker sends into the program's memory. This runs on whichever thread is receiving.

use outboard_abi::cuda::CUresult;
use outboard_blocks::{BLOCK_BYTES, Block, ZEROS};
use outboard_protocol::calls::{BLOCK_LEN, BLOCKS_IN_FRAME, BlocksCause, CardBlocks, Malformed};

use crate::hostmem::card::mirror::CardMirror;
use crate::hostmem::table::MirrorTable;
use crate::sys::os;

/// Takes the blocks of one notice.
pub fn take_blocks(table: &mut MirrorTable, notice: &CardBlocks, payload: &[u8]) -> Result<(), Malformed> {
    let count = notice.digests.len();
    let payload_bytes = if notice.are_zeros { 0 } else { count * BLOCK_BYTES };
    if count > BLOCKS_IN_FRAME || payload.len() != payload_bytes || !notice.address.is_multiple_of(BLOCK_LEN) {
        return Err(Malformed("blocks do not fit their description"));
    }
    table.log.notice_count += 1;
    table.log.confirm(notice.applied_writes);
    for (index, digest) in notice.digests.iter().enumerate() {
        let address = notice.address.saturating_add(index as u64 * BLOCK_LEN);
        let contents = payload.as_chunks().0.get(index);
        // The program may have freed the memory meanwhile.
        let Some((mirror, log)) = table.find_card_mirror(address) else { continue };
        if notice.cause == BlocksCause::Changed {
            mirror.merge(address, contents.unwrap_or(&ZEROS), log);
        } else if install(mirror, address, contents) {
            if let Some(paged) = &mut mirror.paged {
                paged.residence.note_fetched(address, *digest);
            }
            table.activate(address);
        }
    }
    Ok(())
}

/// Gives the program a block, if it is waiting for that block. Returns whether it was.
fn install(mirror: &mut CardMirror, address: u64, contents: Option<&Block>) -> bool {
    let Some(paged) = mirror.paged.as_mut().filter(|paged| paged.requested.contains(&address)) else { return false };
    if let Err(error) = paged.paging.install(address, contents) {
        os::end_process(format_args!("cannot put a page of managed memory in place: {error}; free some memory"));
    }
    paged.requested.remove(address..address + BLOCK_LEN);
    mirror.shadows.insert(address, contents.map(outboard_blocks::boxed));
    true
}

/// Notes that the blocks which have been asked for will not come.
pub fn note_loss(table: &mut MirrorTable, error: CUresult) {
    for paged in table.card_mirrors().filter_map(|mirror| mirror.paged.as_mut()) {
        if !paged.requested.is_empty() {
            paged.loss = Some(error);
        }
    }
}
