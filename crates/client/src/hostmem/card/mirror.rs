//! The client's end of one card mirror: the shadow copies of its held blocks, and their changes that have not been sent.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use outboard_abi::cuda::CUresult;
use outboard_blocks::{BLOCK_BYTES, Block, ChangeMask, LINE_RECORD_BYTES, ZEROS};
use outboard_protocol::calls::frame::PIECE_BYTES;
use outboard_protocol::calls::{BLOCK_LEN, BLOCKS_IN_FRAME, WriteForm};
use rangemap::RangeSet;

use crate::hostmem::card::residence::Residence;
use crate::hostmem::card::writes::{CardPatch, MAX_LINES_OF_SPARSE_BLOCK, Outdated, WriteLog};
use crate::sys::pages::HostPages;
use crate::sys::paging::Paging;

/// The most blocks that one write of lines names, which bounds the time that their digests take.
const MAX_BLOCKS_WITH_LINES: usize = 64;

/// A block's contents as the worker last knew them. `None` stands for zeros.
pub type Shadow = Option<Box<Block>>;

/// What only a paged mirror has.
pub struct Paged {
    /// The means of paging.
    pub paging: &'static Paging,
    /// Whether faults are reported yet. Until the GPU first needs the memory, the program fills it at full speed.
    pub is_registered: bool,
    /// The blocks that have been asked for, and have not come.
    pub requested: RangeSet<u64>,
    /// Why those blocks will never come, if they will not.
    pub loss: Option<CUresult>,
    /// What is here, and what to fetch or keep.
    pub residence: Residence,
}

/// One card mirror.
pub struct CardMirror {
    /// The program's memory.
    pub pages: Arc<HostPages>,
    /// The mirror's addresses, which are whole blocks.
    pub range: Range<u64>,
    /// Whether no work can have used the mirror yet.
    pub is_new: bool,
    /// The shadow copies, by their blocks' addresses. A paged mirror has one for exactly the blocks that it holds. In
    /// any other, a block that has none has never been anything but zeros.
    pub shadows: BTreeMap<u64, Shadow>,
    /// The changes that have been collected and not sent.
    unsent: BTreeMap<u64, Box<ChangeMask>>,
    /// Is there if the mirror is paged.
    pub paged: Option<Paged>,
}

impl CardMirror {
    /// Makes the client's end of a mirror that is full of zeros. With `paging`, the mirror is paged.
    pub fn new(pages: Arc<HostPages>, range: Range<u64>, paging: Option<&'static Paging>) -> CardMirror {
        let paged = paging.map(|paging| Paged {
            paging,
            is_registered: false,
            requested: RangeSet::new(),
            loss: None,
            residence: Residence::default(),
        });
        CardMirror { pages, range, is_new: true, shadows: BTreeMap::new(), unsent: BTreeMap::new(), paged }
    }

    /// Returns how much may have to be compared to find the program's changes.
    pub fn held_bytes(&self) -> u64 {
        match &self.paged {
            Some(paged) if paged.is_registered => self.shadows.len() as u64 * BLOCK_LEN,
            _ => self.range.end - self.range.start,
        }
    }

    /// Whether blocks have been asked for that have not come.
    pub fn has_requested(&self) -> bool {
        self.paged.as_ref().is_some_and(|paged| !paged.requested.is_empty())
    }

    /// Starts to page the mirror, if it is to be paged. It then holds the blocks that the program has touched.
    pub fn start_paging(&mut self) -> io::Result<()> {
        let Some(paged) = self.paged.as_mut().filter(|paged| !paged.is_registered) else { return Ok(()) };
        paged.paging.register(&self.pages)?;
        paged.is_registered = true;
        for run in self.pages.populated() {
            let blocks = run.start / BLOCK_LEN * BLOCK_LEN..run.end.next_multiple_of(BLOCK_LEN).min(self.range.end);
            self.shadows.extend(blocks.clone().step_by(BLOCK_BYTES).map(|address| (address, None)));
            if !blocks.is_empty() {
                paged.residence.add(blocks);
            }
        }
        Ok(())
    }

    /// Returns the address of the highest held block that starts in a range.
    pub fn highest_held(&self, range: Range<u64>) -> Option<u64> {
        let end = range.end.min(self.range.end);
        if range.start >= end {
            return None;
        }
        match self.paged {
            Some(_) => self.shadows.range(range.start..end).next_back().map(|(address, _)| *address),
            None => Some((end - 1) / BLOCK_LEN * BLOCK_LEN).filter(|address| *address >= range.start),
        }
    }

    /// Makes sure that a held block can be read without a fault, for which the pager would need the caller's lock.
    pub fn fill_holes(&self, address: u64) {
        if let (Some(paged), Some(shadow)) = (&self.paged, self.shadows.get(&address)) {
            let _ = paged.paging.fill_holes(address, shadow.as_deref());
        }
    }

    /// Collects the program's changes in a held block. Returns whether there were any.
    ///
    /// `spare` is a buffer to read into, which may be exchanged for another.
    pub fn collect(&mut self, address: u64, spare: &mut Shadow) -> bool {
        self.fill_holes(address);
        let current = spare.get_or_insert_with(|| outboard_blocks::boxed(&ZEROS));
        if self.pages.with_block(address, |memory| outboard_blocks::snapshot(memory, current)).is_none() {
            return false;
        }
        let shadow = self.shadows.get(&address).and_then(Option::as_deref).unwrap_or(&ZEROS);
        let has_changes = **current != *shadow;
        // The worker does not know that a block of a new paged mirror is held, until a write names the block.
        if has_changes || (self.is_new && self.paged.is_some()) {
            self.unsent.entry(address).or_insert_with(ChangeMask::empty).add_differences(shadow, current);
        }
        if has_changes {
            std::mem::swap(self.shadows.entry(address).or_default(), spare);
        }
        has_changes
    }

    /// Whether some collected changes have not been taken as a patch.
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Whether a block has such changes.
    pub fn has_unsent_in(&self, address: u64) -> bool {
        self.unsent.contains_key(&address)
    }

    /// Takes the collected changes at the lowest addresses.
    ///
    /// `is_exclusive` says that the GPU has changed nothing unbeknown to the client, and will not until this arrives.
    pub fn take_patch(&mut self, is_exclusive: bool, log: &mut WriteLog) -> Option<CardPatch> {
        let may_overwrite = is_exclusive || self.is_new;
        let goes_whole = |mask: &ChangeMask| may_overwrite && mask.line_count() > MAX_LINES_OF_SPARSE_BLOCK;
        let (&first, first_mask) = self.unsent.first_key_value()?;
        let is_whole = goes_whole(first_mask);
        let mut write = log.describe(WriteForm::Blocks { address: first });
        let mut payload = Vec::new();
        while let Some(entry) = self.unsent.first_entry() {
            let address = *entry.key();
            let fits = match is_whole {
                true => write.held.len() < BLOCKS_IN_FRAME && address == first + payload.len() as u64,
                false => {
                    let len_bytes = payload.len() + entry.get().line_count() * LINE_RECORD_BYTES;
                    write.held.len() < MAX_BLOCKS_WITH_LINES && len_bytes <= PIECE_BYTES
                }
            };
            if !fits || goes_whole(entry.get()) != is_whole {
                break;
            }
            let mask = entry.remove();
            let shadow = self.shadows.get(&address).and_then(Option::as_deref).unwrap_or(&ZEROS);
            match is_whole {
                true => payload.extend_from_slice(shadow),
                false => mask.write_records(address, shadow, &mut payload),
            }
            log.add_held(&mut write, address, shadow, (!is_whole).then_some(mask));
        }
        if !is_whole {
            write.form = WriteForm::Lines { are_last: self.unsent.is_empty() };
        }
        Some(CardPatch { write, payload })
    }

    /// Stores what the GPU has changed in a block, unless the block is no longer held.
    pub fn merge(&mut self, address: u64, contents: &Block, log: &WriteLog) {
        if self.paged.is_some() && !self.shadows.contains_key(&address) {
            return;
        }
        // A write of the whole block is made only if the GPU has changed nothing, so there is nothing to merge then.
        let Outdated::Bytes(mut outdated) = log.outdated(address) else { return };
        if let Some(unsent) = self.unsent.get(&address) {
            outdated.add(unsent);
        }
        self.fill_holes(address);
        let shadow = self.shadows.entry(address).or_default().get_or_insert_with(|| outboard_blocks::boxed(&ZEROS));
        self.pages.with_block(address, |memory| outboard_blocks::merge(memory, shadow, contents, &outdated));
    }
}
