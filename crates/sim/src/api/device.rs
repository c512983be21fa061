//! Starting the driver, and what it says of its devices.

use super::*;
use crate::{config, device, engine, ledger};

pub unsafe fn cuInit(flags: c_uint) -> Result {
    valid(flags == 0)?;
    *state::INITIALISED.get_or_init(|| {
        require(config().devices > 0, CUDA_ERROR_NO_DEVICE)?;
        ledger::open()?;
        engine::start().or(Err(CUDA_ERROR_OPERATING_SYSTEM))
    })
}

pub unsafe fn cuDriverGetVersion(version: *mut c_int) -> Result {
    put(version, device::driver_version())
}

pub fn ordinal(device: CUdevice) -> Result<usize> {
    state::usable()?;
    usize::try_from(device).ok().filter(|&it| it < config().devices).ok_or(CUDA_ERROR_INVALID_DEVICE)
}

pub unsafe fn cuDeviceGetCount(count: *mut c_int) -> Result {
    state::usable().and_then(|()| put(count, config().devices as c_int))
}

pub unsafe fn cuDeviceGet(out: *mut CUdevice, device: c_int) -> Result {
    put(out, ordinal(device)? as CUdevice)
}

pub unsafe fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice) -> Result {
    ordinal(device).and_then(|_| put_text(name, len.max(0) as usize, "Simulated GPU")).map(drop)
}

pub unsafe fn cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice) -> Result {
    put(uuid.cast(), device::uuid(ordinal(device)?))
}

pub use cuDeviceGetUuid_v2 as cuDeviceGetUuid;

pub unsafe fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice) -> Result {
    put(value, device::attribute(attribute, ordinal(device)?).ok_or(CUDA_ERROR_INVALID_VALUE)?)
}

pub unsafe fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) -> Result {
    ordinal(device).and_then(|_| put(bytes, config().memory_bytes as usize))
}

pub unsafe fn cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: CUdevice) -> Result {
    let (domain, bus) = device::pci(ordinal(device)?);
    put_text(id, len.max(0) as usize, &format!("{domain:04X}:{bus:02X}:00.0")).map(drop)
}

pub unsafe fn cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice) -> Result {
    put(can, (ordinal(device)? != ordinal(peer)?).into())
}

pub unsafe fn cuDeviceGetP2PAttribute(
    value: *mut c_int,
    attribute: CUdevice_P2PAttribute,
    from: CUdevice,
    to: CUdevice,
) -> Result {
    require(ordinal(from)? != ordinal(to)?, CUDA_ERROR_INVALID_DEVICE)?;
    match attribute {
        CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK | CU_DEVICE_P2P_ATTRIBUTE_ONLY_PARTIAL_NATIVE_ATOMIC_SUPPORTED => {
            put(value, 0)
        }
        CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED..=CU_DEVICE_P2P_ATTRIBUTE_CUDA_ARRAY_ACCESS_SUPPORTED => put(value, 1),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// A kernel's atomics work alike on every device's memory.
pub unsafe fn cuDeviceGetP2PAtomicCapabilities(
    out: *mut c_uint,
    operations: *const CUatomicOperation,
    count: c_uint,
    from: CUdevice,
    to: CUdevice,
) -> Result {
    require(ordinal(from)? != ordinal(to)?, CUDA_ERROR_INVALID_DEVICE)?;
    let operations = list(operations, count as usize)?;
    valid(count > 0 && operations.iter().all(|operation| *operation < CU_ATOMIC_OPERATION_MAX))?;
    let kinds = CU_ATOMIC_CAPABILITY_SIGNED | CU_ATOMIC_CAPABILITY_UNSIGNED | CU_ATOMIC_CAPABILITY_REDUCTION;
    let all = kinds | CU_ATOMIC_CAPABILITY_SCALAR_32 | CU_ATOMIC_CAPABILITY_SCALAR_64;
    (0..operations.len()).try_for_each(|index| put(out.wrapping_add(index), all))
}
