//! Answers for getters that no NVML of NVIDIA's can be asked: on a simulated GPU, and between GPUs of two servers.
//! They follow from what CUDA says of the card. Nothing that would have to be measured is made up.

use outboard_abi::cuda::*;
use outboard_abi::nvml::*;
use outboard_protocol::control::nvml::Read;

use crate::machine::Device;

/// The bytes of the call's one output.
pub fn answer(devices: &[&Device], Read { call, numbers }: &Read) -> Option<Vec<u8>> {
    let (call, number) = (call.strip_prefix("nvmlDevice")?, numbers.get(devices.len()).map(|&number| number as u32));
    let value = match (call, devices) {
        // All zeros say that the GPU is in no fabric. NCCL warns of any error.
        ("GetGpuFabricInfo", _) => return Some(vec![0; size_of::<nvmlGpuFabricInfo_t>()]),
        ("GetGpuFabricInfoV", _) => {
            let mut bytes = number?.to_le_bytes().to_vec();
            bytes.resize(number? as usize & 0xff_ffff, 0);
            return Some(bytes);
        }
        (_, [device]) => of_one(call, device, number)?,
        (_, [one, other]) => of_two(call, one, other, number)?,
        _ => return None,
    };
    Some(value.to_le_bytes().into())
}

fn of_one(call: &str, device: &Device, number: Option<u32>) -> Option<u32> {
    let attribute = |attribute| device.card.attribute(attribute).map(|value| value as u32);
    match (call, number) {
        ("GetArchitecture", _) => Some(match device.card.compute_capability() {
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
        }),
        ("GetBrand", _) => Some(NVML_BRAND_UNKNOWN),
        ("GetComputeMode", _) => attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE),
        ("GetMaxClockInfo", Some(NVML_CLOCK_GRAPHICS | NVML_CLOCK_SM)) => {
            Some(attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? / 1000)
        }
        ("GetMaxClockInfo", Some(NVML_CLOCK_MEM)) => Some(attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)? / 1000),
        ("GetMaxMigDeviceCount", _) => Some(0),
        ("GetMemoryBusWidth", _) => attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH),
        ("GetMinorNumber", _) => Some(device.gpu),
        ("GetMultiGpuBoard", _) => attribute(CU_DEVICE_ATTRIBUTE_MULTI_GPU_BOARD),
        _ => None,
    }
}

fn of_two(call: &str, one: &Device, other: &Device, number: Option<u32>) -> Option<u32> {
    let (same, together) = (one.index == other.index, one.server == other.server);
    match call {
        "OnSameBoard" => Some(same.into()),
        "GetTopologyCommonAncestor" => Some(if same { NVML_TOPOLOGY_INTERNAL } else { NVML_TOPOLOGY_SYSTEM }),
        // NCCL asks this of every pair, and gives up on an error.
        "GetP2PStatus" => Some(match number? {
            _ if same => NVML_P2P_STATUS_OK,
            _ if !together => NVML_P2P_STATUS_NOT_SUPPORTED,
            _ if !one.card.simulated => NVML_P2P_STATUS_UNKNOWN,
            NVML_P2P_CAPS_INDEX_NVLINK => NVML_P2P_STATUS_NOT_SUPPORTED,
            _ => NVML_P2P_STATUS_OK,
        }),
        _ => None,
    }
}
