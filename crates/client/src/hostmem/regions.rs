//! The table of host memory that CUDA knows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use outboard_abi::cuda::*;
use outboard_pool::trace::MemoryKind;
use outboard_protocol::calls::{CodeId, MemoryRef, Side};

use crate::errors::{Outcome, require};
use crate::hostmem::advice::Advice;
use crate::hostmem::pointer_filter::PointerFilter;
use crate::process::context::Context;
use crate::process::ids;
use crate::sys::pages::HostPages;
use crate::sys::rows::Rows;

/// How a region came to be.
#[derive(Clone, Copy, PartialEq)]
pub enum RegionSource {
    /// By `cuMemHostAlloc`, or from a pool of pinned memory.
    Allocated,
    /// By `cuMemAllocManaged`, or from a pool of managed memory.
    Managed,
    /// By `cuMemHostRegister`.
    Registered,
    /// It holds managed variables of this module or library.
    Variables(CodeId),
    /// It is a mapping of host memory from `cuMemCreate`.
    Mapping,
}

impl RegionSource {
    /// Whether such a region is managed memory.
    pub fn is_managed(self) -> bool {
        matches!(self, RegionSource::Managed | RegionSource::Variables(_))
    }

    /// Whether the worker's driver placed the region, and so takes it for device memory. One such region may continue
    /// another.
    pub fn is_placed_by_driver(self) -> bool {
        matches!(self, RegionSource::Variables(_) | RegionSource::Mapping)
    }
}

/// How the GPU reaches a region.
#[derive(Clone, Copy, PartialEq)]
pub enum GpuAccess {
    /// It does not.
    None,
    /// The worker has the same pages.
    Shared,
    /// The worker has a mirror in its host memory.
    Mirrored,
    /// The worker has a mirror in device memory.
    OnCard,
}

/// One allocation or registration of host memory.
#[derive(Clone)]
pub struct Region {
    /// The first address on the host.
    pub address: u64,
    /// The first address for kernels. It differs from `address` only for registered memory, and is then an *alias*.
    pub device_address: u64,
    /// Whether the worker has been found to have something else at `address`, so that the region must keep its alias.
    pub is_address_taken: bool,
    /// The length that the program asked for.
    pub len_bytes: u64,
    /// The memory itself, which may be longer.
    pub pages: Arc<HostPages>,
    /// The context in which the region was made.
    pub context: &'static Context,
    /// How the region came to be.
    pub source: RegionSource,
    /// How the GPU reaches the region.
    pub access: GpuAccess,
    /// Whether the region's pages are fetched when they are touched.
    pub is_paged: bool,
    /// The flags of the call that made the region.
    pub flags: u32,
    /// The answer to `CU_POINTER_ATTRIBUTE_BUFFER_ID`.
    pub buffer_id: u64,
    /// What the program has advised.
    pub advice: Advice,
}

impl Region {
    /// Makes a region at the start of some pages, which the GPU cannot reach yet.
    pub fn new(context: &'static Context, source: RegionSource, pages: Arc<HostPages>, len_bytes: u64) -> Region {
        let address = pages.range().start;
        Region {
            address,
            device_address: address,
            is_address_taken: false,
            len_bytes,
            pages,
            context,
            source,
            access: GpuAccess::None,
            is_paged: false,
            flags: 0,
            buffer_id: ids::new_number(),
            advice: Advice::default(),
        }
    }

    /// Whether the region is managed memory.
    pub fn is_managed(&self) -> bool {
        self.source.is_managed()
    }

    /// Returns the kind of memory that a trace shows.
    pub fn kind_for_trace(&self) -> MemoryKind {
        if self.is_managed() { MemoryKind::Managed } else { MemoryKind::Pinned }
    }

    /// Whether the region has addresses that only a card mirror can have.
    pub fn belongs_on_card(&self) -> bool {
        self.context.session.addresses.mirrors.contains(&self.address)
    }

    /// Whether the region's device address differs from its host address.
    pub fn has_alias(&self) -> bool {
        self.device_address != self.address
    }

    /// Returns the region's host addresses.
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.len_bytes
    }

    /// Returns the device addresses of the whole words that hold the region. This is what the worker pins.
    pub fn device_words(&self) -> Range<u64> {
        self.device_address & !7..(self.device_address + self.len_bytes).next_multiple_of(8)
    }
}

/// How many regions the GPU cannot reach. The receiver reads this without the client's lock.
static UNEXPOSED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Whether the GPU cannot reach some region.
pub fn any_is_unexposed() -> bool {
    UNEXPOSED_COUNT.load(Relaxed) > 0
}

/// All regions.
#[derive(Default)]
pub struct Regions {
    /// By host address.
    all: BTreeMap<u64, Region>,
    /// The host address of registered memory, by its device address.
    aliases: BTreeMap<u64, u64>,
    /// Passes the addresses of all pinned, registered and shared memory so far.
    filter: PointerFilter,
}

impl Regions {
    /// Adds a region, in place of any at its address.
    pub fn insert(&mut self, region: Region) {
        self.remove(region.address);
        if region.access == GpuAccess::None {
            UNEXPOSED_COUNT.fetch_add(1, Relaxed);
        }
        match region.source {
            RegionSource::Managed if region.access == GpuAccess::Shared => {
                self.filter.add_session_addresses(region.range())
            }
            RegionSource::Allocated => self.filter.add_session_addresses(region.range()),
            RegionSource::Registered => self.filter.add_program_addresses(region.range()),
            _ => {}
        }
        if region.has_alias() {
            self.aliases.insert(region.device_address, region.address);
            self.filter.add_session_addresses(region.device_words());
        }
        self.all.insert(region.address, region);
    }

    /// Returns the filter for kernels' parameters.
    pub fn filter_for_params(&self) -> PointerFilter {
        self.filter
    }

    /// Returns the filter for data, unless the GPU can already reach every region by every address.
    pub fn filter_for_data(&self) -> Option<PointerFilter> {
        (any_is_unexposed() || !self.aliases.is_empty()).then_some(self.filter)
    }

    /// Whether the worker mirrors registered memory without an alias in one of the pages that hold a range.
    pub fn has_unaliased_mirror_near(&self, range: &Range<u64>) -> bool {
        let page_bytes = rustix::param::page_size() as u64;
        let pages = range.start / page_bytes * page_bytes..range.end.next_multiple_of(page_bytes);
        let before_end = self.all.range(..pages.end).rev().map(|(_, region)| region);
        let mut in_pages = before_end.take_while(|region| region.range().end > pages.start);
        in_pages.any(|region| region.source == RegionSource::Registered && !region.has_alias())
    }

    /// Takes out the region that begins at a host address.
    pub fn remove(&mut self, address: u64) -> Option<Region> {
        let region = self.all.remove(&address)?;
        self.aliases.remove(&region.device_address);
        if region.access == GpuAccess::None {
            UNEXPOSED_COUNT.fetch_sub(1, Relaxed);
        }
        Some(region)
    }

    /// Returns the region that begins at a host address.
    pub fn at(&self, address: u64) -> Option<&Region> {
        self.all.get(&address)
    }

    /// Whether a region from this source begins at a host address.
    pub fn has(&self, address: u64, source: RegionSource) -> bool {
        self.at(address).is_some_and(|region| region.source == source)
    }

    /// Returns the region that holds a host or device address, and the address's offset in that region.
    pub fn find(&self, address: u64) -> Option<(&Region, u64)> {
        if let Some((start, region)) = self.all.range(..=address).next_back()
            && address - start < region.len_bytes
        {
            return Some((region, address - start));
        }
        let (start, host_address) = self.aliases.range(..=address).next_back()?;
        let region = self.at(*host_address)?;
        (address - start < region.len_bytes).then_some((region, address - start))
    }

    /// Whether some region holds a host or device address.
    pub fn contains(&self, address: u64) -> bool {
        self.find(address).is_some()
    }

    /// Returns the last region that shares host addresses with a range.
    pub fn find_overlap(&self, range: &Range<u64>) -> Option<&Region> {
        let (_, before) = self.all.range(..range.end).next_back()?;
        (before.range().end > range.start).then_some(before)
    }

    /// Returns all regions.
    pub fn iter(&self) -> impl Iterator<Item = &Region> {
        self.all.values()
    }

    /// Returns the host addresses of the regions that pass a test.
    pub fn select(&self, is_selected: impl Fn(&Region) -> bool) -> Vec<u64> {
        self.all.values().filter(|region| is_selected(region)).map(|region| region.address).collect()
    }

    /// Whether `len_bytes` from an offset lie in a region, or in that region and those that continue it.
    pub fn covers(&self, region: &Region, offset: u64, len_bytes: u64) -> bool {
        let continuation = |last: &&Region| {
            self.at(last.range().end).filter(|next| last.source.is_placed_by_driver() && next.source == last.source)
        };
        let end = (region.address + offset).saturating_add(len_bytes);
        std::iter::successors(Some(region), continuation).any(|region| end <= region.range().end)
    }

    /// Returns the region in which a range starts, which must be managed memory, and the whole pages of that range.
    pub fn managed(&mut self, address: u64, len_bytes: usize) -> Outcome<(&mut Region, Range<u64>)> {
        let (region, offset) = self.find(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        require(region.is_managed() && len_bytes > 0 && self.covers(region, offset, len_bytes as u64))?;
        let page_bytes = rustix::param::page_size() as u64;
        let pages = address / page_bytes * page_bytes..(address + len_bytes as u64).next_multiple_of(page_bytes);
        Ok((self.all.get_mut(&(address - offset)).ok_or(CUDA_ERROR_INVALID_VALUE)?, pages))
    }

    /// Returns rows in host memory by their host addresses, even if the program gave a device address for them.
    pub fn at_host_address(&self, rows: &Rows) -> Outcome<Rows> {
        let side = rows.side();
        let (MemoryRef::Device(address) | MemoryRef::Host(address)) = side.base else { return Ok(rows.clone()) };
        match self.find(address) {
            Some((region, offset)) if region.address + offset != address => {
                let side = Side { base: MemoryRef::Host(region.address + offset), ..side };
                Rows::in_pages(&region.pages, side, rows.extent())
            }
            _ => Ok(rows.clone()),
        }
    }
}
