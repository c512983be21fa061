//! Calls that are about no one device: versions, error texts and events.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use outboard_abi::nvml::*;
use outboard_protocol::control::nvml::{Description, DriverVersions};

use crate::machine::{self, Machine, machine};
use crate::outputs::{put, put_text, require};
use crate::{Outcome, enter};

/// By this name a server knows not to take this library for NVIDIA's.
#[unsafe(no_mangle)]
extern "C" fn outboardRelease() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// A program can rely only on what the oldest of its servers has.
fn oldest(machine: &Machine) -> Option<&Description> {
    machine.servers.iter().map(|server| &server.description).min_by_key(|description| description.cuda_version)
}

/// Without a driver of NVIDIA's to ask, the first branch that has this version of CUDA. Programs parse the numbers.
fn versions(description: Option<&Description>) -> DriverVersions {
    const BRANCHES: [(i32, u32); 5] = [(13000, 580), (12080, 570), (12040, 550), (12020, 535), (12000, 525)];
    description.and_then(|description| description.driver.clone()).unwrap_or_else(|| {
        let cuda = description.map_or(BRANCHES[0].0, |description| description.cuda_version);
        let branch = BRANCHES.iter().find(|(first, _)| cuda >= *first).map_or(520, |(_, branch)| *branch);
        DriverVersions { driver: format!("{branch}.00.00"), nvml: format!("{}.{branch}.00.00", cuda / 1000) }
    })
}

/// Works before initialisation.
pub unsafe fn nvml_version(text: *mut c_char, room: u32) -> Outcome {
    // SAFETY: the program's buffer.
    unsafe { put_text(text, room, versions(machine::found().and_then(oldest)).nvml.as_bytes()) }
}

pub unsafe fn driver_version(text: *mut c_char, room: u32) -> Outcome {
    // SAFETY: the program's buffer.
    unsafe { put_text(text, room, versions(oldest(machine()?)).driver.as_bytes()) }
}

pub unsafe fn cuda_version(version: *mut i32) -> Outcome {
    // SAFETY: the program's pointer.
    unsafe { put(version, oldest(machine()?).ok_or(NVML_ERROR_UNKNOWN)?.cuda_version) }
}

/// For counts of hardware that a pool never shows.
pub unsafe fn none(count: *mut u32) -> Outcome {
    machine()?;
    // SAFETY: the program's pointer.
    unsafe { put(count, 0) }
}

pub unsafe fn no_items<T>(count: *mut u32, _items: *mut T) -> Outcome {
    // SAFETY: the program's pointer.
    unsafe { none(count) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlGetBlacklistDeviceCount(count: *mut u32) -> nvmlReturn_t {
    // SAFETY: the program's pointer.
    enter("nvmlGetBlacklistDeviceCount", || unsafe { none(count) })
}

/// No event can be registered, so all sets are the empty one. nvidia-smi sleeps by waiting on it.
fn empty_set() -> nvmlEventSet_t {
    static SET: u64 = 0;
    (&raw const SET).cast_mut().cast()
}

pub unsafe fn create_events(set: *mut nvmlEventSet_t) -> Outcome {
    machine()?;
    // SAFETY: the program's pointer.
    unsafe { put(set, empty_set()) }
}

pub fn free_events(set: nvmlEventSet_t) -> Outcome {
    machine()?;
    if set == empty_set() { Ok(()) } else { Err(NVML_ERROR_INVALID_ARGUMENT) }
}

pub fn wait_for_events(set: nvmlEventSet_t, data: *mut nvmlEventData_t, timeout_ms: u32) -> Outcome {
    free_events(set).and(require(data))?;
    // A signal ends the wait early, so that Ctrl-C stops `nvidia-smi -l` at once.
    let _ = Duration::from_millis(timeout_ms.into()).try_into().map(|time| rustix::thread::nanosleep(&time));
    Err(NVML_ERROR_TIMEOUT)
}

/// Scripts match some of these texts in nvidia-smi's output, so those are spelt as usual.
#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(result: nvmlReturn_t) -> *const c_char {
    let text: &CStr = match result {
        NVML_SUCCESS => c"Success",
        NVML_ERROR_UNINITIALIZED => c"Uninitialized",
        NVML_ERROR_INVALID_ARGUMENT => c"Invalid Argument",
        NVML_ERROR_NOT_SUPPORTED => c"Not Supported",
        NVML_ERROR_NO_PERMISSION => c"Insufficient Permissions",
        NVML_ERROR_ALREADY_INITIALIZED => c"Already Initialized",
        NVML_ERROR_NOT_FOUND => c"Not Found",
        NVML_ERROR_INSUFFICIENT_SIZE => c"Insufficient Size",
        NVML_ERROR_INSUFFICIENT_POWER => c"Insufficient External Power",
        NVML_ERROR_DRIVER_NOT_LOADED => c"Driver Not Loaded",
        NVML_ERROR_TIMEOUT => c"Timeout",
        NVML_ERROR_IRQ_ISSUE => c"Interrupt Request Issue",
        NVML_ERROR_LIBRARY_NOT_FOUND => c"Library Not Found",
        NVML_ERROR_FUNCTION_NOT_FOUND => c"Function Not Found",
        NVML_ERROR_CORRUPTED_INFOROM => c"Corrupted infoROM",
        NVML_ERROR_GPU_IS_LOST => c"GPU is lost",
        NVML_ERROR_RESET_REQUIRED => c"GPU requires reset",
        NVML_ERROR_OPERATING_SYSTEM => c"Blocked by the operating system",
        NVML_ERROR_LIB_RM_VERSION_MISMATCH => c"Driver/library version mismatch",
        NVML_ERROR_IN_USE => c"In Use",
        NVML_ERROR_MEMORY => c"Insufficient Memory",
        NVML_ERROR_NO_DATA => c"No Data",
        NVML_ERROR_VGPU_ECC_NOT_SUPPORTED => c"vGPU is not available with ECC",
        NVML_ERROR_INSUFFICIENT_RESOURCES => c"Insufficient Resources",
        NVML_ERROR_FREQ_NOT_SUPPORTED => c"Frequency Not Supported",
        NVML_ERROR_ARGUMENT_VERSION_MISMATCH => c"Argument Version Mismatch",
        NVML_ERROR_DEPRECATED => c"Deprecated",
        NVML_ERROR_NOT_READY => c"Not Ready",
        NVML_ERROR_GPU_NOT_FOUND => c"GPU Not Found",
        NVML_ERROR_INVALID_STATE => c"Invalid State",
        NVML_ERROR_RESET_TYPE_NOT_SUPPORTED => c"Reset Type Not Supported",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}
