//! The calls on events.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, ContextId, EventId};

use crate::api::context::stack;
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, require};
use crate::objects::streams::{Stream, StreamHandle, StreamRole};
use crate::objects::{events, stream_life};
use crate::process::context::Context;
use crate::process::current;
use crate::process::ids::Handle;
use crate::queue::send::HasQueue;
use crate::queue::stream_ref::Scope;
use crate::queue::waits;

/// Handles `cuEventCreate`.
pub fn create(out: &mut Handle<EventId>, flags: u32) -> Outcome {
    let context = current::context()?;
    require(flags < 8 && (flags & CU_EVENT_INTERPROCESS == 0 || flags & CU_EVENT_DISABLE_TIMING != 0))?;
    context.check()?;
    *out = events::create(&mut lock()?, context, flags)?.into();
    Ok(())
}

/// Handles `cuEventDestroy`.
pub fn destroy(id: EventId) -> Outcome {
    events::destroy(&mut lock()?, id)
}

/// Handles `cuEventRecord`.
pub fn record(id: EventId, stream: StreamHandle) -> Outcome {
    record_with_flags(id, stream, 0)
}

/// Handles `cuEventRecordWithFlags`.
pub fn record_with_flags(id: EventId, stream: StreamHandle, flags: u32) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, stream)?;
    events::record(client, id, stream, flags)
}

/// Handles `cuStreamWaitEvent`.
pub fn wait_in_stream(stream: StreamHandle, id: EventId, flags: u32) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, stream)?;
    events::wait_in_stream(client, stream, id, flags)
}

/// Records an event after some others, by way of a stream of the client's own.
fn record_after(client: &mut Client, context: &'static Context, id: EventId, others: &[EventId]) -> Outcome {
    let stream = stream_life::create(client, Stream::new(context, StreamRole::Created, CU_STREAM_NON_BLOCKING, 0))?;
    let waited = others.iter().try_for_each(|other| events::wait_in_stream(client, stream, *other, 0));
    let recorded = waited.and_then(|()| events::record(client, id, stream, 0));
    stream_life::destroy(client, stream.id).and(recorded)
}

/// Handles `cuCtxRecordEvent`.
pub fn record_context(context: Option<ContextId>, id: EventId) -> Outcome {
    let context = stack::named(context)?.usable()?;
    let client = &mut lock()?;
    client.captures.forbid_in_context(context)?;
    let mut stream_ends = Vec::new();
    for busy in client.queue.find_busy(Scope::Context(context)) {
        let Ok(stream) = client.streams.get_ref(busy) else {
            // Nothing can be recorded in a stream that has been destroyed, so its work is waited for.
            waits::wait_for_streams(client, &[busy])?;
            context.check()?;
            continue;
        };
        let end = events::create(client, stream.context, CU_EVENT_DISABLE_TIMING)?;
        events::record(client, end, stream, 0)?;
        stream_ends.push(end);
    }
    let recorded = record_after(client, context, id, &stream_ends);
    for end in stream_ends {
        events::destroy(client, end)?;
    }
    recorded
}

/// Handles `cuCtxWaitEvent`.
pub fn wait_in_context(context: Option<ContextId>, id: EventId) -> Outcome {
    let context = stack::named(context)?.usable()?;
    let client = &mut lock()?;
    client.captures.forbid_in_context(context)?;
    // The program may record its event again, so streams that are made later wait for an event of the client's own.
    let awaited = events::create(client, context, CU_EVENT_DISABLE_TIMING)?;
    record_after(client, context, awaited, &[id])?;
    if let Some(earlier) = client.contexts.get(context.id)?.awaited_event.replace(awaited) {
        events::destroy(client, earlier)?;
    }
    for stream in client.streams.all_of(context) {
        let stream = client.streams.get_ref(stream)?;
        events::wait_in_stream(client, stream, awaited, 0)?;
    }
    Ok(())
}

/// Handles `cuEventQuery`.
pub fn query(id: EventId) -> Outcome {
    let client = &mut lock()?;
    let event = events::for_host(client, id)?;
    client.captures.forbid_unsafe_call()?;
    if events::query(client, event)? { Ok(()) } else { Err(CUDA_ERROR_NOT_READY) }
}

/// Handles `cuEventSynchronize`.
pub fn synchronize(id: EventId) -> Outcome {
    let client = &mut lock()?;
    let event = events::for_host(client, id)?;
    client.captures.forbid_unsafe_call()?;
    events::wait(client, event)
}

/// Handles `cuEventElapsedTime`.
pub fn elapsed_time(out: &mut f32, start: EventId, end: EventId) -> Outcome {
    let client = &mut lock()?;
    let start = events::for_host(client, start)?;
    let end = events::for_host(client, end)?;
    if !start.is_timed() || !end.is_timed() {
        return Err(CUDA_ERROR_INVALID_HANDLE);
    }
    if !events::query(client, start)? || !events::query(client, end)? {
        return Err(CUDA_ERROR_NOT_READY);
    }
    let request = calls::ElapsedTime { start: start.in_worker, end: end.in_worker };
    *out = client.ask(end.context.target(), request)?.milliseconds;
    Ok(())
}
