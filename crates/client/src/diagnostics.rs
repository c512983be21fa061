//! The profiler's switches and the driver's log. No profiler can attach through Outboard, and with none NVIDIA's driver
//! does nothing at the switches either. The log is always empty: Outboard explains errors on standard error.
//! Nor does a device ever ask a program to give up memory, which is all that its notifications are for.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use parking_lot::Mutex;

use crate::device::device;
use crate::prelude::*;

/// The handles of the callbacks that are registered, each with its device, or none for the log.
static LISTENERS: Mutex<BTreeSet<(u64, Option<CUdevice>)>> = Mutex::new(BTreeSet::new());

pub fn switch_profiler() -> Outcome {
    current().map(drop)
}

pub fn log_position(out: &mut CUlogIterator, flags: u32) -> Outcome {
    require(flags == 0).map(|()| *out = 0)
}

pub fn log_to_memory(_: Option<&mut CUlogIterator>, buffer: Items<u8>, len_bytes: &mut usize, flags: u32) -> Outcome {
    require(flags == 0)?;
    buffer.write_text(b"", *len_bytes).map(|len| *len_bytes = len)
}

pub fn log_to_file(_: Option<&mut CUlogIterator>, path: &CStr, flags: u32) -> Outcome {
    require(flags == 0)?;
    std::fs::write(OsStr::from_bytes(path.to_bytes()), "").map_err(|_| CUDA_ERROR_INVALID_VALUE)
}

fn listen(to: Option<CUdevice>) -> u64 {
    let mut listeners = LISTENERS.lock();
    let handle = listeners.last().map_or(0, |last| last.0) + 16;
    listeners.insert((handle, to));
    handle
}

pub fn listen_to_log(callback: CUlogsCallback, _: u64, out: Option<&mut u64>) -> Outcome {
    let handle = require(callback.is_some()).map(|()| listen(None))?;
    out.into_iter().for_each(|out| *out = handle);
    Ok(())
}

pub fn stop_listening_to_log(handle: u64) -> Outcome {
    require(LISTENERS.lock().remove(&(handle, None)))
}

pub fn listen_to_device(ordinal: CUdevice, callback: CUasyncCallback, _: u64, out: &mut u64) -> Outcome {
    device(ordinal).and(require(callback.is_some())).map(|()| *out = listen(Some(ordinal)))
}

pub fn stop_listening_to_device(ordinal: CUdevice, handle: u64) -> Outcome {
    device(ordinal).and_then(|_| require(LISTENERS.lock().remove(&(handle, Some(ordinal)))))
}
