//! Answers for getters where NVIDIA's NVML cannot be asked: on a simulated GPU, and between GPUs of two servers.
//!
//! They are derived from what CUDA says of the card. Nothing that would have to be measured is made up.

use outboard_abi::cuda::*;
use outboard_abi::nvml::*;
use outboard_protocol::control::nvml::Read;

use crate::machine::Device;

/// The bits of a version word that hold the structure's size.
const VERSION_SIZE_MASK: u32 = 0xff_ffff;

/// Returns the bytes of the getter's one output, or `None` if they cannot be derived.
pub fn answer(devices: &[&Device], request: &Read) -> Option<Vec<u8>> {
    let call = request.call.strip_prefix("nvmlDevice")?;
    // The request's numbers start with one for each device.
    let argument = request.numbers.get(devices.len()).map(|&number| number as u32);
    let value = match (call, devices) {
        // All zeros say that the GPU is in no fabric. NCCL warns of any error.
        ("GetGpuFabricInfo", _) => return Some(vec![0; size_of::<nvmlGpuFabricInfo_t>()]),
        ("GetGpuFabricInfoV", _) => return Some(zeroed_structure(argument?)),
        (_, [device]) => about_one_device(call, device, argument)?,
        (_, [one, other]) => about_two_devices(call, one, other, argument)?,
        _ => return None,
    };
    Some(value.to_le_bytes().into())
}

/// Returns a structure that has this version word, and zeros after it.
fn zeroed_structure(version: u32) -> Vec<u8> {
    let mut bytes = version.to_le_bytes().to_vec();
    bytes.resize((version & VERSION_SIZE_MASK) as usize, 0);
    bytes
}

fn about_one_device(call: &str, device: &Device, argument: Option<u32>) -> Option<u32> {
    let attribute = |attribute| device.card.attribute(attribute).map(|value| value as u32);
    let clock_mhz = |clock| attribute(clock).map(|khz| khz / 1000);
    match (call, argument) {
        ("GetArchitecture", _) => Some(architecture(device.card.compute_capability())),
        ("GetBrand", _) => Some(NVML_BRAND_UNKNOWN),
        ("GetComputeMode", _) => attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE),
        ("GetMaxClockInfo", Some(NVML_CLOCK_GRAPHICS | NVML_CLOCK_SM)) => clock_mhz(CU_DEVICE_ATTRIBUTE_CLOCK_RATE),
        ("GetMaxClockInfo", Some(NVML_CLOCK_MEM)) => clock_mhz(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE),
        ("GetMaxMigDeviceCount", _) => Some(0),
        ("GetMemoryBusWidth", _) => attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH),
        ("GetMinorNumber", _) => Some(device.place().index),
        ("GetMultiGpuBoard", _) => attribute(CU_DEVICE_ATTRIBUTE_MULTI_GPU_BOARD),
        _ => None,
    }
}

fn architecture(compute_capability: (i32, i32)) -> u32 {
    match compute_capability {
        (3, _) => NVML_DEVICE_ARCH_KEPLER,
        (5, _) => NVML_DEVICE_ARCH_MAXWELL,
        (6, _) => NVML_DEVICE_ARCH_PASCAL,
        (7, ..5) => NVML_DEVICE_ARCH_VOLTA,
        (7, _) => NVML_DEVICE_ARCH_TURING,
        (8, ..9) => NVML_DEVICE_ARCH_AMPERE,
        (8, _) => NVML_DEVICE_ARCH_ADA,
        (9, _) => NVML_DEVICE_ARCH_HOPPER,
        (10..=12, _) => NVML_DEVICE_ARCH_BLACKWELL,
        _ => NVML_DEVICE_ARCH_UNKNOWN,
    }
}

fn about_two_devices(call: &str, one: &Device, other: &Device, argument: Option<u32>) -> Option<u32> {
    let is_same = one.index == other.index;
    match call {
        "OnSameBoard" => Some(is_same.into()),
        "GetTopologyCommonAncestor" => Some(if is_same { NVML_TOPOLOGY_INTERNAL } else { NVML_TOPOLOGY_SYSTEM }),
        // NCCL asks this of every pair, and gives up on an error.
        "GetP2PStatus" => Some(peer_status(one, other, argument?)),
        _ => None,
    }
}

fn peer_status(one: &Device, other: &Device, capability: u32) -> u32 {
    if one.index == other.index {
        NVML_P2P_STATUS_OK
    } else if !one.shares_server_with(other) {
        NVML_P2P_STATUS_NOT_SUPPORTED
    } else if !one.card.simulated {
        NVML_P2P_STATUS_UNKNOWN
    } else if capability == NVML_P2P_CAPS_INDEX_NVLINK {
        NVML_P2P_STATUS_NOT_SUPPORTED
    } else {
        NVML_P2P_STATUS_OK
    }
}
