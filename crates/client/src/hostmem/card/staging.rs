//! Pages that client and worker share on one host, through which much paged memory goes to the card.
//!
//! Several threads fill them, and the GPU reads them. Through the link, one thread at each end would copy every byte.

use std::collections::VecDeque;
use std::sync::Arc;

use outboard_protocol::calls::{self, CardMessage, ContextId, Side, WriteForm};

use crate::errors::Outcome;
use crate::hostmem::pointer_filter::PointerFilter;
use crate::hostmem::shared_copy::{self, Search};
use crate::hostmem::table::SessionMirrors;
use crate::queue::send::Queue;
use crate::stats::WaitCost;
use crate::sys::pages::HostPages;
use crate::sys::paging::SLICE_BYTES;
use crate::sys::rows::{RowCopy, Rows};
use crate::transport::session::Ticket;

/// The size of the pages.
pub const STAGING_BYTES: u64 = 3 * SLICE_BYTES;

/// A session's staging.
pub struct Staging {
    /// The pages.
    pub pages: Arc<HostPages>,
    /// The context that has pinned them.
    pub context: ContextId,
    /// The address of each slot, the least recently used first, with the call whose reply says that it is free.
    slots: VecDeque<(u64, Option<Ticket>)>,
}

impl Staging {
    /// Takes over pages of [`STAGING_BYTES`] that the worker has pinned.
    pub fn new(pages: Arc<HostPages>, context: ContextId) -> Staging {
        let slots = pages.range().step_by(SLICE_BYTES as usize).map(|address| (address, None)).collect();
        Staging { pages, context, slots }
    }

    /// Copies up to one slice into the next slot. Returns the words that pass `filter`.
    pub fn fill(&mut self, from: Rows, filter: Option<PointerFilter>) -> Outcome<Vec<u64>> {
        let (address, last_use) = &mut self.slots[0];
        if let Some(call) = last_use.take() {
            call.reply(WaitCost::NoRoundTrip)?;
        }
        let to = Rows::in_pages(&self.pages, Side::packed(*address, from.extent()), from.extent())?;
        let search = filter.map(|filter| Search { filter, destination: to.side() });
        Ok(shared_copy::run(&RowCopy { from, to }, search))
    }

    /// Has the worker copy the slot that has just been filled to whole blocks at an address.
    pub fn send(&mut self, queue: &mut Queue, mirrors: SessionMirrors, address: u64, len_bytes: u64) -> Outcome {
        let (source, last_use) = &mut self.slots[0];
        let mut table = mirrors.table.lock();
        let write = table.log.describe(WriteForm::SharedBlocks { address, source: *source, len_bytes });
        table.log.note_sending(&write);
        drop(table);
        mirrors.session.send_card_message(&CardMessage::Write(write), &[])?;
        *last_use = Some(queue.send(mirrors.session.target().replying(), calls::AwaitCardWrites)?);
        self.slots.rotate_left(1);
        Ok(())
    }
}
