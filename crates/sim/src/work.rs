//! What a stream or a graph can be given to do, and the doing of copies, fills and memory operations.
//!
//! Addresses are looked up when the work runs, so memory that was unmapped in the meantime is a fault.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use outboard_abi::cuda::*;

use crate::graph::Conditional;
use crate::ledger::SharedEvent;
use crate::plan::Plan;
use crate::run::{Fault, Launch, Progress};
use crate::space::{self, ALL_DEVICES, Space};
use crate::state::Handle;

/// How much is copied before other work gets a turn.
const SLICE_BYTES: u64 = 1 << 20;

/// A C structure as the caller gave it, kept to be given back.
#[derive(Clone)]
pub struct Given<T>(pub T);
// SAFETY: it is plain data, and the pointers in it are not followed.
unsafe impl<T> Send for Given<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Given<T> {}

#[derive(Clone)]
pub enum Work {
    Nothing,
    Kernel(Arc<Launch>),
    Copy(Arc<Copy>),
    Fill(Fill),
    Host(unsafe extern "C" fn(*mut std::ffi::c_void), usize),
    Values(Vec<ValueOp>),
    // The next four are nodes of graphs, and become the rest when those are launched.
    Record(Handle),
    Wait(Handle),
    Child(Handle),
    Conditional(Conditional),
    /// Notes the time, and that an interprocess event has reached a record.
    Mark(Arc<OnceLock<Instant>>, Option<(Arc<SharedEvent>, u64)>),
    AwaitShared(Arc<SharedEvent>, u64),
    Branch(Conditional, Arc<Vec<Plan>>),
    /// Ends a graph's launch, and keeps its conditions and user objects until then.
    Keep {
        _plan: Arc<Plan>,
    },
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub struct Side {
    pub address: u64,
    pub pitch_bytes: u64,
    pub slice_bytes: u64,
    /// Host memory that the driver knows nothing of, and for which the caller vouches.
    pub pageable: bool,
}

impl Side {
    /// The distance from the first byte to just past the last.
    pub fn span(&self, [width, height, depth]: [u64; 3]) -> Option<u64> {
        let slices = (depth - 1).checked_mul(self.slice_bytes)?;
        slices.checked_add((height - 1).checked_mul(self.pitch_bytes)?)?.checked_add(width)
    }

    fn locate(&self, space: &Space, extent: [u64; 3], done: u64, writing: bool) -> Result<(*mut u8, u64), Fault> {
        let (row, x) = (done / extent[0], done % extent[0]);
        let address = self.address + row / extent[1] * self.slice_bytes + row % extent[1] * self.pitch_bytes + x;
        let (start, run) = if self.pageable { (address as *mut u8, u64::MAX) } else { reach(space, address, writing)? };
        Ok((start, run.min(extent[0] - x).min(SLICE_BYTES)))
    }
}

fn reach(space: &Space, address: u64, writing: bool) -> Result<(*mut u8, u64), Fault> {
    let gone = || Fault(CUDA_ERROR_ILLEGAL_ADDRESS, format!("{address:#x} was unmapped before the stream got to it"));
    space.translate(address, ALL_DEVICES, writing).ok_or_else(gone)
}

/// Calls `piece` with the count of bytes done so far, until all are done or the slice is over.
fn in_pieces(total: u64, done: &mut u64, piece: impl Fn(&Space, u64) -> Result<u64, Fault>) -> Result<Progress, Fault> {
    let (space, end) = (space::read(), total.min(*done + SLICE_BYTES));
    while *done < end {
        *done += piece(&space, *done)?;
    }
    Ok(if *done == total { Progress::Done } else { Progress::Working })
}

pub struct Copy {
    pub from: Side,
    pub to: Side,
    /// The width in bytes, the height and the depth.
    pub extent: [u64; 3],
    /// The bytes that `from` points to, if they were taken at the call.
    pub staged: Vec<u8>,
    pub given: Given<CUDA_MEMCPY3D>,
}

impl Copy {
    pub fn len_bytes(&self) -> u64 {
        self.extent.iter().product()
    }

    /// Takes the bytes of a pageable source now.
    pub fn stage(&mut self) -> Result<(), CUresult> {
        let [width, height, _] = self.extent;
        let mut staged = Vec::new();
        staged.try_reserve_exact(self.len_bytes() as usize).map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?;
        for row in 0..self.len_bytes() / width {
            let start = self.from.address + row / height * self.from.slice_bytes + row % height * self.from.pitch_bytes;
            // SAFETY: the caller of the copy vouches for pageable memory.
            staged.extend_from_slice(unsafe { std::slice::from_raw_parts(start as *const u8, width as usize) });
        }
        self.staged = staged;
        self.from =
            Side { address: self.staged.as_ptr() as u64, pitch_bytes: width, slice_bytes: width * height, ..self.from };
        Ok(())
    }

    pub fn advance(&self, done: &mut u64) -> Result<Progress, Fault> {
        in_pieces(self.len_bytes(), done, |space, done| {
            let (from, readable) = self.from.locate(space, self.extent, done, false)?;
            let (to, writable) = self.to.locate(space, self.extent, done, true)?;
            // SAFETY: each end was found in the table, which is held, or is pageable and vouched for.
            unsafe { std::ptr::copy(from, to, readable.min(writable) as usize) };
            Ok(readable.min(writable))
        })
    }
}

#[derive(Clone, Copy)]
pub struct Fill(pub CUDA_MEMSET_NODE_PARAMS);

impl Fill {
    pub fn layout(&self) -> (Side, [u64; 3]) {
        let CUDA_MEMSET_NODE_PARAMS { dst, pitch, elementSize, width, height, .. } = self.0;
        let side = Side { address: dst, pitch_bytes: pitch as u64, slice_bytes: 0, pageable: false };
        (side, [(width as u64).saturating_mul(elementSize.into()), height as u64, 1])
    }

    pub fn advance(&self, done: &mut u64) -> Result<Progress, Fault> {
        let ((side, extent), size) = (self.layout(), self.0.elementSize as usize);
        let value = self.0.value.to_le_bytes();
        let pattern: [u8; 68] = std::array::from_fn(|index| value[index % size]);
        in_pieces(extent[0] * extent[1], done, |space, done| {
            let (to, len) = side.locate(space, extent, done, true)?;
            let pattern = &pattern[done as usize % size..];
            for offset in (0..len as usize).step_by(64) {
                // SAFETY: the range was found in the table, which is held.
                unsafe { to.add(offset).copy_from_nonoverlapping(pattern.as_ptr(), (len as usize - offset).min(64)) };
            }
            Ok(len)
        })
    }
}

/// A stream memory operation, whose address has been checked to be aligned.
#[derive(Clone, Copy)]
pub struct ValueOp {
    pub operation: CUstreamBatchMemOpType,
    pub address: u64,
    pub value: u64,
    pub flags: u32,
}

impl ValueOp {
    /// The size of the value, and whether it is written. A barrier has neither.
    pub fn access(&self) -> Option<(u64, bool)> {
        match self.operation {
            CU_STREAM_MEM_OP_WAIT_VALUE_32 => Some((4, false)),
            CU_STREAM_MEM_OP_WAIT_VALUE_64 => Some((8, false)),
            CU_STREAM_MEM_OP_WRITE_VALUE_32 => Some((4, true)),
            CU_STREAM_MEM_OP_WRITE_VALUE_64 => Some((8, true)),
            _ => None,
        }
    }

    /// False if it has to be tried again.
    fn attempt(&self, space: &Space) -> Result<bool, Fault> {
        let Some((size, writing)) = self.access() else { return Ok(true) };
        let (place, run) = reach(space, self.address, writing)?;
        if run < size {
            return Err(Fault(CUDA_ERROR_ILLEGAL_ADDRESS, format!("{:#x} is only partly mapped", self.address)));
        }
        // SAFETY: the place is aligned, and `size` bytes of it were found in the table, which is held.
        let found = unsafe {
            match (size, writing) {
                (4, true) => AtomicU32::from_ptr(place.cast()).swap(self.value as u32, SeqCst).into(),
                (_, true) => AtomicU64::from_ptr(place.cast()).swap(self.value, SeqCst),
                (4, false) => AtomicU32::from_ptr(place.cast()).load(SeqCst).into(),
                (_, false) => AtomicU64::from_ptr(place.cast()).load(SeqCst),
            }
        };
        // At the top of a word, both sizes compare alike.
        let [found, value, all] = [found, self.value, u64::MAX].map(|it| it << (64 - 8 * size));
        Ok(writing
            || match self.flags & 3 {
                CU_STREAM_WAIT_VALUE_GEQ => found.wrapping_sub(value) as i64 >= 0,
                CU_STREAM_WAIT_VALUE_EQ => found == value,
                CU_STREAM_WAIT_VALUE_AND => found & value != 0,
                _ => found | value != all,
            })
    }

    pub fn advance(all: &[ValueOp], done: &mut u64) -> Result<Progress, Fault> {
        let space = space::read();
        for op in &all[*done as usize..] {
            if !op.attempt(&space)? {
                return Ok(Progress::Waiting);
            }
            *done += 1;
        }
        Ok(Progress::Done)
    }
}
