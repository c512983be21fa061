//! Host memory that the client reads and writes for as long as CUDA knows it.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use outboard_abi::cuda::*;
use outboard_protocol::calls::Malformed;
use outboard_protocol::calls::shadow::ShadowCopy;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::errors::{Outcome, require};
use crate::sys::addresses::{self, Claim};

/// The ends of the pages that are mapped in claims, by their starts.
static MAPPED: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());

/// Where some pages came from, which decides how they are given back.
#[derive(Clone, Copy)]
enum Owner {
    /// The client mapped them in a session's range.
    Claim,
    /// The client mapped them at addresses that were free.
    Client,
    /// The program registered them.
    Program,
}

/// A range of host memory that is valid until it is [released](HostPages::release).
pub struct HostPages {
    range: Range<u64>,
    owner: Owner,
    /// Every access holds this for reading, so that the pages cannot go meanwhile.
    is_valid: RwLock<bool>,
}

impl HostPages {
    fn new(range: Range<u64>, owner: Owner) -> Arc<HostPages> {
        Arc::new(HostPages { range, owner, is_valid: RwLock::new(true) })
    }

    /// Maps pages in an unused part of a session's range: new pages, or those of a file from an offset.
    pub fn map_in(
        claim: &'static Claim,
        range: Range<u64>,
        file: Option<(BorrowedFd<'_>, u64)>,
    ) -> Outcome<Arc<HostPages>> {
        let mut mapped = MAPPED.lock();
        let is_unused = mapped.range(..range.end).next_back().is_none_or(|(_, end)| *end <= range.start);
        require(claim.contains(&range) && !range.is_empty() && is_unused)?;
        let len = (range.end - range.start) as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let fixed = if addresses::are_claims_reserved() { MapFlags::FIXED } else { MapFlags::FIXED_NOREPLACE };
        // SAFETY: the checks above show that at most the claim's own reservation is replaced.
        let address = unsafe {
            match file {
                Some((file, offset)) => mm::mmap(range.start as _, len, access, MapFlags::SHARED | fixed, file, offset),
                None => mm::mmap_anonymous(range.start as _, len, access, MapFlags::PRIVATE | fixed),
            }
        };
        if address != Ok(range.start as _) {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        mapped.insert(range.start, range.end);
        Ok(HostPages::new(range, Owner::Claim))
    }

    /// Maps new pages at exactly these addresses, if nothing is there.
    pub fn map_at(range: Range<u64>) -> Option<Arc<HostPages>> {
        let len = range.end.checked_sub(range.start)? as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: nothing is replaced.
        let address = unsafe { mm::mmap_anonymous(range.start as _, len, access, flags) };
        (address == Ok(range.start as _)).then(|| HostPages::new(range, Owner::Client))
    }

    /// Stands for memory that the program registers.
    ///
    /// # Safety
    /// The memory must stay valid until the result is released or dropped.
    pub unsafe fn of_program(range: Range<u64>) -> Arc<HostPages> {
        HostPages::new(range, Owner::Program)
    }

    /// Returns the memory's addresses.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// Keeps the memory valid for as long as the result lives. Returns `None` if it has been released.
    pub fn keep_valid(&self) -> Option<RwLockReadGuard<'_, bool>> {
        Some(self.is_valid.read_recursive()).filter(|is_valid| **is_valid)
    }

    /// Ends all access, and unmaps what the client has mapped.
    pub fn release(&self) -> Outcome {
        let was_valid = std::mem::replace(&mut *self.is_valid.write(), false);
        if !was_valid {
            return Ok(());
        }
        let start = self.range.start as *mut c_void;
        let len = self.range.end.saturating_sub(self.range.start) as usize;
        let reservation = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: this value mapped the pages, and no access through it is under way or can begin.
        let unmapped = unsafe {
            match self.owner {
                Owner::Program => return Ok(()),
                Owner::Claim if addresses::are_claims_reserved() => {
                    mm::mmap_anonymous(start, len, ProtFlags::empty(), reservation).map(drop)
                }
                Owner::Claim | Owner::Client => mm::munmap(start, len),
            }
        };
        if let Owner::Claim = self.owner {
            MAPPED.lock().remove(&self.range.start);
        }
        unmapped.or(Err(CUDA_ERROR_OUT_OF_MEMORY))
    }
}

/// The first words of some pages, with the shadow copy that tells which of their bytes the worker lacks.
pub struct ShadowedPages {
    pages: Arc<HostPages>,
    /// Refers to the pages, so it is used only while they are kept valid.
    shadow: ShadowCopy,
}

impl ShadowedPages {
    /// Starts to track the whole words that hold the first `len_bytes` of `pages`.
    pub fn new(pages: Arc<HostPages>, len_bytes: u64) -> ShadowedPages {
        let start = pages.range.start & !7;
        let end = pages.range.start.saturating_add(len_bytes).min(pages.range.end).next_multiple_of(8);
        // SAFETY: a word never crosses a page, so these lie in the memory's pages. They are used only while the pages
        // are kept valid. Atomics allow the program to write them meanwhile.
        let words = unsafe { std::slice::from_raw_parts(start as *const AtomicU64, (end - start) as usize / 8) };
        ShadowedPages { pages, shadow: ShadowCopy::new(words) }
    }

    /// Returns the size of the tracked words.
    pub fn len_bytes(&self) -> usize {
        self.shadow.len_bytes()
    }

    /// Collects the program's changes in a range of words. Returns whether there were any.
    pub fn collect(&mut self, words: Range<usize>) -> bool {
        let Some(_valid) = self.pages.keep_valid() else { return false };
        self.shadow.collect(words)
    }

    /// Collects all of the program's changes.
    pub fn collect_all(&mut self) {
        self.collect(0..self.len_bytes() / 8);
    }

    /// Whether some collected changes have not been taken as a patch.
    pub fn has_unsent(&self) -> bool {
        self.shadow.has_unsent()
    }

    /// Takes the collected changes at the lowest addresses.
    pub fn take_patch(&mut self) -> Option<Vec<u8>> {
        self.shadow.take_patch()
    }

    /// Stores what the GPU has changed.
    pub fn apply(&mut self, patch: &[u8]) -> Result<(), Malformed> {
        let Some(_valid) = self.pages.keep_valid() else { return Ok(()) };
        self.shadow.apply(patch)
    }
}
