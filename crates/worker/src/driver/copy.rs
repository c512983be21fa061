//! Copies. Each names its direction to the driver, which therefore never guesses that an address is the worker's own.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{MemoryRef, Side, Transfer};

use super::handle::{HandleTable, StreamHandle};
use super::result::{CudaResult, status};
use super::table::Driver;

/// One side of a copy. If the side is in host memory, all its bytes lie in pinned memory of the session.
///
/// Only an `AddressSpace` and a `StagingPool` make such sides, each for the memory that it owns.
#[derive(Clone, Copy)]
pub struct CheckedSide {
    pub(super) side: Side,
    /// The extent for which the side was checked.
    pub(super) extent: [u64; 3],
}

/// A copy whose two sides have been checked for its extent.
pub struct CheckedCopy(Transfer);

impl CheckedCopy {
    /// Joins two sides, which must have been checked for the same extent.
    pub fn new(from: CheckedSide, to: CheckedSide) -> CudaResult<CheckedCopy> {
        if from.extent != to.extent {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        Ok(CheckedCopy(Transfer { from: from.side, to: to.side, extent: from.extent }))
    }

    /// Returns the copy in the driver's form.
    pub(super) fn describe(&self, handles: &impl HandleTable) -> CudaResult<CUDA_MEMCPY3D> {
        self.0.to_driver(|array| Ok(handles.get(array)?.0))
    }
}

impl Driver {
    /// Puts a copy between two device addresses into a stream.
    pub(crate) fn copy_on_device(&self, stream: StreamHandle, target: u64, source: u64, len_bytes: u64) -> CudaResult {
        // SAFETY: the handle is the driver's own, and the driver checks device addresses itself.
        status(unsafe { (self.cuMemcpyDtoDAsync_v2)(target, source, len_bytes as usize, stream.0) })
    }

    /// Puts a copy of one row of pinned memory to a device address into a stream.
    pub(crate) fn upload_row(&self, stream: StreamHandle, source: CheckedSide, target: u64) -> CudaResult {
        let CheckedSide { side, extent } = source;
        let (MemoryRef::Host(_), [len_bytes, 1, 1], Some(span)) = (side.base, extent, side.span(extent)) else {
            return Err(CUDA_ERROR_INVALID_VALUE);
        };
        // SAFETY: the host side has been checked for its length, and the driver checks the device address itself.
        status(unsafe { (self.cuMemcpyHtoDAsync_v2)(target, span.start as _, len_bytes as usize, stream.0) })
    }

    /// Has a stream fill a range of device addresses with zeros.
    pub(crate) fn zero(&self, stream: StreamHandle, range: &Range<u64>) -> CudaResult {
        // SAFETY: the handle is the driver's own, and the driver checks device addresses itself.
        status(unsafe { (self.cuMemsetD8Async)(range.start, 0, (range.end - range.start) as usize, stream.0) })
    }

    /// Puts a copy into a stream. A copy of one row uses the driver's simple call for its direction.
    pub(crate) fn copy(&self, stream: StreamHandle, copy: &CheckedCopy, handles: &impl HandleTable) -> CudaResult {
        let Transfer { from, to, extent } = copy.0;
        let ([len_bytes, 1, 1], Some(source), Some(target)) = (extent, from.span(extent), to.span(extent)) else {
            let description = copy.describe(handles)?;
            // SAFETY: the description's host sides have been checked, and its handles are the driver's own.
            return status(unsafe { (self.cuMemcpy3DAsync_v2)(&description, stream.0) });
        };
        let source = source.start;
        let target = target.start;
        let len = len_bytes as usize;
        // SAFETY: a host side has been checked for `len` bytes, and the driver checks device addresses itself.
        let code = unsafe {
            match (from.base, to.base) {
                (MemoryRef::Host(_), _) => (self.cuMemcpyHtoDAsync_v2)(target, source as _, len, stream.0),
                (_, MemoryRef::Host(_)) => (self.cuMemcpyDtoHAsync_v2)(target as _, source, len, stream.0),
                _ => (self.cuMemcpyDtoDAsync_v2)(target, source, len, stream.0),
            }
        };
        status(code)
    }
}
