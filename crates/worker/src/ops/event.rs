//! Recording and asking about events, both the driver's and interprocess ones.

use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{Elapsed, ElapsedTime, EventId, QueryResult, RecordEvent, StreamId, Ticket};

use crate::completion::Tracker;
use crate::connection::ClientLink;
use crate::driver::{CudaResult, Driver, HandleTable};
use crate::hostmem::HostMemory;
use crate::objects::Objects;

/// How long the time between two events is asked for again while the driver says that one is not done.
///
/// An event is next in its stream after the marker that the client has heard of, so it can only be moments behind.
const ELAPSED_TIME_TIMEOUT: Duration = Duration::from_secs(1);

/// Records an event. If the request says so, `ticket` is reported when the stream gets there.
pub fn record(
    driver: &Driver,
    objects: &mut Objects,
    tracker: &mut Tracker,
    client: &mut ClientLink,
    stream: StreamId,
    request: &RecordEvent,
    ticket: Ticket,
) -> CudaResult {
    if objects.shared_events.contains(request.event) {
        objects.shared_events.record(request.event, tracker.stream(stream)?.handle)?;
        if request.is_fence {
            tracker.fence(stream, ticket, &mut objects.contexts, client)?;
        }
        return Ok(());
    }
    let event = objects.handles.get(request.event)?;
    // The marker goes first, so that whatever waited for the event is never seen to finish before the marker is.
    if request.is_fence {
        tracker.fence(stream, ticket, &mut objects.contexts, client)?;
    }
    driver.record_event_with_flags(event, tracker.stream(stream)?.handle, request.flags)
}

/// Answers whether an event is done. If so, the client is first sent all that finished work has left for it.
pub fn query(
    driver: &Driver,
    objects: &mut Objects,
    host_memory: &mut HostMemory,
    tracker: &mut Tracker,
    client: &mut ClientLink,
    event: EventId,
) -> CudaResult<QueryResult> {
    let is_done = if objects.shared_events.contains(event) {
        objects.shared_events.is_done(event)?
    } else {
        driver.is_event_done(objects.handles.get(event)?)?
    };
    if is_done {
        tracker.report_everything(&mut objects.contexts, host_memory, client);
    }
    Ok(QueryResult { is_done })
}

/// Returns the time between two events that the client knows to be done.
pub fn elapsed_time(driver: &Driver, objects: &Objects, request: &ElapsedTime) -> CudaResult<Elapsed> {
    let start = (Some(request.start), objects.handles.get(request.start)?);
    let end = (Some(request.end), objects.handles.get(request.end)?);
    let deadline = Instant::now() + ELAPSED_TIME_TIMEOUT;
    loop {
        match objects.event_times.between(driver, start, end) {
            Err(CUDA_ERROR_NOT_READY) if Instant::now() < deadline => std::thread::yield_now(),
            result => return Ok(Elapsed { milliseconds: result? as f32 }),
        }
    }
}
