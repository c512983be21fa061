//! How far GPUs are from each other, and from this machine's processors.

use outboard_abi::nvml::*;
use rustix::thread::CpuSet;

use crate::machine::{self, Device};
use crate::outcome::Outcome;
use crate::readings;

/// Returns the level of the nearest component that both devices are connected through.
pub fn common_ancestor(one: &Device, other: &Device) -> Outcome<nvmlGpuTopologyLevel_t> {
    readings::read_value("nvmlDeviceGetTopologyCommonAncestor", &[one, other], &[])
}

/// Returns the other devices whose common ancestor with `device` is at `level` or nearer.
pub fn nearest(device: &Device, level: nvmlGpuTopologyLevel_t) -> Outcome<Vec<&'static Device>> {
    let mut near = Vec::new();
    for other in &machine::current()?.devices {
        if other.index != device.index && common_ancestor(device, other)? <= level {
            near.push(other);
        }
    }
    Ok(near)
}

/// Returns the processors that are ideal for a GPU, as an endless bit mask in words of 64 bits.
///
/// No processor of this machine is nearer to a pool's GPU than another, so these are all that this thread may use.
pub fn ideal_cpus() -> Outcome<impl Iterator<Item = u64>> {
    let allowed = rustix::thread::sched_getaffinity(None).map_err(|_| NVML_ERROR_OPERATING_SYSTEM)?;
    let mut words = [0; CpuSet::MAX_CPU.div_ceil(64)];
    for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)) {
        words[cpu / 64] |= 1 << (cpu % 64);
    }
    Ok(words.into_iter().chain(std::iter::repeat(0)))
}
