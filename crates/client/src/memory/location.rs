//! Where the program wants memory to be, and who may use it.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::Raw;

use crate::errors::{Outcome, refuse, require};
use crate::process::connected::device;
use crate::process::device::Device;

/// A kind of memory at a location. It has been checked, and holds nothing that CUDA ignores.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Placement {
    /// Whether the memory is pinned or managed.
    pub kind: CUmemAllocationType,
    /// The kind of location.
    pub location_type: CUmemLocationType,
    /// The ordinal of the device, the number of the NUMA node, or zero.
    pub location_id: i32,
}

impl Placement {
    /// Returns the placement of ordinary memory on a device.
    pub fn on_device(ordinal: CUdevice) -> Placement {
        let location_type = CU_MEM_LOCATION_TYPE_DEVICE;
        Placement { kind: CU_MEM_ALLOCATION_TYPE_PINNED, location_type, location_id: ordinal }
    }

    /// Checks what the program has asked for.
    pub fn new(location: &CUmemLocation, kind: CUmemAllocationType) -> Outcome<Placement> {
        require(matches!(kind, CU_MEM_ALLOCATION_TYPE_PINNED | CU_MEM_ALLOCATION_TYPE_MANAGED))?;
        let location_id = match location.type_ {
            CU_MEM_LOCATION_TYPE_DEVICE if device(location.id()).is_ok() => location.id(),
            CU_MEM_LOCATION_TYPE_HOST_NUMA if location.id() >= 0 => location.id(),
            CU_MEM_LOCATION_TYPE_HOST => 0,
            CU_MEM_LOCATION_TYPE_NONE if kind == CU_MEM_ALLOCATION_TYPE_MANAGED => 0,
            CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN => return refuse("memory in one locality domain of a GPU"),
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        Ok(Placement { kind, location_type: location.type_, location_id })
    }

    /// Returns the processor that owns such memory. Managed memory stays on the host.
    pub fn owner(self) -> Processor {
        if self == Placement::on_device(self.location_id) { Processor::Gpu(self.location_id) } else { Processor::Cpu }
    }

    /// Returns the device whose memory this takes, or `None` for memory on the host.
    pub fn device(self) -> Outcome<Option<&'static Device>> {
        match self.owner() {
            Processor::Gpu(ordinal) => device(ordinal).map(Some),
            Processor::Cpu => Ok(None),
        }
    }
}

/// The owner or a user of some memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Processor {
    /// The host.
    Cpu,
    /// A device, by its ordinal.
    Gpu(CUdevice),
}

impl Processor {
    /// Returns the processor at a location.
    pub fn at(location: &CUmemLocation) -> Outcome<Processor> {
        Ok(Placement::new(location, CU_MEM_ALLOCATION_TYPE_PINNED)?.owner())
    }
}

/// The access that the program has granted to some memory.
#[derive(Clone, Default)]
pub struct AccessList(Vec<(Processor, CUmemAccess_flags)>);

impl AccessList {
    /// Returns a processor's access.
    pub fn of(&self, user: Processor) -> CUmemAccess_flags {
        self.0.iter().find(|(listed, _)| *listed == user).map_or(CU_MEM_ACCESS_FLAGS_PROT_NONE, |(_, flags)| *flags)
    }

    /// Sets one processor's access to memory of `owner`.
    pub fn grant(&mut self, owner: Processor, wanted: &CUmemAccessDesc) -> Outcome {
        let user = Processor::at(&wanted.location)?;
        require(matches!(
            wanted.flags,
            CU_MEM_ACCESS_FLAGS_PROT_NONE | CU_MEM_ACCESS_FLAGS_PROT_READ | CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        ))?;
        match (user, owner) {
            (_, Processor::Cpu) => {}
            (Processor::Cpu, Processor::Gpu(_)) => return Err(CUDA_ERROR_NOT_SUPPORTED),
            (Processor::Gpu(user), Processor::Gpu(owner)) => {
                if user != owner && !device(user)?.can_access(device(owner)?) {
                    return Err(CUDA_ERROR_INVALID_DEVICE);
                }
            }
        }
        self.0.retain(|(listed, _)| *listed != user);
        self.0.push((user, wanted.flags));
        Ok(())
    }
}

/// Refuses shareable handles other than file descriptors. It prints nothing, as programs try the others and fall back.
pub fn check_handle_types(types: CUmemAllocationHandleType) -> Outcome {
    if types & !CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR == 0 {
        return Ok(());
    }
    log::debug!("shareable handles other than file descriptors are not supported");
    Err(CUDA_ERROR_NOT_SUPPORTED)
}

/// Returns a device's access as the worker is told it.
pub fn access_for_worker(user: &Device, flags: CUmemAccess_flags) -> Raw<flat::CUmemAccessDesc> {
    let location = flat::CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, user.index as i32);
    Raw(flat::CUmemAccessDesc { location, flags })
}
