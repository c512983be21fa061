//! The one description of a copy that all of CUDA's copy calls become, and its conversion to and from the driver's.

use std::ops::Range;

use outboard_abi::cuda::*;
use serde::{Deserialize, Serialize};

use super::id::ArrayId;

/// The memory at one end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MemoryRef {
    /// Device memory, by its address.
    Device(u64),
    /// Host memory, by its address. In a request it must be memory that the worker has pinned.
    Host(u64),
    /// An array.
    Array(ArrayId),
}

/// One end of a copy: some memory, and how the copied rows lie in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Side {
    /// The memory.
    pub base: MemoryRef,
    /// Where the copy begins in the memory: a byte within a row, a row within a layer, and a layer.
    pub origin: [u64; 3],
    /// The distance from one row to the next.
    pub pitch_bytes: u64,
    /// The distance from one layer to the next.
    pub layer_rows: u64,
}

impl Side {
    /// Makes the side of a copy that is one row, at the start of `base`.
    pub fn linear(base: MemoryRef) -> Side {
        Side { base, origin: [0; 3], pitch_bytes: 0, layer_rows: 0 }
    }

    /// Makes a side in host memory that holds the rows of `extent` with no gaps between them.
    pub fn packed(address: u64, extent: [u64; 3]) -> Side {
        let [row_bytes, rows, _] = extent;
        Side { base: MemoryRef::Host(address), origin: [0; 3], pitch_bytes: row_bytes, layer_rows: rows }
    }

    /// Returns how far a byte, row and layer of the copy are from the base's address, or `None` if that overflows.
    pub fn offset(&self, position: [u64; 3]) -> Option<u64> {
        let byte = self.origin[0].checked_add(position[0])?;
        let row = self.origin[1].checked_add(position[1])?;
        let layer = self.origin[2].checked_add(position[2])?;
        let rows_before = layer.checked_mul(self.layer_rows)?.checked_add(row)?;
        rows_before.checked_mul(self.pitch_bytes)?.checked_add(byte)
    }

    /// Returns the addresses from a copy's first byte to its last. An array, a copy of no rows and a copy whose
    /// addresses overflow have none.
    pub fn span(&self, extent: [u64; 3]) -> Option<Range<u64>> {
        let (MemoryRef::Device(address) | MemoryRef::Host(address)) = self.base else { return None };
        let [row_bytes, rows, layers] = extent;
        let start = self.offset([0; 3])?;
        let end = self.offset([row_bytes, rows.checked_sub(1)?, layers.checked_sub(1)?])?;
        Some(address.checked_add(start)?..address.checked_add(end)?)
    }
}

/// A copy of up to three dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Transfer {
    /// The source.
    pub from: Side,
    /// The destination.
    pub to: Side,
    /// The size of the copy: the bytes of a row, the rows of a layer, and the layers.
    pub extent: [u64; 3],
}

/// The fields of a `CUDA_MEMCPY3D` that name the memory at one end. The type says which of the others counts.
#[derive(Clone, Copy, Default)]
pub struct DriverMemory {
    /// The kind of memory.
    pub memory_type: CUmemorytype,
    /// The address of host memory.
    pub host: u64,
    /// The address of device memory, or a unified address.
    pub device: CUdeviceptr,
    /// The handle of an array.
    pub array: CUarray,
}

impl MemoryRef {
    fn to_driver<E>(self, handle_of: impl Fn(ArrayId) -> Result<CUarray, E>) -> Result<DriverMemory, E> {
        let unset = DriverMemory::default();
        Ok(match self {
            MemoryRef::Device(device) => DriverMemory { memory_type: CU_MEMORYTYPE_DEVICE, device, ..unset },
            MemoryRef::Host(host) => DriverMemory { memory_type: CU_MEMORYTYPE_HOST, host, ..unset },
            MemoryRef::Array(id) => DriverMemory { memory_type: CU_MEMORYTYPE_ARRAY, array: handle_of(id)?, ..unset },
        })
    }
}

impl Transfer {
    /// Returns the driver's description of the copy. `handle_of` gives the handle that stands for an array.
    pub fn to_driver<E>(&self, handle_of: impl Fn(ArrayId) -> Result<CUarray, E>) -> Result<CUDA_MEMCPY3D, E> {
        let Transfer { from, to, extent } = self;
        let source = from.base.to_driver(&handle_of)?;
        let destination = to.base.to_driver(&handle_of)?;
        Ok(CUDA_MEMCPY3D {
            srcMemoryType: source.memory_type,
            srcHost: source.host as _,
            srcDevice: source.device,
            srcArray: source.array,
            srcXInBytes: from.origin[0] as usize,
            srcY: from.origin[1] as usize,
            srcZ: from.origin[2] as usize,
            srcPitch: from.pitch_bytes as usize,
            srcHeight: from.layer_rows as usize,
            dstMemoryType: destination.memory_type,
            dstHost: destination.host as _,
            dstDevice: destination.device,
            dstArray: destination.array,
            dstXInBytes: to.origin[0] as usize,
            dstY: to.origin[1] as usize,
            dstZ: to.origin[2] as usize,
            dstPitch: to.pitch_bytes as usize,
            dstHeight: to.layer_rows as usize,
            WidthInBytes: extent[0] as usize,
            Height: extent[1] as usize,
            Depth: extent[2] as usize,
            ..CUDA_MEMCPY3D::default()
        })
    }

    /// Reads the driver's description of a copy. `base_of` says what memory one end names.
    pub fn from_driver<E>(
        copy: &CUDA_MEMCPY3D,
        base_of: impl Fn(DriverMemory) -> Result<MemoryRef, E>,
    ) -> Result<Transfer, E> {
        let source = DriverMemory {
            memory_type: copy.srcMemoryType,
            host: copy.srcHost as u64,
            device: copy.srcDevice,
            array: copy.srcArray,
        };
        let destination = DriverMemory {
            memory_type: copy.dstMemoryType,
            host: copy.dstHost as u64,
            device: copy.dstDevice,
            array: copy.dstArray,
        };
        let from = Side {
            base: base_of(source)?,
            origin: [copy.srcXInBytes as u64, copy.srcY as u64, copy.srcZ as u64],
            pitch_bytes: copy.srcPitch as u64,
            layer_rows: copy.srcHeight as u64,
        };
        let to = Side {
            base: base_of(destination)?,
            origin: [copy.dstXInBytes as u64, copy.dstY as u64, copy.dstZ as u64],
            pitch_bytes: copy.dstPitch as u64,
            layer_rows: copy.dstHeight as u64,
        };
        Ok(Transfer { from, to, extent: [copy.WidthInBytes as u64, copy.Height as u64, copy.Depth as u64] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_runs_from_the_first_byte_to_the_last() {
        let side = Side { base: MemoryRef::Host(1000), origin: [2, 1, 1], pitch_bytes: 10, layer_rows: 4 };
        assert_eq!(side.span([3, 2, 2]), Some(1052..1105));
        assert_eq!(side.span([3, 0, 2]), None);
        assert_eq!(side.span([3, 2, u64::MAX]), None);
    }

    #[test]
    fn a_copy_comes_back_from_the_drivers_form_as_it_was() {
        let from = Side { base: MemoryRef::Host(1), origin: [2, 3, 4], pitch_bytes: 5, layer_rows: 6 };
        let to = Side { base: MemoryRef::Device(7), origin: [8, 9, 10], pitch_bytes: 11, layer_rows: 12 };
        let transfer = Transfer { from, to, extent: [13, 14, 15] };
        let described = transfer.to_driver(|_| Err("no array")).unwrap();
        let read = Transfer::from_driver(&described, |memory| match memory.memory_type {
            CU_MEMORYTYPE_HOST => Ok(MemoryRef::Host(memory.host)),
            CU_MEMORYTYPE_DEVICE => Ok(MemoryRef::Device(memory.device)),
            other => Err(other),
        });
        assert_eq!(read, Ok(transfer));
    }
}
