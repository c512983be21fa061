//! The ranges of addresses that sessions hand out.
//!
//! Such a range is kept inaccessible, so that nothing else is mapped there. Under a limit on address space
//! (`ulimit -v`) that would use the limit up. The range is then only checked, and pages are mapped as they are needed.

use std::io;
use std::ops::Range;
use std::sync::LazyLock;

use parking_lot::Mutex;
use rustix::mm::{self, MapFlags, MsyncFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

static HAS_ADDRESS_LIMIT: LazyLock<bool> = LazyLock::new(|| getrlimit(Resource::As).current.is_some());

/// The ranges of this process's sessions.
static CLAIMED: Mutex<Vec<Range<u64>>> = Mutex::new(Vec::new());

/// A range that has been taken for a session. Dropping it gives the range up.
pub struct Claim(Range<u64>);

impl Claim {
    /// Takes a range, if nothing is there.
    pub fn new(range: Range<u64>) -> Option<Claim> {
        let mut claimed = CLAIMED.lock();
        if claimed.iter().any(|other| overlap(other, &range)) {
            return None;
        }
        let is_free = match *HAS_ADDRESS_LIMIT {
            true => !mappings().iter().any(|(mapping, _)| overlap(mapping, &range)),
            false => reserve(&range),
        };
        if !is_free {
            return None;
        }
        claimed.push(range.clone());
        Some(Claim(range))
    }

    /// Whether all of `range` lies in the claim.
    pub fn contains(&self, range: &Range<u64>) -> bool {
        self.0.start <= range.start && range.end <= self.0.end
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.lock().retain(|other| *other != self.0);
        if !*HAS_ADDRESS_LIMIT {
            // SAFETY: pages are mapped only in a claim that lives for ever, so this one holds only its reservation.
            let _ = unsafe { mm::munmap(self.0.start as _, (self.0.end - self.0.start) as usize) };
        }
    }
}

/// Whether claimed ranges are mapped as inaccessible. If not, they are not mapped at all.
pub fn are_claims_reserved() -> bool {
    !*HAS_ADDRESS_LIMIT
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

fn reserve(range: &Range<u64>) -> bool {
    let len = (range.end - range.start) as usize;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: without `FIXED`, nothing is replaced.
    let Ok(address) = (unsafe { mm::mmap_anonymous(range.start as _, len, ProtFlags::empty(), flags) }) else {
        return false;
    };
    if address as u64 == range.start {
        return true;
    }
    // SAFETY: the mapping was made a moment ago, and nothing is in it.
    let _ = unsafe { mm::munmap(address, len) };
    false
}

/// Returns this process's mappings, each with its line of `/proc/self/maps`.
pub fn mappings() -> Vec<(Range<u64>, String)> {
    let parse = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let start = u64::from_str_radix(start, 16).ok()?;
        let end = u64::from_str_radix(end, 16).ok()?;
        Some((start..end, line.into()))
    };
    std::fs::read_to_string("/proc/self/maps").unwrap_or_default().lines().filter_map(parse).collect()
}

/// Whether the program could read the byte at an address. The kernel tries, so a bad address causes no crash.
pub fn is_readable(address: u64) -> bool {
    // SAFETY: the kernel copies in a signal set, then refuses the invalid operation and changes nothing.
    let result = unsafe { libc::syscall(libc::SYS_rt_sigprocmask, -1, address & !7, 0, 8) };
    address >= 8 && (result == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT))
}

/// Whether some bytes are all mapped, and readable at both ends.
pub fn are_readable(address: u64, len_bytes: usize) -> bool {
    let page_of = |address: u64| address & !(rustix::param::page_size() as u64 - 1);
    let Some(last) = address.checked_add(len_bytes.max(1) as u64 - 1) else { return false };
    let first_page = page_of(address);
    let last_page = page_of(last);
    if !is_readable(first_page) {
        return false;
    }
    if first_page == last_page {
        return true;
    }
    // SAFETY: an asynchronous `msync` only checks that the range is mapped.
    let mapped = unsafe { mm::msync(first_page as _, (last - first_page + 1) as usize, MsyncFlags::ASYNC) };
    mapped.is_ok() && is_readable(last_page)
}
