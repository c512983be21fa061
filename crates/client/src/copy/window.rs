//! Bounds the bytes of uploads that wait on a server, over all streams together.

use std::collections::VecDeque;
use std::time::Instant;

use crate::prelude::*;
use crate::stream::Lane;

/// Enough to fill a link of 3 GB/s at 10 ms.
const WINDOW_BYTES: usize = 48 << 20;
/// Up to here, a stream waits only for its own uploads, since another stream may be held for as long as the program likes.
const SHARED_WINDOW_BYTES: usize = 64 << 20;
/// Streams are fenced each time that this much has been sent.
const FENCE_EVERY_BYTES: usize = 4 << 20;

struct Batch {
    stream: Id,
    /// Done when the GPU has taken the bytes.
    ticket: Ticket,
    bytes: usize,
}

/// The uploads that the GPU may not have taken yet.
#[derive(Default)]
pub struct Uploads {
    /// Bytes that no fence follows yet, by stream.
    unfenced: Map<Id, usize>,
    unfenced_bytes: usize,
    /// The oldest first.
    fenced: VecDeque<Batch>,
}

impl Client {
    /// For an upload that has just been sent to a stream.
    pub(super) fn count_upload(&mut self, lane: Lane, bytes: usize) -> Outcome {
        *self.uploads.unfenced.entry(lane.id).or_default() += bytes;
        self.uploads.unfenced_bytes += bytes;
        if self.uploads.unfenced_bytes < FENCE_EVERY_BYTES {
            return Ok(());
        }
        self.uploads.unfenced_bytes = 0;
        let latest = self.fence(lane.id)?;
        for (stream, bytes) in std::mem::take(&mut self.uploads.unfenced) {
            // A stream that counts as idle may have left its uploads before a barrier, which the latest one follows.
            let ticket = self.fence(stream).unwrap_or_default().or(latest);
            self.uploads.fenced.extend(ticket.map(|ticket| Batch { stream, ticket, bytes }));
        }
        Ok(())
    }

    /// Waits until a stream may upload more. Gives `CUDA_ERROR_NOT_READY` at the deadline.
    pub(super) fn make_room_for_upload(&mut self, lane: Lane, deadline: Option<Instant>) -> Outcome {
        let total = |batches: &VecDeque<Batch>| batches.iter().map(|batch| batch.bytes).sum::<usize>();
        while total(&self.uploads.fenced) > WINDOW_BYTES {
            let batches = &mut self.uploads.fenced;
            batches.retain(|batch| !batch.ticket.is_done());
            let total_bytes = total(batches);
            let own = batches.iter().find(|batch| batch.stream == lane.id).filter(|_| total_bytes > WINDOW_BYTES);
            let oldest = batches.front().filter(|_| total_bytes > SHARED_WINDOW_BYTES);
            let Some(&Batch { ticket, .. }) = own.or(oldest) else { break };
            let start = Instant::now();
            let waited = self.unlocked(|| ticket.wait_until(deadline));
            crate::stats::count_wait(start.elapsed(), false);
            waited?;
        }
        Ok(())
    }
}
