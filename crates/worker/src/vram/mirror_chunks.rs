//! The chunks behind card mirrors. Each is on a card or in host memory, and can move between the two at one address.
//!
//! The worker gets the credit for these chunks by itself, and gives it back when a chunk leaves the card.

use std::collections::BTreeMap;
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_protocol::calls::MemoryProperties;
use serde::{Deserialize, Serialize};

use super::allocations::{Allocation, AllocationId, GRANULE_BYTES};
use super::device_memory::DeviceMemory;
use crate::connection::ClientLink;
use crate::driver::{CudaResult, Driver};
use crate::hostmem::{GpuActivity, HostMemory};
use crate::objects::{Contexts, Devices};

/// Mirrors leave this part of a card free, for the memory that the driver takes without asking.
const HEADROOM_DIVISOR: u64 = 16;

/// Where a chunk is.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Place {
    /// Credit has been granted for the chunk, which has not been made yet.
    Planned,
    Card,
    Host,
}

/// The chunks, by address.
pub type ChunkTable = BTreeMap<u64, Chunk>;

/// One chunk.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Chunk {
    len_bytes: u64,
    /// The device that the chunk is on, or was meant for.
    device: u32,
    place: Place,
}

/// The parts of the worker that making and moving chunks needs.
pub struct ChunkParts<'a> {
    /// Device memory.
    pub vram: &'a mut DeviceMemory,
    /// Host memory.
    pub host_memory: &'a mut HostMemory,
    /// The contexts.
    pub contexts: &'a mut Contexts,
    /// The link to the client.
    pub client: &'a mut ClientLink,
}

/// A chunk that is to be on a card.
#[derive(Clone, Copy)]
pub struct PlannedChunk {
    /// The chunk's address.
    pub address: u64,
    /// The card.
    pub device: u32,
    /// The chunk's size.
    pub len_bytes: u64,
}

/// The table of the chunks.
pub struct MirrorChunks {
    driver: &'static Driver,
    devices: Devices,
    /// The chunks.
    pub chunks: ChunkTable,
}

impl MirrorChunks {
    /// Starts with no chunks.
    pub fn new(driver: &'static Driver, devices: Devices) -> MirrorChunks {
        MirrorChunks { driver, devices, chunks: BTreeMap::new() }
    }

    /// Returns the chunks that a range touches, in order.
    pub fn under(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let before_end = self.chunks.range(..range.end).rev().map(|(start, chunk)| *start..start + chunk.len_bytes);
        let mut touched = Vec::from_iter(before_end.take_while(|chunk| range.start < chunk.end));
        touched.reverse();
        touched
    }

    /// Gives a range all the chunks that it lacks. Those on the host are made at once, and the others are planned.
    pub fn plan(&mut self, range: &Range<u64>, device: u32, chunk_bytes: u64, parts: &mut ChunkParts) -> CudaResult {
        let pages = range.start / GRANULE_BYTES * GRANULE_BYTES..range.end.next_multiple_of(GRANULE_BYTES);
        parts.vram.allocations.check_range(pages.start, pages.end - pages.start)?;
        if chunk_bytes == 0 || !chunk_bytes.is_multiple_of(GRANULE_BYTES) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let mut gaps = Vec::new();
        let mut next = pages.start;
        for existing in self.under(&pages).into_iter().chain(std::iter::once(pages.end..pages.end)) {
            gaps.extend(Some(next..existing.start).filter(|gap| !gap.is_empty()));
            next = existing.end;
        }
        if gaps.is_empty() {
            return Ok(());
        }
        let mut room_bytes = self.room_bytes(device, parts)?;
        // Making chunks on the host is slow, so a mirror that will not fit there is refused beforehand.
        let lacking_bytes = gaps.iter().map(|gap| gap.end - gap.start).sum::<u64>().saturating_sub(room_bytes);
        if lacking_bytes > 0 {
            parts.host_memory.charge(lacking_bytes, GpuActivity::Busy, parts.contexts, parts.client)?;
            parts.host_memory.refund(lacking_bytes);
        }
        for gap in gaps {
            for address in gap.clone().step_by(chunk_bytes as usize) {
                let len_bytes = chunk_bytes.min(gap.end - address);
                let place = if len_bytes <= room_bytes && take_credit(device, len_bytes, parts)? {
                    room_bytes -= len_bytes;
                    Place::Planned
                } else {
                    self.make_on_host(address, device, len_bytes, parts)?;
                    Place::Host
                };
                self.chunks.insert(address, Chunk { len_bytes, device, place });
            }
        }
        Ok(())
    }

    /// Returns how much more of a device the mirrors may take.
    fn room_bytes(&self, device: u32, parts: &mut ChunkParts) -> CudaResult<u64> {
        let headroom_bytes = self.devices.get(device)?.memory_bytes / HEADROOM_DIVISOR;
        Ok(parts.vram.accounts.available_bytes(device, parts.contexts)?.saturating_sub(headroom_bytes))
    }

    /// Returns the first chunk under a range that has been planned and not made.
    pub fn next_planned(&self, range: &Range<u64>) -> Option<PlannedChunk> {
        self.under(range).into_iter().find_map(|span| {
            let Chunk { len_bytes, device, place } = self.chunks[&span.start];
            (place == Place::Planned).then_some(PlannedChunk { address: span.start, device, len_bytes })
        })
    }

    /// Makes a planned chunk. It goes to the host if the card has no room for it after all.
    pub fn make(&mut self, planned: PlannedChunk, parts: &mut ChunkParts) -> CudaResult {
        let PlannedChunk { address, device, len_bytes } = planned;
        let place = match parts.vram.allocate_chunk(device, len_bytes) {
            Ok(chunk) => {
                map(address, device, chunk, parts)?;
                Place::Card
            }
            Err(_) => {
                self.make_on_host(address, device, len_bytes, parts)?;
                parts.vram.accounts.return_credit(device, len_bytes)?;
                Place::Host
            }
        };
        self.chunks.insert(address, Chunk { len_bytes, device, place });
        Ok(())
    }

    fn make_on_host(&self, address: u64, device: u32, len_bytes: u64, parts: &mut ChunkParts) -> CudaResult {
        let chunk = self.allocate_on_host(device, len_bytes, parts)?;
        map(address, device, chunk, parts)
    }

    fn allocate_on_host(&self, device: u32, len_bytes: u64, parts: &mut ChunkParts) -> CudaResult<Allocation> {
        let node = self.driver.device_attribute(self.devices.ordinal(device)?, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID);
        let properties = MemoryProperties {
            location_type: CU_MEM_LOCATION_TYPE_HOST_NUMA,
            location_id: node.unwrap_or(0).max(0),
            ..MemoryProperties::on_device(device, CU_MEM_HANDLE_TYPE_NONE)
        };
        parts.host_memory.charge(len_bytes, GpuActivity::Busy, parts.contexts, parts.client)?;
        let allocated = parts.vram.allocate(len_bytes, properties);
        if allocated.is_err() {
            parts.host_memory.refund(len_bytes);
        }
        allocated
    }

    /// Frees the chunk at an address, wherever it is.
    pub fn release(&mut self, address: u64, parts: &mut ChunkParts) -> CudaResult {
        let Chunk { len_bytes, device, place } = self.chunks.remove(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        if place != Place::Planned {
            parts.vram.free(AllocationId::Chunk(address), parts.host_memory)?;
        }
        if place != Place::Host {
            parts.vram.accounts.return_credit(device, len_bytes)?;
        }
        Ok(())
    }

    /// Returns the address and size of each chunk on a device.
    pub fn on_device(&self, device: u32) -> impl Iterator<Item = (u64, u64)> {
        let on_device =
            self.chunks.iter().filter(move |(_, chunk)| chunk.place == Place::Card && chunk.device == device);
        on_device.map(|(address, chunk)| (*address, chunk.len_bytes))
    }

    /// Whether a chunk starts at an address, and is not on this device, or not on the host for `None`.
    pub fn is_elsewhere(&self, address: u64, device: Option<u32>) -> bool {
        self.chunks.get(&address).is_some_and(|chunk| match chunk.place {
            Place::Planned => false,
            Place::Card => device != Some(chunk.device),
            Place::Host => device.is_some(),
        })
    }

    /// Gets the credit to move a chunk to a device, if that device has room.
    pub fn plan_move(&self, address: u64, device: u32, parts: &mut ChunkParts) -> CudaResult<Option<PlannedChunk>> {
        let len_bytes = self.chunks.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?.len_bytes;
        let has_room = len_bytes <= self.room_bytes(device, parts)? && take_credit(device, len_bytes, parts)?;
        Ok(has_room.then_some(PlannedChunk { address, device, len_bytes }))
    }

    /// Makes a planned move, unless the card has no room after all. Nothing may be using the chunk.
    pub fn move_to_card(&mut self, planned: PlannedChunk, parts: &mut ChunkParts) -> CudaResult {
        let PlannedChunk { address, device, len_bytes } = planned;
        match parts.vram.allocate_chunk(device, len_bytes) {
            Ok(new) => self.replace(address, new, Chunk { len_bytes, device, place: Place::Card }, parts),
            Err(_) => parts.vram.accounts.return_credit(device, len_bytes),
        }
    }

    /// Moves a chunk to the host, and returns whether the host had room. Nothing may be using the chunk.
    pub fn move_to_host(&mut self, address: u64, parts: &mut ChunkParts) -> CudaResult<bool> {
        let chunk = *self.chunks.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let Ok(new) = self.allocate_on_host(chunk.device, chunk.len_bytes, parts) else { return Ok(false) };
        self.replace(address, new, Chunk { place: Place::Host, ..chunk }, parts)?;
        Ok(true)
    }

    /// Copies a chunk into new memory, which then takes its address. A failure may have lost the chunk's contents.
    ///
    /// This waits for its copy, which cannot take long as the session has no other work.
    fn replace(&mut self, address: u64, new: Allocation, chunk: Chunk, parts: &mut ChunkParts) -> CudaResult {
        let context = parts.contexts.first_on(chunk.device).or(parts.contexts.ids().next());
        parts.contexts.enter(context.ok_or(CUDA_ERROR_INVALID_CONTEXT)?)?;
        let (_, copier) = parts.contexts.current_with_device()?;
        let alias = self.driver.map_alias(new.resident_handle()?, new.len_bytes, self.devices.ordinal(copier)?)?;
        let stream = self.driver.create_private_stream()?;
        self.driver.copy_on_device(stream, alias, address, new.len_bytes)?;
        self.driver.synchronize_stream(stream)?;
        self.driver.destroy_stream(stream)?;
        self.driver.unmap_alias(alias, new.len_bytes)?;
        self.release(address, parts)?;
        map(address, chunk.device, new, parts)?;
        self.chunks.insert(address, chunk);
        Ok(())
    }
}

/// Asks the server for exactly this much credit, and returns whether it was granted.
fn take_credit(device: u32, bytes: u64, parts: &mut ChunkParts) -> CudaResult<bool> {
    Ok(parts.vram.accounts.ask_credit(device, bytes, bytes, parts.contexts)? > 0)
}

/// Maps a chunk for a device and all that can reach it.
fn map(address: u64, device: u32, chunk: Allocation, parts: &mut ChunkParts) -> CudaResult {
    parts.vram.map_chunks(device, address, chunk.len_bytes, parts.host_memory, |_| Ok(chunk))
}
