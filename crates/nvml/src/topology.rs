//! How GPUs lie to each other and to this machine's processors.

use outboard_abi::nvml::*;

use crate::device::{placed, put_old_pci};
use crate::machine::{device, machine};
use crate::outputs::{get, put, put_list, require};
use crate::{Outcome, forward};

/// The far end of an NVLink. If it is one of this process's GPUs, it has the id that the process knows.
fn far_end(handle: nvmlDevice_t, link: u32) -> Outcome<nvmlPciInfo_t> {
    let (server, mut info) = (device(handle)?.server, nvmlPciInfo_t::default());
    let arguments = [handle as u64, link.into(), (&raw mut info) as u64];
    // SAFETY: a local of the type that the call writes.
    unsafe { forward::call("nvmlDeviceGetNvLinkRemotePciInfo_v2", &arguments)? };
    let pci = [info.domain, info.bus, info.device];
    let known = machine()?.devices.iter().find(|other| other.server == server && other.card.pci == pci);
    Ok(known.map_or(info, |other| placed(info, other.pci)))
}

pub unsafe fn remote_pci(handle: nvmlDevice_t, link: u32, info: *mut nvmlPciInfo_t) -> Outcome {
    // SAFETY: the program's pointer.
    unsafe { put(info, far_end(handle, link)?) }
}

pub unsafe fn old_remote_pci(handle: nvmlDevice_t, link: u32, info: *mut nvmlPciInfo_t) -> Outcome {
    // SAFETY: the program's pointer.
    unsafe { put_old_pci(info, far_end(handle, link)?) }
}

pub fn level(one: nvmlDevice_t, other: nvmlDevice_t) -> Outcome<u32> {
    let mut found = 0u32;
    let arguments = [one as u64, other as u64, (&raw mut found) as u64];
    // SAFETY: a local of the type that the call writes.
    unsafe { forward::call("nvmlDeviceGetTopologyCommonAncestor", &arguments) }.map(|()| found)
}

pub unsafe fn nearest(handle: nvmlDevice_t, level: u32, count: *mut u32, handles: *mut nvmlDevice_t) -> Outcome {
    let (index, mut near) = (device(handle)?.index, Vec::new());
    for other in machine()?.devices.iter().filter(|other| other.index != index) {
        near.extend((self::level(handle, other.handle())? <= level).then(|| other.handle()));
    }
    // SAFETY: the program's pointers. A count of zero asks only how many there are.
    unsafe { if get(count)? == 0 { put(count, near.len() as u32) } else { put_list(count, handles, near) } }
}

/// No processor of this machine is nearer to a pool's GPU than another, so all that this thread may use are ideal.
pub unsafe fn cpus(handle: nvmlDevice_t, words: u32, set: *mut u64) -> Outcome {
    device(handle)?;
    require(set)?;
    let allowed = rustix::thread::sched_getaffinity(None).map_err(|_| NVML_ERROR_OPERATING_SYSTEM)?;
    let has = |cpu: usize| cpu < rustix::thread::CpuSet::MAX_CPU && allowed.is_set(cpu);
    (0..words as usize).try_for_each(|word| {
        let bits = (0..64).filter(|bit| has(word * 64 + bit)).fold(0, |bits, bit| bits | 1 << bit);
        // SAFETY: the program's array, of the length that it gave.
        unsafe { put(set.add(word), bits) }
    })
}

pub unsafe fn cpus_in_scope(handle: nvmlDevice_t, words: u32, set: *mut u64, _scope: u32) -> Outcome {
    // SAFETY: the program's array.
    unsafe { cpus(handle, words, set) }
}

/// The thread already runs on the processors that [`cpus`] gives.
pub fn keep_cpus(handle: nvmlDevice_t) -> Outcome {
    device(handle).map(drop)
}
