//! The job that sends the client the held blocks that the GPU has changed, and the blocks that it has asked for.
//!
//! The GPU digests the held blocks, and only those whose digests have changed are read. That gives a consistent picture
//! unless kernels are storing meanwhile, which a second digest reveals. In that case all held blocks are read, in the
//! order that lets data arrive before its flag.

use std::ops::Range;

use outboard_blocks::{Block, Digest};
use outboard_protocol::calls::{BLOCK_LEN, BlocksCause};

use super::copier::{Copier, KernelState};
use super::reader::{Care, Reader};
use super::step::{Situation, Step};
use super::table::{HeldBlocks, Table};
use crate::connection::ClientLink;
use crate::driver::{CudaResult, DigestBuffer, SESSION_KEY};
use crate::hostmem::GpuActivity;

/// Reading this many blocks takes no longer than launching a kernel to digest them.
const MAX_UNDIGESTED_BLOCKS: usize = 2;
/// The most blocks that are kept so that they can be sent in the reverse of the order of reading: 256 MiB.
const MAX_KEPT_BLOCKS: usize = 4096;

/// A block that has been read and not sent.
struct Kept {
    cause: BlocksCause,
    address: u64,
    digest: Digest,
    block: Box<Block>,
}

/// Has the GPU digest all held blocks.
#[derive(Default)]
struct Scan {
    digests: Vec<Digest>,
    /// How many blocks the running kernel digests.
    running_count: usize,
    /// The result of the scan before this one, which this one checks.
    earlier: Option<Vec<Digest>>,
}

enum Stage {
    /// Nothing has been done yet.
    Start,
    /// Reads the blocks that were asked for, while kernels may be running. They are sent last, as one may hold a flag.
    ReadWantedFirst(Reader),
    Scan(Scan),
    /// Reads the blocks that the scan found changed, with the digests that it found.
    ReadChanged(Reader, Vec<Digest>),
    /// Reads all held blocks, the last to be sent first.
    ReadAll(Reader),
    /// Sends the blocks that have been kept.
    SendKept,
    /// Reads and sends the blocks that were asked for, while no kernel is running.
    ReadWantedLast(Reader),
}

/// The state of one refresh.
pub struct Refresh {
    stage: Stage,
    /// The blocks that the client has asked for, and that have not been read.
    wanted: Range<u64>,
    held: HeldBlocks,
    kept: Vec<Kept>,
    /// The count of the GPU's work when the refresh began, if the GPU was idle then.
    idle_at: Option<u64>,
}

fn addresses_of(range: &Range<u64>) -> Vec<u64> {
    range.clone().step_by(BLOCK_LEN as usize).collect()
}

fn digests_of(blocks: &[Block]) -> Vec<Digest> {
    blocks.iter().map(|block| SESSION_KEY.key.digest(block)).collect()
}

impl Refresh {
    /// Makes a refresh that also sends the blocks in `wanted`, which may be empty.
    pub fn new(wanted: Range<u64>) -> Refresh {
        Refresh { stage: Stage::Start, wanted, held: HeldBlocks::default(), kept: Vec::new(), idle_at: None }
    }

    /// Whether the client is waiting for blocks that it has asked for.
    pub fn has_wanted(&self) -> bool {
        !self.wanted.is_empty() || self.kept.iter().any(|kept| kept.cause == BlocksCause::Fetched)
    }

    /// Whether the program has had no work in the driver since the refresh began.
    fn is_undisturbed(&self, client: &ClientLink) -> bool {
        self.idle_at == Some(client.gate.work_count())
    }

    /// Takes the refresh one step further.
    pub fn step(&mut self, table: &mut Table, copier: &mut Copier, situation: &mut Situation) -> CudaResult<Step> {
        let gpu = situation.gpu;
        let client = &mut *situation.parts.client;
        if client.has_link_backlog() {
            return Ok(Step::Waiting);
        }
        let is_undisturbed = self.is_undisturbed(client);
        match &mut self.stage {
            Stage::Start => {
                // No block may be read before this, or a wait could end with that block out of date.
                let is_stale = client.gate.is_stale();
                client.gate.begin_refresh(gpu == GpuActivity::Idle);
                self.idle_at = (gpu == GpuActivity::Idle).then(|| client.gate.work_count());
                if gpu == GpuActivity::Busy && !self.wanted.is_empty() {
                    let addresses = addresses_of(&self.wanted).into_iter().rev().collect();
                    self.stage = Stage::ReadWantedFirst(Reader::new(addresses, Care::Twice));
                } else if is_stale {
                    self.look_for_changes(table, copier)?;
                } else {
                    self.stage = Stage::SendKept;
                }
            }
            Stage::ReadWantedFirst(reader) if reader.is_finished() => {
                self.wanted = 0..0;
                self.look_for_changes(table, copier)?;
            }
            Stage::ReadWantedFirst(reader) => {
                let Some(batch) = reader.poll(copier)? else { return Ok(Step::Waiting) };
                for ((address, block), digest) in batch.addresses.iter().zip(batch.blocks).zip(digests_of(batch.blocks))
                {
                    let block = outboard_blocks::boxed(block);
                    self.kept.push(Kept { cause: BlocksCause::Fetched, address: *address, digest, block });
                }
            }
            Stage::Scan(scan) => match copier.kernel_state(gpu)? {
                KernelState::Running => return Ok(Step::Waiting),
                KernelState::Late => self.read_all(table),
                KernelState::Finished => {
                    scan.digests.extend_from_slice(copier.digests(scan.running_count));
                    let rest = &self.held.addresses[scan.digests.len()..];
                    if rest.is_empty() {
                        let scan = std::mem::take(scan);
                        self.finish_scan(scan, table, is_undisturbed);
                    } else {
                        scan.running_count = rest.len().min(DigestBuffer::ENTRIES);
                        copier.launch_digest(&rest[..scan.running_count])?;
                    }
                }
            },
            Stage::ReadChanged(reader, _) | Stage::ReadAll(reader) if reader.is_finished() => {
                self.stage = Stage::SendKept;
            }
            Stage::ReadChanged(reader, digests) => {
                let Some(batch) = reader.poll(copier)? else { return Ok(Step::Waiting) };
                let digests = &digests[batch.positions];
                if is_undisturbed || digests_of(batch.blocks) == digests {
                    table.send(BlocksCause::Changed, batch.addresses, batch.blocks, digests, client);
                } else {
                    self.read_all(table);
                }
            }
            Stage::ReadAll(reader) => {
                let Some(batch) = reader.poll(copier)? else { return Ok(Step::Waiting) };
                for (index, digest) in digests_of(batch.blocks).into_iter().enumerate() {
                    if digest == self.held.digests[batch.positions.start + index] {
                        continue;
                    }
                    let block = outboard_blocks::boxed(&batch.blocks[index]);
                    let kept = Kept { cause: BlocksCause::Changed, address: batch.addresses[index], digest, block };
                    if self.kept.len() < MAX_KEPT_BLOCKS {
                        self.kept.push(kept);
                    } else {
                        kept.send(table, client);
                    }
                }
            }
            Stage::SendKept => match self.kept.pop() {
                Some(kept) => kept.send(table, client),
                None => {
                    client.finish_refresh();
                    self.stage = Stage::ReadWantedLast(Reader::new(addresses_of(&self.wanted), Care::Once));
                }
            },
            Stage::ReadWantedLast(reader) if reader.is_finished() => return Ok(Step::Done),
            Stage::ReadWantedLast(_) if !is_undisturbed => self.stage = Stage::Start,
            Stage::ReadWantedLast(reader) => {
                let Some(batch) = reader.poll(copier)? else { return Ok(Step::Waiting) };
                table.send(BlocksCause::Fetched, batch.addresses, batch.blocks, &digests_of(batch.blocks), client);
                self.wanted.start += batch.blocks.len() as u64 * BLOCK_LEN;
            }
        }
        Ok(Step::Advanced)
    }

    /// Chooses how to find the changes.
    fn look_for_changes(&mut self, table: &Table, copier: &mut Copier) -> CudaResult {
        if table.held_bytes() > MAX_UNDIGESTED_BLOCKS as u64 * BLOCK_LEN && copier.can_launch()? {
            self.held = table.held_blocks();
            self.stage = Stage::Scan(Scan::default());
        } else {
            self.read_all(table);
        }
        Ok(())
    }

    fn finish_scan(&mut self, scan: Scan, table: &Table, is_undisturbed: bool) {
        match scan.earlier {
            Some(earlier) if earlier != scan.digests => return self.read_all(table),
            None if !is_undisturbed && scan.digests != self.held.digests => {
                self.stage = Stage::Scan(Scan { earlier: Some(scan.digests), ..Scan::default() });
                return;
            }
            _ => {}
        }
        let blocks = self.held.addresses.iter().zip(scan.digests).zip(&self.held.digests);
        let changed = blocks.filter(|((_, found), known)| found != *known);
        let (addresses, digests) = changed.map(|((address, found), _)| (*address, found)).unzip();
        self.stage = Stage::ReadChanged(Reader::new(addresses, Care::Once), digests);
    }

    fn read_all(&mut self, table: &Table) {
        self.held = table.held_blocks();
        self.held.addresses.reverse();
        self.held.digests.reverse();
        self.stage = Stage::ReadAll(Reader::new(std::mem::take(&mut self.held.addresses), Care::Twice));
    }
}

impl Kept {
    fn send(self, table: &mut Table, client: &mut ClientLink) {
        table.send(self.cause, &[self.address], std::slice::from_ref(&self.block), &[self.digest], client);
    }
}
