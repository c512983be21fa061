//! Where the program wants memory to be, and who may use it.

use crate::device::device;
use crate::prelude::*;

/// Stands for the host among devices.
pub const HOST: CUdevice = -1;

/// A kind of memory at a location, checked and with nothing in it that CUDA ignores.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Home {
    pub kind: CUmemAllocationType,
    pub location_type: CUmemLocationType,
    pub id: i32,
}

impl Home {
    pub fn on_device(ordinal: CUdevice) -> Home {
        Home { kind: CU_MEM_ALLOCATION_TYPE_PINNED, location_type: CU_MEM_LOCATION_TYPE_DEVICE, id: ordinal }
    }

    pub fn new(location: &CUmemLocation, kind: CUmemAllocationType) -> Outcome<Home> {
        require(matches!(kind, CU_MEM_ALLOCATION_TYPE_PINNED | CU_MEM_ALLOCATION_TYPE_MANAGED))?;
        let id = match location.type_ {
            CU_MEM_LOCATION_TYPE_DEVICE if device(location.id()).is_ok() => location.id(),
            CU_MEM_LOCATION_TYPE_HOST_NUMA if location.id() >= 0 => location.id(),
            CU_MEM_LOCATION_TYPE_HOST => 0,
            CU_MEM_LOCATION_TYPE_NONE if kind == CU_MEM_ALLOCATION_TYPE_MANAGED => 0,
            CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN => return refuse("memory in one locality domain of a GPU"),
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        Ok(Home { kind, location_type: location.type_, id })
    }

    /// The device whose memory it takes. Managed memory takes none: it stays on the host.
    pub fn device(self) -> Option<CUdevice> {
        (self == Home::on_device(self.id)).then_some(self.id)
    }
}

/// The device at a location, or [`HOST`].
pub fn user_at(location: &CUmemLocation) -> Outcome<CUdevice> {
    Home::new(location, CU_MEM_ALLOCATION_TYPE_PINNED).map(|home| home.device().unwrap_or(HOST))
}

/// Programs try the other kinds of handle, and fall back when refused.
pub fn check_handle_types(types: CUmemAllocationHandleType) -> Outcome {
    if types & !CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR == 0 {
        return Ok(());
    }
    log::debug!("shareable handles other than file descriptors are not supported");
    Err(CUDA_ERROR_NOT_SUPPORTED)
}

/// Sets an entry in a list of who has access to memory of `owner`, which may be [`HOST`].
pub fn grant(access: &mut Vec<(CUdevice, CUmemAccess_flags)>, owner: CUdevice, wanted: &CUmemAccessDesc) -> Outcome {
    let user = user_at(&wanted.location)?;
    require(matches!(
        wanted.flags,
        CU_MEM_ACCESS_FLAGS_PROT_NONE | CU_MEM_ACCESS_FLAGS_PROT_READ | CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    ))?;
    match user {
        _ if user == owner || owner == HOST => {}
        HOST => return Err(CUDA_ERROR_NOT_SUPPORTED),
        _ if !device(user)?.reaches(device(owner)?) => return Err(CUDA_ERROR_INVALID_DEVICE),
        _ => {}
    }
    access.retain(|(device, _)| *device != user);
    access.push((user, wanted.flags));
    Ok(())
}
