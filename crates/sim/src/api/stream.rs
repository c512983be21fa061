//! Streams, and the host functions that they call.
#![allow(unsafe_code)]

use super::*;
use crate::capture::EventUse;
use crate::engine::{self, TaskId};
use crate::objects::Stream;
use crate::raw::{HostFunction, Verbatim};

/// The highest priority that a stream can have. The lowest is 0.
pub const GREATEST_PRIORITY: c_int = -5;

/// Creates a stream in the current context.
pub fn cuStreamCreate(out: Out<CUstream>, flags: c_uint) -> Result {
    cuStreamCreateWithPriority(out, flags, 0)
}

/// Creates a stream in the current context. The priority is stored, but all streams get equal turns.
pub fn cuStreamCreateWithPriority(out: Out<CUstream>, flags: c_uint, priority: c_int) -> Result {
    let mut state = lock_state()?;
    let context = state.current_context()?;
    valid(flags <= CU_STREAM_NON_BLOCKING)?;
    out.check()?;
    out.write(state.streams.add(Stream::new(context, flags, priority.clamp(GREATEST_PRIORITY, 0))))
}

fn check_attribute(id: CUstreamAttrID) -> Result {
    valid(matches!(
        id,
        CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
            | CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY
            | CU_LAUNCH_ATTRIBUTE_PRIORITY
            | CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP
            | CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN
    ))
}

fn stream_mut(state: &mut State, stream: StreamId) -> Result<&mut Stream> {
    let (stream, _) = state.resolve_stream(stream)?;
    state.streams.get_mut(stream)
}

/// Returns an attribute of a stream.
pub fn cuStreamGetAttribute(stream: StreamId, id: CUstreamAttrID, out: Out<CUstreamAttrValue>) -> Result {
    let state = lock_state()?;
    check_attribute(id)?;
    let stream = state.stream(stream)?;
    let mut value = CUstreamAttrValue::default();
    match (id, stream.attributes.get(&id)) {
        (CU_LAUNCH_ATTRIBUTE_PRIORITY, _) => value.priority = stream.priority,
        (_, Some(stored)) => value = stored.0,
        (CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY, None) => value.syncPolicy = CU_SYNC_POLICY_AUTO,
        _ => {}
    }
    out.write(value)
}

/// Stores an attribute of a stream.
///
/// # Safety
/// `value` must hold the member that `id` names.
pub unsafe fn cuStreamSetAttribute(stream: StreamId, id: CUstreamAttrID, value: In<CUstreamAttrValue>) -> Result {
    let mut state = lock_state()?;
    let value = value.read()?;
    check_attribute(id)?;
    let stream = stream_mut(&mut state, stream)?;
    if id == CU_LAUNCH_ATTRIBUTE_PRIORITY {
        // SAFETY: the id names this member, and the caller vouches for that.
        stream.priority = unsafe { value.priority }.clamp(GREATEST_PRIORITY, 0);
    }
    stream.attributes.insert(id, Verbatim(value));
    Ok(())
}

/// Copies all attributes from one stream to another.
pub fn cuStreamCopyAttributes(to: StreamId, from: StreamId) -> Result {
    let mut state = lock_state()?;
    let from = state.stream(from)?;
    let priority = from.priority;
    let attributes = from.attributes.clone();
    let to = stream_mut(&mut state, to)?;
    to.priority = priority;
    to.attributes = attributes;
    Ok(())
}

/// Destroys a stream, and then reports its context's sticky error. The stream's work still runs.
pub fn cuStreamDestroy_v2(id: StreamId) -> Result {
    let state = &mut *lock_state()?;
    require(!state.streams.get(id)?.is_destroyed, CUDA_ERROR_INVALID_HANDLE)?;
    if state.captures.values().any(|capture| capture.origin == id) {
        // The capture that the stream began is invalidated and then ended, which destroys its graph. Both steps fail.
        let _ = state.forbid_capture(id);
        let _ = state.end_capture(id);
    }
    let stream = state.streams.get_mut(id)?;
    stream.is_destroyed = true;
    stream.capture = None;
    let context = stream.context.clone();
    let is_idle = |stream: &Stream| stream.last_task.is_none_or(|task| state.tasks.is_finished(task));
    state.streams.remove_where(|_, stream| stream.is_destroyed && is_idle(stream));
    context.check()
}

/// Returns a stream's context, and the tasks that must finish for the stream to be idle. For the legacy stream, those
/// include the tasks of all blocking streams.
fn outstanding_tasks(state: &mut State, stream: StreamId) -> Result<(Arc<Context>, Vec<TaskId>)> {
    let (stream, context) = state.resolve_stream(stream)?;
    state.forbid_capture(stream)?;
    let tasks = if stream == context.legacy_stream {
        state.order_next_work(stream, &context)?
    } else {
        Vec::from_iter(state.streams.get(stream)?.last_task)
    };
    state.forbid_by_capture_mode()?;
    Ok((context, tasks))
}

/// Fails with `CUDA_ERROR_NOT_READY` unless a stream is idle.
pub fn cuStreamQuery(stream: StreamId) -> Result {
    let mut state = lock_state()?;
    let (context, tasks) = outstanding_tasks(&mut state, stream)?;
    context.check()?;
    require(tasks.iter().all(|&task| state.tasks.is_finished(task)), CUDA_ERROR_NOT_READY)
}

/// Waits for the work that a stream has been given so far.
pub fn cuStreamSynchronize(stream: StreamId) -> Result {
    let mut state = lock_state()?;
    let (context, tasks) = outstanding_tasks(&mut state, stream)?;
    engine::wait(state, &context, &tasks)
}

/// Makes a stream wait for an event's latest record.
pub fn cuStreamWaitEvent(stream: StreamId, event: EventId, flags: c_uint) -> Result {
    let usage = match flags {
        CU_EVENT_WAIT_DEFAULT => EventUse::Ordinary,
        CU_EVENT_WAIT_EXTERNAL => EventUse::External,
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    lock_state()?.wait_for_event(event, stream, usage)
}

/// Makes a stream call a host function.
///
/// # Safety
/// Calling `function(data)` must be sound on another thread: once, or at each launch if the call is captured.
pub unsafe fn cuLaunchHostFunc(stream: StreamId, function: CUhostFn, data: *mut c_void) -> Result {
    let mut state = lock_state()?;
    // SAFETY: the caller vouches for the function.
    let function = unsafe { HostFunction::new(function, data) }?;
    state.submit(stream, Work::Host(function))
}
