//! The devices that the program sees. All that the program can ask about them came with the greeting.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{DeviceInfo, frame};
use serde::Serialize;

use crate::transport::session::Session;

/// What a remote GPU cannot do, whatever the card says of itself.
const NOT_OFFERED: [CUdevice_attribute; 24] = [
    CU_DEVICE_ATTRIBUTE_INTEGRATED,
    CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_ONLY_PARTIAL_HOST_NATIVE_ATOMIC_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS,
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
    CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
    CU_DEVICE_ATTRIBUTE_DIRECT_MANAGED_MEM_ACCESS_FROM_HOST,
    CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
    CU_DEVICE_ATTRIBUTE_COOPERATIVE_MULTI_DEVICE_LAUNCH,
    CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES,
    CU_DEVICE_ATTRIBUTE_TIMELINE_SEMAPHORE_INTEROP_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_LOCALIZED_MEMORY_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_DMA_BUF_MMAP_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_ALLOC_DMA_BUF_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_UNIFIED_FUNCTION_POINTERS,
    CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK,
    CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_MAXIMUM_LENGTH,
    CU_DEVICE_ATTRIBUTE_HOST_NUMA_MULTINODE_IPC_SUPPORTED,
];

/// A hash that names something by its content, in the key of a remembered answer.
pub type Fingerprint = [u8; 16];

/// Returns the fingerprint of a value.
pub fn fingerprint(value: &impl Serialize) -> Fingerprint {
    let mut bytes = Vec::new();
    frame::encode(value, &mut bytes);
    fingerprint_of_bytes(&bytes)
}

/// Returns the fingerprint of some bytes.
pub fn fingerprint_of_bytes(bytes: &[u8]) -> Fingerprint {
    let hash = outboard_cache::hash(bytes);
    std::array::from_fn(|index| hash[index])
}

/// A GPU that the program can see. It lives for as long as the process.
pub struct Device {
    /// The device's number in the program.
    pub ordinal: CUdevice,
    /// The session through which the device is reached.
    pub session: &'static Session,
    /// The device's number in its session.
    pub index: u32,
    /// The device's name, size and attributes.
    pub info: DeviceInfo,
    /// The device's UUID.
    pub uuid: [u8; 16],
    /// The device's PCI domain, bus and slot.
    pub pci: [u32; 3],
    /// Equal for devices that answer alike: the same kind of card in the same slot, under the same driver.
    pub model: Fingerprint,
}

impl Device {
    fn new(ordinal: CUdevice, offered: &outboard_pool::Device, sessions: &[&'static Session]) -> Option<Device> {
        let outboard_pool::Device { session, index, uuid, pci } = *offered;
        let session = *sessions.get(session)?;
        let mut info = session.welcome.devices.get(index)?.clone();
        let pci_attributes =
            [CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID];
        let zeros = NOT_OFFERED.into_iter().map(|which| (which, 0));
        for (which, value) in zeros.chain(pci_attributes.into_iter().zip(pci)) {
            if let Some(Some(known)) = info.attributes.get_mut(which as usize) {
                *known = value as i32;
            }
        }
        let driver = (session.welcome.driver_version, &session.welcome.driver_build);
        let model = fingerprint(&(&info.name, &info.attributes, driver));
        Some(Device { ordinal, session, index: index as u32, info, uuid, pci, model })
    }

    /// Returns an attribute, unless the driver does not know it.
    pub fn attribute(&self, which: CUdevice_attribute) -> Option<i32> {
        self.info.attributes.get(which as usize).copied().flatten()
    }

    /// Returns an attribute that is a limit, or zero if the driver does not know it.
    pub fn limit(&self, which: CUdevice_attribute) -> u32 {
        self.attribute(which).unwrap_or(0) as u32
    }

    /// Returns the compute capability as one number: 90 for 9.0.
    pub fn architecture(&self) -> u32 {
        let major = self.limit(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        major * 10 + self.limit(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    }

    /// Returns the bit that stands for the device in a set of its session's devices.
    pub fn peer_bit(&self) -> u64 {
        1 << (self.index % u64::BITS)
    }

    /// Returns the size of the largest chunk of memory. Making or swapping one costs about the same whatever its size,
    /// but a small card cannot spare large ones.
    pub fn max_chunk_bytes(&self) -> u64 {
        match self.info.memory_bytes {
            bytes if bytes >= 6 << 30 => 64 << 20,
            bytes => (1 << (bytes / 512).max(1).ilog2()).max(2 << 20),
        }
    }

    /// Whether this device can access another's memory.
    pub fn can_access(&self, peer: &Device) -> bool {
        self.session.number == peer.session.number && self.info.peers.get(peer.index as usize) == Some(&true)
    }
}

/// Returns the offered devices that `CUDA_VISIBLE_DEVICES` lets the program see, in the program's order.
pub fn visible(sessions: &[&'static Session], offered: &[outboard_pool::Device]) -> Vec<&'static Device> {
    let positions = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(setting) => choose(&setting, &Vec::from_iter(offered.iter().map(|device| device.uuid))),
        Err(_) => (0..offered.len()).collect(),
    };
    let devices = (0..).zip(positions).map_while(|(ordinal, at)| Device::new(ordinal, &offered[at], sessions));
    devices.map(|device| &*Box::leak(Box::new(device))).collect()
}

/// Returns the positions that `CUDA_VISIBLE_DEVICES` names, up to the first item that is wrong.
fn choose(setting: &str, uuids: &[[u8; 16]]) -> Vec<usize> {
    let chosen = Vec::from_iter(setting.split(',').map_while(|item| position_of(item.trim(), uuids)));
    let has_repeats = chosen.iter().enumerate().any(|(at, position)| chosen[..at].contains(position));
    if has_repeats { Vec::new() } else { chosen }
}

/// Finds the device that one item names, by its number or by the start of its UUID.
fn position_of(item: &str, uuids: &[[u8; 16]]) -> Option<usize> {
    let Some(start) = item.strip_prefix("GPU-") else {
        return item.parse().ok().filter(|position| *position < uuids.len());
    };
    let start = start.replace('-', "").to_lowercase();
    let is_named = |position: &usize| format!("{:032x}", u128::from_be_bytes(uuids[*position])).starts_with(&start);
    match Vec::from_iter((0..uuids.len()).filter(is_named))[..] {
        [only] => Some(only),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visible_devices_are_read_as_the_driver_reads_them() {
        let mut uuids = [[0xab; 16], [0xab; 16], [0x01; 16]];
        uuids[1][4] = 0;
        for (setting, chosen) in [
            ("1", &[1][..]),
            ("2, 0", &[2, 0]),
            ("0,7,1", &[0]),
            ("", &[]),
            ("-1", &[]),
            ("0,0", &[]),
            ("GPU-01", &[2]),
            ("GPU-abababab-00", &[1]),
            ("GPU-ab", &[]),
        ] {
            assert_eq!(choose(setting, &uuids), chosen, "{setting:?}");
        }
    }
}
