//! Asks the kernel about this process's page tables.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use linux_raw_sys::general as kernel;
use outboard_userfault::Ioctl;
use zerocopy::IntoBytes;

const PAGEMAP_SCAN: Ioctl = Ioctl(b'f', 16);
/// The bits of an entry of the file that say that a page is present, or swapped.
const ENTRY_IS_MAPPED: u64 = 3 << 62;

static PAGEMAP: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/pagemap").ok());

/// Whether the page tables can be read at all.
pub fn is_available() -> bool {
    PAGEMAP.is_some()
}

/// Returns the pages of a range that have an entry in the page tables, as ascending ranges.
pub fn mapped(range: &Range<u64>) -> Option<Vec<Range<u64>>> {
    let wanted = kernel::PAGE_IS_PRESENT | kernel::PAGE_IS_SWAPPED;
    scan(range, 0, 0, wanted).or_else(|| read_entries(range))
}

/// Returns the pages of a range that have been written since they were last protected, and protects them again.
///
/// This fails unless the whole range is registered for asynchronous write protection.
pub fn take_written(range: &Range<u64>) -> Option<Vec<Range<u64>>> {
    scan(range, kernel::PM_SCAN_WP_MATCHING | kernel::PM_SCAN_CHECK_WPASYNC, kernel::PAGE_IS_WRITTEN, 0)
}

/// Lists the pages that are in all categories of `all_of`, and in one of `any_of`. This takes Linux 6.7.
fn scan(range: &Range<u64>, flags: u32, all_of: u32, any_of: u32) -> Option<Vec<Range<u64>>> {
    let pagemap = PAGEMAP.as_ref()?;
    let mut runs = [kernel::page_region { start: 0, end: 0, categories: 0 }; 512];
    let mut found = Vec::new();
    let mut next = range.start;
    while next < range.end {
        let mut request = kernel::pm_scan_arg {
            size: size_of::<kernel::pm_scan_arg>() as u64,
            flags: flags.into(),
            start: next,
            end: range.end,
            walk_end: 0,
            vec: runs.as_mut_ptr() as u64,
            vec_len: runs.len() as u64,
            max_pages: 0,
            category_inverted: 0,
            category_mask: all_of.into(),
            category_anyof_mask: any_of.into(),
            return_mask: all_of.into(),
        };
        // SAFETY: this is the call's structure, and its list has the room that it says.
        let count = unsafe { PAGEMAP_SCAN.call(pagemap, &mut request) }.ok()?;
        found.extend(runs[..count].iter().map(|run| run.start..run.end));
        next = request.walk_end;
    }
    Some(found)
}

/// As [`mapped`], for an older kernel, which gives an entry for every page.
fn read_entries(range: &Range<u64>) -> Option<Vec<Range<u64>>> {
    const ENTRIES_PER_READ: u64 = 16 << 10;
    let pagemap = PAGEMAP.as_ref()?;
    let page_bytes = rustix::param::page_size() as u64;
    let pages = range.start / page_bytes..range.end.div_ceil(page_bytes);
    let mut found = Vec::<Range<u64>>::new();
    let mut entries = Vec::new();
    for first in pages.clone().step_by(ENTRIES_PER_READ as usize) {
        entries.resize(ENTRIES_PER_READ.min(pages.end - first) as usize, 0_u64);
        pagemap.read_exact_at(entries.as_mut_bytes(), first * size_of::<u64>() as u64).ok()?;
        for (page, _) in (first..).zip(&entries).filter(|(_, entry)| **entry & ENTRY_IS_MAPPED != 0) {
            let address = page * page_bytes;
            match found.last_mut().filter(|run| run.end == address) {
                Some(run) => run.end += page_bytes,
                None => found.push(address..address + page_bytes),
            }
        }
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use rustix::mm::{self, Advice, MapFlags, ProtFlags};

    use super::*;

    #[test]
    fn both_ways_find_the_pages_that_have_been_touched() {
        let page = rustix::param::page_size();
        let len = 40_000 * page;
        // SAFETY: a new mapping, which is never unmapped.
        let memory = unsafe {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let start = mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE).unwrap();
            let _ = mm::madvise(start, len, Advice::LinuxNoHugepage);
            std::slice::from_raw_parts_mut(start.cast::<u8>(), len)
        };
        let address_of = |memory: &[u8], index: usize| memory.as_ptr() as u64 + (index * page) as u64;
        for index in [0, 16_383, 16_384, 39_999] {
            memory[index * page] = 1;
        }
        let expected = [0..1, 16_383..16_385, 39_999..40_000];
        let expected = Vec::from_iter(expected.map(|run| address_of(memory, run.start)..address_of(memory, run.end)));
        let all = address_of(memory, 0)..address_of(memory, 40_000);
        assert_eq!(mapped(&all), Some(expected.clone()));
        assert_eq!(read_entries(&all), Some(expected));
    }
}
