//! Streams, and the host functions that they call.

use super::*;
use crate::engine::{self, TaskId};
use crate::state::Stream;

pub const GREATEST_PRIORITY: c_int = -5;

pub unsafe fn cuStreamCreate(out: *mut CUstream, flags: c_uint) -> Result {
    cuStreamCreateWithPriority(out, flags, 0)
}

/// The priority is kept, but all streams get equal turns.
pub unsafe fn cuStreamCreateWithPriority(out: *mut CUstream, flags: c_uint, priority: c_int) -> Result {
    let mut state = enter()?;
    let stream = Stream::new(state.current()?, flags, priority.clamp(GREATEST_PRIORITY, 0));
    valid(flags <= CU_STREAM_NON_BLOCKING && !out.is_null())?;
    put(out, state.streams.add(stream) as CUstream)
}

/// The stream, if streams have the attribute.
fn with_attribute(state: &mut State, stream: CUstream, id: CUstreamAttrID) -> Result<&mut Stream> {
    let known = [
        CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW,
        CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY,
        CU_LAUNCH_ATTRIBUTE_PRIORITY,
        CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP,
        CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
    ];
    valid(known.contains(&id))?;
    state.streams.get_mut(state.stream(stream.addr())?.0)
}

pub unsafe fn cuStreamGetAttribute(stream: CUstream, id: CUstreamAttrID, out: *mut CUstreamAttrValue) -> Result {
    let mut state = enter()?;
    let (stream, mut value) = (with_attribute(&mut state, stream, id)?, CUstreamAttrValue::default());
    match (id, stream.hints.0.get(&id)) {
        (CU_LAUNCH_ATTRIBUTE_PRIORITY, _) => value.priority = stream.priority,
        (_, Some(given)) => value = *given,
        (CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY, None) => value.syncPolicy = CU_SYNC_POLICY_AUTO,
        _ => {}
    }
    put(out, value)
}

pub unsafe fn cuStreamSetAttribute(stream: CUstream, id: CUstreamAttrID, value: *const CUstreamAttrValue) -> Result {
    let (mut state, value) = (enter()?, get(value)?);
    let stream = with_attribute(&mut state, stream, id)?;
    if id == CU_LAUNCH_ATTRIBUTE_PRIORITY {
        stream.priority = value.priority.clamp(GREATEST_PRIORITY, 0);
    }
    stream.hints.0.insert(id, value);
    Ok(())
}

pub unsafe fn cuStreamCopyAttributes(to: CUstream, from: CUstream) -> Result {
    let mut state = enter()?;
    let from = state.streams.get(state.stream(from.addr())?.0).map(|from| (from.priority, from.hints.clone()))?;
    with_attribute(&mut state, to, CU_LAUNCH_ATTRIBUTE_PRIORITY).map(|to| (to.priority, to.hints) = from)
}

pub unsafe fn cuStreamDestroy_v2(stream: CUstream) -> Result {
    let (state, stream) = (&mut *enter()?, stream.addr());
    require(!state.streams.get(stream)?.destroyed, CUDA_ERROR_INVALID_HANDLE)?;
    if state.captures.0.values().any(|capture| capture.origin == stream) {
        let _ = state.forbid_capture(stream).or_else(|_| state.end_capture(stream).map(drop));
    }
    let stream = state.streams.get_mut(stream)?;
    (stream.destroyed, stream.capture) = (true, None);
    let context = stream.context.clone();
    state.streams.0.retain(|_, it| !it.destroyed || it.last.is_some_and(|task| !state.tasks.is_finished(task)));
    context.check()
}

/// What must finish for a stream to be idle. For the legacy stream, that takes in all blocking streams.
fn outstanding(state: &mut State, stream: CUstream) -> Result<(Arc<Context>, Vec<TaskId>)> {
    let (stream, context) = state.stream(stream.addr())?;
    state.forbid_capture(stream)?;
    let tasks = match stream == context.legacy {
        true => state.predecessors(stream, &context)?,
        false => Vec::from_iter(state.streams.get(stream)?.last),
    };
    state.forbid_by_mode().map(|()| (context, tasks))
}

pub unsafe fn cuStreamQuery(stream: CUstream) -> Result {
    let mut state = enter()?;
    let (context, tasks) = outstanding(&mut state, stream)?;
    context.check().and(require(tasks.iter().all(|&task| state.tasks.is_finished(task)), CUDA_ERROR_NOT_READY))
}

pub unsafe fn cuStreamSynchronize(stream: CUstream) -> Result {
    let mut state = enter()?;
    let (context, tasks) = outstanding(&mut state, stream)?;
    engine::wait(state, &context, &tasks)
}

pub unsafe fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> Result {
    valid(flags <= CU_EVENT_WAIT_EXTERNAL)?;
    enter()?.wait_for_event(event.addr(), stream.addr(), flags != 0)
}

pub unsafe fn cuLaunchHostFunc(stream: CUstream, function: CUhostFn, data: *mut c_void) -> Result {
    enter()?.submit(stream.addr(), host(function, data)?)
}

pub fn host(function: CUhostFn, data: *mut c_void) -> Result<Work> {
    Ok(Work::Host(function.ok_or(CUDA_ERROR_INVALID_VALUE)?, data as usize))
}
