//! The session's range of device addresses, its physical allocations, and where each allocation is mapped.
//!
//! This records enough to take any allocation off the card and put it back as it was.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_base::Map;
use outboard_protocol::calls::{IpcKey, MemoryId, MemoryProperties, Raw};
use serde::{Deserialize, Serialize};

use crate::driver::{CudaResult, Driver, HostVisible, MemoryHandle};
use crate::hostmem::Mirrors;
use crate::objects::Devices;

/// The page of NVIDIA's GPUs.
pub const GRANULE_BYTES: u64 = 2 << 20;

/// The name of a physical allocation.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum AllocationId {
    /// A chunk of the client's heap, by its address.
    Chunk(u64),
    /// What the program made with `cuMemCreate`.
    Created(MemoryId),
}

/// Where an allocation of another process comes from.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// The export.
    pub key: IpcKey,
    /// The allocation's position among the export's descriptors.
    pub index: usize,
}

/// A physical allocation.
#[derive(Clone, Copy)]
pub struct Allocation {
    /// The driver's handle, or `None` while the allocation is swapped out.
    pub handle: Option<MemoryHandle>,
    /// The allocation's size.
    pub len_bytes: u64,
    /// What the allocation was made with, or `None` if another process made it.
    pub properties: Option<MemoryProperties>,
    /// Whether the allocation stays on the card, because another process or a sparse array maps it.
    pub is_fixed: bool,
    /// Where the allocation comes from, if another process made it.
    pub provenance: Option<Provenance>,
}

impl Allocation {
    /// Describes an allocation of another process.
    pub fn imported(handle: MemoryHandle, len_bytes: u64, provenance: Provenance) -> Allocation {
        Allocation { handle: Some(handle), len_bytes, properties: None, is_fixed: false, provenance: Some(provenance) }
    }

    /// Returns the device whose credit pays for the allocation, unless it is the host's or another process's.
    pub fn paying_device(&self) -> Option<u32> {
        self.properties?.device()
    }

    /// Returns the handle of an allocation that is not swapped out.
    pub fn resident_handle(&self) -> CudaResult<MemoryHandle> {
        self.handle.ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Whether the allocation could be swapped out of a device now.
    pub fn is_evictable_from(&self, device: u32) -> bool {
        self.paying_device() == Some(device) && self.is_evictable()
    }

    /// Whether the allocation could be swapped out of its device now.
    pub fn is_evictable(&self) -> bool {
        self.paying_device().is_some() && self.handle.is_some() && !self.is_fixed
    }
}

/// A mapping, as another worker can make it again.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct MappingLayout {
    /// The mapping's address.
    pub address: u64,
    /// The mapping's size.
    pub len_bytes: u64,
    /// The devices that have access, by their numbers in the session, with the kind of their access.
    pub access: Vec<(u32, CUmemAccess_flags)>,
}

struct Mapping {
    allocation: AllocationId,
    len_bytes: u64,
    /// The devices that have access, by the driver's numbers.
    access: Vec<CUmemAccessDesc>,
}

/// The table of allocations and mappings. It makes the driver's calls, and leaves paying to its owner.
pub struct Allocations {
    driver: &'static Driver,
    devices: Devices,
    /// The addresses that the client has reserved too. It is empty until the session's first call.
    range: Range<u64>,
    allocations: Map<AllocationId, Allocation>,
    /// The mappings, by address.
    mappings: BTreeMap<u64, Mapping>,
    /// The addresses at which each allocation is mapped.
    addresses: Map<AllocationId, Vec<u64>>,
}

impl Allocations {
    /// Makes a table with no addresses yet.
    pub fn new(driver: &'static Driver, devices: Devices) -> Allocations {
        Allocations {
            driver,
            devices,
            range: 0..0,
            allocations: Map::default(),
            mappings: BTreeMap::new(),
            addresses: Map::default(),
        }
    }

    /// Reserves exactly these addresses for the session.
    pub fn reserve(&mut self, base: u64, len_bytes: u64) -> CudaResult {
        let address = self.driver.reserve_addresses(base, len_bytes)?;
        if address != base {
            self.driver.free_addresses(address, len_bytes)?;
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        self.range = base..base + len_bytes;
        Ok(())
    }

    /// Refuses a range that is not wholly inside the session's addresses.
    pub fn check_range(&self, address: u64, len_bytes: u64) -> CudaResult {
        let is_inside = address >= self.range.start && len_bytes <= self.range.end.saturating_sub(address);
        if is_inside { Ok(()) } else { Err(CUDA_ERROR_INVALID_VALUE) }
    }

    /// Returns an allocation.
    pub fn get(&self, id: AllocationId) -> CudaResult<Allocation> {
        self.allocations.get(&id).copied().ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Returns all allocations.
    pub fn all(&self) -> impl Iterator<Item = (AllocationId, Allocation)> {
        self.allocations.iter().map(|(id, allocation)| (*id, *allocation))
    }

    /// Whether `holds` holds for any allocation.
    pub fn any(&self, holds: impl Fn(&Allocation) -> bool) -> bool {
        self.allocations.values().any(holds)
    }

    /// Describes the mappings of an allocation.
    pub fn layout_of(&self, id: AllocationId) -> Vec<MappingLayout> {
        let in_session = |entry: &CUmemAccessDesc| {
            let device = self.devices.all().iter().position(|device| device.ordinal == entry.location.id())?;
            Some((device as u32, entry.flags))
        };
        let describe = |(address, mapping): (u64, &Mapping)| MappingLayout {
            address,
            len_bytes: mapping.len_bytes,
            access: mapping.access.iter().filter_map(in_session).collect(),
        };
        self.mappings_of(id).map(describe).collect()
    }

    /// Returns a device that can copy to and from an allocation.
    pub fn device_reaching(&self, id: AllocationId) -> CudaResult<u32> {
        let first_with_access = || Some(self.layout_of(id).first()?.access.first()?.0);
        Ok(self.get(id)?.paying_device().or_else(first_with_access).unwrap_or(0))
    }

    /// Records an allocation, and returns the one that had its id before.
    pub fn insert(&mut self, id: AllocationId, allocation: Allocation) -> Option<Allocation> {
        self.allocations.insert(id, allocation)
    }

    /// Removes all mappings of an allocation, and takes it out of the table. The caller releases it.
    pub fn remove(&mut self, id: AllocationId, mirrors: &mut Mirrors) -> CudaResult<Allocation> {
        let allocation = self.get(id)?;
        for address in self.addresses.get(&id).cloned().unwrap_or_default() {
            self.remove_mapping(address, mirrors)?;
        }
        self.addresses.remove(&id);
        self.allocations.remove(&id);
        Ok(allocation)
    }

    /// Returns the chunks that make up a range, in order.
    pub fn chunks_in(&self, address: u64, len_bytes: u64) -> CudaResult<Vec<AllocationId>> {
        self.check_range(address, len_bytes)?;
        let mut chunks = Vec::new();
        let mut next = address;
        while next < address + len_bytes {
            chunks.push(AllocationId::Chunk(next));
            next += self.get(AllocationId::Chunk(next))?.len_bytes;
        }
        Ok(chunks)
    }

    /// Returns what could be swapped out of a device, the smallest last.
    pub fn evictable_from(&self, device: u32) -> Vec<AllocationId> {
        let evictable = self.allocations.iter().filter(|(_, allocation)| allocation.is_evictable_from(device));
        let mut evictable = Vec::from_iter(evictable);
        evictable.sort_unstable_by_key(|(id, allocation)| Reverse((allocation.len_bytes, **id)));
        evictable.into_iter().map(|(id, _)| *id).collect()
    }

    /// Has the driver allocate physical memory. A device in `properties` has its number in the session.
    pub fn create_handle(&self, len_bytes: u64, mut properties: MemoryProperties) -> CudaResult<MemoryHandle> {
        if let Some(device) = properties.device() {
            properties.location_id = self.devices.ordinal(device)?;
        }
        self.driver.create_memory(len_bytes, properties)
    }

    /// Maps the first `len_bytes` of an allocation, with no access for anybody yet.
    pub fn map(&mut self, id: AllocationId, allocation: &Allocation, address: u64, len_bytes: u64) -> CudaResult {
        self.driver.map_memory(address, len_bytes, allocation.resident_handle()?)?;
        self.mappings.insert(address, Mapping { allocation: id, len_bytes, access: Vec::new() });
        self.addresses.entry(id).or_default().push(address);
        Ok(())
    }

    /// Removes one whole mapping that the program has made. The client splits a longer range into such mappings.
    pub fn unmap(&mut self, address: u64, len_bytes: u64, mirrors: &mut Mirrors) -> CudaResult {
        let mapping = self.mapping(address)?;
        if !matches!(mapping.allocation, AllocationId::Created(_)) || mapping.len_bytes != len_bytes {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        self.remove_mapping(address, mirrors)
    }

    /// Removes the mapping at an address.
    pub(super) fn remove_mapping(&mut self, address: u64, mirrors: &mut Mirrors) -> CudaResult {
        let mapping = self.mappings.remove(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        mirrors.forget(address);
        self.addresses.entry(mapping.allocation).or_default().retain(|other| *other != address);
        match self.get(mapping.allocation)?.handle {
            Some(_) => self.driver.unmap_memory(address, mapping.len_bytes),
            None => Ok(()),
        }
    }

    fn mapping(&self, address: u64) -> CudaResult<&Mapping> {
        self.mappings.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Whether a mapping starts at an address.
    pub fn is_mapped(&self, address: u64) -> bool {
        self.mappings.contains_key(&address)
    }

    /// Whether a mapping holds an address.
    pub fn is_in_mapping(&self, address: u64) -> bool {
        self.mappings.range(..=address).next_back().is_some_and(|(start, mapping)| address < start + mapping.len_bytes)
    }

    fn mappings_of(&self, id: AllocationId) -> impl Iterator<Item = (u64, &Mapping)> {
        self.addresses.get(&id).into_iter().flatten().map(|address| (*address, &self.mappings[address]))
    }

    /// Sets the access of devices, which have their numbers in the session, to the mappings in a range.
    pub fn set_access(&mut self, address: u64, len_bytes: u64, wanted: &[Raw<flat::CUmemAccessDesc>]) -> CudaResult {
        self.check_range(address, len_bytes)?;
        let mut access = Vec::new();
        for Raw(entry) in wanted {
            if entry.location.type_ != CU_MEM_LOCATION_TYPE_DEVICE {
                return Err(CUDA_ERROR_INVALID_VALUE);
            }
            let ordinal = self.devices.ordinal(entry.location.id() as u32)?;
            let location = CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, ordinal);
            access.push(CUmemAccessDesc { location, flags: entry.flags });
        }
        self.driver.set_device_access(address, len_bytes, &access)?;
        for (_, mapping) in self.mappings.range_mut(address..address + len_bytes) {
            mapping.access.retain(|old| access.iter().all(|new| new.location.id() != old.location.id()));
            mapping.access.extend(access.iter().filter(|new| new.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE));
        }
        Ok(())
    }

    /// Lets the worker read and write a mapping of host memory, whatever the program itself may do there.
    pub fn open_to_host(&self, address: u64, host: flat::CUmemLocation) -> CudaResult<HostVisible> {
        let mapping = self.mapping(address)?;
        let location = self.get(mapping.allocation)?.properties.map(|properties| properties.location_type);
        if !matches!(location, Some(CU_MEM_LOCATION_TYPE_HOST | CU_MEM_LOCATION_TYPE_HOST_NUMA)) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        self.driver.open_to_host(address, mapping.len_bytes, host)
    }

    /// Unmaps and releases an allocation whose contents have been saved. The table keeps its mappings.
    pub fn take_off_card(&mut self, id: AllocationId) -> CudaResult {
        let allocation = self.get(id)?;
        for (address, mapping) in self.mappings_of(id) {
            self.driver.unmap_memory(address, mapping.len_bytes)?;
        }
        self.driver.release_memory(allocation.resident_handle()?)?;
        self.allocations.insert(id, Allocation { handle: None, ..allocation });
        Ok(())
    }

    /// Gives a swapped-out allocation new memory, with its old addresses and access. On failure it stays swapped out.
    pub fn put_back_on_card(&mut self, id: AllocationId) -> CudaResult<Allocation> {
        let swapped_out = self.get(id)?;
        let properties = swapped_out.properties.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let handle = self.create_handle(swapped_out.len_bytes, properties)?;
        if let Err(error) = self.restore_mappings(id, handle) {
            for (address, mapping) in self.mappings_of(id) {
                let _ = self.driver.unmap_memory(address, mapping.len_bytes);
            }
            self.driver.release_memory(handle)?;
            return Err(error);
        }
        let allocation = Allocation { handle: Some(handle), ..swapped_out };
        self.allocations.insert(id, allocation);
        Ok(allocation)
    }

    fn restore_mappings(&self, id: AllocationId, handle: MemoryHandle) -> CudaResult {
        for (address, mapping) in self.mappings_of(id) {
            self.driver.map_memory(address, mapping.len_bytes, handle)?;
            if !mapping.access.is_empty() {
                self.driver.set_device_access(address, mapping.len_bytes, &mapping.access)?;
            }
        }
        Ok(())
    }
}
