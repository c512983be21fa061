//! Takes pages of managed memory away from the program, and puts them back when it touches them.
//!
//! userfaultfd stops whoever touches a missing page, also inside a system call, and tells the client. No signal is
//! involved. Pages are taken away by moving them, so a store from another thread either goes with its page or waits.

use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use linux_raw_sys::general as kernel;
use outboard_blocks::{BLOCK_BYTES, Block, ZEROS};
use outboard_protocol::calls::Side;
use outboard_userfault::Ioctl;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::errors::Outcome;
use crate::sys::pagemap;
use crate::sys::pages::HostPages;
use crate::sys::rows::Rows;

/// The most that is taken away at one time. It is the size of a huge page, which then moves whole.
pub const SLICE_BYTES: u64 = 2 << 20;
const BLOCK_LEN: u64 = BLOCK_BYTES as u64;

/// The means of paging, if this process may use them.
pub static PAGING: LazyLock<Option<Paging>> = LazyLock::new(|| {
    let opened = Paging::open().inspect_err(|error| log::debug!("managed memory cannot be paged: {error}"));
    opened.ok().filter(|_| pagemap::is_available())
});

/// The least and the greatest address that has been paged: of allocations, and of variables. The two kinds lie far
/// apart, with the program's own memory between them.
static PAGED_ADDRESSES: [[AtomicU64; 2]; 2] = [const { [AtomicU64::new(u64::MAX), AtomicU64::new(0)] }; 2];

/// Whether reading some bytes might have to wait for a page.
#[inline]
pub fn may_be_paged(bytes: &[u8]) -> bool {
    let addresses = bytes.as_ptr_range();
    let overlaps = |[start, end]: &[AtomicU64; 2]| {
        addresses.end as u64 > start.load(Relaxed) && (addresses.start as u64) < end.load(Relaxed)
    };
    PAGED_ADDRESSES.iter().any(overlaps)
}

/// The descriptor that reports faults, and the place to which pages are taken.
pub struct Paging {
    faults: OwnedFd,
    /// Whoever holds this may move pages, and tell the worker of it, with no other such message in between.
    ///
    /// It is taken after the client's lock, and before a table of mirrors.
    pub scratch: Mutex<Scratch>,
}

/// Addresses of the client's own, with room for one slice.
pub struct Scratch {
    start: u64,
    pages: Arc<HostPages>,
}

impl Paging {
    fn open() -> io::Result<Paging> {
        let faults = outboard_userfault::open_for_paging()?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: this is a new mapping, which is never unmapped.
        let mapping =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), 2 * SLICE_BYTES as usize, access, MapFlags::PRIVATE) }?;
        let start = (mapping as u64).next_multiple_of(SLICE_BYTES);
        // SAFETY: as above.
        let pages = unsafe { HostPages::of_program(start..start + SLICE_BYTES) };
        let paging = Paging { faults, scratch: Mutex::new(Scratch { start, pages }) };
        // Pages can be moved only into a registered range. In this mode, that range never faults.
        paging.register_range(&(start..start + SLICE_BYTES), kernel::UFFDIO_REGISTER_MODE_WP)?;
        Ok(paging)
    }

    fn register_range(&self, range: &Range<u64>, mode: u32) -> io::Result<()> {
        let range = kernel::uffdio_range { start: range.start, len: range.end - range.start };
        let mut request = kernel::uffdio_register { range, mode: mode.into(), ioctls: 0 };
        // SAFETY: this is the call's structure, and the call changes no contents.
        unsafe { Ioctl::of_userfaultfd(kernel::_UFFDIO_REGISTER).call(&self.faults, &mut request) }.map(drop)
    }

    /// From now on, has every access to a missing one of some pages wait and be reported.
    ///
    /// A child would find zeros in place of those pages. So it inherits none, until [`HostPages::set_inherited`].
    pub fn register(&self, pages: &HostPages) -> io::Result<()> {
        let Some(_valid) = pages.keep_valid() else { return Ok(()) };
        let range = pages.range();
        let [start, end] = &PAGED_ADDRESSES[usize::from(pages.is_in_claim())];
        start.fetch_min(range.start, Relaxed);
        end.fetch_max(range.end, Relaxed);
        pages.set_inherited(false);
        // The kernel would clear a huge page before each fault that it reports.
        pages.set_huge(false);
        self.register_range(&range, kernel::UFFDIO_REGISTER_MODE_MISSING)
    }

    /// Waits for an access to a missing page, and returns the address of that page's block.
    pub fn next_fault(&self, timeout: Option<Duration>) -> Option<u64> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::event::poll(&mut [PollFd::new(&self.faults, PollFlags::IN)], timeout.as_ref()).ok()?;
        let mut message = MaybeUninit::<kernel::uffd_msg>::zeroed();
        // SAFETY: the kernel writes at most one message, for which any bytes are valid. No event but a fault was asked
        // for, so that is the variant which it holds.
        unsafe {
            let read = libc::read(self.faults.as_raw_fd(), message.as_mut_ptr().cast(), size_of_val(&message));
            (read > 0).then(|| message.assume_init().arg.pagefault.address / BLOCK_LEN * BLOCK_LEN)
        }
    }

    /// Lets the threads that wait in a range try again.
    pub fn wake(&self, range: &Range<u64>) {
        let range = kernel::uffdio_range { start: range.start, len: range.end - range.start };
        let request =
            rustix::ioctl::opcode::read::<kernel::uffdio_range>(kernel::UFFDIO as u8, kernel::_UFFDIO_WAKE as u8);
        // SAFETY: this is the call's structure, which it only reads.
        unsafe { libc::ioctl(self.faults.as_raw_fd(), request as _, &raw const range) };
    }

    /// Gives the missing pages of a block some contents, or zeros, and wakes the threads that wait for them.
    pub fn install(&self, address: u64, contents: Option<&Block>) -> io::Result<()> {
        let mut offset = 0;
        while offset < BLOCK_LEN {
            let (result, done_bytes) =
                self.fill(address + offset..address + BLOCK_LEN, contents.map(|it| &it[offset as usize..]));
            match result.map_err(|error| (error.raw_os_error(), error)) {
                Ok(_) => break,
                Err((Some(libc::EAGAIN), _)) => offset += done_bytes.max(0) as u64,
                Err((Some(libc::EEXIST), _)) => offset += rustix::param::page_size() as u64,
                Err((_, error)) => return Err(error),
            }
        }
        Ok(())
    }

    /// Fills pages up to the first that is there already. Returns the call's result, and how far it got.
    fn fill(&self, range: Range<u64>, contents: Option<&[u8]>) -> (io::Result<usize>, i64) {
        let len = range.end - range.start;
        // SAFETY: these are the calls' structures, and the contents are as long as the range. The calls touch only
        // missing pages of registered memory, which nobody can have read.
        unsafe {
            let Some(contents) = contents else {
                let range = kernel::uffdio_range { start: range.start, len };
                let mut request = kernel::uffdio_zeropage { range, mode: 0, zeropage: 0 };
                return (
                    Ioctl::of_userfaultfd(kernel::_UFFDIO_ZEROPAGE).call(&self.faults, &mut request),
                    request.zeropage,
                );
            };
            let mut request =
                kernel::uffdio_copy { dst: range.start, src: contents.as_ptr() as u64, len, mode: 0, copy: 0 };
            (Ioctl::of_userfaultfd(kernel::_UFFDIO_COPY).call(&self.faults, &mut request), request.copy)
        }
    }

    /// As [`Paging::install`], for a block that is likely to be whole already.
    pub fn fill_holes(&self, address: u64, contents: Option<&Block>) -> io::Result<()> {
        let mut residence = [1_u8; BLOCK_BYTES / 4096];
        // SAFETY: the list has an entry for each page of the block, and the call changes nothing else.
        let is_known = unsafe { libc::mincore(address as *mut c_void, BLOCK_BYTES, residence.as_mut_ptr()) } == 0;
        if is_known && residence.iter().all(|page| page & 1 != 0) { Ok(()) } else { self.install(address, contents) }
    }

    /// Takes away the blocks of a range, which lies in one slice of some registered pages.
    ///
    /// The kernel does not move a page that a device is using, for instance. So the result may have only the first
    /// blocks, and the others are then still in place.
    pub fn take<'a>(&self, scratch: &'a mut Scratch, pages: &HostPages, range: &Range<u64>) -> io::Result<Taken<'a>> {
        let offset = range.start % SLICE_BYTES;
        let mut taken = Taken { start: scratch.start + offset, len_bytes: 0, touched_bytes: 0, scratch };
        let is_inside = pages.range().start <= range.start && range.end <= pages.range().end;
        let fits = is_inside && range.start < range.end && offset + (range.end - range.start) <= SLICE_BYTES;
        let Some(_valid) = pages.keep_valid().filter(|_| fits) else { return Ok(taken) };

        let mut moved_bytes = self.move_pages(range.clone(), taken.start);
        if range.start + moved_bytes < range.end && make_exclusive(range.start + moved_bytes..range.end) {
            moved_bytes += self.move_pages(range.start + moved_bytes..range.end, taken.start + moved_bytes);
        }
        taken.touched_bytes = moved_bytes.next_multiple_of(BLOCK_LEN);
        taken.len_bytes = taken.touched_bytes;
        if moved_bytes < taken.len_bytes {
            // The block is half here and half there. Only its missing pages are filled, which makes it whole again.
            self.install(range.start + taken.len_bytes - BLOCK_LEN, Some(taken.blocks().last().unwrap_or(&ZEROS)))?;
            taken.len_bytes -= BLOCK_LEN;
        }
        Ok(taken)
    }

    /// Moves pages up to the first that cannot be moved. Returns how far it got.
    fn move_pages(&self, range: Range<u64>, target: u64) -> u64 {
        /// The value of `UFFDIO_MOVE_MODE_DONTWAKE | UFFDIO_MOVE_MODE_ALLOW_SRC_HOLES`.
        const MODE: u64 = 3;
        let mut moved_bytes = 0;
        while range.start + moved_bytes < range.end {
            let src = range.start + moved_bytes;
            let mut request =
                kernel::uffdio_move { dst: target + moved_bytes, src, len: range.end - src, mode: MODE, move_: 0 };
            // SAFETY: this is the call's structure. The target is unused scratch, and whoever touches the source waits.
            let result = unsafe { Ioctl::of_userfaultfd(kernel::_UFFDIO_MOVE).call(&self.faults, &mut request) };
            moved_bytes += request.move_.max(0) as u64;
            if result.is_err_and(|error| error.raw_os_error() != Some(libc::EAGAIN)) {
                break;
            }
        }
        moved_bytes
    }
}

/// Ends the sharing of a range's pages with a forked child, which keeps them from being moved. Missing pages are left
/// alone, as touching one would wait for the caller's own lock.
fn make_exclusive(range: Range<u64>) -> bool {
    // SAFETY: the advice changes no contents.
    let populate = |run: &Range<u64>| unsafe {
        mm::madvise(run.start as _, (run.end - run.start) as usize, Advice::LinuxPopulateWrite)
    };
    pagemap::mapped(&range).is_some_and(|runs| runs.iter().all(|run| populate(run).is_ok()))
}

/// Blocks that have been taken away. Dropping this frees them.
pub struct Taken<'a> {
    start: u64,
    len_bytes: u64,
    /// How much of the scratch has pages.
    touched_bytes: u64,
    scratch: &'a mut Scratch,
}

impl Taken<'_> {
    /// Returns the blocks.
    pub fn blocks(&self) -> &[Block] {
        // SAFETY: the blocks lie in the scratch, which this value has to itself.
        unsafe { std::slice::from_raw_parts(self.start as *const Block, (self.len_bytes / BLOCK_LEN) as usize) }
    }

    /// Returns some of the blocks as rows, which other threads can read. They read zeros once this has been dropped.
    pub fn rows(&self, indices: Range<usize>) -> Outcome<Rows> {
        let extent = [indices.len() as u64 * BLOCK_LEN, 1, 1];
        Rows::in_pages(&self.scratch.pages, Side::packed(self.start + indices.start as u64 * BLOCK_LEN, extent), extent)
    }
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        if self.touched_bytes > 0 {
            // SAFETY: this value has the scratch to itself, and no reference to its blocks is left.
            let _ = unsafe { mm::madvise(self.scratch.start as _, SLICE_BYTES as usize, Advice::LinuxDontneedLocked) };
        }
    }
}
