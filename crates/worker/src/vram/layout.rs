//! Describes a session's credit and physical allocations, and makes another session's the same.

use std::collections::BTreeMap;

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{MemoryProperties, Raw};
use serde::{Deserialize, Serialize};

use super::accounts::Credit;
use super::allocations::{AllocationId, MappingLayout};
use super::device_memory::DeviceMemory;
use crate::connection::ClientLink;
use crate::driver::CudaResult;
use crate::hostmem::{GpuActivity, HostMemory};
use crate::objects::Contexts;

/// A session's device memory, but for its contents.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    /// The credit on each device.
    pub credits: Vec<Credit>,
    /// The physical allocations.
    pub allocations: Vec<AllocationLayout>,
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
    /// Describes the memory of a session that shares none.
    pub fn layout(&self) -> Layout {
        let allocations = self.allocations.all().filter_map(|(id, allocation)| {
            let mappings = self.allocations.layout_of(id);
            Some(AllocationLayout { id, len_bytes: allocation.len_bytes, properties: allocation.properties?, mappings })
        });
        let credits = (0..self.device_count()).map(|device| self.accounts.credit(device));
        Layout { credits: credits.collect(), allocations: allocations.collect() }
    }

    /// Removes the allocations and mappings that `wanted` lacks, and gets its credit. No work may use the memory.
    pub fn shrink_to(&mut self, wanted: &Layout, host_memory: &mut HostMemory, contexts: &mut Contexts) -> CudaResult {
        let by_id = BTreeMap::from_iter(wanted.allocations.iter().map(|allocation| (allocation.id, allocation)));
        for own in self.layout().allocations {
            let kept = by_id.get(&own.id).filter(|it| it.len_bytes == own.len_bytes && it.properties == own.properties);
            let Some(kept) = kept else {
                self.free(own.id, host_memory)?;
                continue;
            };
            for mapping in own.mappings.iter().filter(|mapping| !kept.mappings.contains(mapping)) {
                self.allocations.remove_mapping(mapping.address, &mut host_memory.mirrors)?;
            }
        }
        for (device, credit) in (0..).zip(&wanted.credits) {
            self.accounts.set_charge(device, credit.charged_bytes.min(self.accounts.credit(device).charged_bytes))?;
            self.accounts.set_grant(device, credit.granted_bytes, contexts)?;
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
        let allocation = self.allocations.get(wanted.id)?;
        for MappingLayout { address, len_bytes, access } in &wanted.mappings {
            if self.allocations.is_mapped(*address) {
                continue;
            }
            self.allocations.check_range(*address, *len_bytes)?;
            self.allocations.map(wanted.id, &allocation, *address, *len_bytes)?;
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
