//! Device memory: the session's address range, the chunks behind it, and the credit that they are paid from.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_wire::frame::Raw;
use outboard_wire::request::MemoryProperties;
use outboard_wire::shapes::DeviceInfo;
use outboard_wire::{Id, Kind, Map};

use crate::Driver;
use crate::worker::{Outcome, Worker};

/// Left free on the card for what the driver allocates on its own: code, stacks and graphs.
const HEADROOM_BYTES: u64 = 128 << 20;

/// Physical memory, and the device that pays for it, unless it is the host's or another process's.
#[derive(Clone, Copy)]
pub struct Physical {
    pub handle: CUmemGenericAllocationHandle,
    pub len_bytes: u64,
    pub payer: Option<u32>,
}

#[derive(Clone, Default)]
struct Account {
    granted_bytes: u64,
    spent_bytes: u64,
    exportable: bool,
    /// The device itself, and those that can reach its memory.
    reached_by: Vec<u32>,
}

pub struct Memory {
    range: Range<u64>,
    accounts: Vec<Account>,
    /// By address.
    pub chunks: Map<u64, Physical>,
    /// What the program made with `cuMemCreate`.
    pub created: Map<Id, Physical>,
}

impl Memory {
    pub fn new(devices: usize) -> Memory {
        Memory {
            range: 0..0,
            accounts: vec![Account::default(); devices],
            chunks: Map::default(),
            created: Map::default(),
        }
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

    fn account(&mut self, device: u32) -> Outcome<&mut Account> {
        self.accounts.get_mut(device as usize).ok_or(CUDA_ERROR_INVALID_DEVICE)
    }

    pub fn check(&self, address: u64, len_bytes: u64) -> Outcome {
        let inside = address >= self.range.start && len_bytes <= self.range.end.saturating_sub(address);
        if inside { Ok(()) } else { Err(CUDA_ERROR_INVALID_VALUE) }
    }
}

impl Worker {
    /// What the card really has left for this session's new credit. Programs outside the pool may have taken some
    /// of what the server counts on.
    fn room_on_card(&mut self, device: u32) -> Outcome<u64> {
        let Some(&context) = self.contexts.iter().find(|(_, context)| context.device == device).map(|(id, _)| id)
        else {
            return Ok(u64::MAX);
        };
        self.enter(context)?;
        let mut total = 0;
        let free: usize = made!(self.driver, cuMemGetInfo_v2(_, &raw mut total))?;
        let account = self.memory.account(device)?;
        let headroom = HEADROOM_BYTES.min(total as u64 / 256);
        Ok((free as u64).saturating_sub(headroom + account.granted_bytes - account.spent_bytes))
    }

    pub fn ask_credit(&mut self, device: u32, need_bytes: u64, want_bytes: u64) -> Outcome {
        self.memory.account(device)?;
        let room = self.room_on_card(device)?;
        let granted = match need_bytes <= room {
            true => self.supervisor.request_memory(device as usize, need_bytes, want_bytes.clamp(need_bytes, room)),
            false => 0,
        };
        self.memory.account(device)?.granted_bytes += granted;
        self.answer(granted)
    }

    pub fn return_credit(&mut self, device: u32, bytes: u64) -> Outcome {
        let account = self.memory.account(device)?;
        let bytes = bytes.min(account.granted_bytes - account.spent_bytes);
        account.granted_bytes -= bytes;
        self.supervisor.return_memory(device as usize, bytes);
        Ok(())
    }

    pub fn available_memory(&mut self, device: u32) -> Outcome {
        self.memory.account(device)?;
        let bytes = self.room_on_card(device)?.min(self.supervisor.available_memory(device as usize));
        self.answer(bytes)
    }

    pub fn charge(&mut self, device: u32, bytes: i64) -> Outcome {
        let account = self.memory.account(device)?;
        let spent = account.spent_bytes.checked_add_signed(bytes).filter(|spent| *spent <= account.granted_bytes);
        account.spent_bytes = spent.ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        self.supervisor.report_memory(device as usize, account.spent_bytes);
        Ok(())
    }

    fn create_physical(&mut self, len_bytes: u64, wanted: MemoryProperties) -> Outcome<Physical> {
        let payer = (wanted.location_type == CU_MEM_LOCATION_TYPE_DEVICE).then_some(wanted.location_id as u32);
        let id = payer.map_or(Ok(wanted.location_id), |device| self.ordinal(device))?;
        let mut properties = CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: wanted.handle_types,
            location: CUmemLocation::new(wanted.location_type, id),
            ..Default::default()
        };
        properties.allocFlags.compressionType = wanted.compression;
        properties.allocFlags.gpuDirectRDMACapable = wanted.rdma;
        properties.allocFlags.usage = wanted.usage;
        let price = i64::try_from(len_bytes).map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?;
        payer.map_or(Ok(()), |device| self.charge(device, price))?;
        let handle = made!(self.driver, cuMemCreate(_, len_bytes as usize, &raw const properties, 0));
        let handle = handle.inspect_err(|_| _ = payer.map(|device| self.charge(device, -price)))?;
        Ok(Physical { handle, len_bytes, payer })
    }

    pub fn release_physical(&mut self, physical: Physical) -> Outcome {
        cu!(self.driver, cuMemRelease(physical.handle))?;
        physical.payer.map_or(Ok(()), |device| self.charge(device, -(physical.len_bytes as i64)))
    }

    pub fn back(&mut self, device: u32, address: u64, chunk_bytes: u64, count: u32) -> Outcome {
        // Any allocation may be shared with another process later.
        let exportable = self.memory.account(device)?.exportable;
        let properties = MemoryProperties {
            location_type: CU_MEM_LOCATION_TYPE_DEVICE,
            location_id: device as i32,
            handle_types: if exportable { CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR } else { CU_MEM_HANDLE_TYPE_NONE },
            compression: 0,
            rdma: 0,
            usage: 0,
        };
        self.map_chunks(device, address, chunk_bytes, count, |worker| worker.create_physical(chunk_bytes, properties))
    }

    /// Maps chunks in a row, for a device and all that can reach it. On failure, leaves none.
    pub fn map_chunks(
        &mut self,
        device: u32,
        address: u64,
        chunk_bytes: u64,
        count: u32,
        mut next: impl FnMut(&mut Worker) -> Outcome<Physical>,
    ) -> Outcome {
        let len_bytes = chunk_bytes.saturating_mul(count.into());
        self.memory.check(address, len_bytes)?;
        let access = Vec::from_iter(self.memory.account(device)?.reached_by.iter().map(|device| {
            let location = CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, *device as i32);
            Raw(CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE })
        }));
        let mut mapped = 0;
        let all = (0..u64::from(count)).try_for_each(|index| {
            let (chunk, at) = (next(self)?, address + index * chunk_bytes);
            let map = cu!(self.driver, cuMemMap(at, chunk_bytes as usize, 0, chunk.handle, 0));
            map.inspect_err(|_| _ = self.release_physical(chunk))?;
            self.memory.chunks.insert(at, chunk);
            mapped += 1;
            Ok(())
        });
        all.and_then(|()| self.set_access(address, len_bytes, &access))
            .inspect_err(|_| _ = self.unback(address, mapped))
    }

    /// No work uses the chunks any more: unmapping does not wait for it.
    pub fn unback(&mut self, mut address: u64, count: u32) -> Outcome {
        for _ in 0..count {
            let chunk = self.memory.chunks.remove(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
            cu!(self.driver, cuMemUnmap(address, chunk.len_bytes as usize))?;
            self.release_physical(chunk)?;
            address += chunk.len_bytes;
        }
        Ok(())
    }

    pub fn create_memory(&mut self, id: Id, len_bytes: u64, properties: MemoryProperties) -> Outcome {
        if !id.is(Kind::Memory) || self.memory.created.contains_key(&id) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let physical = self.create_physical(len_bytes, properties)?;
        self.memory.created.insert(id, physical);
        Ok(())
    }

    pub fn created(&self, id: Id) -> Outcome<Physical> {
        self.memory.created.get(&id).copied().ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// The client releases memory only when nothing maps it.
    pub fn release_memory(&mut self, id: Id) -> Outcome {
        let physical = self.memory.created.remove(&id).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        self.release_physical(physical)
    }

    pub fn map(&mut self, id: Id, address: u64, len_bytes: u64) -> Outcome {
        self.memory.check(address, len_bytes)?;
        let handle = self.created(id)?.handle;
        cu!(self.driver, cuMemMap(address, len_bytes as usize, 0, handle, 0))
    }

    pub fn unmap(&mut self, address: u64, len_bytes: u64) -> Outcome {
        self.memory.check(address, len_bytes)?;
        cu!(self.driver, cuMemUnmap(address, len_bytes as usize))
    }

    pub fn set_access(&mut self, address: u64, len_bytes: u64, access: &[Raw<CUmemAccessDesc>]) -> Outcome {
        self.memory.check(address, len_bytes)?;
        let renumbered = |&Raw(mut access): &Raw<CUmemAccessDesc>| {
            if access.location.type_ == CU_MEM_LOCATION_TYPE_DEVICE {
                access.location = CUmemLocation::new(access.location.type_, self.ordinal(access.location.id() as u32)?);
            }
            Ok(access)
        };
        let access = access.iter().map(renumbered).collect::<Outcome<Vec<_>>>()?;
        cu!(self.driver, cuMemSetAccess(address, len_bytes as usize, access.as_ptr(), access.len()))
    }
}
