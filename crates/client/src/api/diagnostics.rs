//! The profiler's switches, the driver's log, and a device's notifications.
//!
//! No profiler can attach through Outboard, and without one NVIDIA's driver does nothing at the switches either. The
//! log is always empty, since Outboard explains errors on standard error. A device's notifications only ask a program
//! to give up memory, which a server never does.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use outboard_abi::cuda::*;
use parking_lot::Mutex;

use crate::api::outputs::set_optional;
use crate::errors::{Outcome, require};
use crate::process::connected::device;
use crate::process::current;

/// What a callback has been registered for.
#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Log,
    Device(CUdevice),
}

/// The callbacks that are registered, by their handles.
static LISTENERS: Mutex<BTreeMap<u64, Subject>> = Mutex::new(BTreeMap::new());

fn add_listener(subject: Subject) -> u64 {
    let mut listeners = LISTENERS.lock();
    let handle = listeners.keys().next_back().map_or(0, |last| *last) + 16;
    listeners.insert(handle, subject);
    handle
}

fn remove_listener(handle: u64, subject: Subject) -> Outcome {
    let mut listeners = LISTENERS.lock();
    require(listeners.get(&handle) == Some(&subject))?;
    listeners.remove(&handle);
    Ok(())
}

/// Handles `cuProfilerStart` and `cuProfilerStop`.
pub fn switch_profiler() -> Outcome {
    current::context()?;
    Ok(())
}

/// Handles `cuLogsCurrent`.
pub fn log_position(out: &mut CUlogIterator, flags: u32) -> Outcome {
    require(flags == 0)?;
    *out = 0;
    Ok(())
}

/// Handles `cuLogsDumpToFile`.
pub fn log_to_file(_position: Option<&mut CUlogIterator>, path: &CStr, flags: u32) -> Outcome {
    require(flags == 0)?;
    std::fs::write(OsStr::from_bytes(path.to_bytes()), "").map_err(|_| CUDA_ERROR_INVALID_VALUE)
}

/// Handles `cuLogsRegisterCallback`.
pub fn listen_to_log(callback: CUlogsCallback, _argument: u64, out: Option<&mut u64>) -> Outcome {
    require(callback.is_some())?;
    set_optional(out, add_listener(Subject::Log));
    Ok(())
}

/// Handles `cuLogsUnregisterCallback`.
pub fn stop_listening_to_log(handle: u64) -> Outcome {
    remove_listener(handle, Subject::Log)
}

/// Handles `cuDeviceRegisterAsyncNotification`.
pub fn listen_to_device(ordinal: CUdevice, callback: CUasyncCallback, _argument: u64, out: &mut u64) -> Outcome {
    device(ordinal)?;
    require(callback.is_some())?;
    *out = add_listener(Subject::Device(ordinal));
    Ok(())
}

/// Handles `cuDeviceUnregisterAsyncNotification`.
pub fn stop_listening_to_device(ordinal: CUdevice, handle: u64) -> Outcome {
    device(ordinal)?;
    remove_listener(handle, Subject::Device(ordinal))
}
