//! The table of device memory. The worker's driver knows only chunks, so only this table tells what lies where.

use std::collections::BTreeMap;
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_base::Set;
use outboard_protocol::calls::{self, ContextId, IpcKey, MemoryId, PoolId};

use crate::errors::{Outcome, require};
use crate::memory::heap::{Fit, HasHeaps};
use crate::memory::location::AccessList;
use crate::process::connected::process;
use crate::process::context::Context;
use crate::process::device::Device;
use crate::process::ids;
use crate::queue::send::HasQueue;
use crate::ranges::Ranges;
use crate::transport::session::Session;

/// How an allocation came to be.
#[derive(Clone)]
pub enum Origin {
    /// By `cuMemAlloc`.
    Plain,
    /// From a stream-ordered pool.
    Pool(PoolId),
    /// By a graph's allocation node.
    Graph(GraphOwnership),
    /// It is a variable of a module or library.
    Variable,
    /// By `cuMemMap`.
    Mapping {
        /// The memory that is mapped.
        memory: MemoryId,
        /// Who may use the mapping.
        access: AccessList,
    },
    /// It is another process's memory.
    Imported {
        /// The key of that process's export.
        key: IpcKey,
        /// Where the chunks that hold the memory are mapped.
        chunks: Range<u64>,
        /// How often the program has opened it, and not closed it.
        open_count: u32,
    },
}

/// What keeps a graph's allocation in the table.
#[derive(Clone, Copy)]
pub struct GraphOwnership {
    /// How many graphs, instances and captures hold the allocation.
    pub holder_count: u32,
    /// Whether a launch has left the memory allocated.
    pub is_allocated: bool,
}

/// One range of device memory, as the program knows it.
#[derive(Clone)]
pub struct Allocation {
    /// The first address.
    pub address: u64,
    /// The length that the program asked for.
    pub len_bytes: u64,
    /// The device that has the memory.
    pub device: &'static Device,
    /// The context that the allocation dies with, if any.
    pub context: Option<ContextId>,
    /// How the allocation came to be.
    pub origin: Origin,
    /// The answer to `CU_POINTER_ATTRIBUTE_BUFFER_ID`.
    pub buffer_id: u64,
    /// The key under which the allocation has been offered to other processes.
    pub export: Option<IpcKey>,
}

impl Allocation {
    /// Makes an allocation that belongs to no context.
    pub fn new(address: u64, len_bytes: u64, device: &'static Device, origin: Origin) -> Allocation {
        Allocation { address, len_bytes, device, context: None, origin, buffer_id: ids::new_number(), export: None }
    }

    /// Makes an allocation that dies with a context.
    pub fn in_context(address: u64, len_bytes: u64, context: &Context, origin: Origin) -> Allocation {
        Allocation { context: Some(context.id), ..Allocation::new(address, len_bytes, context.device, origin) }
    }

    /// Returns the address after the last.
    pub fn end(&self) -> u64 {
        self.address + self.len_bytes
    }

    /// Returns the allocation's addresses.
    pub fn range(&self) -> Range<u64> {
        self.address..self.end()
    }

    /// Returns the addresses that the allocation has taken from its heap, which are rounded up.
    pub fn heap_range(&self) -> Range<u64> {
        let fit = if matches!(self.origin, Origin::Pool(_)) { Fit::Pooled } else { Fit::Exact };
        let (len, _) = fit.shape(self.len_bytes).unwrap_or_default();
        self.address..self.address + len
    }

    /// Whether `cuMemMap` made the allocation.
    pub fn is_mapping(&self) -> bool {
        matches!(self.origin, Origin::Mapping { .. })
    }
}

/// All allocations.
#[derive(Default)]
pub struct Allocations {
    /// By address.
    pub all: BTreeMap<u64, Allocation>,
    /// The buffer ids, of host memory too, that have `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS` set.
    pub sync_memops: Set<u64>,
    /// Each session's addresses to which nothing large has been uploaded.
    never_uploaded: Vec<Ranges>,
}

/// The client's lock, held, with access to the [`Allocations`].
pub trait HasAllocations: HasHeaps {
    /// Returns the allocations.
    fn allocations(&mut self) -> &mut Allocations;
}

impl Allocations {
    /// Adds the next session.
    pub fn add_session(&mut self, session: &Session) {
        self.never_uploaded.push(Ranges::of(session.addresses.device.clone()));
    }

    /// Adds an allocation, in place of any at its address.
    pub fn insert(&mut self, allocation: Allocation) {
        self.all.insert(allocation.address, allocation);
    }

    /// Returns the allocation that holds an address.
    pub fn find(&self, address: u64) -> Option<&Allocation> {
        let (_, before) = self.all.range(..=address).next_back()?;
        (address < before.end()).then_some(before)
    }

    /// Whether a range lies in one allocation, or in mappings that follow each other.
    pub fn covers(&self, range: &Range<u64>) -> bool {
        let next = |last: &&Allocation| self.all.get(&last.end()).filter(|next| next.is_mapping() && last.is_mapping());
        std::iter::successors(self.find(range.start), next).any(|allocation| range.end <= allocation.end())
    }

    /// Returns the allocation that begins at an address, if `cuMemFree` may free it.
    pub fn freeable(&self, address: u64) -> Outcome<&Allocation> {
        let allocation = self.all.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        require(match allocation.origin {
            Origin::Plain | Origin::Pool(_) => true,
            Origin::Graph(ownership) => ownership.is_allocated,
            // Only what was imported into a pool has no context.
            Origin::Imported { .. } => allocation.context.is_none(),
            Origin::Variable | Origin::Mapping { .. } => false,
        })?;
        Ok(allocation)
    }

    /// Whether blocking copies and memsets must really finish before they return.
    pub fn wants_sync_memops(&self) -> bool {
        !self.sync_memops.is_empty()
    }

    /// Notes a large upload. Returns whether it is the first to all of these addresses.
    pub fn note_upload(&mut self, session: &Session, span: Range<u64>) -> bool {
        self.never_uploaded[session.number].take_at(span.start, span.end - span.start).is_some()
    }
}

/// Takes an allocation out of the table, and out of other processes' reach.
pub fn remove(lock: &mut impl HasAllocations, address: u64) -> Outcome<Allocation> {
    let allocation = lock.allocations().all.remove(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    if let Some(key) = allocation.export {
        lock.queue().send(allocation.device.session.target(), calls::WithdrawExport { key })?;
    }
    Ok(allocation)
}

/// Unmaps another process's memory, whose allocation has been removed and which no work uses.
pub fn unmap_import(lock: &mut impl HasHeaps, allocation: &Allocation) -> Outcome {
    let Origin::Imported { chunks, .. } = &allocation.origin else { return Err(CUDA_ERROR_INVALID_VALUE) };
    let session = allocation.device.session;
    lock.heaps().unused_addresses(session).give(chunks.clone());
    let request = calls::ReleaseChunks { address: chunks.start, len_bytes: chunks.end - chunks.start };
    lock.queue().send(session.target(), request)?;
    Ok(())
}

/// Asks for the driver's own allocation that holds an address, such as a variable whose address a kernel has told.
pub fn locate_in_driver(lock: &mut impl HasQueue, context: &Context, address: u64) -> Outcome<Option<Range<u64>>> {
    if address == 0 || process()?.is_reserved(address) {
        return Ok(None);
    }
    match lock.ask(context.target(), calls::LocateAddress { address }) {
        Ok(calls::AddressRange { start, len_bytes }) => Ok(Some(start..start.saturating_add(len_bytes))),
        Err(CUDA_ERROR_NOT_FOUND | CUDA_ERROR_INVALID_VALUE) => Ok(None),
        Err(error) => Err(error),
    }
}
