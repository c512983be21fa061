//! Events.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::*;
use crate::engine::{self};
use crate::ledger::SharedEvent;
use crate::state::{Event, Record};

/// An interprocess event's handle is this, then the machine's identity and the event's number.
const EVENT_MAGIC: u64 = u64::from_le_bytes(*b"simevt\x00\x01");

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
