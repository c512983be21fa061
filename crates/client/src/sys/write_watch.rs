//! Finds the pages of a large mirror that may have been written, so that only those are compared.
//!
//! There are two ways, and both notice the kernel's own writes for `read(2)`. No thread or signal handler is involved.
//!
//! - Pages of the [page file](page_file) are watched for any access. That costs almost nothing for pages that are not
//!   touched, but the kernel hides an access if it swaps the page out.
//! - Pages are write-protected through userfaultfd in its asynchronous mode, from Linux 6.7. The kernel notes a write
//!   and lets it go on. Asking takes about a millisecond for each GiB.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use linux_raw_sys::general as kernel;
use outboard_userfault::Ioctl;

use crate::sys::pages::{Backing, HostPages};
use crate::sys::{page_file, pagemap};

/// Comparing up to this much costs no more than asking the kernel.
const MAX_UNWATCHED_BYTES: u64 = 64 << 10;
/// How long the kernel may take to unmap a page that it has counted as scanned for swapping.
const RECLAIM_DELAY: Duration = Duration::from_secs(2);

static PROTECTOR: LazyLock<Option<OwnedFd>> = LazyLock::new(|| outboard_userfault::open_for_watching().ok());

/// Returns how to back memory that may come to be watched.
pub fn watchable_backing() -> Backing {
    if page_file::PAGE_FILE.is_some() { Backing::PageFile } else { Backing::Private }
}

/// Whether private memory can be watched too.
pub fn can_protect() -> bool {
    PROTECTOR.is_some()
}

/// Registers a range for write protection, and returns whether that was possible.
fn protect(Range { start, end }: Range<u64>) -> bool {
    let Some(protector) = PROTECTOR.as_ref() else { return false };
    let range = kernel::uffdio_range { start, len: end - start };
    let mut request = kernel::uffdio_register { range, mode: kernel::UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
    // SAFETY: this is the call's structure. The program notices nothing of the protection.
    unsafe { Ioctl::of_userfaultfd(kernel::_UFFDIO_REGISTER).call(protector, &mut request) }.is_ok()
}

/// The tracking of writes to some pages. It ends when they are unmapped.
pub struct WriteWatch {
    pages: Arc<HostPages>,
    /// Whether the pages are write-protected. If not, they are watched for any access.
    is_protected: bool,
    /// Whether every write since the last scan will show in the next.
    is_complete: bool,
    /// The last value of [`page_file::reclaim_count`], and since when it has had that value.
    reclaim: (Option<u64>, Option<Instant>),
}

impl WriteWatch {
    /// Starts to watch memory that the client has mapped.
    pub fn new(pages: &Arc<HostPages>) -> Option<WriteWatch> {
        WriteWatch::with_swap(pages, page_file::has_swap())
    }

    fn with_swap(pages: &Arc<HostPages>, has_swap: bool) -> Option<WriteWatch> {
        let range = pages.range();
        if range.end - range.start <= MAX_UNWATCHED_BYTES {
            return None;
        }
        let is_in_file = pages.backing() == Backing::PageFile;
        let is_protected = (has_swap || !is_in_file) && protect(range);
        let watch = WriteWatch { pages: pages.clone(), is_protected, is_complete: false, reclaim: (Some(0), None) };
        (is_protected || is_in_file).then_some(watch)
    }

    /// Returns the addresses that may have been written since the last call, ascending. `None` stands for all.
    pub fn take_written(&mut self) -> Option<Vec<Range<u64>>> {
        let was_complete = std::mem::take(&mut self.is_complete);
        let written =
            if self.is_protected { pagemap::take_written(&self.pages.range()) } else { self.pages.take_touched() }?;
        self.is_complete = true;
        was_complete.then_some(written)
    }

    /// Whether the kernel can hide a write from this watch by swapping the page out.
    pub fn is_blind_to_swapping(&self) -> bool {
        !self.is_protected
    }

    /// Makes the next scan report all bytes, if pages may have been swapped out. `count` is that of
    /// [`page_file::reclaim_count`].
    pub fn note_reclaim(&mut self, count: Option<u64>) {
        let (last_count, since) = self.reclaim;
        if count.is_none() || count != last_count {
            self.reclaim = (count, Some(Instant::now()));
            self.distrust();
        } else if let Some(since) = since {
            self.reclaim.1 = Some(since).filter(|since| since.elapsed() < RECLAIM_DELAY);
            self.distrust();
        }
    }

    /// Makes the next scan report all bytes.
    pub fn distrust(&mut self) {
        self.is_complete = false;
    }
}

/// Whether a disk or a network card may write to this process's pages, which no protection notices.
///
/// That is so while memory is pinned, as for RDMA or io_uring, or while a file is open for direct I/O. Ask after
/// protecting the pages, and before comparing them.
pub fn devices_may_write() -> bool {
    let Ok(status) = std::fs::read_to_string("/proc/self/status") else { return true };
    let Ok(files) = std::fs::read_dir("/proc/self/fd") else { return true };
    let pinned_size = status.lines().find_map(|line| line.strip_prefix("VmPin:"));
    let has_pinned = pinned_size.is_none_or(|size| size.trim() != "0 kB");
    // SAFETY: the call only reads flags, and fails for a descriptor that has been closed.
    let is_direct = |file: i32| unsafe { libc::fcntl(file, libc::F_GETFL) }.max(0) & libc::O_DIRECT != 0;
    has_pinned || files.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).any(is_direct)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;

    use super::*;
    use crate::sys::addresses::Claim;

    const BLOCK: u64 = 64 << 10;

    fn stores_and_system_calls_show_only_once(base: u64, backing: Backing, has_swap: bool) {
        let range = base..base + 2000 * BLOCK;
        let claim = Box::leak(Box::new(Claim::new(range.clone()).unwrap()));
        let pages = HostPages::map_in(claim, range.clone(), backing).unwrap();
        // SAFETY: the pages are never released.
        let memory = unsafe { std::slice::from_raw_parts_mut(base as *mut u8, (range.end - base) as usize) };
        let Some(mut watch) = WriteWatch::with_swap(&pages, has_swap) else {
            return eprintln!("skipped: writes cannot be watched");
        };
        let mut written_blocks = || {
            let blocks = |run: Range<u64>| (run.start - base) / BLOCK..(run.end - base).div_ceil(BLOCK);
            watch.take_written().map(|runs| Vec::from_iter(runs.into_iter().flat_map(blocks)))
        };
        assert_eq!([written_blocks(), written_blocks()], [None, Some(Vec::new())]);
        memory[memory.len() - 1] = 1;
        File::open("/dev/urandom").unwrap().read_exact(&mut memory[5 * BLOCK as usize - 1..][..2]).unwrap();
        assert_eq!(written_blocks(), Some(vec![4, 5, 1999]));
        // More runs than one call reports.
        let blocks = Vec::from_iter((0..2000).step_by(2));
        blocks.iter().for_each(|block| memory[(block * BLOCK) as usize] = 2);
        assert_eq!([written_blocks(), written_blocks()], [Some(blocks), Some(Vec::new())]);
        assert_eq!([memory[0], memory[memory.len() - 1]], [2, 1]);

        watch.distrust();
        assert_eq!(watch.take_written(), None);
        watch.note_reclaim(Some(0));
        assert!(watch.take_written().is_some());
        for _ in 0..2 {
            watch.note_reclaim(Some(1));
            assert_eq!(watch.take_written(), None);
        }
    }

    #[test]
    fn protected_pages_show_their_writes() {
        stores_and_system_calls_show_only_once(0x3000_0000_0000, Backing::Private, false);
        stores_and_system_calls_show_only_once(0x3200_0000_0000, Backing::PageFile, true);
    }

    #[test]
    fn pages_of_the_file_show_their_writes() {
        stores_and_system_calls_show_only_once(0x3100_0000_0000, Backing::PageFile, false);
    }

    #[test]
    fn a_descriptor_for_direct_io_is_noticed() {
        assert!(!devices_may_write());
        let mut ends = [0; 2];
        // SAFETY: room for two descriptors. A pipe takes the flag on any file system.
        assert_eq!(unsafe { libc::pipe2(ends.as_mut_ptr(), libc::O_DIRECT) }, 0);
        assert!(devices_may_write());
    }
}
