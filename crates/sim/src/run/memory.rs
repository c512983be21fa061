//! A thread's view of memory. Every access is checked for bounds, alignment and its device's rights.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use outboard_abi::cuda::*;

use super::Fault;
use crate::program::*;
use crate::space::Space;

/// A thread's local memory. Words keep it aligned.
pub type Local = Vec<u64>;

/// Checked bytes, which stay valid while the `Memory` and the `Local` that gave them are borrowed.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    start: *mut u8,
    len: usize,
    borrow: std::marker::PhantomData<&'a mut [u8]>,
}

/// Runs an expression on the atomic integer of the given size.
macro_rules! with_element {
    ($bytes:expr, $index:expr, $size:expr, |$cell:ident| $body:expr) => {{
        assert!(($index + 1) * $size <= $bytes.len);
        match $size {
            4 => with_element!(@as AtomicU32, $bytes, $index, $cell, $body),
            8 => with_element!(@as AtomicU64, $bytes, $index, $cell, $body),
            2 => with_element!(@as AtomicU16, $bytes, $index, $cell, $body),
            _ => with_element!(@as AtomicU8, $bytes, $index, $cell, $body),
        }
    }};
    (@as $atomic:ty, $bytes:expr, $index:expr, $cell:ident, $body:expr) => {{
        // SAFETY: `Memory` checked the range and its alignment, and the element lies in it.
        let $cell = unsafe { &*$bytes.start.cast::<$atomic>().add($index) };
        $body
    }};
}

#[allow(clippy::unnecessary_cast, reason = "one expression serves every width")]
impl Bytes<'_> {
    #[inline]
    pub fn load(self, index: usize, size: usize) -> u64 {
        with_element!(self, index, size, |cell| cell.load(Acquire) as u64)
    }

    #[inline]
    pub fn store(self, index: usize, size: usize, value: u64) {
        with_element!(self, index, size, |cell| cell.store(value as _, Release))
    }

    /// Loads one element for each lane, from so many bytes in.
    #[inline]
    pub fn gather(self, size: usize, offsets: &Row) -> Row {
        match size {
            4 => offsets.map(|offset| self.load(offset as usize / 4, 4)),
            8 => offsets.map(|offset| self.load(offset as usize / 8, 8)),
            _ => offsets.map(|offset| self.load(offset as usize >> size.ilog2(), size)),
        }
    }

    /// Replaces the value atomically, also for the host and other processes, and gives the old one.
    pub fn update(self, f: &dyn Fn(u64) -> u64) -> u64 {
        with_element!(self, 0, self.len, |cell| {
            cell.fetch_update(SeqCst, SeqCst, |old| Some(f(old as u64) as _)).unwrap_or_else(|old| old) as u64
        })
    }
}

/// The region used last, since the next access nearly always lies in it too.
#[derive(Clone, Copy, Default)]
struct Recent {
    start: u64,
    len_bytes: u64,
    host: u64,
}

pub struct Memory<'a> {
    pub space: &'a Space,
    device: usize,
    params: &'a [u64],
    /// The shared memory of each block of the cluster.
    shared: &'a mut [Vec<u64>],
    pub rank: usize,
    /// For reading, and for writing.
    recent: [Recent; 2],
}

impl<'a> Memory<'a> {
    pub fn new(space: &'a Space, device: usize, params: &'a [u64], shared: &'a mut [Vec<u64>]) -> Self {
        Memory { space, device, params, shared, rank: 0, recent: Default::default() }
    }

    /// Finds `len` bytes, a power of two, which must be aligned to their size.
    #[inline]
    pub fn locate<'b>(
        &'b mut self,
        local: &'b mut Local,
        space: StateSpace,
        address: u64,
        len: usize,
        writing: bool,
    ) -> Result<Bytes<'b>, Fault> {
        match self.find(local, space, address, len, writing) {
            Some(start) if address & (len as u64 - 1) == 0 => Ok(Bytes { start, len, borrow: Default::default() }),
            start => Err(fault(start.is_some(), space, address, len, writing)),
        }
    }

    /// Checks the accesses of many lanes at once, if they are good and lie in one piece of memory that is not local.
    /// It gives the bytes from the lowest address on, and that address.
    #[inline]
    pub fn locate_all(
        &mut self,
        space: StateSpace,
        addresses: &Row,
        len: usize,
        writing: bool,
    ) -> Option<(Bytes<'_>, u64)> {
        let bounds = |(low, high, bits): (u64, u64, u64), &it: &u64| (low.min(it), high.max(it), bits | it);
        let (low, high, bits) = addresses.iter().fold((u64::MAX, 0, 0), bounds);
        if bits & (len as u64 - 1) != 0 || high - low >= 1 << SHARED_RANK_SHIFT {
            return None;
        }
        let len = (high - low) as usize + len;
        let start = self.find(&mut Local::new(), space, low, len, writing)?;
        Some((Bytes { start, len, borrow: Default::default() }, low))
    }

    #[inline]
    fn find(
        &mut self,
        local: &mut Local,
        space: StateSpace,
        address: u64,
        len: usize,
        writing: bool,
    ) -> Option<*mut u8> {
        let offset = address as u32 as usize;
        let within = |start: *mut u64, words: usize, offset: usize| {
            (offset + len <= words * 8).then(|| start.cast::<u8>().wrapping_add(offset))
        };
        match (space, address >> 32 << 32) {
            (StateSpace::Generic | StateSpace::Param, PARAM_WINDOW) => {
                within(self.params.as_ptr().cast_mut(), self.params.len(), offset).filter(|_| !writing)
            }
            (StateSpace::Shared, _) | (StateSpace::Generic, SHARED_WINDOW) => {
                let block = self.shared.get_mut((offset >> SHARED_RANK_SHIFT).checked_sub(1).unwrap_or(self.rank));
                block.and_then(|block| within(block.as_mut_ptr(), block.len(), offset % (1 << SHARED_RANK_SHIFT)))
            }
            (StateSpace::Local | StateSpace::Param, _) | (StateSpace::Generic, LOCAL_WINDOW) => {
                within(local.as_mut_ptr(), local.len(), offset)
            }
            _ => self.global(address, len as u64, writing),
        }
    }

    #[inline]
    fn global(&mut self, address: u64, len: u64, writing: bool) -> Option<*mut u8> {
        let recent = &mut self.recent[usize::from(writing)];
        if address.wrapping_sub(recent.start) >= recent.len_bytes {
            *recent = look_up(self.space, self.device, address, writing)?;
        }
        let offset = address - recent.start;
        (len <= recent.len_bytes - offset).then_some((recent.host + offset) as *mut u8)
    }

    /// Reads from a generic address.
    pub fn read(&mut self, local: &mut Local, address: u64, size: usize) -> Result<u64, Fault> {
        Ok(self.locate(local, StateSpace::Generic, address, size, false)?.load(0, size))
    }

    pub fn write(&mut self, local: &mut Local, address: u64, size: usize, value: u64) -> Result<(), Fault> {
        self.locate(local, StateSpace::Generic, address, size, true).map(|bytes| bytes.store(0, size, value))
    }
}

#[inline(never)]
fn look_up(space: &Space, device: usize, address: u64, writing: bool) -> Option<Recent> {
    let (start, region) = space.find(address)?;
    let allowed = if writing { region.writers } else { region.readers } >> device & 1 == 1;
    allowed.then_some(Recent { start, len_bytes: region.len_bytes, host: region.host })
}

#[cold]
fn fault(exists: bool, space: StateSpace, address: u64, len: usize, writing: bool) -> Fault {
    let (code, what) =
        if exists { (CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned") } else { (CUDA_ERROR_ILLEGAL_ADDRESS, "illegal") };
    let action = if writing { "write" } else { "read" };
    Fault(code, format!("{what} {action} of {len} bytes at {address:#x} in the {space:?} space"))
}
