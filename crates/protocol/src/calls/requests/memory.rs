//! Requests about device memory: the chunks behind the client's heap, and the program's own virtual memory calls.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::id::MemoryId;
use crate::calls::raw::Raw;

/// Creates chunks of device memory, and maps them one after the other for the device and its peers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateChunks {
    /// The device, by its number in the session.
    pub device: u32,
    /// The address of the first chunk.
    pub address: u64,
    /// The size of each chunk.
    pub chunk_bytes: u64,
    /// How many chunks to create.
    pub count: u32,
}

impl Declaration for CreateChunks {
    type Answer = ();

    fn properties(&self) -> Properties {
        let bytes = self.chunk_bytes.saturating_mul(self.count.into());
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Credit { device: self.device, bytes },
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Unmaps and releases the chunks that make up a range. No work uses them any more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReleaseChunks {
    /// The range's first address.
    pub address: u64,
    /// The range's length.
    pub len_bytes: u64,
}

impl Declaration for ReleaseChunks {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::SwapAtRest,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Asks about device memory whose address the driver chose, such as a module's variable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LocateAddress {
    /// An address in that memory.
    pub address: u64,
}

impl Declaration for LocateAddress {
    type Answer = AddressRange;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`LocateAddress`]: the whole allocation that holds the address.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddressRange {
    /// The allocation's first address.
    pub start: u64,
    /// The allocation's length.
    pub len_bytes: u64,
}

/// Calls `cuMemCreate`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateMemory {
    /// The id of the new memory.
    pub id: MemoryId,
    /// The memory's size.
    pub len_bytes: u64,
    /// Where the memory is, and what it can do.
    pub properties: MemoryProperties,
}

impl Declaration for CreateMemory {
    type Answer = ();

    fn properties(&self) -> Properties {
        let allocates = match self.properties.device() {
            Some(device) => Allocates::Credit { device, bytes: self.len_bytes },
            None => Allocates::Nothing,
        };
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The fields of a `CUmemAllocationProp` that can be chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryProperties {
    /// Whether the memory is on a device or on the host.
    pub location_type: CUmemLocationType,
    /// The device's number in the session, or the host's NUMA node.
    pub location_id: i32,
    /// The kinds of handle as which the memory can be exported.
    pub handle_types: CUmemAllocationHandleType,
    /// The value of `allocFlags.compressionType`.
    pub compression: u8,
    /// The value of `allocFlags.gpuDirectRDMACapable`.
    pub rdma: u8,
    /// The value of `allocFlags.usage`.
    pub usage: u16,
}

impl MemoryProperties {
    /// Returns the properties of ordinary memory on one of the session's devices.
    pub fn on_device(device: u32, handle_types: CUmemAllocationHandleType) -> MemoryProperties {
        let location_type = CU_MEM_LOCATION_TYPE_DEVICE;
        MemoryProperties { location_type, location_id: device as i32, handle_types, compression: 0, rdma: 0, usage: 0 }
    }

    /// Returns the session's number for the device that holds the memory, unless the memory is on the host.
    pub fn device(&self) -> Option<u32> {
        (self.location_type == CU_MEM_LOCATION_TYPE_DEVICE).then_some(self.location_id as u32)
    }
}

/// Calls `cuMemRelease`. The client releases memory only when nothing maps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReleaseMemory {
    /// The memory.
    pub id: MemoryId,
}

impl Declaration for ReleaseMemory {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::SwapAtRest,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Calls `cuMemMap`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MapMemory {
    /// The memory.
    pub id: MemoryId,
    /// The mapping's first address.
    pub address: u64,
    /// The mapping's length.
    pub len_bytes: u64,
}

impl Declaration for MapMemory {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Calls `cuMemUnmap` for exactly one mapping.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnmapMemory {
    /// The mapping's first address.
    pub address: u64,
    /// The mapping's length.
    pub len_bytes: u64,
}

impl Declaration for UnmapMemory {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::SwapAtRest,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Calls `cuMemSetAccess`, for devices only.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetAccess {
    /// The range's first address.
    pub address: u64,
    /// The range's length.
    pub len_bytes: u64,
    /// The access of each device, which is named by its number in the session.
    pub access: Vec<Raw<flat::CUmemAccessDesc>>,
}

impl Declaration for SetAccess {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}
