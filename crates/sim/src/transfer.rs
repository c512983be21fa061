//! Carries out copies, memsets and stream memory operations, a time slice at a time.
//!
//! Device addresses are looked up when the work runs, so memory that was unmapped in the meantime is a fault.

use std::sync::atomic::{Ordering, fence};

use outboard_abi::cuda::*;

use crate::raw::{Access, Bytes, CallerMemory, Verbatim};
use crate::run::{Fault, Progress};
use crate::space::{self, AddressSpace};

/// How much is copied or set before other work gets a turn.
const SLICE_BYTES: u64 = 1 << 20;

/// The size of the box that a copy or a memset covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    /// The length of a row.
    pub width_bytes: u64,
    /// The number of rows in a layer.
    pub height: u64,
    /// The number of layers.
    pub depth: u64,
}

impl Extent {
    /// Returns whether the box holds no bytes.
    pub fn is_empty(self) -> bool {
        self.width_bytes == 0 || self.height == 0 || self.depth == 0
    }

    /// Returns whether the box is a single row.
    pub fn is_one_row(self) -> bool {
        self.height == 1 && self.depth == 1
    }

    fn len_bytes(self) -> u64 {
        self.width_bytes * self.height * self.depth
    }
}

/// Where a box lies in memory.
pub struct Layout {
    /// The address of the first byte.
    pub address: u64,
    /// The distance between the starts of two rows.
    pub row_pitch_bytes: u64,
    /// The distance between the starts of two layers.
    pub layer_pitch_bytes: u64,
    /// The memory from `address` on, if it is pageable and so not in the devices' address space.
    pub pageable: Option<CallerMemory>,
}

impl Layout {
    /// Returns the distance from the first byte of a box to just past its last, unless that overflows.
    pub fn span_bytes(&self, extent: Extent) -> Option<u64> {
        let layers = (extent.depth - 1).checked_mul(self.layer_pitch_bytes)?;
        let rows = (extent.height - 1).checked_mul(self.row_pitch_bytes)?;
        layers.checked_add(rows)?.checked_add(extent.width_bytes)
    }

    /// Returns the offset in memory of a row of the box, counting the rows of all layers.
    fn row_offset(&self, extent: Extent, row: u64) -> u64 {
        row / extent.height * self.layer_pitch_bytes + row % extent.height * self.row_pitch_bytes
    }

    /// Returns the memory that follows the box's first `done_bytes`, up to the end of its row, region or time slice.
    fn next_piece<'a>(
        &'a self,
        space: &'a AddressSpace,
        extent: Extent,
        done_bytes: u64,
        access: Access,
    ) -> Result<Bytes<'a>, Fault> {
        let column = done_bytes % extent.width_bytes;
        let offset = self.row_offset(extent, done_bytes / extent.width_bytes) + column;
        let bytes = match &self.pageable {
            Some(memory) => memory.bytes().skip(offset as usize).expect("the memory spans the box"),
            None => device_bytes(space, self.address + offset, access)?,
        };
        Ok(bytes.take((extent.width_bytes - column).min(SLICE_BYTES) as usize))
    }
}

/// Returns the memory from a device address to the end of its region.
fn device_bytes(space: &AddressSpace, address: u64, access: Access) -> Result<Bytes<'_>, Fault> {
    space.bytes_from(address, access).ok_or_else(|| {
        Fault::new(CUDA_ERROR_ILLEGAL_ADDRESS, format!("{address:#x} was unmapped before the stream got to it"))
    })
}

/// Runs one time slice. `do_piece` is given the number of bytes done so far, and returns how many more it did.
fn run_slice(
    extent: Extent,
    done_bytes: &mut u64,
    do_piece: impl Fn(&AddressSpace, u64) -> Result<usize, Fault>,
) -> Result<Progress, Fault> {
    let space = space::read();
    let end = extent.len_bytes().min(*done_bytes + SLICE_BYTES);
    while *done_bytes < end {
        *done_bytes += do_piece(&space, *done_bytes)? as u64;
    }
    Ok(if *done_bytes == extent.len_bytes() { Progress::Done } else { Progress::Working })
}

/// A checked copy.
pub struct Memcpy {
    /// The source.
    pub from: Layout,
    /// The destination.
    pub to: Layout,
    /// The size of what is copied.
    pub extent: Extent,
    /// The source's rows with no gaps between them, if they were read at the call.
    pub staged: Option<Vec<u8>>,
    /// The caller's description, for `cuGraphMemcpyNodeGetParams`.
    pub params: Verbatim<CUDA_MEMCPY3D>,
}

impl Memcpy {
    /// Reads a pageable source now, so that the caller may reuse its memory. Any other source is left alone.
    pub fn stage(&mut self) -> crate::Result {
        let Some(memory) = &self.from.pageable else { return Ok(()) };
        let mut staged = Vec::new();
        staged.try_reserve_exact(self.extent.len_bytes() as usize).or(Err(CUDA_ERROR_OUT_OF_MEMORY))?;
        for row in 0..self.extent.height * self.extent.depth {
            let offset = self.from.row_offset(self.extent, row) as usize;
            let row = memory.bytes().range(offset, self.extent.width_bytes as usize).expect("the memory spans the box");
            row.append_to(&mut staged);
        }
        self.staged = Some(staged);
        Ok(())
    }

    /// Copies for one time slice, and adds to `done_bytes`.
    pub fn advance(&self, done_bytes: &mut u64) -> Result<Progress, Fault> {
        run_slice(self.extent, done_bytes, |space, done_bytes| {
            if let Some(staged) = &self.staged {
                let to = self.to.next_piece(space, self.extent, done_bytes, Access::Write)?;
                to.write(0, &staged[done_bytes as usize..][..to.len()]);
                return Ok(to.len());
            }
            let from = self.from.next_piece(space, self.extent, done_bytes, Access::Read)?;
            let to = self.to.next_piece(space, self.extent, done_bytes, Access::Write)?;
            let len = from.len().min(to.len());
            to.copy_from(from.take(len));
            Ok(len)
        })
    }
}

/// A checked memset.
#[derive(Clone, Copy)]
pub struct Memset(pub CUDA_MEMSET_NODE_PARAMS);

impl Memset {
    /// Returns where the memory to be set lies.
    pub fn layout(&self) -> Layout {
        Layout { address: self.0.dst, row_pitch_bytes: self.0.pitch as u64, layer_pitch_bytes: 0, pageable: None }
    }

    /// Returns the size of the memory to be set.
    pub fn extent(&self) -> Extent {
        let width_bytes = (self.0.width as u64).saturating_mul(self.0.elementSize.into());
        Extent { width_bytes, height: self.0.height as u64, depth: 1 }
    }

    /// Sets memory for one time slice, and adds to `done_bytes`.
    pub fn advance(&self, done_bytes: &mut u64) -> Result<Progress, Fault> {
        const STEP_BYTES: usize = 64;
        let layout = self.layout();
        let element_bytes = self.0.elementSize as usize;
        let element = self.0.value.to_le_bytes();
        // The pattern has an element to spare, since a piece may start in the middle of one.
        let pattern: [u8; STEP_BYTES + 4] = std::array::from_fn(|index| element[index % element_bytes]);
        run_slice(self.extent(), done_bytes, |space, done_bytes| {
            let to = layout.next_piece(space, self.extent(), done_bytes, Access::Write)?;
            let pattern = &pattern[done_bytes as usize % element_bytes..];
            for offset in (0..to.len()).step_by(STEP_BYTES) {
                to.write(offset, &pattern[..STEP_BYTES.min(to.len() - offset)]);
            }
            Ok(to.len())
        })
    }
}

/// A stream memory operation: a wait for a value, a write of a value, or a memory barrier.
#[derive(Clone, Copy)]
pub struct MemOp {
    /// The kind of operation.
    pub operation: CUstreamBatchMemOpType,
    /// The value's device address, which is aligned to the value's size.
    pub address: u64,
    /// The value to write, or to compare with.
    pub value: u64,
    /// CUDA's flags. For a wait, the low two bits choose the comparison.
    pub flags: u32,
}

impl MemOp {
    /// Returns the size in bytes of the value that an operation touches, and how. A barrier touches none.
    pub fn access_of(operation: CUstreamBatchMemOpType) -> Option<(usize, Access)> {
        match operation {
            CU_STREAM_MEM_OP_WAIT_VALUE_32 => Some((4, Access::Read)),
            CU_STREAM_MEM_OP_WAIT_VALUE_64 => Some((8, Access::Read)),
            CU_STREAM_MEM_OP_WRITE_VALUE_32 => Some((4, Access::Write)),
            CU_STREAM_MEM_OP_WRITE_VALUE_64 => Some((8, Access::Write)),
            _ => None,
        }
    }

    /// Tries the operation once. Returns `Waiting` for a wait whose value is not there yet.
    fn attempt(&self, space: &AddressSpace) -> Result<Progress, Fault> {
        let Some((size, access)) = MemOp::access_of(self.operation) else { return Ok(Progress::Done) };
        let Some(bytes) = device_bytes(space, self.address, access)?.range(0, size) else {
            return Err(Fault::new(CUDA_ERROR_ILLEGAL_ADDRESS, format!("{:#x} is only partly mapped", self.address)));
        };
        if access == Access::Write {
            bytes.update(&|_| self.value);
            return Ok(Progress::Done);
        }
        // The stream's earlier stores must be visible before it reads what another process may store in answer.
        fence(Ordering::SeqCst);
        // Shifted to the top of a word, values of both sizes compare alike.
        let shift = 64 - 8 * size;
        let found = bytes.load(0, size) << shift;
        let wanted = self.value << shift;
        let is_met = match self.flags & 3 {
            CU_STREAM_WAIT_VALUE_GEQ => found.wrapping_sub(wanted) as i64 >= 0,
            CU_STREAM_WAIT_VALUE_EQ => found == wanted,
            CU_STREAM_WAIT_VALUE_AND => found & wanted != 0,
            _nor => found | wanted != u64::MAX << shift,
        };
        Ok(if is_met { Progress::Done } else { Progress::Waiting })
    }

    /// Does the operations after the first `done_count` until one has to wait, and adds to `done_count`.
    pub fn advance(ops: &[MemOp], done_count: &mut u64) -> Result<Progress, Fault> {
        let space = space::read();
        for op in &ops[*done_count as usize..] {
            if op.attempt(&space)? == Progress::Waiting {
                return Ok(Progress::Waiting);
            }
            *done_count += 1;
        }
        Ok(Progress::Done)
    }
}
