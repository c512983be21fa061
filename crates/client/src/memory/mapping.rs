//! The program's own virtual memory calls. Its reservations are parts of the session's range, and its memory is paid
//! from the same credit as the heap's.

use std::collections::BTreeMap;

use outboard_base::Set;
use outboard_protocol::calls::{IpcKey, MemoryProperties};

use super::location::{HOST, Home, check_handle_types, grant, user_at};
use super::{Allocation, GRANULE_BYTES, Origin};
use crate::device::device;
use crate::memo::Effect;
use crate::nccl;
use crate::prelude::*;

/// Each process would have a mirror of its own, and miss the others' stores.
pub const SHARED_WITH_HOST: &str = "access by the CPU to memory from cuMemCreate that is shared between processes";

pub struct Physical {
    pub len_bytes: u64,
    /// For host memory, any device of its server.
    pub ordinal: CUdevice,
    pub properties: MemoryProperties,
    /// The program's references, and its mappings. The memory goes with the last of either.
    pub handles: u32,
    pub mappings: u32,
    /// False if another process pays for it.
    pub ours: bool,
    pub exported: Option<IpcKey>,
}

impl Physical {
    pub fn is_on_host(&self) -> bool {
        self.properties.location_type != CU_MEM_LOCATION_TYPE_DEVICE
    }
}

#[derive(Default)]
pub struct Mappings {
    /// Each one's end and session, by start.
    reservations: BTreeMap<u64, (u64, usize)>,
    pub physical: Map<Id, Physical>,
    /// Each array, and memory that it has been given. That counts as a mapping for as long as the array lives.
    lent: Set<(Id, Id)>,
}

impl Mappings {
    /// By a handle that the program holds.
    pub fn get(&mut self, id: Id) -> Outcome<&mut Physical> {
        self.physical.get_mut(&id).filter(|physical| physical.handles > 0).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    pub fn lend_to_array(&mut self, array: Id, memory: Id) {
        if self.lent.insert((array, memory)) {
            self.physical.entry(memory).and_modify(|physical| physical.mappings += 1);
        }
    }

    pub fn is_on_host(&self, id: Id) -> bool {
        self.physical.get(&id).is_some_and(Physical::is_on_host)
    }

    pub fn handle_types(&self, id: Id) -> u32 {
        self.physical.get(&id).map_or(0, |physical| physical.properties.handle_types)
    }
}

fn granular(value: u64) -> Outcome {
    require(value > 0 && value.is_multiple_of(GRANULE_BYTES))
}

impl Client {
    fn release_if_unused(&mut self, id: Id) -> Outcome {
        let unused = |physical: &Physical| physical.handles == 0 && physical.mappings == 0;
        if !self.memory.mappings.physical.get(&id).is_some_and(unused) {
            return Ok(());
        }
        let physical = self.memory.mappings.physical.remove(&id).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let target = device(physical.ordinal)?.session.target();
        physical.exported.map_or(Ok(()), |key| self.send(target, &calls::WithdrawExport { key }.into(), &[]))?;
        self.send(target, &calls::ReleaseMemory { id: id.typed()? }.into(), &[])?;
        self.refund(physical.ordinal, if physical.ours && !physical.is_on_host() { physical.len_bytes } else { 0 })
    }

    fn end_mapping(&mut self, memory: Id) -> Outcome {
        self.memory.mappings.physical.entry(memory).and_modify(|physical| physical.mappings -= 1);
        self.release_if_unused(memory)
    }

    /// For an array that has been destroyed.
    pub fn release_array_memory(&mut self, array: Id) -> Outcome {
        let lent = Vec::from_iter(self.memory.mappings.lent.extract_if(|lent| lent.0 == array));
        lent.into_iter().try_for_each(|(_, memory)| self.end_mapping(memory))
    }

    pub(super) fn is_open_to_host(&self, id: Id) -> bool {
        let maps_it = |it: &&Allocation| matches!(it.origin, Origin::Mapping { memory, .. } if memory == id);
        self.memory.mappings.is_on_host(id)
            && self.memory.allocations.values().filter(maps_it).any(|it| self.host.find(it.address).is_some())
    }

    fn set_host_access(&mut self, mapping: &Allocation, access: CUmemAccessDesc) -> Outcome {
        let Origin::Mapping { memory, .. } = mapping.origin else { return Ok(()) };
        let physical = self.memory.mappings.physical.get(&memory).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let (shared, shareable) =
            (!physical.ours || physical.exported.is_some(), physical.properties.handle_types != 0);
        match access.flags {
            CU_MEM_ACCESS_FLAGS_PROT_NONE => self.close_to_host(mapping.address),
            // Only its kernels use the memory through which NCCL's ranks meet, though it asks for the host too.
            _ if shareable && self.unlocked(nccl::is_calling) => Ok(()),
            _ if shared => refuse(SHARED_WITH_HOST),
            _ => self.open_to_host(
                device(mapping.ordinal)?.primary,
                mapping.address,
                mapping.len_bytes,
                (&access.location).into(),
            ),
        }
    }

    /// The mappings that make up exactly this range.
    fn mappings_in(&self, address: u64, len_bytes: usize) -> Outcome<Vec<Allocation>> {
        let end = address.checked_add(len_bytes as u64).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let found = Vec::from_iter(self.memory.allocations.range(address..end).map(|(_, found)| found.clone()));
        let reached = found.iter().try_fold(address, |at, found| {
            (found.address == at && matches!(found.origin, Origin::Mapping { .. })).then(|| found.end())
        });
        require(len_bytes > 0 && reached == Some(end)).map(|()| found)
    }
}

pub fn granularity(out: &mut usize, properties: &CUmemAllocationProp, option: u32) -> Outcome {
    require(
        option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED && properties.location.type_ != CU_MEM_LOCATION_TYPE_INVALID,
    )?;
    *out = GRANULE_BYTES as usize;
    Ok(())
}

pub fn reserve(out: &mut u64, len_bytes: usize, alignment: usize, hint: u64, flags: u64) -> Outcome {
    let (len, alignment) = (len_bytes as u64, alignment as u64);
    granular(len).and(require(flags == 0 && (alignment == 0 || alignment.is_power_of_two())))?;
    let session = current().map_or(device(0)?.session, |context| context.session).number;
    let (mut client, alignment) = (lock()?, alignment.max(GRANULE_BYTES));
    let space = &mut client.memory.spaces[session];
    let hinted = hint.is_multiple_of(alignment).then(|| space.take_at(hint, len)).flatten();
    let range = hinted.or_else(|| space.take(len, alignment)).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    client.memory.mappings.reservations.insert(range.start, (range.end, session));
    *out = range.start;
    Ok(())
}

pub fn unreserve(address: u64, len_bytes: usize) -> Outcome {
    let mut client = lock()?;
    let &(end, session) = client.memory.mappings.reservations.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    require(end - address == len_bytes as u64 && client.memory.allocations.range(address..end).next().is_none())?;
    client.memory.mappings.reservations.remove(&address);
    client.memory.spaces[session].give(address..end);
    Ok(())
}

pub fn create(out: &mut Id, len_bytes: usize, wanted: &CUmemAllocationProp, flags: u64) -> Outcome {
    let (home, len_bytes) = (Home::new(&wanted.location, wanted.type_)?, len_bytes as u64);
    require(home.kind == CU_MEM_ALLOCATION_TYPE_PINNED)?;
    let device = device(home.device().unwrap_or(current().map_or(0, |context| context.ordinal)))?;
    granular(len_bytes).and(require(flags == 0)).and(check_handle_types(wanted.requestedHandleTypes))?;
    let properties = MemoryProperties {
        location_type: home.location_type,
        location_id: home.device().map_or(home.id, |_| device.index as i32),
        handle_types: wanted.requestedHandleTypes,
        compression: wanted.allocFlags.compressionType,
        rdma: wanted.allocFlags.gpuDirectRDMACapable,
        usage: wanted.allocFlags.usage,
    };
    let mut client = lock()?;
    let id = client.new_id(Kind::Memory, device.session);
    let (target, request) = (device.session.target(), calls::CreateMemory { id: id.typed()?, len_bytes, properties });
    if home.device().is_some() {
        client.spend(device.ordinal, len_bytes)?;
        let created =
            client.remember(("cuMemCreate", device.model, properties), Effect::Changes, target, &request.into(), &[]);
        created.inspect_err(|_| _ = client.refund(device.ordinal, len_bytes))?;
    } else {
        // No credit vouches for the server's host memory.
        client.ask(target, request)?;
    }
    let physical = Physical {
        len_bytes,
        ordinal: device.ordinal,
        properties,
        handles: 1,
        mappings: 0,
        ours: true,
        exported: None,
    };
    client.memory.mappings.physical.insert(id, physical);
    *out = id;
    home.device().map_or(Ok(()), |ordinal| client.refill_credit(ordinal))
}

pub fn release(id: Id) -> Outcome {
    let mut client = lock()?;
    client.memory.mappings.get(id)?.handles -= 1;
    client.release_if_unused(id)
}

pub fn map(address: u64, len_bytes: usize, offset: usize, id: Id, flags: u64) -> Outcome {
    let (mut client, len_bytes) = (lock()?, len_bytes as u64);
    granular(address).and(granular(len_bytes)).and(require(flags == 0))?;
    let end = address.checked_add(len_bytes).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let &mut Physical { ordinal, len_bytes: whole_bytes, .. } = client.memory.mappings.get(id)?;
    // NVIDIA's driver answers so too.
    if offset != 0 {
        return Err(CUDA_ERROR_NOT_SUPPORTED);
    }
    let session = device(ordinal)?.session;
    let reservation =
        client.memory.mappings.reservations.range(..=address).next_back().filter(|(_, reserved)| end <= reserved.0);
    if reservation.ok_or(CUDA_ERROR_INVALID_VALUE)?.1.1 != session.number {
        drop(client);
        if nccl::is_calling() {
            return nccl::refuse_other_server();
        }
        return refuse("mapping memory of one server into addresses reserved for another");
    }
    require(client.memory.allocations.range(..end).next_back().is_none_or(|(_, before)| before.end() <= address))?;
    client.submit(
        session.target(),
        &calls::MapMemory { id: id.typed()?, address, len_bytes }.into(),
        &[],
        len_bytes == whole_bytes,
    )?;
    client.memory.mappings.get(id)?.mappings += 1;
    client.add_allocation(Allocation::new(
        address,
        len_bytes,
        ordinal,
        Id::NONE,
        Origin::Mapping { memory: id, access: Vec::new() },
    ));
    Ok(())
}

/// The program has waited for the work that used the range.
pub fn unmap(address: u64, len_bytes: usize) -> Outcome {
    let mut client = lock()?;
    for Allocation { address, len_bytes, ordinal, origin, .. } in client.mappings_in(address, len_bytes)? {
        client.close_to_host(address)?;
        client.remove_allocation(address)?;
        client.send(device(ordinal)?.session.target(), &calls::UnmapMemory { address, len_bytes }.into(), &[])?;
        if let Origin::Mapping { memory, .. } = origin {
            client.end_mapping(memory)?;
        }
    }
    Ok(())
}

pub fn set_access(address: u64, len_bytes: usize, wanted: Items<CUmemAccessDesc>, count: usize) -> Outcome {
    let (mut client, wanted) = (lock()?, wanted.read(count)?);
    let mut mappings = client.mappings_in(address, len_bytes)?;
    require(count > 0)?;
    for mapping in &mut mappings {
        let Origin::Mapping { access, memory } = &mut mapping.origin else { continue };
        let owner = if client.memory.mappings.is_on_host(*memory) { HOST } else { mapping.ordinal };
        wanted.iter().try_for_each(|wanted| grant(access, owner, wanted))?;
    }
    let (session, mut access) = (device(mappings[0].ordinal)?.session, Vec::new());
    for wanted in wanted {
        let Ok(user) = device(user_at(&wanted.location)?) else {
            mappings.iter().try_for_each(|mapping| client.set_host_access(mapping, wanted))?;
            continue;
        };
        if user.session.number != session.number {
            return Err(CUDA_ERROR_INVALID_DEVICE);
        }
        let location = flat::CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, user.index as i32);
        access.push(Raw(flat::CUmemAccessDesc { location, flags: wanted.flags }));
    }
    if !access.is_empty() {
        client.send(
            session.target(),
            &calls::SetAccess { address, len_bytes: len_bytes as u64, access }.into(),
            &[],
        )?;
    }
    client.memory.allocations.extend(mappings.into_iter().map(|mapping| (mapping.address, mapping)));
    Ok(())
}

pub fn access(out: &mut u64, location: &CUmemLocation, address: u64) -> Outcome {
    let (user, client) = (user_at(location)?, lock()?);
    let Some(Allocation { origin: Origin::Mapping { access, .. }, .. }) = client.memory.find(address) else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    *out = access.iter().find(|(device, _)| *device == user).map_or(0, |(_, flags)| (*flags).into());
    Ok(())
}

pub fn retain(out: &mut Id, address: u64) -> Outcome {
    let mut client = lock()?;
    let Some(&Allocation { origin: Origin::Mapping { memory, .. }, .. }) = client.memory.find(address) else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    client.memory.mappings.physical.entry(memory).and_modify(|physical| physical.handles += 1);
    *out = memory;
    Ok(())
}

pub fn properties(out: &mut CUmemAllocationProp, id: Id) -> Outcome {
    let &mut Physical { ordinal, properties, .. } = lock()?.memory.mappings.get(id)?;
    let at = if properties.location_type == CU_MEM_LOCATION_TYPE_DEVICE { ordinal } else { properties.location_id };
    *out = CUmemAllocationProp {
        type_: CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: properties.handle_types,
        location: CUmemLocation::new(properties.location_type, at),
        ..Default::default()
    };
    out.allocFlags.compressionType = properties.compression;
    out.allocFlags.gpuDirectRDMACapable = properties.rdma;
    out.allocFlags.usage = properties.usage;
    Ok(())
}
