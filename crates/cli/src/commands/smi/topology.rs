//! The matrix of `nvidia-smi topo -m`: how each GPU is connected to each other one.

use anyhow::{Context, Result};
use outboard_abi::nvml::*;

use super::fields;
use crate::sys::nvml::{Gpu, Nvml, getters};

const LEGEND: &str = "Legend:

  X    = The GPU itself
  SYS  = Across NUMA nodes, or on another server
  NODE = Across the PCIe host bridges of one NUMA node
  PHB  = Through one PCIe host bridge
  PXB  = Through several PCIe switches
  PIX  = Through at most one PCIe switch
  NV#  = Through # NVLinks";

/// Where an NVLink leads.
#[derive(PartialEq)]
enum FarEnd {
    Switch,
    /// The device with this bus id.
    Device(String),
}

/// Writes the matrix and its legend. Columns are separated by tabs, as scripts expect.
pub fn matrix(nvml: &Nvml, gpus: &[Gpu]) -> Result<String> {
    let names: Vec<String> = gpus.iter().map(|&gpu| format!("GPU{}", fields::show(nvml, gpu, "index"))).collect();
    let mut out = format!("\t{}\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\n", names.join("\t"));
    for (&gpu, name) in gpus.iter().zip(&names) {
        let links = nvlinks(nvml, gpu);
        let cells = gpus.iter().map(|&other| connection(nvml, gpu, other, &links)).collect::<Result<Vec<_>>>()?;
        let cpus = nvml.near_cpus(gpu).map_or("N/A".into(), |cpus| ranges(&cpus));
        out += &format!("{name}\t{}\t{cpus}\tN/A\tN/A\n", cells.join("\t"));
    }
    Ok(format!("{out}\n{LEGEND}"))
}

/// Returns the far ends of a GPU's active NVLinks.
fn nvlinks(nvml: &Nvml, gpu: Gpu) -> Vec<FarEnd> {
    let mut ends = Vec::new();
    for link in 0..NVML_NVLINK_MAX_LINKS {
        let Some(is_active) = nvml.number(getters::NVLINK_STATE, (gpu, link)) else { break };
        if is_active == 0 {
            continue;
        }
        if nvml.number(getters::NVLINK_REMOTE_DEVICE_TYPE, (gpu, link)) == Some(NVML_NVLINK_DEVICE_TYPE_SWITCH) {
            ends.push(FarEnd::Switch);
        } else {
            ends.extend(fields::bus_id(nvml, getters::NVLINK_REMOTE_PCI_INFO, (gpu, link)).map(FarEnd::Device));
        }
    }
    ends
}

/// Returns the matrix's cell for two GPUs. `links` are those of the first.
fn connection(nvml: &Nvml, gpu: Gpu, other: Gpu, links: &[FarEnd]) -> Result<String> {
    if gpu == other {
        return Ok(" X ".into());
    }
    // The GPUs of two servers may each have a switch, and not the same one.
    let status = nvml.number(getters::P2P_STATUS, (gpu, other, NVML_P2P_CAPS_INDEX_NVLINK));
    if status == Some(NVML_P2P_STATUS_OK) {
        let direct = FarEnd::Device(fields::show(nvml, other, "pci.bus_id"));
        let count = links.iter().filter(|end| **end == FarEnd::Switch || **end == direct).count();
        if count > 0 {
            return Ok(format!("NV{count}"));
        }
    }
    let level = nvml.number(getters::TOPOLOGY_COMMON_ANCESTOR, (gpu, other));
    let name = match level.context("NVML does not say how the GPUs are connected")? {
        NVML_TOPOLOGY_INTERNAL | NVML_TOPOLOGY_SINGLE => "PIX",
        NVML_TOPOLOGY_MULTIPLE => "PXB",
        NVML_TOPOLOGY_HOSTBRIDGE => "PHB",
        NVML_TOPOLOGY_NODE => "NODE",
        _ => "SYS",
    };
    Ok(name.into())
}

/// Writes ascending numbers like `0-3,8`.
fn ranges(numbers: &[usize]) -> String {
    let spell = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|one, next| one + 1 == *next).map(spell).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn neighbours_become_ranges() {
        assert_eq!(super::ranges(&[0, 1, 2, 3, 8, 10, 11]), "0-3,8,10-11");
    }
}
