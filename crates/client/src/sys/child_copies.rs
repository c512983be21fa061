//! Gives a forked child memory of its own in place of pages of the page file, which it would share with its parent.

use std::ffi::c_void;
use std::ops::Range;

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use crate::sys::page_file::PAGE_FILE;
use crate::sys::pages::HostPages;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// What a child is to have in place of some pages.
pub struct ChildCopy {
    range: Range<u64>,
    /// The address of a copy of the pages. Without one, the child sees its parent's later stores until it writes a page.
    copy: Option<*mut c_void>,
}

impl ChildCopy {
    /// Plans to keep a child's stores to some pages to itself. That costs the parent nothing.
    pub fn on_write(pages: &HostPages) -> ChildCopy {
        ChildCopy { range: pages.range(), copy: None }
    }

    /// Copies some pages as they are now, if there is memory for that.
    pub fn now(pages: &HostPages) -> ChildCopy {
        let range = pages.range();
        // SAFETY: this is a new mapping, at an address of the kernel's choice.
        let copy =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len_of(&range), READ_WRITE, MapFlags::PRIVATE) }.ok();
        if let (Some(copy), Some(file)) = (copy, PAGE_FILE.as_ref()) {
            // SAFETY: nothing else knows of the mapping yet.
            let bytes = unsafe { std::slice::from_raw_parts_mut(copy.cast::<u8>(), len_of(&range)) };
            for run in pages.populated() {
                let mut next = run.start;
                while next < run.end {
                    let rest = &mut bytes[(next - range.start) as usize..(run.end - range.start) as usize];
                    match rustix::io::pread(file, rest, next) {
                        Ok(count) if count > 0 => next += count as u64,
                        _ => break,
                    }
                }
            }
        }
        ChildCopy { range, copy }
    }

    /// Puts the copy in place of the pages. This is for the child, and takes no lock.
    pub fn take_over(self) {
        let start = self.range.start as *mut c_void;
        let len = len_of(&self.range);
        // SAFETY: the child has one thread, and the pages are replaced by others with the same contents.
        unsafe {
            match (self.copy, PAGE_FILE.as_ref()) {
                (Some(copy), _) => _ = mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, start),
                (None, Some(file)) => {
                    _ = mm::mmap(start, len, READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED, file, self.range.start)
                }
                (None, None) => {}
            }
        }
        std::mem::forget(self);
    }
}

impl Drop for ChildCopy {
    fn drop(&mut self) {
        if let Some(copy) = self.copy {
            // SAFETY: only this value knows of the mapping.
            let _ = unsafe { mm::munmap(copy, len_of(&self.range)) };
        }
    }
}

fn len_of(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}
