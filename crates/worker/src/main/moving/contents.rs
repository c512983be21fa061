//! Sends the contents of a session's memory, and keeps a digest of each block that the target has.

use std::collections::BTreeMap;
use std::ops::Range;

use outboard_blocks::{BLOCK_BYTES, Digest, ZEROS};
use outboard_protocol::calls::{BLOCK_LEN, ContextId, MemoryProperties};

use super::card::{self, failed, on_card};
use super::messages::{Message, Place};
use super::stream::MoveStream;
use crate::driver::{CudaResult, DigestBuffer, SESSION_KEY};
use crate::main::errands::Errands;
use crate::main::worker::Worker;
use crate::vram::{AllocationId, Layout};

/// The most that one errand reads. That holds the dispatcher up for about half a millisecond.
pub const PIECE_BYTES: u64 = 4 << 20;
const BLOCKS_PER_PIECE: usize = PIECE_BYTES as usize / BLOCK_BYTES;
/// Up to this much is read again to find its changes, which is quicker than loading the kernel that digests blocks.
const MAX_REREAD_BYTES: u64 = 64 << 20;

/// What the target has of one allocation.
struct Copied {
    properties: MemoryProperties,
    /// The digest of each block that has been sent.
    digests: Vec<Option<Digest>>,
}

/// What the target has of the session's physical allocations.
#[derive(Default)]
pub struct Contents {
    allocations: BTreeMap<AllocationId, Copied>,
    /// The last piece's buffer. Fresh pages for each piece would cost more than the copy.
    buffer: Vec<u8>,
}

/// Some consecutive blocks of an allocation, by their numbers.
pub type Piece = (AllocationId, Range<usize>);

/// Returns the size of some pieces.
pub fn bytes_in(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|(_, blocks)| blocks.len() as u64 * BLOCK_LEN).sum()
}

impl Contents {
    /// Notes that the target has been sent a layout, for which it keeps only the allocations that have stayed the same.
    pub fn follow(&mut self, layout: &Layout) {
        let mut before = std::mem::take(&mut self.allocations);
        for allocation in &layout.allocations {
            let block_count = (allocation.len_bytes / BLOCK_LEN) as usize;
            let properties = allocation.properties;
            let is_same = |old: &Copied| old.properties == properties && old.digests.len() == block_count;
            let kept = before.remove(&allocation.id).filter(is_same);
            self.allocations
                .insert(allocation.id, kept.unwrap_or(Copied { properties, digests: vec![None; block_count] }));
        }
    }

    /// Returns the blocks that have never been sent.
    pub fn unsent(&self) -> Vec<Piece> {
        let of_allocation = |(id, copied): (&AllocationId, &Copied)| {
            pieces_where(*id, copied.digests.len(), |block| copied.digests[block].is_none())
        };
        self.allocations.iter().flat_map(of_allocation).collect()
    }

    /// Returns the blocks that may differ from the target's. The session must be stopped.
    pub fn changed(&self, errands: &Errands) -> Result<Vec<Piece>, String> {
        let sizes = Vec::from_iter(self.allocations.iter().map(|(id, copied)| (*id, copied.digests.len())));
        let is_large = sizes.iter().map(|(_, count)| *count as u64 * BLOCK_LEN).sum::<u64>() > MAX_REREAD_BYTES;
        let digests =
            on_card(errands, move |worker| if is_large { digest_on_gpu(worker, &sizes) } else { Ok(BTreeMap::new()) });
        let digests = digests.map_err(failed("digesting its memory"))?;
        let of_allocation = |(id, copied): (&AllocationId, &Copied)| {
            let is_known = |block: usize| digests.get(id).is_some_and(|now| Some(now[block]) == copied.digests[block]);
            pieces_where(*id, copied.digests.len(), |block| !is_known(block))
        };
        Ok(self.allocations.iter().flat_map(of_allocation).collect())
    }

    /// Reads a piece, and sends the blocks that the target lacks. An allocation that has been freed is left out.
    pub fn send(&mut self, errands: &Errands, stream: &mut MoveStream, (id, blocks): Piece) -> Result<(), String> {
        let Some(copied) = self.allocations.get_mut(&id) else { return Ok(()) };
        let len_bytes = copied.digests.len() as u64 * BLOCK_LEN;
        let start = blocks.start as u64 * BLOCK_LEN;
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.resize(blocks.len() * BLOCK_BYTES, 0);
        let read = on_card(errands, move |worker| {
            if !worker.vram.allocations.get(id).is_ok_and(|allocation| allocation.len_bytes == len_bytes) {
                return Ok(None);
            }
            let read = |worker: &mut Worker, on, address| worker.driver.read_device(on, address + start, &mut buffer);
            card::at_allocation(worker, id, read).map(|()| Some(buffer))
        });
        let Some(bytes) = read.map_err(failed("reading its memory"))? else {
            // Its other pieces need no errands. If its id is used again, the next layout brings it back as unsent.
            self.allocations.remove(&id);
            return Ok(());
        };

        // The digests are of the bytes that are sent, whatever the GPU has done to its own since.
        let mut kinds = Vec::new();
        for (block, known) in bytes.as_chunks::<BLOCK_BYTES>().0.iter().zip(&mut copied.digests[blocks]) {
            let digest = Some(SESSION_KEY.key.digest(block));
            let is_known = std::mem::replace(known, digest) == digest;
            kinds.push((!is_known).then(|| *block == ZEROS));
        }
        let mut run_start = 0;
        for run in kinds.chunk_by(PartialEq::eq) {
            let part = run_start..run_start + run.len() * BLOCK_BYTES;
            let offset = start + part.start as u64;
            run_start = part.end;
            match run[0] {
                None => {}
                Some(true) => stream.send(&Message::Zeros(id, offset..start + part.end as u64), &[])?,
                Some(false) => stream.send(&Message::Bytes { place: Place::Allocation(id), offset }, &bytes[part])?,
            }
        }
        self.buffer = bytes;
        Ok(())
    }
}

/// Joins the blocks of an allocation for which `is_wanted` holds into pieces.
fn pieces_where(id: AllocationId, block_count: usize, is_wanted: impl Fn(usize) -> bool) -> Vec<Piece> {
    let mut pieces = Vec::<Piece>::new();
    for block in (0..block_count).filter(|block| is_wanted(*block)) {
        match pieces.last_mut() {
            Some((_, last)) if last.end == block && last.len() < BLOCKS_PER_PIECE => last.end += 1,
            _ => pieces.push((id, block..block + 1)),
        }
    }
    pieces
}

/// Digests allocations, of which `sizes` has the numbers of blocks. Those that no kernel can digest are left out.
fn digest_on_gpu(
    worker: &mut Worker,
    sizes: &[(AllocationId, usize)],
) -> CudaResult<BTreeMap<AllocationId, Vec<Digest>>> {
    let driver = worker.driver;
    let mut all = BTreeMap::new();
    let Some(any_context) = worker.objects.contexts.ids().next() else { return Ok(all) };
    let mut buffer = DigestBuffer::new()?;
    worker.objects.contexts.enter(any_context)?;
    buffer.memory().pin(driver)?;
    let digested = sizes.iter().try_for_each(|&(id, block_count)| {
        card::at_allocation(worker, id, |worker, stream, address| {
            let Some(kernels) = worker.objects.contexts.own_kernels() else { return Ok(()) };
            let addresses = Vec::from_iter((0..block_count as u64).map(|block| address + block * BLOCK_LEN));
            for batch in addresses.chunks(DigestBuffer::ENTRIES) {
                driver.digest_blocks(stream, kernels, batch, &mut buffer, 0)?;
                driver.synchronize_stream(stream)?;
                all.entry(id).or_insert_with(Vec::new).extend_from_slice(buffer.digests(0..batch.len()));
            }
            Ok(())
        })
    });
    worker.objects.contexts.enter(any_context)?;
    buffer.memory().unpin(driver)?;
    digested.map(|()| all)
}

/// Sends the contents of variables, each with its context. The session must be stopped.
pub fn send_variables(
    errands: &Errands,
    stream: &mut MoveStream,
    variables: Vec<(ContextId, Range<u64>)>,
) -> Result<(), String> {
    let in_pieces = |(context, range): (ContextId, Range<u64>)| {
        range
            .clone()
            .step_by(PIECE_BYTES as usize)
            .map(move |start| (context, start..range.end.min(start + PIECE_BYTES)))
    };
    let mut pieces = variables.into_iter().flat_map(in_pieces).peekable();
    while pieces.peek().is_some() {
        // Libraries have thousands of small variables, which one errand reads together.
        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        while let Some((context, range)) = pieces.next_if(|_| batch_bytes < PIECE_BYTES) {
            batch_bytes += range.end - range.start;
            batch.push((context, range.start, vec![0; (range.end - range.start) as usize]));
        }
        let read = on_card(errands, move |worker| {
            let read = batch.iter_mut().try_for_each(|(context, address, bytes)| {
                card::in_context(worker, *context, |worker, on| worker.driver.read_device(on, *address, bytes))
            });
            read.map(|()| batch)
        });
        for (context, address, bytes) in read.map_err(failed("reading a variable"))? {
            stream.send(&Message::Bytes { place: Place::Variable(context, address), offset: 0 }, &bytes)?;
        }
    }
    Ok(())
}

/// Sends the contents of all mirrors. The session must be stopped.
pub fn send_mirrors(errands: &Errands, stream: &mut MoveStream) -> Result<(), String> {
    for (address, len_bytes) in errands.once(|worker| worker.host_memory.mirrors.list()) {
        for offset in (0..len_bytes).step_by(PIECE_BYTES as usize) {
            let part = offset..len_bytes.min(offset + PIECE_BYTES as usize);
            let bytes = errands.once(move |worker| worker.host_memory.mirrors.known_bytes(address, part));
            stream.send(&Message::Bytes { place: Place::Mirror(address), offset: offset as u64 }, &bytes)?;
        }
    }
    Ok(())
}
