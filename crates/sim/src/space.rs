//! The address space of the devices: which addresses they can reach, and the host memory behind each.
//!
//! The engine holds the address space's read lock while it touches memory. So once a region has been removed, nothing
//! touches it again, and later work that tries gets a fault.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::sync::{Arc, LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use outboard_abi::cuda::CUmemAllocationHandleType;

use crate::Result;
use crate::handle::{ContextId, TextureId};
use crate::ledger::Charge;
use crate::raw::{Access, Bytes, CallerMemory, Pages, ReservedPages};
use crate::run::Texture;

/// The largest page size of any supported machine.
pub const PAGE_BYTES: u64 = 64 << 10;

/// A set of devices, with one bit for each.
#[derive(Clone, Copy)]
pub struct DeviceSet(u64);

impl DeviceSet {
    /// The set of no devices.
    pub const NONE: DeviceSet = DeviceSet(0);
    /// The set of all devices.
    pub const ALL: DeviceSet = DeviceSet(u64::MAX);

    /// Returns the set of one device.
    pub fn only(device: usize) -> DeviceSet {
        DeviceSet(1 << device)
    }

    fn set(&mut self, device: usize, is_member: bool) {
        self.0 = self.0 & !(1 << device) | u64::from(is_member) << device;
    }
}

/// Physical memory, as `cuMemCreate` makes it.
pub struct Physical {
    /// The memory, at a host address that has nothing to do with its device addresses.
    pub pages: Pages,
    /// The file behind the pages, if they can be exported or mapped for the host.
    pub file: Option<File>,
    /// Whether the memory was asked for on the host, and not on a device.
    pub is_on_host: bool,
    /// The kinds of handle as which the memory can be exported.
    pub handle_types: CUmemAllocationHandleType,
    /// What the memory takes of its device. Host memory and imported memory take nothing.
    pub _charge: Option<Charge>,
}

/// What a region is, with the memory behind it.
pub enum Backing {
    /// Physical memory that `cuMemMap` mapped into a reservation.
    Mapped(Arc<Physical>, Arc<ReservedPages>),
    /// Host memory that the caller registered in a context.
    Registered(CallerMemory, ContextId),
    /// Host memory that `cuMemHostAlloc` allocated in a context.
    HostAllocated(Pages, ContextId),
    /// The managed variables of a module.
    Managed(Arc<Pages>),
    /// Any other [`Allocation`].
    Device(Arc<Pages>),
}

/// A range of device addresses with memory behind it.
pub struct Region {
    /// The memory, whose length is the region's.
    pub backing: Backing,
    readers: DeviceSet,
    writers: DeviceSet,
}

impl Region {
    /// Makes a region that some devices may read, and some may write.
    pub fn new(backing: Backing, readers: DeviceSet, writers: DeviceSet) -> Region {
        Region { backing, readers, writers }
    }

    fn bytes(&self) -> Bytes<'_> {
        match &self.backing {
            Backing::Mapped(physical, _) => physical.pages.bytes(),
            Backing::Registered(memory, _) => memory.bytes(),
            Backing::HostAllocated(pages, _) => pages.bytes(),
            Backing::Managed(pages) | Backing::Device(pages) => pages.bytes(),
        }
    }

    /// Returns the region's length.
    pub fn len_bytes(&self) -> u64 {
        self.bytes().len() as u64
    }

    /// Returns the region's memory, if any of `devices` has the right to `access` it.
    pub fn bytes_for(&self, devices: DeviceSet, access: Access) -> Option<Bytes<'_>> {
        let allowed = match access {
            Access::Read => self.readers,
            Access::Write => self.writers,
        };
        (allowed.0 & devices.0 != 0).then(|| self.bytes())
    }

    /// Sets what one device may do with the region.
    pub fn set_access(&mut self, device: usize, access: Option<Access>) {
        self.readers.set(device, access.is_some());
        self.writers.set(device, access == Some(Access::Write));
    }

    /// Returns the context whose destruction removes the region, if the region is pinned host memory.
    pub fn pinned_in(&self) -> Option<ContextId> {
        match self.backing {
            Backing::Registered(_, context) | Backing::HostAllocated(_, context) => Some(context),
            _ => None,
        }
    }
}

/// All that kernels and copies can reach. The devices of a process share one address space.
#[derive(Default)]
pub struct AddressSpace {
    /// The regions, by their first address. They never overlap.
    pub regions: BTreeMap<u64, Region>,
    /// The textures and surfaces that kernels can use.
    pub textures: HashMap<TextureId, Texture>,
}

static SPACE: LazyLock<RwLock<AddressSpace>> = LazyLock::new(RwLock::default);

/// Locks the address space for reading.
pub fn read() -> RwLockReadGuard<'static, AddressSpace> {
    SPACE.read().unwrap_or_else(PoisonError::into_inner)
}

/// Locks the address space for writing, which waits for the end of the engine's time slice.
pub fn write() -> RwLockWriteGuard<'static, AddressSpace> {
    SPACE.write().unwrap_or_else(PoisonError::into_inner)
}

impl AddressSpace {
    /// Returns the region that holds an address, after the region's first address.
    pub fn find(&self, address: u64) -> Option<(u64, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.len_bytes()).then_some((start, region))
    }

    /// Returns whether any region holds a byte of a range.
    pub fn overlaps(&self, address: u64, len_bytes: u64) -> bool {
        let last = self.regions.range(..address.saturating_add(len_bytes)).next_back();
        last.is_some_and(|(start, region)| start + region.len_bytes() > address)
    }

    /// Returns the memory from an address to the end of its region, if any device has the right to `access` it.
    pub fn bytes_from(&self, address: u64, access: Access) -> Option<Bytes<'_>> {
        let (start, region) = self.find(address)?;
        region.bytes_for(DeviceSet::ALL, access)?.skip((address - start) as usize)
    }

    /// Returns whether some device may `access` each byte of a range, which may cross regions.
    pub fn covers(&self, address: u64, len_bytes: u64, access: Access) -> bool {
        let mut covered_bytes = 0;
        while covered_bytes < len_bytes {
            let Some(bytes) = self.bytes_from(address + covered_bytes, access) else { return false };
            covered_bytes += bytes.len() as u64;
        }
        true
    }
}

/// Zeroed memory that every device can use, at the same address as the host.
///
/// Making or dropping one locks the address space, so the caller must not hold that lock.
pub struct Allocation(Arc<Pages>);

impl Allocation {
    /// Allocates device memory.
    pub fn new(len_bytes: u64) -> Result<Allocation> {
        Ok(Allocation::of(Backing::Device, Pages::zeroed(len_bytes.max(1))?))
    }

    /// Allocates device memory whose address the program learns, and may count on after a move.
    pub fn for_variables(len_bytes: u64) -> Result<Allocation> {
        Allocation::reserved(Backing::Device, len_bytes)
    }

    /// Allocates memory that `cuPointerGetAttribute` reports as managed.
    pub fn managed(len_bytes: u64) -> Result<Allocation> {
        Allocation::reserved(Backing::Managed, len_bytes)
    }

    fn reserved(backing: fn(Arc<Pages>) -> Backing, len_bytes: u64) -> Result<Allocation> {
        let pages = if len_bytes == 0 { Pages::zeroed(1) } else { Pages::reserved_and_zeroed(len_bytes) };
        Ok(Allocation::of(backing, pages?))
    }

    fn of(backing: fn(Arc<Pages>) -> Backing, pages: Pages) -> Allocation {
        let pages = Arc::new(pages);
        let region = Region::new(backing(pages.clone()), DeviceSet::ALL, DeviceSet::ALL);
        write().regions.insert(pages.address(), region);
        Allocation(pages)
    }

    /// Returns the address of the first byte.
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// Returns a view of the memory.
    pub fn bytes(&self) -> Bytes<'_> {
        self.0.bytes()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        write().regions.remove(&self.address());
    }
}
