//! Device memory. The client chooses every address, and keeps the one table of what lies where.

pub mod credit;
pub mod heap;
pub mod host_pools;
pub mod location;
pub mod mapping;
pub mod plain;
pub mod pointers;
pub mod pool_settings;
pub mod pools;
pub mod ranges;
pub mod sharing;

use std::collections::BTreeMap;
use std::ops::Range;

use outboard_protocol::calls::IpcKey;

use crate::prelude::*;
use ranges::Ranges;

/// The page of NVIDIA's GPUs, and the granularity of the virtual memory calls.
pub const GRANULE_BYTES: u64 = 2 << 20;

#[derive(Clone)]
pub enum Origin {
    Plain,
    Pool(Id),
    /// Lives while a graph or an instance of one holds it, or while a launch has left it allocated.
    Graph {
        holders: u32,
        allocated: bool,
    },
    /// A variable of a module or library.
    Variable,
    /// By `cuMemMap`, with the devices that have access.
    Mapping {
        memory: Id,
        access: Vec<(CUdevice, CUmemAccess_flags)>,
    },
    /// Another process's: its key, where its chunks are mapped, and how often it was opened.
    Imported {
        key: IpcKey,
        chunks: Range<u64>,
        opened: u32,
    },
}

#[derive(Clone)]
pub struct Allocation {
    pub address: u64,
    pub len_bytes: u64,
    pub ordinal: CUdevice,
    /// The context that it dies with, if any.
    pub context: Id,
    pub origin: Origin,
    pub buffer_id: u64,
    /// Under which it has been offered to other processes.
    pub exported: Option<IpcKey>,
}

impl Allocation {
    pub fn new(address: u64, len_bytes: u64, ordinal: CUdevice, context: Id, origin: Origin) -> Allocation {
        Allocation { address, len_bytes, ordinal, context, origin, buffer_id: 0, exported: None }
    }

    pub fn end(&self) -> u64 {
        self.address + self.len_bytes
    }
}

#[derive(Default)]
pub struct Memory {
    /// Each session's free addresses.
    pub spaces: Vec<Ranges>,
    /// Each session's addresses to which nothing large has been uploaded.
    unwritten: Vec<Ranges>,
    /// By device.
    heaps: Vec<heap::Heap>,
    pub allocations: BTreeMap<u64, Allocation>,
    pub pools: pools::Pools,
    pub mappings: mapping::Mappings,
    /// The buffer ids of allocations that have `SYNC_MEMOPS` set.
    strict: outboard_base::Set<u64>,
}

impl Memory {
    pub fn add_session(&mut self, session: &Session) {
        self.spaces.push(Ranges::of(session.device_range.clone()));
        self.unwritten.push(Ranges::of(session.device_range.clone()));
    }

    pub fn is_first_upload(&mut self, session: &Session, span: Range<u64>) -> bool {
        self.unwritten[session.number].take_at(span.start, span.end - span.start).is_some()
    }

    pub fn add_device(&mut self, session: &'static Session, index: u32, memory_bytes: u64) {
        self.heaps.push(heap::Heap::new(session, index, memory_bytes));
    }

    pub fn find(&self, address: u64) -> Option<&Allocation> {
        self.allocations.range(..=address).next_back().map(|(_, found)| found).filter(|found| address < found.end())
    }

    /// Whether a range lies in one allocation, or in mappings that follow each other.
    pub fn covers(&self, range: &Range<u64>) -> bool {
        let next = |last: &&Allocation| {
            let mapped = |allocation: &&Allocation| matches!(allocation.origin, Origin::Mapping { .. });
            self.allocations.get(&last.end()).filter(|next| mapped(next) && mapped(last))
        };
        std::iter::successors(self.find(range.start), next).any(|allocation| range.end <= allocation.end())
    }
}

impl Client {
    /// The range of the driver's own device memory that holds an address, such as a variable that a kernel has told of.
    pub fn locate_in_driver(&mut self, context: &'static Context, address: u64) -> Outcome<Option<Range<u64>>> {
        if address == 0 || process()?.is_reserved(address) {
            return Ok(None);
        }
        match self.ask(context.target(), calls::LocateAddress { address }) {
            Ok(calls::AddressRange { start, len_bytes }) => Ok(Some(start..start.saturating_add(len_bytes))),
            Err(CUDA_ERROR_NOT_FOUND | CUDA_ERROR_INVALID_VALUE) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn add_allocation(&mut self, mut allocation: Allocation) -> u64 {
        let address = allocation.address;
        allocation.buffer_id = self.new_number();
        self.memory.allocations.insert(address, allocation);
        address
    }

    /// Takes an allocation out of the table, and out of other processes' reach.
    pub fn remove_allocation(&mut self, address: u64) -> Outcome<Allocation> {
        let allocation = self.memory.allocations.remove(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        if let Some(key) = allocation.exported {
            self.send(
                process()?.device(allocation.ordinal)?.session.target(),
                &calls::WithdrawExport { key }.into(),
                &[],
            )?;
        }
        Ok(allocation)
    }

    /// The context's work has finished.
    pub fn free_memory_of(&mut self, context: &Context) -> Outcome {
        let owned =
            Vec::from_iter(self.memory.allocations.values().filter(|it| it.context == context.id).map(|it| it.address));
        for address in owned {
            let allocation = self.remove_allocation(address)?;
            match allocation.origin {
                Origin::Plain => self.give_to_heap(context.ordinal, heap::extent(&allocation)),
                Origin::Imported { .. } => self.unmap_import(&allocation)?,
                _ => {}
            }
        }
        self.trim_heap(context.ordinal, 0).map(drop)
    }
}
