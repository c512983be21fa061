//! What is fixed once the process has connected: its sessions and its devices.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use outboard_abi::cuda::*;
use outboard_protocol::calls::TypedId;

use crate::errors::Outcome;
use crate::process::context::Context;
use crate::process::device::{Device, Fingerprint};
use crate::sys::published::Published;
use crate::transport::session::Session;

/// The sessions and the devices of this process.
pub struct Process {
    /// The sessions, by their numbers.
    pub sessions: Vec<&'static Session>,
    /// The devices that the program may see, by their ordinals.
    pub devices: Vec<&'static Device>,
    /// Each device's primary context. Its handle stays the same however often it is released or reset.
    pub primary_contexts: Vec<&'static Context>,
    /// The CUDA version of the oldest driver among the sessions.
    pub driver_version: i32,
    /// Whether `CUDA_LAUNCH_BLOCKING` is set.
    pub is_launch_blocking: bool,
    /// Cleared in a forked child, which must not use its parent's sessions.
    pub is_own: &'static AtomicBool,
}

/// Set when the process has connected. A forked child finds its parent's here, until it connects by itself.
pub static PROCESS: Published<Process> = Published::new();

/// Returns this process's sessions and devices, if it has connected.
pub fn process() -> Outcome<&'static Process> {
    PROCESS.get().filter(|process| process.is_own.load(Relaxed)).ok_or(CUDA_ERROR_NOT_INITIALIZED)
}

/// Returns a device by its ordinal.
pub fn device(ordinal: CUdevice) -> Outcome<&'static Device> {
    process()?.devices.get(ordinal as usize).copied().ok_or(CUDA_ERROR_INVALID_DEVICE)
}

/// Returns a device's primary context, which the worker may not have.
pub fn primary_context(ordinal: CUdevice) -> Outcome<&'static Context> {
    process()?.primary_contexts.get(ordinal as usize).copied().ok_or(CUDA_ERROR_INVALID_DEVICE)
}

/// Returns the session that an object belongs to.
pub fn session_of<T: TypedId>(id: T) -> Outcome<&'static Session> {
    process()?.sessions.get(id.session()).copied().ok_or(T::KIND.bad_handle_error())
}

/// Returns the devices of a session that the program may see.
pub fn devices_of(session: &Session) -> impl Iterator<Item = &'static Device> {
    let all = process().into_iter().flat_map(|process| &process.devices).copied();
    all.filter(|device| device.session.number == session.number)
}

/// Returns what stands for all devices of a session, in a question that is about none in particular.
pub fn models_of(session: &Session) -> Vec<Fingerprint> {
    devices_of(session).map(|device| device.model).collect()
}

impl Process {
    /// Whether an address lies in a range that a session hands out, and so is not the program's own memory.
    pub fn is_reserved(&self, address: u64) -> bool {
        let mut ranges = self.sessions.iter().map(|session| session.addresses.device.start..session.addresses.host.end);
        ranges.any(|range| range.contains(&address))
    }
}
