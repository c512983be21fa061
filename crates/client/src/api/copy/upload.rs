//! Copies whose bytes this process sends to a worker.
//!
//! The bytes go in parts, so that sending one part overlaps the GPU's copying of another.

use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, Request, Side, UploadTiming, frame};

use crate::api::copy::sides::{Blocking, Paging, RemoteSide};
use crate::api::wait;
use crate::client::root::{Client, lock};
use crate::errors::Outcome;
use crate::hostmem::regions::{GpuAccess, Region, RegionSource};
use crate::hostmem::stored_pointers::Moment;
use crate::hostmem::upload_search::UploadSearch;
use crate::hostmem::{bounce, stored_pointers};
use crate::ordering::host_writes::NO_ADDRESS;
use crate::queue::send::{HasQueue, Validity};
use crate::queue::stream_ref::{Scope, StreamRef};
use crate::queue::waits;
use crate::sys::rows::{self, Rows};
use crate::threads::SENDER_THREAD;
use crate::trace::operations;
use crate::transport::inbox::FenceAction;
use crate::transport::outbox::MIN_CACHED_BYTES;
use crate::transport::session::Target;

/// Bytes that are sent ahead keep the GPU fed, so an upload from pinned memory waits this long for room. It waits no
/// longer, since its stream may be waiting for the caller.
const ROOM_TIMEOUT: Duration = Duration::from_millis(500);
/// Copying this much into the link and out of it takes less time than waiting for the GPU does.
const MAX_SENT_FROM_SHARED_BYTES: u64 = 64 << 10;

/// Whether to send the bytes of pinned rows that the worker could read itself, so that a wait for them can be skipped.
///
/// No work before the copy may still write the rows. NVIDIA's driver also reads a small source at the call then.
pub fn is_better_sent(client: &mut Client, stream: StreamRef, from: &Rows) -> bool {
    let Ok(span) = from.span() else { return false };
    let is_shared = |region: &Region| region.access == GpuAccess::Shared && region.source == RegionSource::Allocated;
    from.len_bytes() <= MAX_SENT_FROM_SHARED_BYTES
        && client.host.regions.find(span.start).is_some_and(|(region, _)| is_shared(region))
        && client.queue.work.would_skip_wait(Scope::BeforeNext(stream).streams())
        && client.queue.host_writes.find_writers(&span).next().is_none()
}

/// Returns the source of each part, with the request that uploads it.
fn parts(from: &Rows, to: Side, timing: UploadTiming) -> impl Iterator<Item = (Rows, Request)> {
    rows::split_extent(from.extent(), frame::PIECE_BYTES as u64).map(move |(at, extent)| {
        (from.part(at, extent), calls::Upload { to: rows::shift(to, at), extent, timing }.into())
    })
}

/// Uploads rows. Their bytes are taken now, unless they are pinned and may be written until the stream gets here.
pub fn run(
    client: &mut Client,
    stream: StreamRef,
    from: &Rows,
    paging: Paging,
    to: RemoteSide,
    blocking: Blocking,
) -> Outcome {
    let may_wait = blocking == Blocking::Yes || paging == Paging::Pageable;
    // The program may fill pinned memory after this call, and only then set the flag that a kernel is waiting for.
    let has_writers = client.queue.host_writes.find_writers(&from.span()?).next().is_some()
        || paging == Paging::Pinned && client.queue.work.may_wait_for_host(Scope::BeforeNext(stream).streams());
    if has_writers && !may_wait {
        return send_at_hold(client, stream, from, to, 0);
    }
    if has_writers && blocking == Blocking::Yes {
        wait::wait_or_skip(client, Scope::BeforeNext(stream))?;
    }

    // A copy through the bounce buffer waits for the stream.
    let may_bounce =
        to.validity == Validity::Certain && (may_wait || client.queue.find_busy(Scope::BeforeNext(stream)).is_empty());
    if may_bounce && let Some(buffer) = bounce::take(client, stream.context, from.len_bytes()) {
        buffer.upload(client, stream, from, to.side)?;
    } else {
        send_now(client, stream, from, to, if may_wait { None } else { Some(ROOM_TIMEOUT) })?;
    }
    match blocking {
        Blocking::Yes if client.allocations.wants_sync_memops() => wait::until_finished(client, Scope::Stream(stream)),
        Blocking::Yes => wait::wait_or_skip(client, Scope::Stream(stream)),
        Blocking::No => Ok(()),
    }
}

/// Sends all parts. If one finds no room within `timeout`, it and the rest are sent when the stream gets there.
fn send_now(client: &mut Client, stream: StreamRef, from: &Rows, to: RemoteSide, timeout: Option<Duration>) -> Outcome {
    // Weights go to addresses that nothing was uploaded to before. A stream of data keeps using the same addresses, and
    // so is never hashed or stored.
    let is_payload_reusable = match to.side.span(from.extent()) {
        Some(span) if span.end - span.start >= MIN_CACHED_BYTES as u64 => {
            client.allocations.note_upload(stream.session(), span)
        }
        _ => false,
    };
    let target = Target { is_payload_reusable, ..stream.target() };
    let mut search = UploadSearch::start(client.host.regions.filter_for_data(), from, to.side);
    let mut buffer = Vec::new();
    for (index, (part, request)) in parts(from, to.side, UploadTiming::InOrder).enumerate() {
        if index > 0 {
            // Other threads get a chance between the parts.
            client.unlocked(|| ());
            waits::throttle(client, stream.id)?;
        }
        match waits::wait_for_upload_room(client, stream.id, timeout.map(|timeout| Instant::now() + timeout)) {
            Err(CUDA_ERROR_NOT_READY) => return send_at_hold(client, stream, from, to, index),
            waited => waited?,
        }
        let bytes = part.read(&mut buffer);
        stored_pointers::expose_targets(client, stream.session(), search.search_next(bytes), Moment::AtCall)?;
        client.submit(target, &request, bytes, to.validity)?;
        client.queue.count_upload(stream, bytes.len())?;
    }
    Ok(())
}

/// Holds the stream, and sends all but the first `sent_count` parts when the stream gets there.
fn send_at_hold(client: &mut Client, stream: StreamRef, from: &Rows, to: RemoteSide, sent_count: usize) -> Outcome {
    if to.validity == Validity::Uncertain {
        for (_, request) in parts(from, to.side, UploadTiming::InOrder).skip(sent_count) {
            client.exchange(stream.target().dry_run(), &request, &[])?.result?;
        }
    }
    // Most pointers are in place already. Their memory is exposed now, so that later copies of it keep their order.
    if let Some(filter) = client.host.regions.filter_for_data() {
        let mut pointers = Vec::new();
        from.for_each_row(|row| pointers.extend(filter.search_upload(row, to.side)));
        stored_pointers::expose_targets(client, stream.session(), pointers, Moment::AtCall)?;
    }
    let from = from.clone();
    let operation = operations::current();
    client.queue.hold(stream, NO_ADDRESS, &SENDER_THREAD, move || {
        let _traced = operation.map(operations::enter);
        let _ = send_rest(stream, &from, to.side, sent_count);
    })
}

fn send_rest(stream: StreamRef, from: &Rows, to: Side, sent_count: usize) -> Outcome {
    let mut buffer = Vec::new();
    for (part, request) in parts(from, to, UploadTiming::AtHold).skip(sent_count) {
        let bytes = part.read(&mut buffer);
        let client = &mut lock()?;
        let pointers = client.host.regions.filter_for_data().map(|filter| filter.search_upload(bytes, to));
        // The call has returned and cannot fail any more. A refusal has been printed, and the stream must go on.
        let _ = stored_pointers::expose_targets(client, stream.session(), pointers.unwrap_or_default(), Moment::Later);
        client.queue.send_call(stream.target(), &request, bytes, FenceAction::None)?;
    }
    lock()?.queue.send(stream.target(), calls::Release)?;
    Ok(())
}
