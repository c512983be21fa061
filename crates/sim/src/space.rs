//! The addresses that devices can reach, and the host memory behind them.
//!
//! The engine holds the table for reading while it touches memory. So once a range has been taken out, nothing
//! touches it again, and later work that tries gets a fault.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use outboard_abi::cuda::*;

use crate::Result;
use crate::run::Texture;

/// Every device, as a set of bits.
pub const ALL_DEVICES: u64 = u64::MAX;
/// The largest page size of any supported machine.
pub const PAGE_BYTES: u64 = 64 << 10;

/// Pages of this process, unmapped when dropped.
pub struct Pages {
    pub address: u64,
    pub len_bytes: u64,
}

impl Pages {
    fn map(hint: u64, len_bytes: u64, protection: i32, flags: i32, fd: i32, offset: u64) -> Result<Pages> {
        let (hint, flags) = (hint as *mut libc::c_void, flags | libc::MAP_NORESERVE);
        // SAFETY: without MAP_FIXED, the kernel replaces nothing.
        let address = unsafe { libc::mmap(hint, len_bytes as usize, protection, flags, fd, offset as libc::off_t) };
        if address == libc::MAP_FAILED {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        Ok(Pages { address: address as u64, len_bytes })
    }

    pub fn zeroed(len_bytes: u64) -> Result<Pages> {
        Pages::map(0, len_bytes, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    }

    pub fn of_file(file: BorrowedFd, offset: u64, len_bytes: u64) -> Result<Pages> {
        Pages::map(0, len_bytes, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd(), offset)
    }

    /// Addresses that the host cannot touch, at `hint` if that is free.
    pub fn inaccessible(hint: u64, len_bytes: u64) -> Result<Pages> {
        Pages::map(hint, len_bytes, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every region that lies in it keeps it alive.
        unsafe { libc::munmap(self.address as *mut libc::c_void, self.len_bytes as usize) };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A handle of the virtual memory calls.
    Mapped,
    /// Host memory of the caller's, registered in a context.
    Registered(usize),
    HostAllocated(usize),
    /// Managed variables.
    Managed,
    /// Other variables, arrays and the like.
    Internal,
}

pub struct Region {
    pub len_bytes: u64,
    /// Where the bytes are in this process.
    pub host: u64,
    /// The devices that may read it and write it, a bit each.
    pub readers: u64,
    pub writers: u64,
    pub origin: Origin,
    /// What keeps the bytes there.
    pub owner: Option<Arc<dyn std::any::Any + Send + Sync>>,
}

impl Region {
    /// A region with the same address on the host and on every device.
    pub fn identity(address: u64, len_bytes: u64, origin: Origin) -> Region {
        Region { len_bytes, host: address, readers: ALL_DEVICES, writers: ALL_DEVICES, origin, owner: None }
    }
}

#[derive(Default)]
pub struct Space {
    pub regions: BTreeMap<u64, Region>,
    /// Texture and surface objects.
    pub textures: HashMap<u64, Texture>,
}

static SPACE: LazyLock<RwLock<Space>> = LazyLock::new(RwLock::default);

pub fn read() -> RwLockReadGuard<'static, Space> {
    SPACE.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn write() -> RwLockWriteGuard<'static, Space> {
    SPACE.write().unwrap_or_else(PoisonError::into_inner)
}

impl Space {
    pub fn find(&self, address: u64) -> Option<(u64, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.len_bytes).then_some((start, region))
    }

    pub fn overlaps(&self, address: u64, len_bytes: u64) -> bool {
        let last = self.regions.range(..address.saturating_add(len_bytes)).next_back();
        last.is_some_and(|(start, region)| start + region.len_bytes > address)
    }

    /// Where an address is on the host, and how many bytes follow it there, if one of `devices` has access.
    pub fn translate(&self, address: u64, devices: u64, writing: bool) -> Option<(*mut u8, u64)> {
        let (start, region) = self.find(address)?;
        let allowed = if writing { region.writers } else { region.readers } & devices != 0;
        allowed.then(|| ((region.host + (address - start)) as *mut u8, region.len_bytes - (address - start)))
    }

    /// Whether some device has access to each byte of a range, which may cross regions.
    pub fn covers(&self, mut address: u64, mut len_bytes: u64, writing: bool) -> bool {
        while len_bytes > 0 {
            let Some((_, run)) = self.translate(address, ALL_DEVICES, writing) else { return false };
            (address, len_bytes) = (address + run, len_bytes.saturating_sub(run));
        }
        true
    }
}

/// Device memory for the driver's own use. It must not be made or dropped while the table is held.
pub struct Allocation(Pages);

impl Allocation {
    pub fn new(len_bytes: u64) -> Result<Allocation> {
        Allocation::of(Origin::Internal, len_bytes)
    }

    pub fn of(origin: Origin, len_bytes: u64) -> Result<Allocation> {
        let pages = Pages::zeroed(len_bytes.max(1))?;
        write().regions.insert(pages.address, Region::identity(pages.address, pages.len_bytes, origin));
        Ok(Allocation(pages))
    }

    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// Sets bytes that no kernel is using.
    pub fn fill(&self, offset: usize, bytes: &[u8]) {
        assert!((offset + bytes.len()) as u64 <= self.0.len_bytes);
        // SAFETY: the range lies in our pages, to which there is no reference.
        unsafe { (self.0.address as *mut u8).add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub fn first_word(&self) -> u32 {
        // SAFETY: our pages are aligned, and are at least one.
        unsafe { (self.0.address as *const u32).read_volatile() }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        write().regions.remove(&self.0.address);
    }
}
