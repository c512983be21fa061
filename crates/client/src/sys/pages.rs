//! Host memory that the client reads and writes for as long as CUDA knows it.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use outboard_abi::cuda::*;
use outboard_blocks::BLOCK_BYTES;
use outboard_protocol::calls::Malformed;
use outboard_protocol::calls::shadow::{self, ShadowCopy};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::errors::{Outcome, require};
use crate::sys::addresses::{self, Claim};
use crate::sys::page_file::{self, PAGE_FILE};
use crate::sys::pagemap;

/// The ends of the pages that are mapped in claims, by their starts.
static MAPPED: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// What is behind pages that the client does not share with a worker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backing {
    /// Ordinary, private memory.
    Private,
    /// The [page file](page_file).
    PageFile,
}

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
    /// For pages of the page file, the address of the client's own mapping of them.
    alias: Option<u64>,
    /// Every access holds this for reading, so that the pages cannot go meanwhile.
    is_valid: RwLock<bool>,
}

impl HostPages {
    fn new(range: Range<u64>, owner: Owner) -> Arc<HostPages> {
        Arc::new(HostPages { range, owner, alias: None, is_valid: RwLock::new(true) })
    }

    /// Maps new pages in an unused part of a session's range.
    pub fn map_in(claim: &'static Claim, range: Range<u64>, backing: Backing) -> Outcome<Arc<HostPages>> {
        let Some(file) = (backing == Backing::PageFile).then(|| PAGE_FILE.as_ref()).flatten() else {
            return HostPages::map(claim, range, None).map(Arc::new);
        };
        let mut pages = HostPages::map(claim, range.clone(), Some((file.as_fd(), range.start)))?;
        let len = (range.end - range.start) as usize;
        // SAFETY: this is a new mapping, at an address of the kernel's choice.
        let Ok(alias) =
            (unsafe { mm::mmap(std::ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, range.start) })
        else {
            pages.release()?;
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        };
        // To make or split a huge page, the kernel takes pages out of the tables.
        pages.set_huge(false);
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(alias, len, Advice::LinuxNoHugepage) };
        pages.alias = Some(alias as u64);
        Ok(Arc::new(pages))
    }

    /// Maps the pages of a worker's file, from an offset, in an unused part of a session's range.
    pub fn map_shared(
        claim: &'static Claim,
        range: Range<u64>,
        file: BorrowedFd<'_>,
        offset: u64,
    ) -> Outcome<Arc<HostPages>> {
        HostPages::map(claim, range, Some((file, offset))).map(Arc::new)
    }

    fn map(claim: &'static Claim, range: Range<u64>, file: Option<(BorrowedFd<'_>, u64)>) -> Outcome<HostPages> {
        let mut mapped = MAPPED.lock();
        let is_unused = mapped.range(..range.end).next_back().is_none_or(|(_, end)| *end <= range.start);
        require(claim.contains(&range) && !range.is_empty() && is_unused)?;
        let len = (range.end - range.start) as usize;
        let access = READ_WRITE;
        let fixed = if addresses::are_claims_reserved() { MapFlags::FIXED } else { MapFlags::FIXED_NOREPLACE };
        // SAFETY: the checks above show that at most the claim's own reservation is replaced.
        let address = unsafe {
            match file {
                Some((file, offset)) => mm::mmap(range.start as _, len, access, MapFlags::SHARED | fixed, file, offset),
                None => {
                    mm::mmap_anonymous(range.start as _, len, access, MapFlags::PRIVATE | MapFlags::NORESERVE | fixed)
                }
            }
        };
        if address != Ok(range.start as _) {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        mapped.insert(range.start, range.end);
        Ok(HostPages { range, owner: Owner::Claim, alias: None, is_valid: RwLock::new(true) })
    }

    /// Maps new pages at exactly these addresses, if nothing is there.
    pub fn map_at(range: Range<u64>) -> Option<Arc<HostPages>> {
        let len = range.end.checked_sub(range.start)? as usize;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: nothing is replaced.
        let address = unsafe { mm::mmap_anonymous(range.start as _, len, READ_WRITE, flags) };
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

    /// Whether the pages lie among a session's addresses.
    pub fn is_in_claim(&self) -> bool {
        matches!(self.owner, Owner::Claim)
    }

    /// Returns what is behind the pages.
    pub fn backing(&self) -> Backing {
        if self.alias.is_some() { Backing::PageFile } else { Backing::Private }
    }

    /// Returns the parts that may hold anything but zeros, ascending.
    pub fn populated(&self) -> Vec<Range<u64>> {
        let found = if self.alias.is_some() { page_file::populated(&self.range) } else { pagemap::mapped(&self.range) };
        found.unwrap_or_else(|| vec![self.range()])
    }

    /// Returns the parts of pages of the page file that the program has touched since the last call, ascending.
    pub fn take_touched(&self) -> Option<Vec<Range<u64>>> {
        const TABLE_SPAN_BYTES: u64 = 2 << 20;
        let _valid = self.keep_valid().filter(|_| self.alias.is_some())?;
        let mut touched = Vec::<Range<u64>>::new();
        for run in pagemap::mapped(&self.range)? {
            // The kernel frees a page table that is emptied in one call, and later scans then skip its addresses.
            let whole_tables =
                run.start / TABLE_SPAN_BYTES * TABLE_SPAN_BYTES..run.end.next_multiple_of(TABLE_SPAN_BYTES);
            let run = match run.end - run.start >= TABLE_SPAN_BYTES / 2 {
                true => whole_tables.start.max(self.range.start)..whole_tables.end.min(self.range.end),
                false => run,
            };
            // SAFETY: the pages are the file's, so this changes no contents.
            unsafe { mm::madvise(run.start as _, (run.end - run.start) as usize, Advice::LinuxDontNeed) }.ok()?;
            while touched.last().is_some_and(|last| last.start >= run.start) {
                touched.pop();
            }
            match touched.last_mut().filter(|last| last.end >= run.start) {
                Some(last) => last.end = last.end.max(run.end),
                None => touched.push(run),
            }
        }
        Some(touched)
    }

    /// Calls a function with the words of the block at an address, unless the pages lack that block or have gone.
    pub fn with_block<T>(&self, address: u64, function: impl FnOnce(&[AtomicU64]) -> T) -> Option<T> {
        let is_inside = self.range.start <= address && address.checked_add(BLOCK_BYTES as u64)? <= self.range.end;
        let _valid = self.keep_valid().filter(|_| is_inside && address.is_multiple_of(8))?;
        let start = self.alias.unwrap_or(self.range.start) + (address - self.range.start);
        // SAFETY: the words lie in the pages, which are kept valid. Atomics allow the program to write them meanwhile.
        Some(function(unsafe { std::slice::from_raw_parts(start as *const AtomicU64, BLOCK_BYTES / 8) }))
    }

    /// Replaces the first page, which is shared with a worker through `file`, by a copy. Returns the page's first bytes.
    ///
    /// A store by another thread meanwhile goes to the one page or the other, and is not lost.
    pub fn unshare_first_page(&self, file: BorrowedFd<'_>, offset: u64, len_bytes: usize) -> Outcome<Vec<u8>> {
        let page_bytes = rustix::param::page_size();
        let _valid = self.keep_valid().filter(|_| self.is_in_claim()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let mut bytes = vec![0; len_bytes.min(page_bytes)];
        rustix::io::pread(file, &mut bytes[..], offset).or(Err(CUDA_ERROR_OPERATING_SYSTEM))?;
        // SAFETY: the page is this value's, and is replaced by one with the same contents. The store changes no bit, and
        // makes the kernel copy the page.
        unsafe {
            let flags = MapFlags::PRIVATE | MapFlags::FIXED;
            let page = mm::mmap(self.range.start as _, page_bytes, READ_WRITE, flags, file, offset);
            let word = &*page.or(Err(CUDA_ERROR_OUT_OF_MEMORY))?.cast::<AtomicU64>();
            let _ = word.fetch_update(Relaxed, Relaxed, Some);
        }
        Ok(bytes)
    }

    /// Gives the kernel back some whole, private pages. They hold zeros from now on, and are not
    /// [populated](HostPages::is_populated_in) until they are next read or written.
    pub fn discard(&self, part: &Range<u64>) -> Outcome {
        let is_inside = self.range.start <= part.start && part.start <= part.end && part.end <= self.range.end;
        let _valid = self.keep_valid().filter(|_| is_inside && self.is_in_claim()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        // SAFETY: the part lies in pages that this value has mapped, which are only ever used as atomics or raw bytes.
        let advised = unsafe { mm::madvise(part.start as _, (part.end - part.start) as usize, Advice::LinuxDontNeed) };
        advised.or(Err(CUDA_ERROR_OPERATING_SYSTEM))
    }

    /// Whether any of some private pages has been touched. If the kernel does not tell, the answer is yes.
    pub fn is_populated_in(&self, part: &Range<u64>) -> bool {
        pagemap::mapped(part).is_none_or(|runs| !runs.is_empty())
    }

    /// Says whether the kernel should use huge pages here.
    pub fn set_huge(&self, is_huge: bool) {
        self.advise(if is_huge { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage });
    }

    /// Says whether a forked child gets these pages.
    pub fn set_inherited(&self, is_inherited: bool) {
        self.advise(if is_inherited { Advice::LinuxDoFork } else { Advice::LinuxDontFork });
    }

    fn advise(&self, advice: Advice) {
        if let Some(_valid) = self.keep_valid() {
            // SAFETY: the callers' advice changes no contents.
            let _ = unsafe { mm::madvise(self.range.start as _, (self.range.end - self.range.start) as usize, advice) };
        }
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
        if let Some(alias) = self.alias {
            // SAFETY: as above.
            let _ = unsafe { mm::munmap(alias as _, len) };
            page_file::discard(&self.range);
        }
        if let Owner::Claim = self.owner {
            MAPPED.lock().remove(&self.range.start);
        }
        unmapped.or(Err(CUDA_ERROR_OUT_OF_MEMORY))
    }
}

/// Some words of some pages, with the shadow copy that tells which of their bytes the worker lacks.
pub struct ShadowedPages {
    pages: Arc<HostPages>,
    /// The host address of the first word.
    start: u64,
    /// Refers to the pages, so it is used only while they are kept valid.
    shadow: ShadowCopy,
}

impl ShadowedPages {
    /// Starts to track the whole words that hold a part of `pages`.
    pub fn new(pages: Arc<HostPages>, part: Range<u64>) -> ShadowedPages {
        let start = part.start.clamp(pages.range.start, pages.range.end) & !7;
        let end = part.end.min(pages.range.end).max(start).next_multiple_of(8);
        // SAFETY: a word never crosses a page, so these lie in the memory's pages. They are used only while the pages
        // are kept valid. Atomics allow the program to write them meanwhile.
        let words = unsafe { std::slice::from_raw_parts(start as *const AtomicU64, (end - start) as usize / 8) };
        ShadowedPages { pages, start, shadow: ShadowCopy::new(words) }
    }

    /// See [`ShadowCopy::with_counters_last`].
    pub fn with_counters_last(self) -> ShadowedPages {
        ShadowedPages { shadow: self.shadow.with_counters_last(), ..self }
    }

    /// Whether counters go last.
    pub fn has_counters(&self) -> bool {
        self.shadow.has_counters()
    }

    /// Starts from bytes that the worker has already, in place of zeros.
    pub fn start_from(&mut self, bytes: &[u8]) {
        self.shadow.start_from(bytes);
    }

    /// Returns the size of the tracked words.
    pub fn len_bytes(&self) -> usize {
        self.shadow.len_bytes()
    }

    /// Returns the host addresses of the tracked words.
    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.len_bytes() as u64
    }

    /// Collects the program's changes in the highest piece of some host addresses, and takes that piece off `range`.
    /// Returns whether there were any. Memory with counters is one piece.
    pub fn collect_highest(&mut self, range: &mut Range<u64>) -> bool {
        if self.has_counters() {
            range.end = range.start;
            return self.pages.keep_valid().is_some_and(|_valid| self.shadow.collect_all());
        }
        let own = self.range();
        let word_at = |address: u64| (address.clamp(own.start, own.end) - own.start) as usize / 8;
        let piece = shadow::pieces_of(word_at(range.start)..word_at(range.end)).next();
        range.end = piece.as_ref().map_or(range.start, |piece| own.start + 8 * piece.start as u64);
        piece.zip(self.pages.keep_valid()).is_some_and(|(piece, _valid)| self.shadow.collect(piece))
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
