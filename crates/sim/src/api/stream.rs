//! Streams, events, host functions, stream memory operations, and capture.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::graph::dependencies;
use super::*;
use crate::capture::{Frontier, THREAD_MODE};
use crate::engine::{self, TaskId};
use crate::ledger::SharedEvent;
use crate::space;
use crate::state::{Event, Record, Stream};
use crate::work::ValueOp;

pub const GREATEST_PRIORITY: c_int = -5;
/// An interprocess event's handle is this, then the machine's identity and the event's number.
const EVENT_MAGIC: u64 = u64::from_le_bytes(*b"simevt\x00\x01");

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

pub unsafe fn cuStreamGetPriority(stream: CUstream, priority: *mut c_int) -> Result {
    let state = enter()?;
    put(priority, state.streams.get(state.stream(stream.addr())?.0)?.priority)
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

unsafe fn add_event(out: *mut CUevent, flags: c_uint, shared: Option<SharedEvent>) -> Result {
    let mut state = enter()?;
    let event = Event { context: state.current()?, flags, record: Record::Never, shared: shared.map(Arc::new) };
    valid(!out.is_null()).and_then(|()| put(out, state.events.add(event) as CUevent))
}

pub unsafe fn cuEventCreate(out: *mut CUevent, flags: c_uint) -> Result {
    let is_shared = flags & CU_EVENT_INTERPROCESS != 0;
    state::usable().and(valid(flags < 8 && (!is_shared || flags & CU_EVENT_DISABLE_TIMING != 0)))?;
    add_event(out, flags, is_shared.then(SharedEvent::create).transpose()?)
}

pub unsafe fn cuEventDestroy_v2(event: CUevent) -> Result {
    enter()?.events.remove(event.addr())?.context.check()
}

pub unsafe fn cuEventRecord(event: CUevent, stream: CUstream) -> Result {
    cuEventRecordWithFlags(event, stream, 0)
}

pub unsafe fn cuEventRecordWithFlags(event: CUevent, stream: CUstream, flags: c_uint) -> Result {
    valid(flags <= CU_EVENT_RECORD_EXTERNAL)?;
    enter()?.record_event(event.addr(), stream.addr(), flags != 0)
}

fn observable(state: &mut State, event: CUevent) -> Result<&Event> {
    state.events.get(event.addr())?.context.check()?;
    state.forbid_captured_event(event.addr())?;
    state.forbid_by_mode()?;
    state.events.get(event.addr())
}

pub unsafe fn cuEventQuery(event: CUevent) -> Result {
    let mut state = enter()?;
    let event = observable(&mut state, event)?;
    let is_done = match (&event.shared, &event.record) {
        (Some(shared), _) => shared.recorded().load(SeqCst) <= shared.reached().load(SeqCst),
        (_, Record::Queued(_, time)) => time.get().is_some(),
        _ => true,
    };
    event.context.check().and(require(is_done, CUDA_ERROR_NOT_READY))
}

pub unsafe fn cuEventSynchronize(event: CUevent) -> Result {
    let mut state = enter()?;
    let Event { context, shared, record, .. } = observable(&mut state, event)?;
    match (context.clone(), shared.clone(), record.clone()) {
        (context, Some(shared), _) => {
            drop(state);
            let record = shared.recorded().load(SeqCst);
            while shared.reached().load(SeqCst) < record && context.check().is_ok() {
                std::thread::sleep(Duration::from_micros(200));
            }
            context.check()
        }
        (context, _, Record::Queued(task, _)) => engine::wait(state, &context, &[task]),
        _ => Ok(()),
    }
}

pub unsafe fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent) -> Result {
    let mut state = enter()?;
    let mut time = |event| match observable(&mut state, event)? {
        Event { record: Record::Queued(_, time), flags, .. } if flags & CU_EVENT_DISABLE_TIMING == 0 => {
            Ok(time.get().copied())
        }
        _ => Err(CUDA_ERROR_INVALID_HANDLE),
    };
    let (start, end) = time(start)?.zip(time(end)?).ok_or(CUDA_ERROR_NOT_READY)?;
    put(milliseconds, 1e3 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
}
pub use cuEventElapsedTime as cuEventElapsedTime_v2;

pub unsafe fn cuIpcGetEventHandle(out: *mut CUipcEventHandle, event: CUevent) -> Result {
    let number = enter()?.events.get(event.addr())?.shared.as_ref().ok_or(CUDA_ERROR_INVALID_HANDLE)?.number;
    put(out.cast(), [EVENT_MAGIC, crate::config().identity, number, 0, 0, 0, 0, 0])
}

pub unsafe fn cuIpcOpenEventHandle(out: *mut CUevent, handle: CUipcEventHandle) -> Result {
    let [magic, identity, number] = get(handle.reserved.as_ptr().cast::<[u64; 3]>())?;
    state::usable()
        .and(require([magic, identity] == [EVENT_MAGIC, crate::config().identity], CUDA_ERROR_INVALID_HANDLE))?;
    add_event(out, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING, Some(SharedEvent::open(number)?))
}

fn checked(op: ValueOp) -> Result<ValueOp> {
    match op.access() {
        Some((size, writing)) => {
            require(writing || op.flags & CU_STREAM_WAIT_VALUE_FLUSH == 0, CUDA_ERROR_NOT_SUPPORTED)?;
            valid(op.flags < 4 && op.address.is_multiple_of(size) && space::read().covers(op.address, size, writing))?
        }
        None if op.operation == CU_STREAM_MEM_OP_BARRIER => {}
        None if matches!(op.operation, CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES | CU_STREAM_MEM_OP_ATOMIC_REDUCTION) => {
            return Err(CUDA_ERROR_NOT_SUPPORTED);
        }
        None => return Err(CUDA_ERROR_INVALID_VALUE),
    }
    Ok(op)
}

pub unsafe fn values(ops: *const CUstreamBatchMemOpParams, count: c_uint, flags: c_uint) -> Result<Work> {
    // Waits and writes have one layout.
    let read = |op: &CUstreamBatchMemOpParams| {
        let (it, is_wide) =
            (op.waitValue, matches!(op.operation, CU_STREAM_MEM_OP_WAIT_VALUE_64 | CU_STREAM_MEM_OP_WRITE_VALUE_64));
        let value = if is_wide { it.__bindgen_anon_1.value64 } else { it.__bindgen_anon_1.value.into() };
        checked(ValueOp { operation: it.operation, address: it.address, value, flags: it.flags })
    };
    valid(count <= 256 && flags == 0)?;
    list(ops, count as usize)?.iter().map(read).collect::<Result<_>>().map(Work::Values)
}

pub unsafe fn cuStreamBatchMemOp_v2(
    stream: CUstream,
    count: c_uint,
    ops: *mut CUstreamBatchMemOpParams,
    flags: c_uint,
) -> Result {
    enter()?.submit(stream.addr(), values(ops, count, flags)?)
}

macro_rules! value_ops {
    ($($name:ident $operation:ident $value:ty;)*) => {$(
        pub unsafe fn $name(stream: CUstream, address: CUdeviceptr, value: $value, flags: c_uint) -> Result {
            let op = ValueOp { operation: $operation, address, value: value.into(), flags };
            enter()?.submit(stream.addr(), Work::Values(vec![checked(op)?]))
        }
    )*};
}
value_ops! {
    cuStreamWaitValue32_v2 CU_STREAM_MEM_OP_WAIT_VALUE_32 u32;
    cuStreamWaitValue64_v2 CU_STREAM_MEM_OP_WAIT_VALUE_64 u64;
    cuStreamWriteValue32_v2 CU_STREAM_MEM_OP_WRITE_VALUE_32 u32;
    cuStreamWriteValue64_v2 CU_STREAM_MEM_OP_WRITE_VALUE_64 u64;
}

pub unsafe fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode) -> Result {
    let new = get(mode)?;
    valid(new <= CU_STREAM_CAPTURE_MODE_RELAXED).and_then(|()| put(mode, THREAD_MODE.replace(new)))
}

pub unsafe fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode) -> Result {
    enter()?.begin_capture(stream.addr(), None, Vec::new(), mode)
}

pub unsafe fn cuStreamBeginCaptureToGraph(
    stream: CUstream,
    graph: CUgraph,
    nodes: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
    mode: CUstreamCaptureMode,
) -> Result {
    enter()?.begin_capture(stream.addr(), Some(graph.addr()), dependencies(nodes, edges, count)?, mode)
}

pub unsafe fn cuStreamEndCapture(stream: CUstream, out: *mut CUgraph) -> Result {
    let graph = enter()?.end_capture(stream.addr());
    offer(out, graph.unwrap_or(0) as CUgraph);
    graph.map(drop)
}

pub unsafe fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus) -> Result {
    cuStreamGetCaptureInfo_v3(stream, status, null_mut(), null_mut(), null_mut(), null_mut(), null_mut())
}

pub unsafe fn cuStreamGetCaptureInfo_v3(
    stream: CUstream,
    status: *mut CUstreamCaptureStatus,
    id: *mut u64,
    graph: *mut CUgraph,
    nodes: *mut *const CUgraphNode,
    edges: *mut *const CUgraphEdgeData,
    count: *mut usize,
) -> Result {
    let state = enter()?;
    let (stream, context) = state.stream(stream.addr())?;
    let is_in_the_way =
        |other: &Stream| stream == context.legacy && other.blocks_with(&context) && other.capture.is_some();
    require(!state.streams.0.values().any(is_in_the_way), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)?;
    let Some(frontier) = &state.streams.get(stream)?.capture else { return put(status, CU_STREAM_CAPTURE_STATUS_NONE) };
    let capture = state.captures.get(frontier.capture)?;
    offer(id, frontier.capture as u64);
    if capture.invalidated {
        return put(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    }
    offer(graph, capture.graph as CUgraph);
    offer(nodes, frontier.nodes.as_ptr().cast());
    offer(edges, frontier.edges.as_ptr());
    offer(count, frontier.nodes.len());
    put(status, CU_STREAM_CAPTURE_STATUS_ACTIVE)
}

pub unsafe fn cuStreamUpdateCaptureDependencies_v2(
    stream: CUstream,
    nodes: *mut CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
    flags: c_uint,
) -> Result {
    let (mut state, after) = (enter()?, dependencies(nodes, edges, count)?);
    let (stream, _) = state.stream(stream.addr())?;
    let capture = state.frontier(stream)?.capture;
    let graph = state.captures.get(capture)?.graph;
    state.check_dependencies(graph, &after)?;
    match flags {
        CU_STREAM_ADD_CAPTURE_DEPENDENCIES => state.frontier(stream).map(|it| it.extend(after)),
        CU_STREAM_SET_CAPTURE_DEPENDENCIES => state.frontier(stream).map(|it| *it = Frontier::new(capture, after)),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}
