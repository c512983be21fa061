//! Events, also those that several processes share.

use std::time::{Duration, Instant};

use super::*;
use crate::capture::EventUse;
use crate::ledger::SharedEvent;
use crate::objects::{Event, Record};
use crate::{config, engine};

/// The first word of an interprocess event's handle. The machine's identity and the event's number follow.
const IPC_MAGIC: u64 = u64::from_le_bytes(*b"simevt\x00\x01");
/// How often a wait for an interprocess event looks at it. Nothing wakes this process when another completes a record.
const SHARED_POLL_INTERVAL: Duration = Duration::from_micros(200);

fn add_event(out: Out<CUevent>, flags: c_uint, shared: Option<SharedEvent>) -> Result {
    let mut state = lock_state()?;
    let context = state.current_context()?;
    out.check()?;
    out.write(state.events.add(Event { context, flags, record: Record::Never, shared: shared.map(Arc::new) }))
}

/// Creates an event in the current context.
pub fn cuEventCreate(out: Out<CUevent>, flags: c_uint) -> Result {
    check_callable()?;
    valid(flags & !(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS) == 0)?;
    if flags & CU_EVENT_INTERPROCESS == 0 {
        return add_event(out, flags, None);
    }
    valid(flags & CU_EVENT_DISABLE_TIMING != 0)?;
    add_event(out, flags, Some(SharedEvent::create()?))
}

/// Destroys an event, and then reports its context's sticky error.
pub fn cuEventDestroy_v2(event: EventId) -> Result {
    lock_state()?.events.remove(event)?.context.check()
}

/// Records an event in a stream.
pub fn cuEventRecord(event: EventId, stream: StreamId) -> Result {
    cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_DEFAULT)
}

/// Records an event in a stream, or adds a node that records it to the stream's capture.
pub fn cuEventRecordWithFlags(event: EventId, stream: StreamId, flags: c_uint) -> Result {
    let usage = match flags {
        CU_EVENT_RECORD_DEFAULT => EventUse::Ordinary,
        CU_EVENT_RECORD_EXTERNAL => EventUse::External,
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    lock_state()?.record_event(event, stream, usage)
}

/// Returns an event whose completion the caller asks about, unless a fault or a capture forbids that.
fn event_to_query(state: &mut State, event: EventId) -> Result<&Event> {
    state.events.get(event)?.context.check()?;
    state.forbid_captured_event(event)?;
    state.forbid_by_capture_mode()?;
    state.events.get(event)
}

/// Fails with `CUDA_ERROR_NOT_READY` unless an event's latest record has completed.
pub fn cuEventQuery(event: EventId) -> Result {
    let mut state = lock_state()?;
    let event = event_to_query(&mut state, event)?;
    let is_complete = match (&event.shared, &event.record) {
        (Some(shared), _) => shared.latest_record().is_complete(),
        (None, Record::Queued(_, time)) => time.get().is_some(),
        (None, _) => true,
    };
    // A fault also completes the record, so the context is checked after it.
    event.context.check()?;
    require(is_complete, CUDA_ERROR_NOT_READY)
}

/// Waits until an event's latest record has completed.
pub fn cuEventSynchronize(event: EventId) -> Result {
    let mut state = lock_state()?;
    let event = event_to_query(&mut state, event)?;
    let context = event.context.clone();
    if let Some(shared) = &event.shared {
        let record = shared.latest_record();
        drop(state);
        while !record.is_complete() && context.check().is_ok() {
            std::thread::sleep(SHARED_POLL_INTERVAL);
        }
        return context.check();
    }
    match event.record {
        Record::Queued(task, _) => engine::wait(state, &context, &[task]),
        _ => Ok(()),
    }
}

/// Returns when an event's latest record completed, if it has. Fails if the event has no record, or no timing.
fn completion_time(state: &mut State, event: EventId) -> Result<Option<Instant>> {
    let event = event_to_query(state, event)?;
    match &event.record {
        Record::Queued(_, time) if event.flags & CU_EVENT_DISABLE_TIMING == 0 => Ok(time.get().copied()),
        _ => Err(CUDA_ERROR_INVALID_HANDLE),
    }
}

/// Returns the time from one event to another, which is negative if the second completed first.
pub fn cuEventElapsedTime(milliseconds: Out<f32>, start: EventId, end: EventId) -> Result {
    let mut state = lock_state()?;
    let start = completion_time(&mut state, start)?;
    let end = completion_time(&mut state, end)?;
    let (start, end) = start.zip(end).ok_or(CUDA_ERROR_NOT_READY)?;
    let seconds = if end >= start { (end - start).as_secs_f32() } else { -(start - end).as_secs_f32() };
    milliseconds.write(1e3 * seconds)
}

/// Returns the handle by which other processes of the simulated machine can open an event.
pub fn cuIpcGetEventHandle(out: Out<CUipcEventHandle>, event: EventId) -> Result {
    let number = lock_state()?.events.get(event)?.shared.as_ref().ok_or(CUDA_ERROR_INVALID_HANDLE)?.number;
    let words = [IPC_MAGIC, config().identity, number, 0, 0, 0, 0, 0];
    out.write(CUipcEventHandle { reserved: zerocopy::transmute!(words) })
}

/// Opens an event that another process created.
pub fn cuIpcOpenEventHandle(out: Out<CUevent>, handle: CUipcEventHandle) -> Result {
    check_callable()?;
    let [magic, identity, number, ..]: [u64; 8] = zerocopy::transmute!(handle.reserved);
    require(magic == IPC_MAGIC && identity == config().identity, CUDA_ERROR_INVALID_HANDLE)?;
    add_event(out, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING, Some(SharedEvent::open(number)?))
}
