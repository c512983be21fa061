//! Large copies of pageable memory on one host. They go through pinned pages that client and worker share, so their
//! bytes are copied by the CPU once, as in NVIDIA's driver, and not into the link and out again.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::{Arc, LazyLock};

use outboard_protocol::calls::{Side, Transfer};

use super::copy_here;
use super::through::{pieces, shifted};
use crate::prelude::*;
use crate::session;
use crate::stream::Lane;
use crate::threads::COPIERS;

const SLOT_BYTES: u64 = 4 << 20;
const SLOTS: u64 = 3;
const SHARE_BYTES: u64 = 256 << 10;
/// Pinning the slots takes about as long as copying this much several times.
const MIN_COPY_BYTES: u64 = 4 << 20;

pub struct Bounce {
    blocks: Range<u64>,
    /// Each slot's address and the fence after its last use, least recently used first.
    slots: VecDeque<(u64, Option<Ticket>)>,
}

/// A context's slots, which serve one copy at a time.
#[derive(Default)]
pub enum Slots {
    #[default]
    Unmade,
    Free(Bounce),
    InUse,
}

/// One core copies far less than the bus carries. The caller takes shares too, so it never waits for a thread to wake.
fn copy_together(Transfer { from, to, extent }: Transfer) {
    static HELPED: LazyLock<bool> = LazyLock::new(outboard_base::spin::has_spare_cores);
    let share = |(at, extent)| Transfer { from: shifted(from, at), to: shifted(to, at), extent };
    let job =
        Arc::new((Vec::from_iter(pieces(extent, SHARE_BYTES).map(share)), AtomicUsize::new(0), AtomicUsize::new(0)));
    let work = |(shares, taken, done): &(Vec<Transfer>, AtomicUsize, AtomicUsize)| {
        while let Some(share) = shares.get(taken.fetch_add(1, Relaxed)) {
            copy_here(*share);
            done.fetch_add(1, Release);
        }
    };
    for (copier, job) in COPIERS.iter().filter(|_| *HELPED).zip(std::iter::repeat(job.clone())) {
        copier.post(move || work(&job));
    }
    work(&job);
    while job.2.load(Acquire) < job.0.len() {
        std::thread::yield_now();
    }
}

impl Client {
    /// Runs `copy` with the context's slots, if they suit the transfer and are to be had.
    fn with_bounce(
        &mut self,
        lane: Lane,
        extent: [u64; 3],
        copy: impl FnOnce(&mut Client, &mut Bounce) -> Outcome,
    ) -> Option<Outcome> {
        let context = lane.context;
        if context.session.shared_file.is_none()
            || extent.iter().product::<u64>() < MIN_COPY_BYTES
            || self.order.has_gates()
        {
            return None;
        }
        let mut bounce = match std::mem::replace(&mut self.record(context.id).ok()?.slots, Slots::InUse) {
            Slots::InUse => return None,
            Slots::Free(bounce) => bounce,
            Slots::Unmade => {
                let blocks = self.allocate_blocks(context, SLOTS * SLOT_BYTES).ok()?;
                Bounce {
                    slots: blocks.clone().step_by(SLOT_BYTES as usize).map(|address| (address, None)).collect(),
                    blocks,
                }
            }
        };
        let copied = copy(self, &mut bounce);
        Some(self.record(context.id).map(|record| record.slots = Slots::Free(bounce)).and(copied))
    }

    /// Waits for the least recently used slot, and gives its address.
    fn next_slot(&mut self, bounce: &Bounce) -> Outcome<u64> {
        let &(address, used) = bounce.slots.front().ok_or(CUDA_ERROR_UNKNOWN)?;
        self.unlocked(|| session::wait_for(used.as_slice(), false)).map(|()| address)
    }

    /// Queues a copy through the slot that [`Client::next_slot`] gave.
    fn use_slot(&mut self, bounce: &mut Bounce, lane: Lane, transfer: Transfer) -> Outcome {
        self.send(lane.target(), &calls::CopyMemory { transfer }.into(), &[])?;
        bounce.slots[0].1 = self.fence(lane.id)?;
        bounce.slots.rotate_left(1);
        Ok(())
    }

    pub(super) fn bounce_up(&mut self, lane: Lane, Transfer { from, to, extent }: Transfer) -> Option<Outcome> {
        self.with_bounce(lane, extent, |client, bounce| {
            pieces(extent, SLOT_BYTES).try_for_each(|(at, extent)| {
                let slot = Side::packed(client.next_slot(bounce)?, extent);
                client.unlocked(|| copy_together(Transfer { from: shifted(from, at), to: slot, extent }));
                client.use_slot(bounce, lane, Transfer { from: slot, to: shifted(to, at), extent })
            })
        })
    }

    pub(super) fn bounce_down(&mut self, lane: Lane, Transfer { from, to, extent }: Transfer) -> Option<Outcome> {
        self.with_bounce(lane, extent, |client, bounce| {
            // What each slot holds, in the slots' order.
            let mut due: VecDeque<Option<(Side, [u64; 3])>> = bounce.slots.iter().map(|_| None).collect();
            let drains = std::iter::repeat_n(None, bounce.slots.len());
            for piece in pieces(extent, SLOT_BYTES).map(Some).chain(drains) {
                let address = client.next_slot(bounce)?;
                if let Some((to, extent)) = due.pop_front().flatten() {
                    lane.context.check()?;
                    client.unlocked(|| copy_together(Transfer { from: Side::packed(address, extent), to, extent }));
                }
                due.push_back(piece.map(|(at, extent)| (shifted(to, at), extent)));
                match piece {
                    Some((at, extent)) => client.use_slot(
                        bounce,
                        lane,
                        Transfer { from: shifted(from, at), to: Side::packed(address, extent), extent },
                    )?,
                    None => bounce.slots.rotate_left(1),
                }
            }
            crate::stats::count_wait(std::time::Duration::ZERO, true);
            Ok(())
        })
    }

    /// The context's work has finished.
    pub fn free_slots_of(&mut self, context: &'static Context) -> Outcome {
        let Slots::Free(bounce) = std::mem::take(&mut self.record(context.id)?.slots) else { return Ok(()) };
        self.free_blocks(context, bounce.blocks.clone(), Some(bounce.blocks.start))
    }
}
