//! The devices that the program sees. All that it can ask about them came with the greeting.

use std::ffi::CStr;

use outboard_protocol::calls::DeviceInfo;

use crate::client::State;
use crate::prelude::*;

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

pub struct Device {
    pub ordinal: CUdevice,
    pub session: &'static Session,
    /// Its number in its session.
    pub index: u32,
    pub info: DeviceInfo,
    pub uuid: [u8; 16],
    /// Domain, bus and device.
    pub pci: [u32; 3],
    pub primary: &'static Context,
    /// Equal for devices that answer alike: the same kind of card in the same slot, under the same driver.
    pub model: [u8; 16],
}

impl Device {
    /// Zero if the driver does not know the attribute.
    pub fn limit(&self, which: CUdevice_attribute) -> u32 {
        self.info.attributes.get(which as usize).copied().flatten().unwrap_or(0) as u32
    }

    /// 90 for compute capability 9.0.
    pub fn architecture(&self) -> u32 {
        self.limit(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10
            + self.limit(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    }

    /// Stands for it in a set of its session's devices.
    pub fn bit(&self) -> u64 {
        1 << (self.index % u64::BITS)
    }

    pub fn reaches(&self, peer: &Device) -> bool {
        self.session.number == peer.session.number && self.info.peers.get(peer.index as usize) == Some(&true)
    }
}

/// The positions that `CUDA_VISIBLE_DEVICES` names, by number or by the start of a UUID, up to the first that is wrong.
fn choose(setting: &str, uuids: &[[u8; 16]]) -> Vec<usize> {
    let position = |item: &str| match item.trim().strip_prefix("GPU-") {
        None => item.trim().parse().ok().filter(|position| *position < uuids.len()),
        Some(start) => {
            let start = start.replace('-', "").to_lowercase();
            let named =
                |position: &usize| format!("{:032x}", u128::from_be_bytes(uuids[*position])).starts_with(&start);
            <[usize; 1]>::try_from(Vec::from_iter((0..uuids.len()).filter(named))).ok().map(|[only]| only)
        }
    };
    let chosen = Vec::from_iter(setting.split(',').map_while(position));
    let repeats = chosen.iter().enumerate().any(|(at, position)| chosen[..at].contains(position));
    if repeats { Vec::new() } else { chosen }
}

pub fn visible(sessions: &[&'static Session], offered: &[outboard_pool::Device], state: &mut State) -> Vec<Device> {
    let chosen = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(setting) => choose(&setting, &Vec::from_iter(offered.iter().map(|device| device.uuid))),
        Err(_) => (0..offered.len()).collect(),
    };
    let device = |(ordinal, position): (usize, usize)| {
        let outboard_pool::Device { session, index, uuid, pci } = offered[position];
        let (session, ordinal) = (*sessions.get(session)?, ordinal as CUdevice);
        let mut info = session.welcome.devices.get(index)?.clone();
        let ids =
            [CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID];
        for (which, value) in NOT_OFFERED.map(|which| (which, 0)).into_iter().chain(ids.into_iter().zip(pci)) {
            if let Some(Some(known)) = info.attributes.get_mut(which as usize) {
                *known = value as i32;
            }
        }
        let driver = (session.welcome.driver_version, &session.welcome.driver_build);
        let model = crate::code::fingerprint(&(&info.name, &info.attributes, driver));
        let primary = Context::primary(state, session, ordinal);
        state.memory.add_device(session, index as u32, info.memory_bytes);
        Some(Device { ordinal, session, index: index as u32, info, uuid, pci, primary, model })
    };
    chosen.into_iter().enumerate().map_while(device).collect()
}

impl Session {
    pub fn devices(&self) -> impl Iterator<Item = &'static Device> {
        process().into_iter().flat_map(|process| &process.devices).filter(|device| device.session.number == self.number)
    }

    /// Stands for all of its devices, in a question that is about none in particular.
    pub fn models(&self) -> Vec<[u8; 16]> {
        self.devices().map(|device| device.model).collect()
    }
}

pub fn device(ordinal: CUdevice) -> Outcome<&'static Device> {
    process()?.device(ordinal)
}

pub fn get(out: &mut CUdevice, ordinal: i32) -> Outcome {
    device(ordinal).map(|device| *out = device.ordinal)
}

pub fn count(out: &mut i32) -> Outcome {
    process().map(|process| *out = process.devices.len() as i32)
}

pub fn name(out: Items<u8>, capacity: i32, ordinal: CUdevice) -> Outcome {
    out.write_text(device(ordinal)?.info.name.as_bytes(), capacity.max(0) as usize).map(drop)
}

pub fn uuid(out: &mut CUuuid, ordinal: CUdevice) -> Outcome {
    device(ordinal).map(|device| out.bytes = device.uuid.map(|byte| byte as _))
}

pub fn total_memory(out: &mut usize, ordinal: CUdevice) -> Outcome {
    device(ordinal).map(|device| *out = device.info.memory_bytes as usize)
}

pub fn attribute(out: &mut i32, which: CUdevice_attribute, ordinal: CUdevice) -> Outcome {
    *out = device(ordinal)?.info.attributes.get(which as usize).copied().flatten().ok_or(CUDA_ERROR_INVALID_VALUE)?;
    Ok(())
}

pub fn compute_capability(major: &mut i32, minor: &mut i32, ordinal: CUdevice) -> Outcome {
    attribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal)?;
    attribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal)
}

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

pub fn bus_id(out: Items<u8>, capacity: i32, ordinal: CUdevice) -> Outcome {
    let [domain, bus, slot] = device(ordinal)?.pci;
    out.write_text(format!("{domain:04X}:{bus:02X}:{slot:02X}.0").as_bytes(), capacity.max(0) as usize).map(drop)
}

/// The domain and the function may be left out.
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

pub fn can_access_peer(out: &mut i32, from: CUdevice, to: CUdevice) -> Outcome {
    *out = device(from)?.reaches(device(to)?).into();
    Ok(())
}

pub fn peer_attribute(out: &mut i32, which: u32, from: CUdevice, to: CUdevice) -> Outcome {
    *out = 0;
    if device(from)?.session.number != device(to)?.session.number {
        return Ok(());
    }
    remote::cuDeviceGetP2PAttribute(out, which, from, to).relay()
}

pub fn peer_atomics(out: Items<u32>, operations: Items<u32>, count: u32, from: CUdevice, to: CUdevice) -> Outcome {
    let together = device(from)?.session.number == device(to)?.session.number;
    require(count > 0)?;
    (0..count as usize).try_for_each(|index| {
        let (operation, mut found) = (operations.get(index)?, 0);
        if together {
            remote::cuDeviceGetP2PAtomicCapabilities(&mut found, &operation, (), from, to).relay()?;
        }
        out.set(index, found)
    })
}

/// No fabric is offered, so a GPU belongs to no clique.
pub fn clique_count(out: &mut usize, ordinal: CUdevice) -> Outcome {
    device(ordinal).map(|_| *out = 0)
}

pub fn cliques(_: Items<CUcliqueInfo>, count: &mut usize, ordinal: CUdevice) -> Outcome {
    clique_count(count, ordinal)
}

/// No operation is atomic between a remote GPU and this host.
pub fn host_atomics(out: Items<u32>, _: Items<u32>, count: u32, ordinal: CUdevice) -> Outcome {
    device(ordinal).and(require(count > 0))?;
    out.write((0..count).map(|_| 0))
}

/// Execution affinity needs NVIDIA's multi-process service, which workers do not use.
pub fn affinity_support(out: &mut i32, _: CUexecAffinityType, ordinal: CUdevice) -> Outcome {
    device(ordinal).map(|_| *out = 0)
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
