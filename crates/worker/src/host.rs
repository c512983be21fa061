//! Host memory that the GPU can reach: the client's own pages on one host, or else mirrors that are kept in step.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_protocol::calls::shadow::{POLLED_BYTES, ShadowCopy};
use outboard_protocol::calls::{Malformed, MemoryRef, Notice, PatchRound, Side};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::outbox::Outbox;
use crate::worker::{Outcome, Worker};

const REFRESH_EVERY: Duration = Duration::from_millis(1);

pub struct Host {
    shared_file: Option<OwnedFd>,
    range: Range<u64>,
    /// Lengths, by address.
    pinned: BTreeMap<u64, u64>,
    mirrors: BTreeMap<u64, ShadowCopy>,
    /// The last round of the client's patches that has arrived whole.
    pub step: PatchRound,
    /// Whether work has finished that may have written a mirror.
    pub touched: bool,
    /// While the GPU is busy: when small mirrors are next sent, and whether the client has been told.
    refresh: Option<(Instant, bool)>,
}

/// Covers a range with inaccessible pages. With `replace`, the range is the session's own.
fn fence_off(range: Range<u64>, replace: bool) -> Outcome {
    let place = if replace { MapFlags::FIXED } else { MapFlags::FIXED_NOREPLACE };
    let (len, flags) = ((range.end - range.start) as usize, MapFlags::PRIVATE | MapFlags::NORESERVE | place);
    // SAFETY: either nothing is replaced, or only pages to which nothing refers any more.
    let address = unsafe { mm::mmap_anonymous(range.start as _, len, ProtFlags::empty(), flags) };
    if address == Ok(range.start as _) { Ok(()) } else { Err(CUDA_ERROR_OUT_OF_MEMORY) }
}

/// The whole pages that hold a range.
pub fn pages(address: u64, len_bytes: u64) -> Range<u64> {
    let page_bytes = rustix::param::page_size() as u64;
    address / page_bytes * page_bytes..(address + len_bytes).next_multiple_of(page_bytes)
}

impl Host {
    pub fn new(shared_file: Option<OwnedFd>) -> Host {
        let (pinned, mirrors) = Default::default();
        Host { shared_file, range: 0..0, pinned, mirrors, step: PatchRound(0), touched: false, refresh: None }
    }

    pub fn reserve(&mut self, base: u64, len_bytes: u64) -> Outcome {
        let end = base.checked_add(len_bytes).filter(|_| self.range.is_empty()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        fence_off(base..end, false)?;
        self.range = base..end;
        Ok(())
    }

    pub fn unreserve(&mut self) {
        let range = std::mem::take(&mut self.range);
        // SAFETY: the range was reserved a moment ago, and nothing is in it.
        let _ = unsafe { mm::munmap(range.start as _, (range.end - range.start) as usize) };
    }

    /// Refuses a host side of a copy that is not wholly inside pinned memory of the session.
    pub fn check(&self, side: &Side, extent: [u64; 3]) -> Outcome {
        let MemoryRef::Host(_) = side.base else { return Ok(()) };
        let span = side.span(extent).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let inside = self.pinned.range(..=span.start).next_back().is_some_and(|(start, len)| span.end <= start + len);
        if inside { Ok(()) } else { Err(CUDA_ERROR_INVALID_VALUE) }
    }

    pub fn is_pinned(&self, address: u64) -> bool {
        self.check(&Side::linear(MemoryRef::Host(address)), [1, 1, 1]).is_ok()
    }

    /// Keeps memory in step with the client from now on.
    ///
    /// # Safety
    /// The range must be aligned to 8, and readable and writable until it is forgotten.
    pub unsafe fn mirror(&mut self, address: u64, len_bytes: u64) {
        // SAFETY: the caller vouches for the range, and atomics allow the GPU to write it meanwhile.
        let words = unsafe { std::slice::from_raw_parts(address as *const AtomicU64, len_bytes as usize / 8) };
        self.mirrors.entry(address).or_insert_with(|| ShadowCopy::new(words));
    }

    pub fn forget_mirror(&mut self, address: u64) {
        self.mirrors.remove(&address);
    }

    /// A patch for a mirror that has gone, with its module for instance, is dropped.
    pub fn apply(&mut self, address: u64, patch: &[u8]) -> Result<(), Malformed> {
        self.mirrors.get_mut(&address).map_or(Ok(()), |twin| twin.apply(patch))
    }

    /// Sends what the GPU has changed in mirrors of up to `max_bytes`.
    pub fn send_changes(&mut self, max_bytes: usize, outbox: &mut Outbox) {
        for (&address, twin) in self.mirrors.iter_mut().filter(|(_, twin)| twin.len_bytes() <= max_bytes) {
            send_patches(address, twin, outbox);
        }
    }

    /// Sends what the GPU has changed in one mirror.
    pub fn send_changes_of(&mut self, address: u64, outbox: &mut Outbox) {
        if let Some(twin) = self.mirrors.get_mut(&address) {
            send_patches(address, twin, outbox);
        }
    }
}

fn send_patches(address: u64, twin: &mut ShadowCopy, outbox: &mut Outbox) {
    let mut patch = Vec::new();
    for words in twin.pieces() {
        twin.diff(words, &mut patch);
        if !patch.is_empty() {
            outbox.send(&Notice::PatchMirror { address }, &patch);
            patch.clear();
        }
    }
}

/// What pinned memory costs the host. A mirror has a twin.
fn price(len_bytes: u64, mirror: bool) -> u64 {
    len_bytes.saturating_mul(1 + u64::from(mirror))
}

impl Worker {
    pub fn pin(&mut self, address: u64, len_bytes: u64, mirror: bool) -> Outcome {
        self.with_host_memory(price(len_bytes, mirror), |worker| worker.map_and_register(address, len_bytes, mirror))
    }

    fn map_and_register(&mut self, address: u64, len_bytes: u64, mirror: bool) -> Outcome {
        let host = &mut self.host;
        let end = address.saturating_add(len_bytes);
        if address < host.range.start || end > host.range.end || !(address | len_bytes).is_multiple_of(8) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let pages = pages(address, len_bytes);
        if host.pinned.range(..pages.end).next_back().is_some_and(|(start, len)| start + len > pages.start) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let (start, len, access) =
            (pages.start as _, (pages.end - pages.start) as usize, ProtFlags::READ | ProtFlags::WRITE);
        let mapped = match &host.shared_file {
            // SAFETY: this replaces part of our own reservation, in which nothing else is mapped.
            _ if mirror => unsafe { mm::mmap_anonymous(start, len, access, MapFlags::PRIVATE | MapFlags::FIXED) },
            // SAFETY: as above.
            Some(file) => unsafe {
                mm::mmap(start, len, access, MapFlags::SHARED | MapFlags::FIXED, file, pages.start - host.range.start)
            },
            None => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        mapped.map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?;
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        cu!(self.driver, cuMemHostRegister_v2(start, len, flags)).inspect_err(|_| _ = fence_off(pages, true))?;
        host.pinned.insert(address, len_bytes);
        if mirror {
            // SAFETY: the pages were mapped above, and `unpin` forgets the mirror before it unmaps them.
            unsafe { host.mirror(address, len_bytes) };
        }
        Ok(())
    }

    pub fn unpin(&mut self, address: u64) -> Outcome {
        let len_bytes = self.host.pinned.remove(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let pages = pages(address, len_bytes);
        self.free_host_memory(price(len_bytes, self.host.mirrors.contains_key(&address)));
        self.host.forget_mirror(address);
        let unregistered = cu!(self.driver, cuMemHostUnregister(pages.start as _));
        fence_off(pages, true).and(unregistered)
    }

    /// While kernels run for long, keeps small mirrors moving in both directions: either side may be polling one.
    pub fn refresh_polled_mirrors(&mut self) {
        let host = &mut self.host;
        match (host.refresh, self.progress.is_busy() && !host.mirrors.is_empty()) {
            (None, false) => {}
            (None, true) => host.refresh = Some((Instant::now() + REFRESH_EVERY, false)),
            (Some((due, _)), true) if Instant::now() < due => {}
            (Some((_, told)), busy) => {
                host.send_changes(POLLED_BYTES, &mut self.outbox);
                if busy != told {
                    self.outbox.send(&Notice::GpuActivity { is_busy: busy }, &[]);
                }
                host.refresh = busy.then(|| (Instant::now() + REFRESH_EVERY, true));
            }
        }
    }
}
