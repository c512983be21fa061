//! What the program can ask about devices.

use std::ffi::CStr;

use outboard_abi::cuda::*;

use crate::client::root::lock;
use crate::errors::{Outcome, require};
use crate::process::connected::{device, process};
use crate::queue::forward;

/// Handles `cuDeviceGet`.
pub fn get(out: &mut CUdevice, ordinal: i32) -> Outcome {
    *out = device(ordinal)?.ordinal;
    Ok(())
}

/// Handles `cuDeviceGetCount`.
pub fn count(out: &mut i32) -> Outcome {
    *out = process()?.devices.len() as i32;
    Ok(())
}

/// Handles `cuDeviceGetUuid`.
pub fn uuid(out: &mut CUuuid, ordinal: CUdevice) -> Outcome {
    out.bytes = device(ordinal)?.uuid.map(|byte| byte as _);
    Ok(())
}

/// Handles `cuDeviceTotalMem`.
pub fn total_memory(out: &mut usize, ordinal: CUdevice) -> Outcome {
    *out = device(ordinal)?.info.memory_bytes as usize;
    Ok(())
}

/// Handles `cuDeviceGetAttribute`.
pub fn attribute(out: &mut i32, which: CUdevice_attribute, ordinal: CUdevice) -> Outcome {
    *out = device(ordinal)?.attribute(which).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    Ok(())
}

/// Handles `cuDeviceComputeCapability`.
pub fn compute_capability(major: &mut i32, minor: &mut i32, ordinal: CUdevice) -> Outcome {
    attribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal)?;
    attribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal)
}

/// Handles `cuDeviceGetProperties`.
pub fn properties(out: &mut CUdevprop, ordinal: CUdevice) -> Outcome {
    let device = device(ordinal)?;
    let limit = |which| device.limit(which) as i32;
    *out = CUdevprop {
        maxThreadsPerBlock: limit(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
        maxThreadsDim: [0, 1, 2].map(|axis| limit(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis)),
        maxGridSize: [0, 1, 2].map(|axis| limit(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis)),
        sharedMemPerBlock: limit(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK),
        totalConstantMemory: limit(CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY),
        SIMDWidth: limit(CU_DEVICE_ATTRIBUTE_WARP_SIZE),
        memPitch: limit(CU_DEVICE_ATTRIBUTE_MAX_PITCH),
        regsPerBlock: limit(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK),
        clockRate: limit(CU_DEVICE_ATTRIBUTE_CLOCK_RATE),
        textureAlign: limit(CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT),
    };
    Ok(())
}

/// Returns the text for `cuDeviceGetPCIBusId`.
pub fn bus_id(ordinal: CUdevice) -> Outcome<String> {
    let [domain, bus, slot] = device(ordinal)?.pci;
    Ok(format!("{domain:04X}:{bus:02X}:{slot:02X}.0"))
}

/// Handles `cuDeviceGetByPCIBusId`. The id may leave out the domain and the function.
pub fn by_bus_id(out: &mut CUdevice, id: &CStr) -> Outcome {
    let id = id.to_string_lossy();
    let numbers = id.split('.').next().unwrap_or_default().split(':').map(|part| u32::from_str_radix(part, 16));
    let pci = match numbers.collect::<Result<Vec<_>, _>>().as_deref() {
        Ok(&[bus, slot]) => [0, bus, slot],
        Ok(&[domain, bus, slot]) => [domain, bus, slot],
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    *out = process()?.devices.iter().find(|device| device.pci == pci).ok_or(CUDA_ERROR_INVALID_DEVICE)?.ordinal;
    Ok(())
}

/// Handles `cuDeviceCanAccessPeer`.
pub fn can_access_peer(out: &mut i32, from: CUdevice, to: CUdevice) -> Outcome {
    *out = device(from)?.can_access(device(to)?).into();
    Ok(())
}

fn are_on_one_server(from: CUdevice, to: CUdevice) -> Outcome<bool> {
    Ok(device(from)?.session.number == device(to)?.session.number)
}

/// Handles `cuDeviceGetP2PAttribute`.
pub fn peer_attribute(out: &mut i32, which: u32, from: CUdevice, to: CUdevice) -> Outcome {
    *out = 0;
    if !are_on_one_server(from, to)? {
        return Ok(());
    }
    forward::cuDeviceGetP2PAttribute(out, which, from, to).relay(&mut lock()?)
}

/// Returns what `cuDeviceGetP2PAtomicCapabilities` says of each operation.
pub fn peer_atomics(operations: &[u32], from: CUdevice, to: CUdevice) -> Outcome<Vec<u32>> {
    let are_together = are_on_one_server(from, to)?;
    require(!operations.is_empty())?;
    let mut capabilities = vec![0; operations.len()];
    if are_together {
        for (capability, operation) in capabilities.iter_mut().zip(operations) {
            forward::cuDeviceGetP2PAtomicCapabilities(capability, operation, (), from, to).relay(&mut lock()?)?;
        }
    }
    Ok(capabilities)
}

/// Handles `cuDeviceGetCliqueCount`. No fabric is offered, so a GPU belongs to no clique.
pub fn clique_count(out: &mut usize, ordinal: CUdevice) -> Outcome {
    device(ordinal)?;
    *out = 0;
    Ok(())
}

/// Handles `cuDeviceGetCliqueInfo`.
pub fn cliques(_list: u64, count: &mut usize, ordinal: CUdevice) -> Outcome {
    clique_count(count, ordinal)
}

/// Handles `cuDeviceGetExecAffinitySupport`. Affinity needs NVIDIA's multi-process service, which workers do not use.
pub fn affinity_support(out: &mut i32, _kind: CUexecAffinityType, ordinal: CUdevice) -> Outcome {
    device(ordinal)?;
    *out = 0;
    Ok(())
}
