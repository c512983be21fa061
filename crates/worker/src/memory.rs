//! Device memory: the session's address range, the pieces of physical memory, and where each is mapped.
//!
//! It records enough to take any piece off the card and put it back as it was. A piece may be freed while it is away.

use std::collections::BTreeMap;
use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_abi::flat::Flat;
use outboard_base::Map;
use outboard_protocol::calls::{self, AddressRange, DeviceInfo, Kind, MemoryProperties, Raw};

use crate::credit::Account;
use crate::id::Id;
use crate::worker::{Outcome, Worker};
use crate::{Driver, Grant};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Piece {
    /// Of a heap, by its address.
    Chunk(u64),
    /// What the program made with `cuMemCreate`.
    Created(Id),
}

#[derive(Clone, Copy)]
pub struct Physical {
    /// Means nothing while it is away.
    pub handle: CUmemGenericAllocationHandle,
    pub len_bytes: u64,
    /// Absent if it is another process's.
    properties: Option<MemoryProperties>,
    away: bool,
    /// It is shared with another process, so it stays on the card.
    pub fixed: bool,
}

impl Physical {
    pub fn imported(handle: CUmemGenericAllocationHandle, len_bytes: u64) -> Physical {
        Physical { handle, len_bytes, properties: None, away: false, fixed: false }
    }

    /// The device that pays for it, unless it is the host's or another process's.
    pub fn payer(&self) -> Option<u32> {
        self.properties.filter(|it| it.location_type == CU_MEM_LOCATION_TYPE_DEVICE).map(|it| it.location_id as u32)
    }

    pub fn is_movable(&self, device: u32) -> bool {
        self.payer() == Some(device) && !self.away && !self.fixed
    }
}

struct Mapping {
    piece: Piece,
    len_bytes: u64,
    /// With the driver's numbers for devices.
    access: Vec<CUmemAccessDesc>,
}

pub struct Memory {
    range: Range<u64>,
    pub accounts: Vec<Account>,
    pub pieces: Map<Piece, Physical>,
    /// By address.
    mappings: BTreeMap<u64, Mapping>,
    mapped_at: Map<Piece, Vec<u64>>,
}

impl Memory {
    pub fn new(grant: &Grant) -> Memory {
        let accounts = grant.devices.iter().map(|device| Account::new(device.context_bytes)).collect();
        let (pieces, mappings, mapped_at) = Default::default();
        Memory { range: 0..0, accounts, pieces, mappings, mapped_at }
    }

    pub fn reserve(&mut self, driver: &Driver, base: u64, len_bytes: u64) -> Outcome {
        let address = made!(driver, cuMemAddressReserve(_, len_bytes as usize, 0, base, 0))?;
        // The driver takes the address only as a hint.
        if address != base {
            cu!(driver, cuMemAddressFree(address, len_bytes as usize))?;
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        self.range = base..base + len_bytes;
        Ok(())
    }

    pub fn learn(&mut self, devices: &[DeviceInfo]) {
        for (index, (account, device)) in self.accounts.iter_mut().zip(devices).enumerate() {
            let files = CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as usize;
            account.exportable = device.attributes[files] == Some(1);
            let reaches = |other: &u32| *other as usize == index || devices[*other as usize].peers[index];
            account.reached_by = (0..devices.len() as u32).filter(reaches).collect();
        }
    }

    pub fn account(&mut self, device: u32) -> Outcome<&mut Account> {
        self.accounts.get_mut(device as usize).ok_or(CUDA_ERROR_INVALID_DEVICE)
    }

    pub fn check(&self, address: u64, len_bytes: u64) -> Outcome {
        let inside = address >= self.range.start && len_bytes <= self.range.end.saturating_sub(address);
        if inside { Ok(()) } else { Err(CUDA_ERROR_INVALID_VALUE) }
    }

    pub fn physical(&self, piece: Piece) -> Outcome<Physical> {
        self.pieces.get(&piece).copied().ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// The chunks that make up a range, in order.
    pub fn chunks_in(&self, address: u64, len_bytes: u64) -> Outcome<Vec<Piece>> {
        self.check(address, len_bytes)?;
        let mut chunks = Vec::new();
        let mut next = address;
        while next < address + len_bytes {
            chunks.push(Piece::Chunk(next));
            next += self.physical(Piece::Chunk(next))?.len_bytes;
        }
        Ok(chunks)
    }

    /// What can be evicted from a device, the smallest last.
    pub fn movable(&self, device: u32) -> Vec<Piece> {
        let mut pieces = Vec::from_iter(self.pieces.iter().filter(|(_, physical)| physical.is_movable(device)));
        pieces.sort_unstable_by_key(|(piece, physical)| std::cmp::Reverse((physical.len_bytes, **piece)));
        pieces.into_iter().map(|(piece, _)| *piece).collect()
    }

    fn mappings_of(&self, piece: Piece) -> impl Iterator<Item = (u64, &Mapping)> {
        self.mapped_at.get(&piece).into_iter().flatten().map(|address| (*address, &self.mappings[address]))
    }
}

impl Worker {
    fn create_handle(&self, len_bytes: u64, wanted: MemoryProperties) -> Outcome<CUmemGenericAllocationHandle> {
        let id = match wanted.location_type {
            CU_MEM_LOCATION_TYPE_DEVICE => self.ordinal(wanted.location_id as u32)?,
            _ => wanted.location_id,
        };
        let mut properties = CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: wanted.handle_types,
            location: CUmemLocation::new(wanted.location_type, id),
            ..Default::default()
        };
        properties.allocFlags.compressionType = wanted.compression;
        properties.allocFlags.gpuDirectRDMACapable = wanted.rdma;
        properties.allocFlags.usage = wanted.usage;
        made!(self.driver, cuMemCreate(_, len_bytes as usize, &raw const properties, 0))
    }

    fn create_physical(&mut self, len_bytes: u64, wanted: MemoryProperties) -> Outcome<Physical> {
        let physical = Physical { handle: 0, len_bytes, properties: Some(wanted), away: false, fixed: false };
        let (payer, price) = (physical.payer(), i64::try_from(len_bytes).map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?);
        payer.map_or(Ok(()), |device| self.charge(device, price))?;
        let handle = match payer {
            Some(_) => self.create_handle(len_bytes, wanted),
            None => self.with_host_memory(len_bytes, |worker| worker.create_handle(len_bytes, wanted)),
        };
        let handle = handle.inspect_err(|_| _ = payer.map(|device| self.charge(device, -price)))?;
        Ok(Physical { handle, ..physical })
    }

    pub fn release_physical(&mut self, piece: Piece, physical: Physical) -> Outcome {
        if !physical.away {
            cu!(self.driver, cuMemRelease(physical.handle))?;
        }
        let Some(device) = physical.payer() else {
            physical.properties.inspect(|_| self.free_host_memory(physical.len_bytes));
            return Ok(());
        };
        if physical.away {
            self.swap.forget(device, piece);
            self.memory.account(device)?.away_bytes -= physical.len_bytes;
        } else if physical.fixed {
            self.change_fixed(device, -(physical.len_bytes as i64))?;
        }
        self.charge(device, -(physical.len_bytes as i64))
    }

    /// Unmaps and releases a piece whose bytes have been saved.
    pub fn take_away(&mut self, piece: Piece) -> Outcome {
        let physical = self.memory.physical(piece)?;
        for (address, mapping) in self.memory.mappings_of(piece) {
            cu!(self.driver, cuMemUnmap(address, mapping.len_bytes as usize))?;
        }
        cu!(self.driver, cuMemRelease(physical.handle))?;
        self.memory.account(physical.payer().ok_or(CUDA_ERROR_INVALID_VALUE)?)?.away_bytes += physical.len_bytes;
        self.memory.pieces.insert(piece, Physical { away: true, ..physical });
        Ok(())
    }

    /// Gives a piece that is away new memory, with its old addresses and rights. On failure it is still away.
    pub fn put_back(&mut self, piece: Piece) -> Outcome<Physical> {
        let (driver, old) = (self.driver, self.memory.physical(piece)?);
        let (properties, device) = old.properties.zip(old.payer()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let physical = Physical { handle: self.create_handle(old.len_bytes, properties)?, away: false, ..old };
        let mapped = self.memory.mappings_of(piece).try_for_each(|(address, Mapping { len_bytes, access, .. })| {
            cu!(driver, cuMemMap(address, *len_bytes as usize, 0, physical.handle, 0))?;
            match access.len() {
                0 => Ok(()),
                count => cu!(driver, cuMemSetAccess(address, *len_bytes as usize, access.as_ptr(), count)),
            }
        });
        if let Err(error) = mapped {
            self.memory.mappings_of(piece).for_each(|(at, it)| _ = cu!(driver, cuMemUnmap(at, it.len_bytes as usize)));
            return cu!(driver, cuMemRelease(physical.handle)).and(Err(error));
        }
        let account = self.memory.account(device)?;
        account.away_bytes -= physical.len_bytes;
        account.arriving_bytes += physical.len_bytes;
        self.memory.pieces.insert(piece, physical);
        Ok(physical)
    }

    pub fn back(&mut self, device: u32, address: u64, chunk_bytes: u64, count: u32) -> Outcome {
        // Any allocation may be shared with another process later.
        let exportable = self.memory.account(device)?.exportable;
        let handle_types = if exportable { CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR } else { CU_MEM_HANDLE_TYPE_NONE };
        let properties = MemoryProperties::on_device(device, handle_types);
        let len_bytes = chunk_bytes.saturating_mul(count.into());
        self.map_chunks(device, address, len_bytes, |worker| worker.create_physical(chunk_bytes, properties))
    }

    /// Maps chunks in a row, for a device and all that can reach it. On failure, leaves none.
    pub fn map_chunks(
        &mut self,
        device: u32,
        address: u64,
        len_bytes: u64,
        mut next: impl FnMut(&mut Worker) -> Outcome<Physical>,
    ) -> Outcome {
        self.memory.check(address, len_bytes)?;
        let access = Vec::from_iter(self.memory.account(device)?.reached_by.iter().map(|device| {
            let location = flat::CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, *device as i32);
            Raw(flat::CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE })
        }));
        let mut mapped_bytes = 0;
        let mut map_all = || {
            while mapped_bytes < len_bytes {
                let chunk = next(self)?;
                let at = address + mapped_bytes;
                let mapped = match (1..=len_bytes - mapped_bytes).contains(&chunk.len_bytes) {
                    true => self.map_piece(Piece::Chunk(at), chunk, at, chunk.len_bytes),
                    false => Err(CUDA_ERROR_INVALID_VALUE),
                };
                mapped.inspect_err(|_| _ = self.release_physical(Piece::Chunk(at), chunk))?;
                self.memory.pieces.insert(Piece::Chunk(at), chunk);
                mapped_bytes += chunk.len_bytes;
            }
            self.set_access(address, len_bytes, &access)
        };
        map_all().inspect_err(|_| _ = self.unback(address, mapped_bytes))
    }

    /// No work uses the chunks any more: unmapping does not wait for it.
    pub fn unback(&mut self, address: u64, len_bytes: u64) -> Outcome {
        self.memory.chunks_in(address, len_bytes)?.into_iter().try_for_each(|chunk| self.release(chunk))
    }

    /// Describes device memory that the driver has placed by itself.
    pub fn locate_address(&mut self, address: u64) -> Outcome {
        let (mut start, mut len_bytes) = (0, 0);
        cu!(self.driver, cuMemGetAddressRange_v2(&raw mut start, &raw mut len_bytes, address))?;
        self.answer::<calls::LocateAddress>(AddressRange { start, len_bytes: len_bytes as u64 })
    }

    fn release(&mut self, piece: Piece) -> Outcome {
        let physical = self.memory.physical(piece)?;
        for address in self.memory.mapped_at.get(&piece).cloned().unwrap_or_default() {
            self.unmap_one(address)?;
        }
        self.memory.mapped_at.remove(&piece);
        self.memory.pieces.remove(&piece);
        self.release_physical(piece, physical)
    }

    pub fn create_memory(&mut self, id: Id, len_bytes: u64, properties: MemoryProperties) -> Outcome {
        if !id.is(Kind::Memory) || self.memory.pieces.contains_key(&Piece::Created(id)) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let physical = self.create_physical(len_bytes, properties)?;
        self.memory.pieces.insert(Piece::Created(id), physical);
        Ok(())
    }

    /// The client releases memory only when nothing maps it.
    pub fn release_memory(&mut self, id: Id) -> Outcome {
        self.release(Piece::Created(id))
    }

    pub fn map(&mut self, id: Id, address: u64, len_bytes: u64) -> Outcome {
        self.memory.check(address, len_bytes)?;
        self.map_piece(Piece::Created(id), self.memory.physical(Piece::Created(id))?, address, len_bytes)
    }

    fn map_piece(&mut self, piece: Piece, physical: Physical, address: u64, len_bytes: u64) -> Outcome {
        cu!(self.driver, cuMemMap(address, len_bytes as usize, 0, physical.handle, 0))?;
        self.memory.mappings.insert(address, Mapping { piece, len_bytes, access: Vec::new() });
        self.memory.mapped_at.entry(piece).or_default().push(address);
        Ok(())
    }

    /// The client unmaps what the program has mapped one mapping at a time.
    pub fn unmap(&mut self, address: u64, len_bytes: u64) -> Outcome {
        match self.memory.mappings.get(&address) {
            Some(Mapping { piece: Piece::Created(_), len_bytes: whole, .. }) if *whole == len_bytes => {
                self.unmap_one(address)
            }
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    fn unmap_one(&mut self, address: u64) -> Outcome {
        let Mapping { piece, len_bytes, .. } = self.memory.mappings.remove(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        self.host.forget_mirror(address);
        self.memory.mapped_at.entry(piece).or_default().retain(|other| *other != address);
        if self.memory.physical(piece)?.away {
            Ok(())
        } else {
            cu!(self.driver, cuMemUnmap(address, len_bytes as usize))
        }
    }

    pub fn unmirror_mapping(&mut self, address: u64) -> Outcome {
        self.memory.mappings.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        self.host.forget_mirror(address);
        Ok(())
    }

    pub fn mirror_mapping(&mut self, address: u64, location: flat::CUmemLocation) -> Outcome {
        let &Mapping { piece, len_bytes, .. } = self.memory.mappings.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let is_host = |kind| matches!(kind, CU_MEM_LOCATION_TYPE_HOST | CU_MEM_LOCATION_TYPE_HOST_NUMA);
        let properties = self.memory.physical(piece)?.properties;
        if !(properties.is_some_and(|it| is_host(it.location_type)) && is_host(location.type_)) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        // Patches are stored here, whatever the program may do.
        let access = flat::CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        cu!(self.driver, cuMemSetAccess(address, len_bytes as usize, access.as_c_ptr(), 1))?;
        // SAFETY: the driver has just opened the mapping to the host. Nothing else changes the host's access, and
        // `unmap_one` forgets the mirror first.
        unsafe { self.host.mirror(address, len_bytes) };
        self.report_all();
        Ok(())
    }

    /// For devices only.
    pub fn set_access(&mut self, address: u64, len_bytes: u64, access: &[Raw<flat::CUmemAccessDesc>]) -> Outcome {
        self.memory.check(address, len_bytes)?;
        let renumbered = |&Raw(access): &Raw<flat::CUmemAccessDesc>| {
            if access.location.type_ != CU_MEM_LOCATION_TYPE_DEVICE {
                return Err(CUDA_ERROR_INVALID_VALUE);
            }
            let location = CUmemLocation::new(access.location.type_, self.ordinal(access.location.id() as u32)?);
            Ok(CUmemAccessDesc { location, flags: access.flags })
        };
        let access = access.iter().map(renumbered).collect::<Outcome<Vec<_>>>()?;
        cu!(self.driver, cuMemSetAccess(address, len_bytes as usize, access.as_ptr(), access.len()))?;
        let whom = |access: &CUmemAccessDesc| (access.location.type_, access.location.id());
        for (_, mapping) in self.memory.mappings.range_mut(address..address + len_bytes) {
            mapping.access.retain(|old| access.iter().all(|new| whom(new) != whom(old)));
            mapping.access.extend(access.iter().filter(|new| new.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE));
        }
        Ok(())
    }
}
