//! The answers that are about no one device: versions and events.

use std::time::Duration;

use outboard_abi::nvml::*;
use outboard_protocol::control::nvml::{Description, DriverVersions};

use crate::machine::Machine;
use crate::outcome::Outcome;

/// Versions of CUDA, the newest first, each with the first branch of NVIDIA's driver that has it.
const DRIVER_BRANCHES: [(i32, u32); 5] = [(13000, 580), (12080, 570), (12040, 550), (12020, 535), (12000, 525)];
/// The branch that is reported for any older version of CUDA.
const OLDEST_DRIVER_BRANCH: u32 = 520;

/// Describes the server with the oldest CUDA, since a program can rely only on what that server has.
fn oldest_server(machine: &Machine) -> Option<&Description> {
    machine.servers.iter().map(|server| &server.description).min_by_key(|description| description.cuda_version)
}

/// Returns the version of CUDA, as `cuDriverGetVersion` gives it.
pub fn cuda_version(machine: &Machine) -> Outcome<i32> {
    oldest_server(machine).map(|server| server.cuda_version).ok_or(NVML_ERROR_UNKNOWN)
}

/// Returns the versions of the driver and of NVML.
///
/// Programs parse these, so they must be numbers even where there is no driver of NVIDIA's to ask. They then name the
/// first branch that has the server's version of CUDA.
pub fn driver_versions(machine: Option<&Machine>) -> DriverVersions {
    let server = machine.and_then(oldest_server);
    if let Some(versions) = server.and_then(|server| server.driver.clone()) {
        return versions;
    }
    let (newest_cuda, _) = DRIVER_BRANCHES[0];
    let cuda = server.map_or(newest_cuda, |server| server.cuda_version);
    let known = DRIVER_BRANCHES.iter().find(|(first_cuda, _)| cuda >= *first_cuda);
    let branch = known.map_or(OLDEST_DRIVER_BRANCH, |(_, branch)| *branch);
    DriverVersions { driver: format!("{branch}.00.00"), nvml: format!("{}.{branch}.00.00", cuda / 1000) }
}

/// Returns the handle of the only event set. No event can be registered, so every set is this empty one.
pub fn empty_event_set() -> nvmlEventSet_t {
    static SET: u64 = 0;
    (&raw const SET).cast_mut().cast()
}

/// Refuses a handle that is not that of [`empty_event_set`].
pub fn check_event_set(set: nvmlEventSet_t) -> Outcome {
    if set == empty_event_set() { Ok(()) } else { Err(NVML_ERROR_INVALID_ARGUMENT) }
}

/// Waits for an event, which never comes. nvidia-smi sleeps in this way.
pub fn wait_for_event(timeout: Duration) -> Outcome {
    if let Ok(timeout) = timeout.try_into() {
        // Unlike `thread::sleep`, this ends at a signal, so Ctrl-C stops `nvidia-smi -l` at once.
        let _ = rustix::thread::nanosleep(&timeout);
    }
    Err(NVML_ERROR_TIMEOUT)
}
