//! The host addresses that the worker and its client have both reserved, and the pinned memory among them.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{MemoryRef, PinnedPages, Side};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::copy::CheckedSide;
use super::host_visible::HostVisible;
use super::result::{CudaResult, status};
use super::table::Driver;

/// No program has memory below this address. Nothing is mapped there, so that null pointers stay invalid.
const MIN_ADDRESS: u64 = 64 << 10;
/// No program has memory above this address.
const MAX_ADDRESS: u64 = 1 << 56;

/// Returns the whole pages that hold a range.
pub fn pages_of(address: u64, len_bytes: u64) -> Range<u64> {
    let page_bytes = rustix::param::page_size() as u64;
    address / page_bytes * page_bytes..(address + len_bytes).next_multiple_of(page_bytes)
}

/// Covers a range with inaccessible pages.
///
/// # Safety
/// Either `placement` is `FIXED_NOREPLACE`, or nothing refers to the pages of the range any more.
unsafe fn make_inaccessible(range: Range<u64>, placement: MapFlags) -> CudaResult {
    let start = range.start as *mut c_void;
    let len = (range.end - range.start) as usize;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | placement;
    // SAFETY: the caller vouches that nothing in use is replaced.
    let mapped = unsafe { mm::mmap_anonymous(start, len, ProtFlags::empty(), flags) };
    if mapped == Ok(start) { Ok(()) } else { Err(CUDA_ERROR_OUT_OF_MEMORY) }
}

/// The session's range of host addresses.
pub struct AddressSpace {
    /// The file that holds the client's own pages, if the client is on this host.
    shared_file: Option<OwnedFd>,
    /// Empty until the session's first call.
    range: Range<u64>,
    /// The length of each pinned range, by its address. Each loan of a range holds a reference to that length.
    pinned: BTreeMap<u64, Arc<u64>>,
}

/// A part of a pinned range that another thread may use. The range cannot be unpinned meanwhile.
pub struct PinnedLoan {
    part: Range<u64>,
    pinned_start: u64,
    _keeps_pinned: Arc<u64>,
}

impl PinnedLoan {
    /// Returns the first address of the whole pinned range.
    pub fn pinned_start(&self) -> u64 {
        self.pinned_start
    }

    /// Returns the part's bytes. A program that uses them meanwhile spoils only its own data.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the part lies in a range that stays mapped while the loan lives, and any bytes are valid.
        unsafe {
            std::slice::from_raw_parts_mut(self.part.start as *mut u8, (self.part.end - self.part.start) as usize)
        }
    }
}

impl AddressSpace {
    /// Makes a space with no addresses yet.
    pub fn new(shared_file: Option<OwnedFd>) -> AddressSpace {
        AddressSpace { shared_file, range: 0..0, pinned: BTreeMap::new() }
    }

    /// Reserves the addresses, unless the worker uses some of them already.
    pub fn reserve(&mut self, base: u64, len_bytes: u64) -> CudaResult {
        if !self.range.is_empty() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let end = base.checked_add(len_bytes).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        // SAFETY: nothing is replaced.
        unsafe { make_inaccessible(base..end, MapFlags::FIXED_NOREPLACE) }?;
        self.range = base..end;
        Ok(())
    }

    /// Undoes [`AddressSpace::reserve`], unless memory has been pinned since.
    pub fn unreserve(&mut self) {
        if self.range.is_empty() || !self.pinned.is_empty() {
            return;
        }
        let range = std::mem::take(&mut self.range);
        // SAFETY: the range is this space's own, and nothing is in it.
        let _ = unsafe { mm::munmap(range.start as _, (range.end - range.start) as usize) };
    }

    /// Refuses a host side of a copy that is not wholly inside one pinned range. Other sides pass.
    pub fn check_side(&self, side: Side, extent: [u64; 3]) -> CudaResult<CheckedSide> {
        if let MemoryRef::Host(_) = side.base {
            let span = side.span(extent).ok_or(CUDA_ERROR_INVALID_VALUE)?;
            let last_before = self.pinned.range(..=span.start).next_back();
            if last_before.is_none_or(|(start, len_bytes)| span.end > start + **len_bytes) {
                return Err(CUDA_ERROR_INVALID_VALUE);
            }
        }
        Ok(CheckedSide { side, extent })
    }

    /// Whether the byte at an address is pinned.
    pub fn is_pinned(&self, address: u64) -> bool {
        self.check_side(Side::linear(MemoryRef::Host(address)), [1, 1, 1]).is_ok()
    }

    /// Returns the first address of the pinned range that holds an address.
    pub fn start_of_pinned(&self, address: u64) -> Option<u64> {
        let (start, len_bytes) = self.pinned.range(..=address).next_back()?;
        (address < start + **len_bytes).then_some(*start)
    }

    /// Returns the length of the pinned range that starts at `address`.
    pub fn pinned_bytes_at(&self, address: u64) -> Option<u64> {
        self.pinned.get(&address).map(|len_bytes| **len_bytes)
    }

    /// Returns the pinned range that starts at `address`.
    pub fn pinned_at(&self, address: u64) -> Option<HostVisible> {
        // SAFETY: the range has been mapped by `pin`, and only `unpin` unmaps it.
        self.pinned_bytes_at(address).map(|len_bytes| unsafe { HostVisible::new(address..address + len_bytes) })
    }

    /// Lends out a part of one pinned range, if there is such a part.
    pub fn lend(&self, part: Range<u64>) -> Option<PinnedLoan> {
        let (&pinned_start, len_bytes) = self.pinned.range(..=part.start).next_back()?;
        let is_inside = part.start <= part.end && part.end <= pinned_start + **len_bytes;
        is_inside.then(|| PinnedLoan { part, pinned_start, _keeps_pinned: len_bytes.clone() })
    }

    /// Maps the pages of a range, and registers them with the driver.
    ///
    /// A mirror of memory that the program has registered may lie outside the reserved addresses, if nothing is there.
    pub fn pin(&mut self, driver: &Driver, address: u64, len_bytes: u64, kind: PinnedPages) -> CudaResult<HostVisible> {
        let end = address.saturating_add(len_bytes);
        let is_reserved = self.range.start <= address && end <= self.range.end;
        let may_be_outside = kind == PinnedPages::Mirrored && MIN_ADDRESS <= address && end <= MAX_ADDRESS;
        if !(is_reserved || may_be_outside) || !(address | len_bytes).is_multiple_of(8) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let pages = pages_of(address, len_bytes);
        let last_before = self.pinned.range(..pages.end).next_back();
        if last_before.is_some_and(|(start, len_bytes)| start + **len_bytes > pages.start) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let start = pages.start as *mut c_void;
        let len = (pages.end - pages.start) as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let mapped = match kind {
            PinnedPages::Mirrored if !is_reserved => {
                // SAFETY: nothing is replaced.
                unsafe { mm::mmap_anonymous(start, len, access, MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE) }
            }
            PinnedPages::Mirrored | PinnedPages::Private => {
                // SAFETY: this replaces a part of the space's own reservation in which nothing is pinned.
                unsafe { mm::mmap_anonymous(start, len, access, MapFlags::PRIVATE | MapFlags::FIXED) }
            }
            PinnedPages::Shared => {
                let file = self.shared_file.as_ref().ok_or(CUDA_ERROR_INVALID_VALUE)?;
                let offset = pages.start - self.range.start;
                // SAFETY: this replaces a part of the space's own reservation in which nothing is pinned.
                unsafe { mm::mmap(start, len, access, MapFlags::SHARED | MapFlags::FIXED, file, offset) }
            }
        };
        if mapped != Ok(start) {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the pages were mapped above, and stay so until they are unregistered.
        let registered = status(unsafe { (driver.cuMemHostRegister_v2)(start, len, flags) });
        if let Err(error) = registered {
            // SAFETY: nothing has been told of the pages.
            let _ = unsafe { self.release(pages) };
            return Err(error);
        }
        self.pinned.insert(address, Arc::new(len_bytes));
        // SAFETY: the range was mapped above, and only `unpin` unmaps it.
        Ok(unsafe { HostVisible::new(address..end) })
    }

    /// Unregisters and unmaps the range that starts at `address`. Its mirrors must be forgotten first. This fails while
    /// a part of the range is lent out.
    pub fn unpin(&mut self, driver: &Driver, address: u64) -> CudaResult {
        let len_bytes = *self.pinned.get_mut(&address).and_then(Arc::get_mut).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        self.pinned.remove(&address);
        let pages = pages_of(address, len_bytes);
        // SAFETY: `pin` registered this address.
        let unregistered = status(unsafe { (driver.cuMemHostUnregister)(pages.start as _) });
        // SAFETY: the pages held only this range, which no copy can name any more.
        unsafe { self.release(pages) }?;
        unregistered
    }

    /// Gives pages back to the reservation, or to the system if they are outside it.
    ///
    /// # Safety
    /// [`AddressSpace::pin`] must have mapped the pages, and nothing may refer to them any more.
    unsafe fn release(&self, pages: Range<u64>) -> CudaResult {
        if self.range.contains(&pages.start) {
            // SAFETY: the caller vouches for the pages.
            return unsafe { make_inaccessible(pages, MapFlags::FIXED) };
        }
        // SAFETY: the caller vouches for the pages.
        let unmapped = unsafe { mm::munmap(pages.start as _, (pages.end - pages.start) as usize) };
        unmapped.or(Err(CUDA_ERROR_OUT_OF_MEMORY))
    }
}
