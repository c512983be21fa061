//! Waits for streams, skips such waits, and holds back a program that runs too far ahead of the GPU.

use std::time::Instant;

use outboard_protocol::calls::{self, StreamId};

use crate::errors::Outcome;
use crate::process::connected::session_of;
use crate::queue::send::{HasQueue, Queue};
use crate::queue::stream_ref::Scope;
use crate::stats::{self, WaitCost};
use crate::transport::session::{Session, Ticket};

/// Waits until all work so far in a scope has finished.
pub fn wait_for_scope(lock: &mut impl HasQueue, scope: Scope) -> Outcome {
    let streams = lock.queue().find_busy(scope);
    wait_for_streams(lock, &streams)
}

/// Waits until all work so far of some streams has finished.
pub fn wait_for_streams(lock: &mut impl HasQueue, streams: &[StreamId]) -> Outcome {
    if !streams.is_empty() {
        let fences = lock.queue().fence_all(streams)?;
        lock.wait_for(&fences)?;
        lock.queue().work.forget_finished();
    }
    Ok(())
}

/// Makes all later calls of a session follow the work so far of some of its streams, in place of a wait for them.
pub fn send_barrier(queue: &mut Queue, session: &'static Session, streams: &[StreamId]) -> Outcome {
    let tickets = queue.fence_all(streams)?.iter().map(|fence| fence.number).collect();
    queue.send(session.target(), calls::Barrier { tickets })?;
    queue.work.note_barrier(streams);
    Ok(())
}

/// Waits while a stream is too many calls ahead of the GPU.
pub fn throttle(lock: &mut impl HasQueue, stream: StreamId) -> Outcome {
    if !lock.queue().work.has_full_batch(stream) {
        return Ok(());
    }
    let fence = lock.queue().fence(stream)?;
    let Some(oldest) = lock.queue().work.end_batch(stream, fence) else { return Ok(()) };
    lock.unlocked(|| Ticket::wait_for_all(&[oldest], WaitCost::NoRoundTrip))
}

/// Waits until a stream may upload more. Fails with `CUDA_ERROR_NOT_READY` at the deadline.
pub fn wait_for_upload_room(lock: &mut impl HasQueue, stream: StreamId, deadline: Option<Instant>) -> Outcome {
    let link_bytes = session_of(stream)?.outbound_capacity();
    while let Some(fence) = lock.queue().uploads.find_blocker(stream, link_bytes) {
        let start = Instant::now();
        let waited = lock.unlocked(|| fence.wait_until(deadline));
        stats::count_wait(start.elapsed(), WaitCost::NoRoundTrip);
        waited?;
    }
    Ok(())
}
