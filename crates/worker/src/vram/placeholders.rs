//! Maps scratch memory where the program has freed its own, so that the driver accepts the replay of a graph's nodes.
//!
//! A graph may outlive its memory. The program can then update the nodes, or map other memory at the same addresses.

use std::collections::BTreeSet;
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_protocol::calls::MemoryProperties;

use super::allocations::{Allocations, GRANULE_BYTES};
use crate::driver::{CudaResult, Driver, MemoryHandle};

/// One granule of scratch memory, and the addresses at which it is mapped.
#[derive(Default)]
pub struct Placeholders {
    scratch: Option<MemoryHandle>,
    addresses: BTreeSet<u64>,
}

impl Placeholders {
    /// Fills the gaps between the mappings in a range, if that is among the session's device addresses.
    ///
    /// The scratch memory is for the device with the session's number `device` and the driver's number `ordinal`.
    pub fn cover(
        &mut self,
        driver: &Driver,
        allocations: &Allocations,
        (device, ordinal): (u32, CUdevice),
        range: Range<u64>,
    ) -> CudaResult {
        if allocations.check_range(range.start, range.end - range.start).is_err() {
            return Ok(());
        }
        let location = CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, ordinal);
        let access = [CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE }];
        let granules = (range.start / GRANULE_BYTES * GRANULE_BYTES..range.end).step_by(GRANULE_BYTES as usize);
        for address in granules.filter(|address| !allocations.is_in_mapping(*address)) {
            if self.addresses.contains(&address) {
                continue;
            }
            let scratch = match self.scratch {
                Some(scratch) => scratch,
                None => allocations.create_handle(GRANULE_BYTES, MemoryProperties::on_device(device, 0))?,
            };
            self.scratch = Some(scratch);
            driver.map_memory(address, GRANULE_BYTES, scratch)?;
            self.addresses.insert(address);
            driver.set_device_access(address, GRANULE_BYTES, &access)?;
        }
        Ok(())
    }

    /// Unmaps and frees the scratch memory. This must come before the session maps anything.
    pub fn remove(&mut self, driver: &Driver) -> CudaResult {
        for address in std::mem::take(&mut self.addresses) {
            driver.unmap_memory(address, GRANULE_BYTES)?;
        }
        self.scratch.take().map_or(Ok(()), |scratch| driver.release_memory(scratch))
    }
}
