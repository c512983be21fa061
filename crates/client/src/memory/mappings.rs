//! The reservations and the physical memory of the program's own virtual memory calls.
//!
//! Reservations are parts of the session's range, and the memory is paid from the same credit as the heap's.

use std::collections::BTreeMap;

use outboard_abi::cuda::*;
use outboard_base::{Map, Set};
use outboard_protocol::calls::{self, AnyId, IpcKey, MemoryId, MemoryProperties};

use crate::errors::Outcome;
use crate::memory::credit::{self, HasCredits};
use crate::process::device::Device;
use crate::transport::session::Session;

/// Memory from `cuMemCreate`. It goes when the program has no handle of it and nothing maps it.
#[derive(Clone, Copy)]
pub struct PhysicalMemory {
    /// The memory's size.
    pub len_bytes: u64,
    /// The device that has the memory. For host memory, this is any device of its server.
    pub device: &'static Device,
    /// What the program asked for.
    pub properties: MemoryProperties,
    /// How many references the program holds.
    pub handle_count: u32,
    /// How many mappings and arrays use the memory.
    pub mapping_count: u32,
    /// Whether the memory is another process's, which pays for it.
    pub is_imported: bool,
    /// The key under which the memory has been offered to other processes.
    pub export: Option<IpcKey>,
}

impl PhysicalMemory {
    /// Makes the record of new memory, of which the program has one handle.
    pub fn new(len_bytes: u64, device: &'static Device, properties: MemoryProperties) -> PhysicalMemory {
        PhysicalMemory {
            len_bytes,
            device,
            properties,
            handle_count: 1,
            mapping_count: 0,
            is_imported: false,
            export: None,
        }
    }

    /// Whether the memory is the server's host memory.
    pub fn is_on_host(&self) -> bool {
        self.properties.location_type != CU_MEM_LOCATION_TYPE_DEVICE
    }
}

/// Addresses from `cuMemAddressReserve`.
#[derive(Clone, Copy)]
pub struct Reservation {
    /// The address after the last.
    pub end: u64,
    /// The session whose addresses these are.
    pub session: &'static Session,
}

/// All reservations and physical memory.
#[derive(Default)]
pub struct Mappings {
    /// By their first address.
    pub reservations: BTreeMap<u64, Reservation>,
    /// All physical memory, also that of which the program has no handle left.
    pub physical: Map<MemoryId, PhysicalMemory>,
    /// Each array or mipmap, with memory that it has been given. That counts as a mapping while the array lives.
    used_by_arrays: Set<(AnyId, MemoryId)>,
}

/// The client's lock, held, with access to the [`Mappings`].
pub trait HasMappings: HasCredits {
    /// Returns the mappings.
    fn mappings(&mut self) -> &mut Mappings;
}

impl Mappings {
    /// Returns physical memory by a handle that the program holds.
    pub fn get(&mut self, id: MemoryId) -> Outcome<&mut PhysicalMemory> {
        self.physical.get_mut(&id).filter(|physical| physical.handle_count > 0).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Returns physical memory that a mapping uses, of which the program may have no handle left.
    pub fn get_mapped(&mut self, id: MemoryId) -> Outcome<&mut PhysicalMemory> {
        self.physical.get_mut(&id).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Keeps memory for as long as an array lives.
    pub fn give_to_array(&mut self, array: AnyId, memory: MemoryId) -> Outcome {
        if self.used_by_arrays.insert((array, memory)) {
            self.get_mapped(memory)?.mapping_count += 1;
        }
        Ok(())
    }
}

/// Releases physical memory, if it has no handle and no mapping left.
pub fn release_if_unused(lock: &mut impl HasMappings, id: MemoryId) -> Outcome {
    let physical = *lock.mappings().get_mapped(id)?;
    if physical.handle_count > 0 || physical.mapping_count > 0 {
        return Ok(());
    }
    lock.mappings().physical.remove(&id);
    let target = physical.device.session.target();
    if let Some(key) = physical.export {
        lock.queue().send(target, calls::WithdrawExport { key })?;
    }
    lock.queue().send(target, calls::ReleaseMemory { id })?;
    let paid_bytes = if physical.is_imported || physical.is_on_host() { 0 } else { physical.len_bytes };
    credit::refund(lock, physical.device, paid_bytes)
}

/// Notes that one mapping of some memory has gone.
pub fn end_mapping(lock: &mut impl HasMappings, memory: MemoryId) -> Outcome {
    lock.mappings().get_mapped(memory)?.mapping_count -= 1;
    release_if_unused(lock, memory)
}

/// Gives up the memory of an array that has been destroyed.
pub fn release_array(lock: &mut impl HasMappings, array: AnyId) -> Outcome {
    let used = Vec::from_iter(lock.mappings().used_by_arrays.extract_if(|(user, _)| *user == array));
    used.into_iter().try_for_each(|(_, memory)| end_mapping(lock, memory))
}
