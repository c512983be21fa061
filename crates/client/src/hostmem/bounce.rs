//! Large copies of pageable memory on one host.
//!
//! They go through a bounce buffer: pinned pages that client and worker share. So the CPU copies their bytes once, as
//! in NVIDIA's driver, and not into the link and out again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use outboard_base::Map;
use outboard_protocol::calls::{self, ContextId, Side, Transfer};

use crate::errors::Outcome;
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::shared_copy::{self, Search};
use crate::hostmem::stored_pointers::Moment;
use crate::hostmem::{pinning, stored_pointers};
use crate::process::context::Context;
use crate::queue::send::{HasQueue, Queue};
use crate::queue::stream_ref::StreamRef;
use crate::stats::{self, WaitCost};
use crate::sys::pages::HostPages;
use crate::sys::rows::{self, RowCopy, Rows};
use crate::transport::session::Ticket;

const SLOT_BYTES: u64 = 4 << 20;
const SLOT_COUNT: u64 = 3;
/// Pinning the buffer takes about as long as copying this much several times.
const MIN_COPY_BYTES: u64 = 4 << 20;

/// A part of a bounce buffer.
#[derive(Clone, Copy)]
struct Slot {
    address: u64,
    /// The fence after the GPU's last use of the slot.
    last_use: Option<Ticket>,
}

/// A context's bounce buffer, which serves one copy at a time.
pub struct BounceBuffer {
    pages: Arc<HostPages>,
    /// The least recently used first.
    slots: VecDeque<Slot>,
}

enum Availability {
    Free(BounceBuffer),
    /// A copy has the buffer, or allocating it has failed.
    Taken,
}

/// The bounce buffer of each context that has needed one.
#[derive(Default)]
pub struct BounceBuffers(Map<ContextId, Availability>);

/// The client's lock, held, with access to the [`BounceBuffers`].
pub trait HasBounceBuffers: HasHostMemory {
    /// Returns the buffers.
    fn bounce_buffers(&mut self) -> &mut BounceBuffers;
}

/// Takes a context's buffer, if it is free and suits a copy of this size.
pub fn take(lock: &mut impl HasBounceBuffers, context: &'static Context, copy_bytes: u64) -> Option<BounceBuffer> {
    if !context.session.shares_pages() || copy_bytes < MIN_COPY_BYTES || lock.queue().host_writes.may_hold_a_stream() {
        return None;
    }
    match lock.bounce_buffers().0.insert(context.id, Availability::Taken) {
        Some(Availability::Taken) => None,
        Some(Availability::Free(buffer)) => Some(buffer),
        None => {
            let pages = pinning::allocate_pages(lock, context, SLOT_COUNT * SLOT_BYTES).ok()?;
            let slots = pages.range().step_by(SLOT_BYTES as usize).map(|address| Slot { address, last_use: None });
            Some(BounceBuffer { slots: slots.collect(), pages })
        }
    }
}

/// Frees the buffer of a context whose work has finished.
pub fn free(lock: &mut impl HasBounceBuffers, context: &'static Context) -> Outcome {
    let Some(Availability::Free(buffer)) = lock.bounce_buffers().0.remove(&context.id) else { return Ok(()) };
    pinning::unpin_and_free(lock, context, &buffer.pages)
}

impl BounceBuffer {
    /// Copies the program's rows to a device, and gives the buffer back.
    pub fn upload(mut self, lock: &mut impl HasBounceBuffers, stream: StreamRef, from: &Rows, to: Side) -> Outcome {
        let copied = rows::split_extent(from.extent(), SLOT_BYTES).try_for_each(|(at, extent)| {
            self.wait_for_next_slot(lock)?;
            let slot = self.next_slot(extent)?;
            let transfer = Transfer { from: slot.side(), to: rows::shift(to, at), extent };
            let search = lock.host().regions.filter_for_data().map(|filter| Search { filter, destination: to });
            let copy = RowCopy { from: from.part(at, extent), to: slot };
            let pointers = lock.unlocked(|| shared_copy::run(&copy, search));
            stored_pointers::expose_targets(lock, stream.session(), pointers, Moment::AtCall)?;
            self.use_next_slot(lock.queue(), stream, transfer)
        });
        lock.bounce_buffers().0.insert(stream.context.id, Availability::Free(self));
        copied
    }

    /// Copies from a device to the program's rows, and gives the buffer back.
    pub fn download(mut self, lock: &mut impl HasBounceBuffers, stream: StreamRef, from: Side, to: &Rows) -> Outcome {
        let copied = self.download_parts(lock, stream, from, to);
        lock.bounce_buffers().0.insert(stream.context.id, Availability::Free(self));
        copied
    }

    fn download_parts(&mut self, lock: &mut impl HasQueue, stream: StreamRef, from: Side, to: &Rows) -> Outcome {
        // For each slot, in the slots' order: the copy that will empty it.
        let mut pending: VecDeque<Option<RowCopy>> = self.slots.iter().map(|_| None).collect();
        // After the last part, each slot is visited once more, only to be emptied.
        let final_visits = std::iter::repeat_n(None, self.slots.len());
        for part in rows::split_extent(to.extent(), SLOT_BYTES).map(Some).chain(final_visits) {
            self.wait_for_next_slot(lock)?;
            if let Some(copy) = pending.pop_front().flatten() {
                stream.context.check()?;
                lock.unlocked(|| shared_copy::run(&copy, None));
            }
            let Some((at, extent)) = part else {
                self.slots.rotate_left(1);
                continue;
            };
            let slot = self.next_slot(extent)?;
            let transfer = Transfer { from: rows::shift(from, at), to: slot.side(), extent };
            pending.push_back(Some(RowCopy { from: slot, to: to.part(at, extent) }));
            self.use_next_slot(lock.queue(), stream, transfer)?;
        }
        stats::count_wait(Duration::ZERO, WaitCost::RoundTrip);
        Ok(())
    }

    /// Waits until the GPU has finished with the least recently used slot.
    fn wait_for_next_slot(&self, lock: &mut impl HasQueue) -> Outcome {
        lock.unlocked(|| Ticket::wait_for_all(self.slots[0].last_use.as_slice(), WaitCost::NoRoundTrip))
    }

    /// Returns the least recently used slot, as rows with no gaps.
    fn next_slot(&self, extent: [u64; 3]) -> Outcome<Rows> {
        Rows::in_pages(&self.pages, Side::packed(self.slots[0].address, extent), extent)
    }

    /// Queues a copy to or from the least recently used slot.
    fn use_next_slot(&mut self, queue: &mut Queue, stream: StreamRef, transfer: Transfer) -> Outcome {
        queue.send(stream.target(), calls::CopyMemory { transfer })?;
        self.slots[0].last_use = queue.fence(stream.id)?;
        self.slots.rotate_left(1);
        Ok(())
    }
}
