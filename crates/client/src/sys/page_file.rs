//! Memory whose use can be watched cheaply, even where userfaultfd is forbidden, as in Docker.
//!
//! The pages belong to a file in memory. Taking them out of the page tables loses nothing, and the next access puts
//! them back. So the pages that are in the tables are those that have been touched since. The client itself goes through
//! a second mapping, so that its own accesses do not count.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SeekFrom};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::sys::pagemap;

/// No process has an address above this.
const FILE_BYTES: u64 = 1 << 48;

/// The file in which each page has its address as its offset.
pub static PAGE_FILE: LazyLock<Option<OwnedFd>> = LazyLock::new(|| {
    // Under a limit on the size of files, making this one would end the process.
    if getrlimit(Resource::Fsize).current.is_some() || !pagemap::is_available() {
        return None;
    }
    let file = fs::memfd_create("outboard-pages", MemfdFlags::CLOEXEC).ok()?;
    fs::ftruncate(&file, FILE_BYTES).ok()?;
    Some(file)
});

/// Returns the parts of a range for which the file has pages.
pub fn populated(range: &Range<u64>) -> Option<Vec<Range<u64>>> {
    let file = PAGE_FILE.as_ref()?;
    let mut found = Vec::new();
    let mut next = range.start;
    loop {
        let start = match fs::seek(file, SeekFrom::Data(next)) {
            Ok(start) if start < range.end => start,
            Ok(_) | Err(Errno::NXIO) => return Some(found),
            Err(_) => return None,
        };
        next = fs::seek(file, SeekFrom::Hole(start)).ok()?.min(range.end);
        found.push(start..next);
    }
}

/// Frees the file's pages for a range.
pub fn discard(range: &Range<u64>) {
    if let Some(file) = PAGE_FILE.as_ref() {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fs::fallocate(file, flags, range.start, range.end - range.start);
    }
}

/// Whether the machine has swap space.
pub fn has_swap() -> bool {
    rustix::system::sysinfo().totalswap > 0
}

/// Returns a number that changes whenever the kernel may have taken such pages out of the tables, to swap them out.
/// `None` means that it cannot be known.
pub fn reclaim_count() -> Option<u64> {
    if !has_swap() {
        return Some(0);
    }
    let counters = std::fs::read_to_string("/proc/vmstat").ok()?;
    let counter = |name: &str| counters.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok());
    Some(counter("pgscan_anon ")? + counter("pswpout ")?)
}
