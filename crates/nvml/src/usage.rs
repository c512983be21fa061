//! Memory and programs, as the server counts them for this tenant.

use std::ffi::c_char;

use outboard_abi::nvml::*;
use outboard_protocol::control::Process;
use outboard_protocol::control::nvml::{Program, Usage, Used};

use crate::Outcome;
use crate::machine::machine;
use crate::outputs::{check_version, get, put, put_list, put_text};

/// The instance id of a program that is not on a MIG slice.
const NO_INSTANCE: u32 = u32::MAX;

fn used(handle: nvmlDevice_t) -> Outcome<Used> {
    let (machine, caller) = (machine()?, outboard_pool::job::this_process(String::new()));
    let device = machine.device(handle)?;
    machine.servers[device.server].ask(&Usage { gpu: device.gpu, caller: Process { command: String::new(), ..caller } })
}

fn memory_of(handle: nvmlDevice_t) -> Outcome<nvmlMemory_t> {
    let Used { total_bytes, free_bytes, .. } = used(handle)?;
    Ok(nvmlMemory_t { total: total_bytes, free: free_bytes, used: total_bytes.saturating_sub(free_bytes) })
}

pub unsafe fn memory(handle: nvmlDevice_t, memory: *mut nvmlMemory_t) -> Outcome {
    // SAFETY: the program's pointer.
    unsafe { put(memory, memory_of(handle)?) }
}

/// What the driver reserves is outside the total that a tenant sees.
pub unsafe fn memory_v2(handle: nvmlDevice_t, memory: *mut nvmlMemory_v2_t) -> Outcome {
    let nvmlMemory_t { total, free, used } = memory_of(handle)?;
    // SAFETY: the program's pointer.
    unsafe {
        check_version(memory, 2)?;
        put(memory, nvmlMemory_v2_t { total, reserved: 0, free, used, ..get(memory)? })
    }
}

/// One of the structures in which a program is listed.
pub trait Entry {
    fn of(program: &Program) -> Self;
}

impl Entry for nvmlProcessInfo_v1_t {
    fn of(program: &Program) -> Self {
        Self { pid: program.pid, usedGpuMemory: program.used_bytes }
    }
}

impl Entry for nvmlProcessInfo_v2_t {
    fn of(&Program { pid, used_bytes }: &Program) -> Self {
        Self { pid, usedGpuMemory: used_bytes, gpuInstanceId: NO_INSTANCE, computeInstanceId: NO_INSTANCE }
    }
}

impl Entry for nvmlProcessDetail_v1_t {
    fn of(&Program { pid, used_bytes }: &Program) -> Self {
        let instances = Self { gpuInstanceId: NO_INSTANCE, computeInstanceId: NO_INSTANCE, ..Self::default() };
        Self { pid, usedGpuMemory: used_bytes, ..instances }
    }
}

pub unsafe fn programs<T: Entry>(handle: nvmlDevice_t, count: *mut u32, entries: *mut T) -> Outcome {
    // SAFETY: the program's pointers.
    unsafe { put_list(count, entries, used(handle)?.programs.iter().map(T::of).collect()) }
}

pub unsafe fn details(handle: nvmlDevice_t, list: *mut nvmlProcessDetailList_t) -> Outcome {
    const COMPUTE: u32 = 0;
    const GRAPHICS: u32 = 1;
    const MPS: u32 = 2;
    machine()?.device(handle)?;
    // SAFETY: the program's structure, and the array that it points to.
    unsafe {
        check_version(list, 1)?;
        let count = &raw mut (*list).numProcArrayEntries;
        match get(list)? {
            nvmlProcessDetailList_t { mode: COMPUTE, procArray: entries, .. } => programs(handle, count, entries),
            nvmlProcessDetailList_t { mode: GRAPHICS | MPS, .. } => put(count, 0),
            _ => Err(NVML_ERROR_INVALID_ARGUMENT),
        }
    }
}

/// The first word of a process's command line. Only processes that this one can see are ever listed.
pub fn name_of(pid: u32) -> Option<Vec<u8>> {
    let line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    line.split(|byte| *byte == 0).next().filter(|name| !name.is_empty()).map(Vec::from)
}

/// A long name is cut, as NVIDIA's library cuts it.
pub unsafe fn process_name(pid: u32, text: *mut c_char, room: u32) -> Outcome {
    machine()?;
    let mut name = name_of(pid).ok_or(NVML_ERROR_NOT_FOUND)?;
    name.truncate((room as usize).checked_sub(1).ok_or(NVML_ERROR_INVALID_ARGUMENT)?);
    // SAFETY: the program's buffer.
    unsafe { put_text(text, room, &name) }
}
