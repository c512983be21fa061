//! Starting the driver, and queries of its devices.
#![allow(unsafe_code)]

use std::os::unix::net::UnixDatagram;
use std::path::Path;

use rustix::net::{AddressFamily, SocketType};

use super::*;
use crate::{config, device, engine, ledger};

/// Starts the driver. Later calls return the outcome of the first.
pub fn cuInit(flags: c_uint) -> Result {
    valid(flags == 0)?;
    *state::INIT_RESULT.get_or_init(|| {
        require(config().devices > 0, CUDA_ERROR_NO_DEVICE)?;
        ledger::open()?;
        // NVIDIA's driver looks for MPS in this way. The simulator only says hello, as it has no time slices to avoid.
        if let Some(folder) = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY") {
            let _ = greet_mps(&Path::new(&folder).join("control"));
        }
        engine::start().or(Err(CUDA_ERROR_OPERATING_SYSTEM))
    })
}

/// Sends this process's id to a control daemon of MPS.
fn greet_mps(path: &Path) -> std::io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None)?;
    // The standard library connects through the C library, as NVIDIA's driver does.
    let socket = UnixDatagram::from(socket);
    socket.connect(path)?;
    socket.send(format!("client {}", std::process::id()).as_bytes()).map(drop)
}

/// Returns the CUDA version of the driver.
pub fn cuDriverGetVersion(version: Out<c_int>) -> Result {
    version.write(device::driver_version())
}

/// Checks a caller's device, and that the thread may call the driver. Returns the device's ordinal.
pub fn ordinal(device: CUdevice) -> Result<usize> {
    check_callable()?;
    require((0..config().devices as CUdevice).contains(&device), CUDA_ERROR_INVALID_DEVICE)?;
    Ok(device as usize)
}

/// Returns the number of devices.
pub fn cuDeviceGetCount(count: Out<c_int>) -> Result {
    check_callable()?;
    count.write(config().devices as c_int)
}

/// Returns the handle of a device, which is its ordinal.
pub fn cuDeviceGet(out: Out<CUdevice>, device: c_int) -> Result {
    out.write(ordinal(device)? as CUdevice)
}

/// Returns a device's name.
///
/// # Safety
/// `name` must be null, or writable for `len` bytes.
pub unsafe fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice) -> Result {
    ordinal(device)?;
    // SAFETY: the caller vouches for the buffer.
    let name = unsafe { OutArray::new(name, len.max(0) as usize) };
    name.write_text("Simulated GPU")
}

/// Returns a device's UUID.
pub fn cuDeviceGetUuid_v2(uuid: Out<CUuuid>, device: CUdevice) -> Result {
    let bytes = device::uuid(ordinal(device)?).map(|byte| byte as c_char);
    uuid.write(CUuuid { bytes })
}

pub use cuDeviceGetUuid_v2 as cuDeviceGetUuid;

/// Returns an attribute of a device.
pub fn cuDeviceGetAttribute(value: Out<c_int>, attribute: CUdevice_attribute, device: CUdevice) -> Result {
    value.write(device::attribute(attribute, ordinal(device)?).ok_or(CUDA_ERROR_INVALID_VALUE)?)
}

/// Returns the size of a device's memory.
pub fn cuDeviceTotalMem_v2(len_bytes: Out<usize>, device: CUdevice) -> Result {
    ordinal(device)?;
    len_bytes.write(config().memory_bytes as usize)
}

/// Returns a device's PCI address as text.
///
/// # Safety
/// `id` must be null, or writable for `len` bytes.
pub unsafe fn cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: CUdevice) -> Result {
    let (domain, bus) = device::pci(ordinal(device)?);
    // SAFETY: the caller vouches for the buffer.
    let id = unsafe { OutArray::new(id, len.max(0) as usize) };
    id.write_text(&format!("{domain:04X}:{bus:02X}:00.0"))
}

/// Reports that any two distinct devices can be peers.
pub fn cuDeviceCanAccessPeer(can_access: Out<c_int>, device: CUdevice, peer: CUdevice) -> Result {
    can_access.write(ordinal(device)? != ordinal(peer)?)
}

/// Returns an attribute of the link between two devices.
pub fn cuDeviceGetP2PAttribute(
    value: Out<c_int>,
    attribute: CUdevice_P2PAttribute,
    from: CUdevice,
    to: CUdevice,
) -> Result {
    require(ordinal(from)? != ordinal(to)?, CUDA_ERROR_INVALID_DEVICE)?;
    match attribute {
        CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK | CU_DEVICE_P2P_ATTRIBUTE_ONLY_PARTIAL_NATIVE_ATOMIC_SUPPORTED => {
            value.write(0)
        }
        CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED..=CU_DEVICE_P2P_ATTRIBUTE_CUDA_ARRAY_ACCESS_SUPPORTED => {
            value.write(1)
        }
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Reports that a kernel's atomics work alike on every device's memory.
///
/// # Safety
/// `out` and `operations` must each be null or have `count` elements.
pub unsafe fn cuDeviceGetP2PAtomicCapabilities(
    out: *mut c_uint,
    operations: *const CUatomicOperation,
    count: c_uint,
    from: CUdevice,
    to: CUdevice,
) -> Result {
    require(ordinal(from)? != ordinal(to)?, CUDA_ERROR_INVALID_DEVICE)?;
    // SAFETY: the caller vouches for the array.
    let operations = unsafe { slice(operations, count as usize) }?;
    valid(count > 0 && operations.iter().all(|operation| *operation < CU_ATOMIC_OPERATION_MAX))?;
    let kinds = CU_ATOMIC_CAPABILITY_SIGNED | CU_ATOMIC_CAPABILITY_UNSIGNED | CU_ATOMIC_CAPABILITY_REDUCTION;
    let sizes = CU_ATOMIC_CAPABILITY_SCALAR_32 | CU_ATOMIC_CAPABILITY_SCALAR_64;
    // SAFETY: the caller vouches for the array.
    let out = unsafe { OutArray::new(out, count as usize) };
    out.fill(std::iter::repeat(kinds | sizes))
}
