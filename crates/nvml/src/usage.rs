//! A GPU's memory and programs, as its server counts them for this tenant.

use outboard_abi::nvml::*;
use outboard_protocol::control::Process;
use outboard_protocol::control::nvml::{Program, Usage, Used};

use crate::machine::Device;
use crate::outcome::Outcome;

/// The instance id of a program that is not on a MIG slice.
const NO_INSTANCE: u32 = u32::MAX;

fn ask_usage(device: &Device) -> Outcome<Used> {
    // The server needs only the ids of this process.
    let caller = Process { command: String::new(), ..outboard_pool::job::this_process(String::new()) };
    let place = device.place();
    place.server.ask(&Usage { gpu: place.index, caller })
}

/// Returns the memory of a device, as the tenant's programs see it.
pub fn memory(device: &Device) -> Outcome<nvmlMemory_t> {
    let Used { total_bytes, free_bytes, .. } = ask_usage(device)?;
    Ok(nvmlMemory_t { total: total_bytes, free: free_bytes, used: total_bytes.saturating_sub(free_bytes) })
}

/// Lists the tenant's programs on a device, as far as this process can see them.
pub fn programs<T: ProgramEntry>(device: &Device) -> Outcome<Vec<T>> {
    Ok(ask_usage(device)?.programs.iter().map(T::of).collect())
}

/// Returns the first word of a process's command line.
pub fn process_name(pid: u32) -> Option<Vec<u8>> {
    let command_line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let name = command_line.split(|byte| *byte == 0).next()?;
    if name.is_empty() { None } else { Some(name.to_vec()) }
}

/// One of the structures in which NVML lists a program.
pub trait ProgramEntry {
    /// Makes the entry for `program`.
    fn of(program: &Program) -> Self;
}

impl ProgramEntry for nvmlProcessInfo_v1_t {
    fn of(program: &Program) -> Self {
        Self { pid: program.pid, usedGpuMemory: program.used_bytes }
    }
}

impl ProgramEntry for nvmlProcessInfo_v2_t {
    fn of(&Program { pid, used_bytes }: &Program) -> Self {
        Self { pid, usedGpuMemory: used_bytes, gpuInstanceId: NO_INSTANCE, computeInstanceId: NO_INSTANCE }
    }
}

impl ProgramEntry for nvmlProcessDetail_v1_t {
    fn of(program: &Program) -> Self {
        Self {
            pid: program.pid,
            usedGpuMemory: program.used_bytes,
            gpuInstanceId: NO_INSTANCE,
            computeInstanceId: NO_INSTANCE,
            ..Self::default()
        }
    }
}
