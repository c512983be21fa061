//! The larger arguments and answers of requests.

use outboard_abi::cuda::*;
use serde::{Deserialize, Serialize};

use crate::calls::Id;
use crate::calls::frame::Raw;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub driver_version: i32,
    /// Differs between any two builds of the driver.
    pub driver_build: String,
    pub devices: Vec<DeviceInfo>,
    /// If the session has a cache, a sample of each piece in it.
    pub cached: Option<Vec<u32>>,
    /// The session's limit on handles. Calls that nobody waits for may pass it by half.
    pub max_handles: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceInfo {
    pub name: String,
    pub memory_bytes: u64,
    /// By attribute number. `None` where the driver refuses the number.
    pub attributes: Vec<Option<i32>>,
    /// For each device of the session, whether this one can reach its memory.
    pub peers: Vec<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ContextInfo {
    /// By limit number.
    pub limits: Vec<Result<u64, CUresult>>,
    pub least_priority: i32,
    pub greatest_priority: i32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FunctionInfo {
    /// The offset and size of each parameter.
    pub params: Vec<(u32, u32)>,
    /// By attribute number.
    pub attributes: Vec<Option<i32>>,
    /// Whether the driver refuses some blocks that the attributes allow, as it does for a kernel with `.reqntid`.
    pub restricts_block: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Global {
    pub address: u64,
    pub len_bytes: u64,
    /// For a managed variable, the worker's pages that hold it.
    pub pages: std::ops::Range<u64>,
    pub managed: bool,
}

/// Options for the driver's compiler. Only those that are plain numbers travel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JitOptions {
    pub values: Vec<(CUjit_option, u64)>,
    pub info_log_bytes: u32,
    pub error_log_bytes: u32,
}

impl JitOptions {
    /// Whether an option's value is a number, and not an address or an output.
    pub fn is_plain(option: CUjit_option) -> bool {
        let logs = CU_JIT_WALL_TIME..=CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES;
        let symbols = CU_JIT_GLOBAL_SYMBOL_NAMES..=CU_JIT_GLOBAL_SYMBOL_COUNT;
        let references = CU_JIT_REFERENCED_KERNEL_NAMES..=CU_JIT_REFERENCED_VARIABLE_COUNT;
        option < CU_JIT_NUM_OPTIONS && ![logs, symbols, references].iter().any(|range| range.contains(&option))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JitReport {
    pub milliseconds: f32,
    pub info_log: Vec<u8>,
    pub error_log: Vec<u8>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Launch {
    pub function: Id,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    /// The program passed one block through `extra`, whose length need not match the kernel's parameter list.
    pub packed: bool,
    /// An event in a value is named by its id.
    pub attributes: Vec<(CUlaunchAttributeID, Raw<CUlaunchAttributeValue>)>,
}

/// Whether the value of a launch attribute begins with an event.
pub fn attribute_names_event(id: CUlaunchAttributeID) -> bool {
    matches!(id, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT | CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Place {
    Device(u64),
    /// Pinned memory that the worker holds, or in the client any host address.
    Host(u64),
    Array(Id),
}

/// One end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Side {
    pub place: Place,
    /// Bytes, rows and layers.
    pub origin: [u64; 3],
    pub pitch_bytes: u64,
    pub layer_rows: u64,
}

impl Side {
    pub fn linear(place: Place) -> Side {
        Side { place, origin: [0; 3], pitch_bytes: 0, layer_rows: 0 }
    }

    /// Host memory that holds exactly the rows of `extent`.
    pub fn packed(address: u64, extent: [u64; 3]) -> Side {
        Side { place: Place::Host(address), origin: [0; 3], pitch_bytes: extent[0], layer_rows: extent[1] }
    }

    /// The offset of a byte, row and layer from the place's address. `None` if it overflows.
    pub fn offset(&self, at: [u64; 3]) -> Option<u64> {
        let along = |axis: usize| self.origin[axis].checked_add(at[axis]);
        let row = along(2)?.checked_mul(self.layer_rows)?.checked_add(along(1)?)?;
        row.checked_mul(self.pitch_bytes)?.checked_add(along(0)?)
    }

    /// The addresses from the first byte of a copy to its last. `None` for an array, an empty copy or an overflow.
    pub fn span(&self, extent: [u64; 3]) -> Option<std::ops::Range<u64>> {
        let (Place::Device(base) | Place::Host(base)) = self.place else { return None };
        let end = self.offset([extent[0], extent[1].checked_sub(1)?, extent[2].checked_sub(1)?])?;
        Some(base.checked_add(self.offset([0; 3])?)?..base.checked_add(end)?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Transfer {
    pub from: Side,
    pub to: Side,
    /// Bytes, rows and layers.
    pub extent: [u64; 3],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NodeParams {
    Empty,
    Kernel { launch: Launch, params: Vec<u8> },
    Copy { copy: Transfer, context: Id },
    Memset { params: Raw<CUDA_MEMSET_NODE_PARAMS>, context: Id },
    Host { callback: u64 },
    Child { graph: Id },
    RecordEvent { event: Id },
    WaitEvent { event: Id },
    MemoryOperations { operations: Vec<Raw<CUstreamBatchMemOpParams>>, context: Id },
    Conditional { handle: u64, kind: u32, bodies: u32, context: Id },
    MovedChild { graph: Id },
}

/// The most dimensions of a tensor map.
pub const MAX_RANK: usize = 5;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TensorMap {
    pub data_type: u32,
    pub rank: u32,
    pub address: u64,
    pub dimensions: [u64; MAX_RANK],
    pub strides: [u64; MAX_RANK],
    pub element_strides: [u32; MAX_RANK],
    pub interleave: u32,
    pub swizzle: u32,
    pub l2_promotion: u32,
    pub fill: u32,
    pub form: TensorForm,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TensorForm {
    Tiled { tile: [u32; MAX_RANK] },
    Im2col { lower: [i32; MAX_RANK], upper: [i32; MAX_RANK], channels: u32, pixels: u32 },
    Im2colWide { lower: i32, upper: i32, channels: u32, pixels: u32, mode: u32 },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_runs_from_the_first_byte_to_the_last() {
        let side = Side { place: Place::Host(1000), origin: [2, 1, 1], pitch_bytes: 10, layer_rows: 4 };
        assert_eq!(side.span([3, 2, 2]), Some(1052..1105));
        assert_eq!(side.span([3, 0, 2]), None);
        assert_eq!(side.span([3, 2, u64::MAX]), None);
    }
}
