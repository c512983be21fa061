//! Describes a session's credit and physical allocations, and makes another session's the same.

use std::collections::BTreeMap;

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{MemoryProperties, Raw};
use serde::{Deserialize, Serialize};

use super::accounts::Credit;
use super::allocations::{Allocation, AllocationId, MappingLayout, Provenance};
use super::device_memory::DeviceMemory;
use crate::connection::ClientLink;
use crate::driver::{CudaResult, MemoryHandle};
use crate::hostmem::{GpuActivity, HostMemory};
use crate::objects::Contexts;

/// A session's device memory, but for its contents.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    /// The credit on each device.
    pub credits: Vec<Credit>,
    /// The physical allocations.
    pub allocations: Vec<AllocationLayout>,
    /// The allocations of other processes. Those of one export follow each other.
    pub imports: Vec<ImportLayout>,
}

/// One allocation of another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct ImportLayout {
    id: AllocationId,
    len_bytes: u64,
    /// Where the allocation comes from.
    pub provenance: Provenance,
    mappings: Vec<MappingLayout>,
}

/// One physical allocation.
#[derive(Clone, Serialize, Deserialize)]
pub struct AllocationLayout {
    /// The allocation's name.
    pub id: AllocationId,
    /// The allocation's size.
    pub len_bytes: u64,
    /// What the allocation was made with.
    pub properties: MemoryProperties,
    mappings: Vec<MappingLayout>,
}

impl DeviceMemory {
    /// Describes the session's memory.
    pub fn layout(&self) -> Layout {
        let allocations = self.allocations.all().filter_map(|(id, allocation)| {
            let mappings = self.allocations.layout_of(id);
            Some(AllocationLayout { id, len_bytes: allocation.len_bytes, properties: allocation.properties?, mappings })
        });
        let credits = (0..self.device_count()).map(|device| self.accounts.credit(device));
        let mut imports =
            Vec::from_iter(self.allocations.all().filter_map(|(id, Allocation { len_bytes, provenance, .. })| {
                Some(ImportLayout { id, len_bytes, provenance: provenance?, mappings: self.allocations.layout_of(id) })
            }));
        imports.sort_by_key(|import| import.provenance.key);
        Layout { credits: credits.collect(), allocations: allocations.collect(), imports }
    }

    /// Removes the allocations and mappings that `wanted` lacks, and gets its credit. No work may use the memory.
    pub fn shrink_to(&mut self, wanted: &Layout, host_memory: &mut HostMemory, contexts: &mut Contexts) -> CudaResult {
        let by_id = BTreeMap::from_iter(wanted.allocations.iter().map(|allocation| (allocation.id, allocation)));
        let imports_by_id = BTreeMap::from_iter(wanted.imports.iter().map(|import| (import.id, import)));
        let Layout { allocations, imports, .. } = self.layout();
        for own in allocations {
            let kept = by_id.get(&own.id).filter(|it| it.len_bytes == own.len_bytes && it.properties == own.properties);
            self.shrink(own.id, &own.mappings, kept.map(|it| it.mappings.as_slice()), host_memory)?;
        }
        for own in imports {
            let kept = imports_by_id.get(&own.id).filter(|it| it.provenance == own.provenance);
            self.shrink(own.id, &own.mappings, kept.map(|it| it.mappings.as_slice()), host_memory)?;
        }
        for (device, credit) in (0..).zip(&wanted.credits) {
            self.accounts.set_charge(device, credit.charged_bytes.min(self.accounts.credit(device).charged_bytes))?;
            self.accounts.set_grant(device, credit.granted_bytes, contexts)?;
        }
        Ok(())
    }

    /// Removes those of an allocation's mappings that `kept` lacks. With no `kept`, this frees the allocation.
    fn shrink(
        &mut self,
        id: AllocationId,
        mappings: &[MappingLayout],
        kept: Option<&[MappingLayout]>,
        host_memory: &mut HostMemory,
    ) -> CudaResult {
        let Some(kept) = kept else { return self.free(id, host_memory) };
        for mapping in mappings.iter().filter(|mapping| !kept.contains(mapping)) {
            self.allocations.remove_mapping(mapping.address, &mut host_memory.mirrors)?;
        }
        Ok(())
    }

    /// Makes an allocation and its mappings, as far as they are not there. This follows [`DeviceMemory::shrink_to`].
    pub fn make_as(
        &mut self,
        wanted: &AllocationLayout,
        host_memory: &mut HostMemory,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) -> CudaResult {
        if self.allocations.get(wanted.id).is_err() {
            if wanted.properties.device().is_none() {
                host_memory.charge(wanted.len_bytes, GpuActivity::Idle, contexts, client)?;
            }
            let allocation = self.allocate(wanted.len_bytes, wanted.properties)?;
            self.allocations.insert(wanted.id, allocation);
        }
        self.map_as(wanted.id, &wanted.mappings)
    }

    /// As [`DeviceMemory::make_as`], for an allocation of another process, which `open` opens.
    pub fn import_as(&mut self, wanted: &ImportLayout, open: impl FnOnce() -> CudaResult<MemoryHandle>) -> CudaResult {
        if self.allocations.get(wanted.id).is_err() {
            self.allocations.insert(wanted.id, Allocation::imported(open()?, wanted.len_bytes, wanted.provenance));
        }
        self.map_as(wanted.id, &wanted.mappings)
    }

    fn map_as(&mut self, id: AllocationId, mappings: &[MappingLayout]) -> CudaResult {
        let allocation = self.allocations.get(id)?;
        for MappingLayout { address, len_bytes, access } in mappings {
            if self.allocations.is_mapped(*address) {
                continue;
            }
            self.allocations.check_range(*address, *len_bytes)?;
            self.allocations.map(id, &allocation, *address, *len_bytes)?;
            let access = Vec::from_iter(access.iter().map(|&(device, flags)| {
                let location = flat::CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, device as i32);
                Raw(flat::CUmemAccessDesc { location, flags })
            }));
            if !access.is_empty() {
                self.allocations.set_access(*address, *len_bytes, &access)?;
            }
        }
        Ok(())
    }
}
