//! The exports of the stand-in for CUPTI. The build script adds one that refuses for each of CUPTI's other functions.

#![allow(non_snake_case, reason = "the exports have CUPTI's names")]

use std::ffi::c_char;

use outboard_abi::CUPTI_CALLBACK_IDS;
use outboard_protocol::calls::{ContextId, TypedId};

use crate::api::context::stack;
use crate::client::root::lock;
use crate::objects::graphs;
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::process::context::Context;
use crate::profiler::results::{self, CuptiResult, Error, refuse};
use crate::profiler::{activity, callbacks, clock, external_ids, layouts};
use crate::status;
use crate::sys::pointer::Ptr;
use crate::sys::profiler_hooks::{
    BufferHooks, CallbackFunction, CallbackHook, ClockFunction, ClockHook, CompleteFunction, RequestFunction,
};
use crate::trace::operations::{self, number_of};

/// The release of CUPTI whose records the stand-in writes, which is that of CUDA 13.0.
const VERSION: u32 = 130_000;
/// The attributes up to this one tune CUPTI's buffers on the device, of which the stand-in has none.
const LAST_BUFFER_ATTRIBUTE: u32 = 10;

/// Runs one of CUPTI's functions, so that no panic reaches the program.
fn enter(name: &str, function: impl FnOnce() -> CuptiResult) -> u32 {
    let mut result = Err(Error::Unknown);
    status::guard(|| {
        result = function();
        Ok(())
    });
    let code = result.err().map_or(0, |error| error as u32);
    log::trace!("{name} -> {code}");
    code
}

/// Defines an export for each line. A reference stands for a pointer that is null or valid.
macro_rules! exports {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $ty),*) -> u32 {
            enter(stringify!($name), || $body)
        }
    )*};
}

fn set<T>(out: Option<&mut T>, value: T) -> CuptiResult {
    *out.ok_or(Error::InvalidParameter)? = value;
    Ok(())
}

/// Returns the context with a handle, or else the calling thread's.
fn context_of(handle: u64) -> CuptiResult<&'static Context> {
    let id = (handle != 0).then(|| ContextId::from_handle(handle)).transpose();
    id.and_then(stack::named).or(Err(Error::InvalidContext))
}

exports! {
    fn cuptiGetVersion(out: Option<&mut u32>) { set(out, VERSION) }
    fn cuptiGetResultString(code: u32, out: Option<&mut *const c_char>) { set(out, results::name_of(code)?.as_ptr()) }
    fn cuptiGetTimestamp(out: Option<&mut u64>) { set(out, clock::wall_clock_ns()) }
    fn cuptiSetThreadIdType(which: u32) { activity::set_thread_id_type(which) }
    fn cuptiFinalize() {
        callbacks::finalize();
        activity::finalize()
    }

    fn cuptiGetDeviceId(context: u64, out: Option<&mut u32>) { set(out, context_of(context)?.ordinal() as u32) }
    fn cuptiGetContextId(context: u64, out: Option<&mut u32>) { set(out, number_of(context_of(context)?.id)) }
    fn cuptiGetStreamId(_context: u64, stream: u64, out: Option<&mut u32>) { set(out, stream_number(stream)?) }
    fn cuptiGetStreamIdEx(_context: u64, stream: u64, is_per_thread: u8, out: Option<&mut u32>) {
        let stream = if stream == 0 && is_per_thread != 0 { StreamHandle::PER_THREAD.0 } else { stream };
        set(out, stream_number(stream)?)
    }
    fn cuptiGetGraphExecId(instance: u64, out: Option<&mut u32>) {
        set(out, number_of(graphs::instance_behind(instance).or(Err(Error::InvalidParameter))?))
    }

    fn cuptiActivityEnable(kind: u32) { activity::enable(kind) }
    fn cuptiActivityDisable(kind: u32) { activity::disable(kind) }
    fn cuptiActivityFlushAll(flags: u32) { activity::flush(flags) }
    fn cuptiActivityPushExternalCorrelationId(kind: u32, id: u64) { external_ids::push(kind, id) }
    fn cuptiActivityPopExternalCorrelationId(kind: u32, out: Option<&mut u64>) { external_ids::pop(kind, out) }
    fn cuptiActivityGetNumDroppedRecords(_context: u64, _stream: u32, out: Option<&mut u64>) {
        set(out, operations::take_dropped_for_profiler())
    }
    fn cuptiActivityRegisterCallbacks(request: Option<RequestFunction>, complete: Option<CompleteFunction>) {
        let (request, complete) = request.zip(complete).ok_or(Error::InvalidParameter)?;
        // SAFETY: the profiler vouches for its functions.
        activity::set_hooks(unsafe { BufferHooks::new(request, complete) });
        Ok(())
    }
    fn cuptiActivityRegisterTimestampCallback(function: Option<ClockFunction>) {
        // SAFETY: the profiler vouches for its function.
        clock::set_own(function.map(|function| unsafe { ClockHook::new(function) }));
        Ok(())
    }
    fn cuptiActivityGetNextRecord(buffer: u64, used_bytes: u64, record: Option<&mut u64>) {
        // SAFETY: the profiler vouches that this is a buffer which it got back, and the last record that it was given.
        unsafe { advance(buffer, used_bytes, record.ok_or(Error::InvalidParameter)?) }
    }
    fn cuptiActivitySetAttribute(which: u32, _size: u64, _value: u64) {
        if which <= LAST_BUFFER_ATTRIBUTE { Ok(()) } else { refuse(format_args!("CUPTI's activity attribute {which}")) }
    }
    // These leave out records of calls that start no work, and times of events. The stand-in writes neither.
    fn cuptiActivityEnableRuntimeApi(_callback_id: u32, _is_on: u8) { Ok(()) }
    fn cuptiActivityEnableDriverApi(_callback_id: u32, _is_on: u8) { Ok(()) }
    fn cuptiActivityEnableCudaEventDeviceTimestamps(is_on: u8) {
        if is_on == 0 { Ok(()) } else { refuse("cuptiActivityEnableCudaEventDeviceTimestamps") }
    }

    fn cuptiSubscribe(out: Option<&mut u64>, function: Option<CallbackFunction>, argument: u64) {
        let (out, function) = out.zip(function).ok_or(Error::InvalidParameter)?;
        // SAFETY: the profiler vouches for its function.
        *out = callbacks::subscribe(unsafe { CallbackHook::new(function, argument) })?;
        Ok(())
    }
    // JAX tries this first, and goes on with `cuptiSubscribe`. So the user is not told.
    fn cuptiSubscribe_v2() { Err(Error::NotSupported) }
    fn cuptiUnsubscribe(handle: u64) { callbacks::unsubscribe(handle) }
    fn cuptiEnableCallback(is_on: u32, handle: u64, domain: u32, id: u32) { callbacks::switch_one(is_on, handle, domain, id) }
    fn cuptiEnableDomain(is_on: u32, handle: u64, domain: u32) { callbacks::switch_domain(is_on, handle, domain) }
    fn cuptiGetCallbackName(domain: u32, callback_id: u32, out: Option<&mut *const c_char>) {
        let prefix = format!("{callback_id} ");
        let name = CUPTI_CALLBACK_IDS.lines().find_map(|line| line.strip_prefix(&prefix));
        let name = name.filter(|_| domain == callbacks::DRIVER_DOMAIN).ok_or(Error::InvalidParameter)?;
        set(out, layouts::lasting(name).as_ptr())
    }
}

include!(concat!(env!("OUT_DIR"), "/cupti_refusals.rs"));

fn stream_number(handle: u64) -> CuptiResult<u32> {
    let stream = lock().and_then(|mut client| stream_life::resolve(&mut client, StreamHandle(handle)));
    Ok(number_of(stream.or(Err(Error::InvalidStream))?.id))
}

/// Moves `record` to the next record of a buffer, or from null to the first.
///
/// # Safety
/// `buffer` must be readable for `used_bytes`.
unsafe fn advance(buffer: u64, used_bytes: u64, record: &mut u64) -> CuptiResult {
    let records = buffer..buffer.saturating_add(used_bytes);
    let mut next = buffer;
    if *record != 0 {
        if !records.contains(record) || !records.contains(&record.saturating_add(3)) {
            return Err(Error::InvalidParameter);
        }
        // SAFETY: the four bytes lie within the buffer, for which the caller vouches.
        let kind = unsafe { Ptr::<u32>::at(*record).read() }.or(Err(Error::InvalidParameter))?;
        next = *record + layouts::size_bytes(kind).ok_or(Error::InvalidKind)? as u64;
    }
    if !records.contains(&next) {
        return Err(Error::MaxLimitReached);
    }
    *record = next;
    Ok(())
}
