//! Finds the pages of a large mirror that have been written, so that only those are compared.
//!
//! Pages are write-protected through userfaultfd in its asynchronous mode, from Linux 6.7: the kernel notes a write and
//! lets it go on, its own writes for `read(2)` included. No thread or signal handler is involved. Where that is absent
//! or forbidden, there is no watch, and all is compared.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::LazyLock;

/// Comparing less costs no more than asking.
const MIN_BYTES: usize = 1 << 20;

const USER_MODE_ONLY: i32 = 1;
const API: u64 = 0xaa;
/// `UFFD_FEATURE_WP_UNPOPULATED` and `UFFD_FEATURE_WP_ASYNC`.
const FEATURES: u64 = 1 << 13 | 1 << 15;
const MODE_WRITE_PROTECT: u64 = 2;
/// `PM_SCAN_WP_MATCHING` and `PM_SCAN_CHECK_WPASYNC`: protect what is found again, and fail unless all is watched.
const SCAN_FLAGS: u64 = 3;
const PAGE_IS_WRITTEN: u64 = 2;

/// Each is an ioctl's group and number.
const UFFDIO_API: [u8; 2] = [0xaa, 0x3f];
const UFFDIO_REGISTER: [u8; 2] = [0xaa, 0];
const PAGEMAP_SCAN: [u8; 2] = [b'f', 16];

/// Makes an ioctl that reads and writes a structure of words.
///
/// # Safety
/// The words must be that call's structure, and any address in them that the kernel writes to must be valid.
unsafe fn control<const N: usize>(
    file: &impl AsRawFd,
    [group, number]: [u8; 2],
    words: &mut [u64; N],
) -> Option<usize> {
    let request = 3 << 30 | (N as u64 * 8) << 16 | u64::from(group) << 8 | u64::from(number);
    // SAFETY: the caller vouches for the structure, whose length the request holds.
    usize::try_from(unsafe { libc::ioctl(file.as_raw_fd(), request as _, words.as_mut_ptr()) }).ok()
}

struct Kernel {
    faults: OwnedFd,
    pagemap: File,
}

static KERNEL: LazyLock<Option<Kernel>> = LazyLock::new(|| {
    // SAFETY: the call takes only flags, and nothing else owns a new descriptor.
    let faults = unsafe {
        let file = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | USER_MODE_ONLY) as i32;
        (file >= 0).then(|| OwnedFd::from_raw_fd(file))?
    };
    // SAFETY: the version, the features, and a word for the answer.
    unsafe { control(&faults, UFFDIO_API, &mut [API, FEATURES, 0]) }?;
    Some(Kernel { faults, pagemap: File::open("/proc/self/pagemap").ok()? })
});

/// It ends when its pages are unmapped.
pub struct Watch {
    start: u64,
    len_bytes: usize,
    /// Whether every write since the last look will show.
    trusted: bool,
}

impl Watch {
    /// For private, anonymous memory that starts at a page.
    pub fn new(start: u64, len_bytes: usize) -> Option<Watch> {
        let (kernel, watch) =
            ((len_bytes >= MIN_BYTES).then(|| KERNEL.as_ref())??, Watch { start, len_bytes, trusted: false });
        // SAFETY: the range, the mode, and a word for the answer. The program notices nothing of the protection.
        unsafe { control(&kernel.faults, UFFDIO_REGISTER, &mut [start, watch.end() - start, MODE_WRITE_PROTECT, 0]) }?;
        Some(watch)
    }

    fn end(&self) -> u64 {
        self.start + self.len_bytes.next_multiple_of(rustix::param::page_size()) as u64
    }

    /// The bytes that may have been written since the last call, as offsets. `None` stands for all.
    pub fn take_written(&mut self) -> Option<Vec<Range<usize>>> {
        let trusted = std::mem::take(&mut self.trusted);
        let (kernel, mut written, mut next) = (KERNEL.as_ref()?, Vec::new(), self.start);
        // Each is a start, an end and its categories.
        let mut runs = [[0u64; 3]; 512];
        while next < self.end() {
            let (list, room) = (runs.as_mut_ptr() as u64, runs.len() as u64);
            let mut scan = [96, SCAN_FLAGS, next, self.end(), 0, list, room, 0, 0, PAGE_IS_WRITTEN, 0, PAGE_IS_WRITTEN];
            // SAFETY: `struct pm_scan_arg`, whose list has the room that it says.
            let count = unsafe { control(&kernel.pagemap, PAGEMAP_SCAN, &mut scan) }?;
            let offset = |address: u64| ((address - self.start) as usize).min(self.len_bytes);
            written.extend(runs[..count].iter().map(|&[start, end, _]| offset(start)..offset(end)));
            next = scan[4];
        }
        self.trusted = true;
        trusted.then_some(written)
    }

    /// Makes the next look give all.
    pub fn doubt(&mut self) {
        self.trusted = false;
    }
}

/// Whether a disk or a network card may write to this process's pages, which no protection notices: memory is pinned,
/// as for RDMA or io_uring, or a file is open for direct I/O. To be asked after protecting, and before comparing.
pub fn devices_may_write() -> bool {
    let (Ok(status), Ok(files)) = (std::fs::read_to_string("/proc/self/status"), std::fs::read_dir("/proc/self/fd"))
    else {
        return true;
    };
    let pinned = status.lines().find_map(|line| line.strip_prefix("VmPin:")).is_none_or(|size| size.trim() != "0 kB");
    // SAFETY: this only reads flags, and fails for a descriptor that has been closed.
    let is_direct = |file: i32| unsafe { libc::fcntl(file, libc::F_GETFL) }.max(0) & libc::O_DIRECT != 0;
    pinned || files.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).any(is_direct)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use rustix::mm::{self, MapFlags, ProtFlags};

    use super::*;

    #[test]
    fn stores_and_system_calls_show_as_their_pages_and_only_once() {
        let (page, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
        let len = 2000 * page + 8;
        // SAFETY: a new mapping, which is never unmapped.
        let memory = unsafe {
            let start = mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE).unwrap();
            std::slice::from_raw_parts_mut(start.cast::<u8>(), len)
        };
        let Some(mut watch) = Watch::new(memory.as_ptr() as u64, len) else {
            return eprintln!("skipped: this kernel does not track writes");
        };
        assert_eq!([watch.take_written(), watch.take_written()], [None, Some(Vec::new())]);
        memory[len - 1] = 1;
        File::open("/dev/urandom").unwrap().read_exact(&mut memory[5 * page - 1..][..2]).unwrap();
        assert_eq!(watch.take_written(), Some(vec![4 * page..6 * page, len - 8..len]));
        // More runs than one call reports.
        let pages = Vec::from_iter((0..2000).step_by(2).map(|index| index * page..(index + 1) * page));
        pages.iter().for_each(|bytes| memory[bytes.start] = 2);
        assert_eq!([watch.take_written(), watch.take_written()], [Some(pages), Some(Vec::new())]);
        watch.doubt();
        assert_eq!(watch.take_written(), None);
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
