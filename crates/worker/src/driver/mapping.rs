//! Mappings of host memory that the worker owns and lets the GPU use: blocks for its own copies, and pages of counters.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;

use outboard_abi::cuda::*;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::handle::StreamHandle;
use super::result::{CudaResult, status};
use super::table::Driver;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// The smallest size that a page has on any machine.
const SMALLEST_PAGE_BYTES: usize = 4096;

/// A block of private memory, which is unmapped when it is dropped. Its owner waits for its copies before that.
pub struct HostBlock {
    address: usize,
    len_bytes: usize,
}

impl HostBlock {
    /// Maps a block, and has the kernel supply all its pages now. That is the slow part, and any thread may do it.
    pub fn new(len_bytes: usize) -> Option<HostBlock> {
        // SAFETY: this is a new mapping, at an address of the kernel's choice.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len_bytes, READ_WRITE, MapFlags::PRIVATE) }.ok()?;
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(start, len_bytes, Advice::LinuxHugepage) };
        for offset in (0..len_bytes).step_by(SMALLEST_PAGE_BYTES) {
            // SAFETY: the byte is inside the mapping, which nothing else knows of.
            unsafe { start.cast::<u8>().add(offset).write_volatile(0) };
        }
        Some(HostBlock { address: start as usize, len_bytes })
    }

    /// Returns the block's bytes. No copy may be using those that the caller looks at.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the block owns the mapping, and only the driver's copies reach it otherwise.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len_bytes) }
    }

    /// Returns words of the block that a kernel may be using meanwhile. It is empty if they are not all in the block.
    pub fn words(&self, offset: usize, count: usize) -> &[AtomicU32] {
        // SAFETY: the block owns the mapping, which starts at a page, and atomics allow the GPU to write it meanwhile.
        let all = unsafe { std::slice::from_raw_parts(self.address as *const AtomicU32, self.len_bytes / 4) };
        all.get(offset / 4..offset / 4 + count).unwrap_or_default()
    }

    /// Pins the block for all contexts, until the current one is destroyed.
    pub fn pin(&self, driver: &Driver) -> CudaResult {
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range is the block's own mapping.
        status(unsafe { (driver.cuMemHostRegister_v2)(self.address as _, self.len_bytes, flags) })
    }

    /// Undoes [`HostBlock::pin`].
    pub fn unpin(&self, driver: &Driver) -> CudaResult {
        // SAFETY: the address is that of the block's own mapping.
        status(unsafe { (driver.cuMemHostUnregister)(self.address as _) })
    }

    pub(super) fn start_of(&self, part: &Range<usize>) -> CudaResult<*mut c_void> {
        if part.start > part.end || part.end > self.len_bytes {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        Ok((self.address + part.start) as *mut c_void)
    }

    /// Has a stream fill a part of the block from device memory.
    pub fn copy_from_device(
        &mut self,
        driver: &Driver,
        stream: StreamHandle,
        part: Range<usize>,
        source: CUdeviceptr,
    ) -> CudaResult {
        let target = self.start_of(&part)?;
        // SAFETY: the part lies in the block, and the driver checks the device address itself.
        status(unsafe { (driver.cuMemcpyDtoHAsync_v2)(target, source, part.len(), stream.0) })
    }

    /// Has a stream copy a part of the block to device memory.
    pub fn copy_to_device(
        &self,
        driver: &Driver,
        stream: StreamHandle,
        part: Range<usize>,
        target: CUdeviceptr,
    ) -> CudaResult {
        let source = self.start_of(&part)?;
        // SAFETY: the part lies in the block, and the driver checks the device address itself.
        status(unsafe { (driver.cuMemcpyHtoDAsync_v2)(target, source, part.len(), stream.0) })
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: the block owns the mapping, and no reference to its bytes outlives the block.
        let _ = unsafe { mm::munmap(self.address as _, self.len_bytes) };
    }
}

/// A page of counters that several workers map, and that their streams write and wait for.
pub struct SharedPage {
    start: *mut c_void,
    file: OwnedFd,
}

impl SharedPage {
    /// How many counters the page has.
    pub const WORDS: usize = 1024;
    const BYTES: usize = SharedPage::WORDS * size_of::<u32>();

    /// Makes the file of a new page, whose counters are all zero.
    pub fn new_file() -> rustix::io::Result<OwnedFd> {
        let file = rustix::fs::memfd_create("outboard-event", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, SharedPage::BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok(file)
    }

    /// Maps a file that [`SharedPage::new_file`] made, in this process or in another.
    pub fn map(file: OwnedFd) -> CudaResult<SharedPage> {
        if !rustix::fs::fstat(&file).is_ok_and(|status| status.st_size as usize == SharedPage::BYTES) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        // SAFETY: this is a new mapping, at an address of the kernel's choice, of a file that is long enough.
        let mapped = unsafe { mm::mmap(null_mut(), SharedPage::BYTES, READ_WRITE, MapFlags::SHARED, &file, 0) };
        Ok(SharedPage { start: mapped.map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?, file })
    }

    /// Returns the file behind the page.
    pub fn file(&self) -> &OwnedFd {
        &self.file
    }

    /// Returns the counters.
    pub fn words(&self) -> &[AtomicU32; SharedPage::WORDS] {
        // SAFETY: the page is mapped until `self` is dropped, and atomics allow others to write it meanwhile.
        unsafe { &*self.start.cast() }
    }

    /// Lets the GPU reach the page, at the same address.
    pub fn register(&self, driver: &Driver) -> CudaResult {
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range is the page's own mapping.
        status(unsafe { (driver.cuMemHostRegister_v2)(self.start, SharedPage::BYTES, flags) })
    }

    /// Undoes [`SharedPage::register`]. The driver waits for the GPU to do so.
    pub fn unregister(&self, driver: &Driver) -> CudaResult {
        // SAFETY: the address is that of the page's own mapping.
        status(unsafe { (driver.cuMemHostUnregister)(self.start) })
    }
}

impl Drop for SharedPage {
    fn drop(&mut self) {
        // SAFETY: the page owns the mapping, and no reference to its words outlives the page.
        let _ = unsafe { mm::munmap(self.start, SharedPage::BYTES) };
    }
}
