//! Finds the pages of a large mirror that have been written, so that only those are compared.
//!
//! Pages are write-protected through userfaultfd in its asynchronous mode, from Linux 6.7. The kernel notes a write and
//! lets it go on, and that includes its own writes for `read(2)`. No thread or signal handler is involved. Where this
//! is absent or forbidden, there is no watch, and all pages are compared.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::LazyLock;

use linux_raw_sys::general as kernel;
use rustix::ioctl::opcode;
use rustix::mm::{self, UserfaultfdFlags};

/// Comparing less than this costs no more than asking the kernel.
const MIN_BYTES: usize = 1 << 20;

/// The group and the number of an ioctl.
struct Ioctl(u8, u8);

const UFFDIO_API: Ioctl = Ioctl(kernel::UFFDIO as u8, kernel::_UFFDIO_API as u8);
const UFFDIO_REGISTER: Ioctl = Ioctl(kernel::UFFDIO as u8, kernel::_UFFDIO_REGISTER as u8);
const PAGEMAP_SCAN: Ioctl = Ioctl(b'f', 16);

/// Makes an ioctl that reads and writes a structure, and returns its result unless it fails.
///
/// # Safety
/// `T` must be that call's structure, and any address in it that the kernel writes to must be valid.
unsafe fn control<T>(file: &impl AsRawFd, Ioctl(group, number): Ioctl, argument: &mut T) -> Option<usize> {
    let request = opcode::read_write::<T>(group, number);
    // SAFETY: the caller vouches for the structure, whose size is part of the request.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request as _, std::ptr::from_mut(argument)) };
    usize::try_from(result).ok()
}

/// The descriptors through which the kernel tracks writes.
struct Tracking {
    faults: OwnedFd,
    pagemap: File,
}

static TRACKING: LazyLock<Option<Tracking>> = LazyLock::new(|| {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(kernel::UFFD_USER_MODE_ONLY);
    // SAFETY: the descriptor is used only for asynchronous write protection, which changes no memory.
    let faults = unsafe { mm::userfaultfd(flags) }.ok()?;
    let features = kernel::UFFD_FEATURE_WP_UNPOPULATED | kernel::UFFD_FEATURE_WP_ASYNC;
    let mut handshake = kernel::uffdio_api { api: kernel::UFFD_API.into(), features: features.into(), ioctls: 0 };
    // SAFETY: this is the call's structure, and it holds no address.
    unsafe { control(&faults, UFFDIO_API, &mut handshake) }?;
    Some(Tracking { faults, pagemap: File::open("/proc/self/pagemap").ok()? })
});

/// The tracking of writes to one range. It ends when the range's pages are unmapped.
pub struct WriteWatch {
    start: u64,
    len_bytes: usize,
    /// Whether every write since the last scan will show in the next.
    is_complete: bool,
}

impl WriteWatch {
    /// Starts to watch private, anonymous memory that begins at a page.
    pub fn new(start: u64, len_bytes: usize) -> Option<WriteWatch> {
        if len_bytes < MIN_BYTES {
            return None;
        }
        let tracking = TRACKING.as_ref()?;
        let watch = WriteWatch { start, len_bytes, is_complete: false };
        let range = kernel::uffdio_range { start, len: watch.end() - start };
        let mut request = kernel::uffdio_register { range, mode: kernel::UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
        // SAFETY: this is the call's structure. The program notices nothing of the protection.
        unsafe { control(&tracking.faults, UFFDIO_REGISTER, &mut request) }?;
        Some(watch)
    }

    fn end(&self) -> u64 {
        self.start + self.len_bytes.next_multiple_of(rustix::param::page_size()) as u64
    }

    /// Returns the offsets of the bytes that may have been written since the last call. `None` stands for all.
    pub fn take_written(&mut self) -> Option<Vec<Range<usize>>> {
        let was_complete = std::mem::take(&mut self.is_complete);
        let tracking = TRACKING.as_ref()?;
        let offset_of = |address: u64| ((address - self.start) as usize).min(self.len_bytes);
        let mut runs = [kernel::page_region { start: 0, end: 0, categories: 0 }; 512];
        let mut written = Vec::new();
        let mut next = self.start;
        while next < self.end() {
            let mut scan = kernel::pm_scan_arg {
                size: size_of::<kernel::pm_scan_arg>() as u64,
                // The kernel protects again what it finds, and fails unless the whole range is watched.
                flags: (kernel::PM_SCAN_WP_MATCHING | kernel::PM_SCAN_CHECK_WPASYNC).into(),
                start: next,
                end: self.end(),
                walk_end: 0,
                vec: runs.as_mut_ptr() as u64,
                vec_len: runs.len() as u64,
                max_pages: 0,
                category_inverted: 0,
                category_mask: kernel::PAGE_IS_WRITTEN.into(),
                category_anyof_mask: 0,
                return_mask: kernel::PAGE_IS_WRITTEN.into(),
            };
            // SAFETY: this is the call's structure, and its list has the room that it says.
            let count = unsafe { control(&tracking.pagemap, PAGEMAP_SCAN, &mut scan) }?;
            written.extend(runs[..count].iter().map(|run| offset_of(run.start)..offset_of(run.end)));
            next = scan.walk_end;
        }
        self.is_complete = true;
        was_complete.then_some(written)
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
    use std::io::Read;

    use rustix::mm::{MapFlags, ProtFlags};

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
        let Some(mut watch) = WriteWatch::new(memory.as_ptr() as u64, len) else {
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
        watch.distrust();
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
