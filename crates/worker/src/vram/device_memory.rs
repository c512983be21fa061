//! The part of the worker that owns the session's device memory. It keeps allocations, credit and swapping consistent.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{DeviceInfo, MemoryProperties, Raw};
use outboard_protocol::supervisor::Directive;

use super::accounts::Accounts;
use super::allocations::{Allocation, AllocationId, Allocations};
use super::overhead::Overhead;
use super::placeholders::Placeholders;
use super::swap::{GpuWork, Swap};
use crate::connection::{ClientLink, ServerChannel};
use crate::driver::{CudaResult, Driver};
use crate::hostmem::HostMemory;
use crate::objects::{Contexts, Devices};

/// How the chunks of one device's heap are made.
#[derive(Clone, Default)]
struct ChunkSettings {
    /// The ways in which a chunk can be exported. Any allocation may be shared with another process later.
    handle_types: CUmemAllocationHandleType,
    /// Read and write access for the device itself, and for all that can reach its memory.
    access: Vec<Raw<flat::CUmemAccessDesc>>,
}

/// A session's device memory.
pub struct DeviceMemory {
    driver: &'static Driver,
    /// The credit on each device.
    pub accounts: Accounts,
    /// The physical allocations and their mappings.
    pub allocations: Allocations,
    /// What the driver takes by itself.
    pub overhead: Overhead,
    /// What is off the card, or on its way.
    pub swap: Swap,
    /// What stands in for freed memory while the session is arriving.
    pub placeholders: Placeholders,
    /// Whether memory has ever been mapped into a sparse array.
    pub has_mapped_arrays: bool,
    /// One entry for each device.
    chunk_settings: Vec<ChunkSettings>,
}

impl DeviceMemory {
    /// Starts with no addresses and no credit.
    pub fn new(driver: &'static Driver, server: ServerChannel, devices: &Devices) -> DeviceMemory {
        DeviceMemory {
            driver,
            accounts: Accounts::new(driver, server.clone(), devices),
            allocations: Allocations::new(driver, devices.clone()),
            overhead: Overhead::new(driver, server, devices.clone()),
            swap: Swap::new(driver, devices.clone()),
            placeholders: Placeholders::default(),
            has_mapped_arrays: false,
            chunk_settings: vec![ChunkSettings::default(); devices.all().len()],
        }
    }

    /// Decides how chunks are made, from what the driver says of the session's devices.
    pub fn configure_chunks(&mut self, devices: &[DeviceInfo]) {
        const EXPORTS_FILES: usize = CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as usize;
        for (device, settings) in self.chunk_settings.iter_mut().enumerate() {
            settings.handle_types = match devices[device].attributes[EXPORTS_FILES] {
                Some(1) => CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                _ => CU_MEM_HANDLE_TYPE_NONE,
            };
            let accessors = (0..devices.len()).filter(|other| *other == device || devices[*other].peers[device]);
            settings.access = Vec::from_iter(accessors.map(|accessor| {
                let location = flat::CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, accessor as i32);
                Raw(flat::CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE })
            }));
        }
    }

    /// Returns how many devices the session has.
    pub fn device_count(&self) -> u32 {
        self.chunk_settings.len() as u32
    }

    fn chunk_settings(&self, device: u32) -> CudaResult<&ChunkSettings> {
        self.chunk_settings.get(device as usize).ok_or(CUDA_ERROR_INVALID_DEVICE)
    }

    /// Makes an allocation that is in no table yet. Credit pays on a device, and the caller pays on the host.
    pub fn allocate(&mut self, len_bytes: u64, properties: MemoryProperties) -> CudaResult<Allocation> {
        let price = i64::try_from(len_bytes).map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?;
        if let Some(device) = properties.device() {
            self.accounts.spend(device, price)?;
        }
        let created = self.allocations.create_handle(len_bytes, properties);
        if created.is_err()
            && let Some(device) = properties.device()
        {
            let _ = self.accounts.spend(device, -price);
        }
        Ok(Allocation {
            handle: Some(created?),
            len_bytes,
            properties: Some(properties),
            is_fixed: false,
            provenance: None,
        })
    }

    /// Unmaps an allocation, and frees it. No work uses it any more, since unmapping does not wait for work.
    pub fn free(&mut self, id: AllocationId, host_memory: &mut HostMemory) -> CudaResult {
        let allocation = self.allocations.remove(id, &mut host_memory.mirrors)?;
        self.release(id, allocation, host_memory)
    }

    /// Frees an allocation that is not in the table, wherever its contents are, and gets back what paid for it.
    pub fn release(&mut self, id: AllocationId, allocation: Allocation, host_memory: &mut HostMemory) -> CudaResult {
        if let Some(handle) = allocation.handle {
            self.driver.release_memory(handle)?;
        }
        let Some(properties) = allocation.properties else { return Ok(()) };
        let Some(device) = properties.device() else {
            host_memory.refund(allocation.len_bytes);
            return Ok(());
        };
        let refund = -(allocation.len_bytes as i64);
        self.swap.discard(device, id);
        if allocation.handle.is_none() {
            self.accounts.count_freed_while_out(device, allocation.len_bytes)?;
        } else if allocation.is_fixed {
            self.accounts.change_fixed(device, refund)?;
        }
        self.accounts.spend(device, refund)
    }

    /// Keeps an allocation on the card until it is freed, since something that the worker cannot remap is to map it.
    pub fn fix(&mut self, id: AllocationId) -> CudaResult<Allocation> {
        let mut allocation = self.allocations.get(id)?;
        if let Some(device) = allocation.paying_device()
            && !allocation.is_fixed
        {
            self.accounts.change_fixed(device, allocation.len_bytes as i64)?;
            allocation.is_fixed = true;
            self.allocations.insert(id, allocation);
        }
        Ok(allocation)
    }

    /// Makes one chunk of a device's heap, which is not mapped yet.
    pub fn allocate_chunk(&mut self, device: u32, len_bytes: u64) -> CudaResult<Allocation> {
        let properties = MemoryProperties::on_device(device, self.chunk_settings(device)?.handle_types);
        self.allocate(len_bytes, properties)
    }

    /// Fills a range with the chunks that `next_chunk` gives, for a device and all that can reach it.
    ///
    /// On failure, no chunk is left.
    pub fn map_chunks(
        &mut self,
        device: u32,
        address: u64,
        len_bytes: u64,
        host_memory: &mut HostMemory,
        mut next_chunk: impl FnMut(&mut DeviceMemory) -> CudaResult<Allocation>,
    ) -> CudaResult {
        let access = self.chunk_settings(device)?.access.clone();
        self.allocations.check_range(address, len_bytes)?;
        let mut mapped_bytes = 0;
        let mut map_all = || {
            while mapped_bytes < len_bytes {
                let chunk = next_chunk(self)?;
                self.map_chunk(chunk, address + mapped_bytes, len_bytes - mapped_bytes, host_memory)?;
                mapped_bytes += chunk.len_bytes;
            }
            self.allocations.set_access(address, len_bytes, &access)
        };
        let result = map_all();
        if result.is_err() {
            let _ = self.free_chunks(address, mapped_bytes, host_memory);
        }
        result
    }

    /// Maps a chunk and records it, if it fits into `room_bytes`. On failure, the chunk is released.
    fn map_chunk(
        &mut self,
        chunk: Allocation,
        address: u64,
        room_bytes: u64,
        host_memory: &mut HostMemory,
    ) -> CudaResult {
        let id = AllocationId::Chunk(address);
        let mapped = if (1..=room_bytes).contains(&chunk.len_bytes) {
            self.allocations.map(id, &chunk, address, chunk.len_bytes)
        } else {
            Err(CUDA_ERROR_INVALID_VALUE)
        };
        if let Err(error) = mapped {
            let _ = self.release(id, chunk, host_memory);
            return Err(error);
        }
        self.allocations.insert(id, chunk);
        Ok(())
    }

    /// Frees the chunks that make up a range.
    pub fn free_chunks(&mut self, address: u64, len_bytes: u64, host_memory: &mut HostMemory) -> CudaResult {
        for chunk in self.allocations.chunks_in(address, len_bytes)? {
            self.free(chunk, host_memory)?;
        }
        Ok(())
    }

    /// Takes one step to bring what is on each card towards its allowance. Returns whether anything happened.
    pub fn advance_swap(
        &mut self,
        directive: &Directive,
        work: GpuWork,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) -> bool {
        self.swap.advance(directive, work, &mut self.allocations, &mut self.accounts, contexts, client)
    }
}
