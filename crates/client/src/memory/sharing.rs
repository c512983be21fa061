//! Memory and events shared between processes of one tenant on one server. What the program passes from process to
//! process, in 64 bytes or in a file descriptor, is a note with a key that the other process's worker can redeem.

use std::os::fd::{BorrowedFd, IntoRawFd};

use outboard_protocol::calls::{Declaration, Exportable, IpcKey, MemoryProperties, frame};
use rustix::fs::MemfdFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::location::Home;
use super::mapping::{Physical, SHARED_WITH_HOST};
use super::pools::Pool;
use super::{Allocation, GRANULE_BYTES, Origin, heap};
use crate::device::device;
use crate::errors::say_once;
use crate::event::Event;
use crate::nccl;
use crate::order::Scope;
use crate::prelude::*;

type NoteBytes = [u8; 64];
/// Begins every note, and names its format.
const MARK: [u8; 4] = *b"OBN2";

#[derive(Serialize, Deserialize)]
struct MemoryNote {
    key: IpcKey,
    /// Of all the chunks that hold it.
    chunks_bytes: u64,
    offset: u64,
    len_bytes: u64,
    /// Stands for the device's UUID.
    device: [u8; 8],
}

fn write_note(note: &impl Serialize) -> NoteBytes {
    let mut bytes = MARK.to_vec();
    frame::encode(note, &mut bytes);
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

fn read_note<T: DeserializeOwned>(bytes: &NoteBytes) -> Outcome<T> {
    bytes.strip_prefix(&MARK).and_then(|mut note| frame::decode(&mut note).ok()).ok_or(CUDA_ERROR_INVALID_VALUE)
}

fn note_to_file(out: u64, note: &impl Serialize, kind: CUmemAllocationHandleType) -> Outcome {
    require(out != 0 && kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)?;
    let file =
        rustix::fs::memfd_create("outboard-handle", MemfdFlags::CLOEXEC).map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)?;
    rustix::io::write(&file, &write_note(note)).map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)?;
    Items::at(out).set(0, file.into_raw_fd())
}

fn note_from_file<T: DeserializeOwned>(file: u64, kind: CUmemAllocationHandleType) -> Outcome<T> {
    require(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && file as i32 >= 0)?;
    let mut bytes = [0; 64];
    // SAFETY: the program lends us the descriptor for this call.
    rustix::io::pread(unsafe { BorrowedFd::borrow_raw(file as i32) }, &mut bytes, 0)
        .map_err(|_| CUDA_ERROR_INVALID_VALUE)?;
    read_note(&bytes)
}

fn mark_of(ordinal: CUdevice) -> Outcome<[u8; 8]> {
    device(ordinal).map(|device| std::array::from_fn(|index| device.uuid[index] ^ device.uuid[index + 8]))
}

/// The device that a note names if this process sees it, else the current one.
fn device_marked(mark: [u8; 8]) -> Outcome<CUdevice> {
    let seen = (0..process()?.devices.len() as CUdevice).find(|ordinal| mark_of(*ordinal) == Ok(mark));
    seen.map_or_else(|| current().map(|context| context.ordinal), Ok)
}

impl Client {
    fn offer(&mut self, target: Target, what: Exportable) -> Outcome<IpcKey> {
        self.order.shares = true;
        self.ask(target, calls::ExportIpc { what }).map(|export| export.key)
    }

    fn redeem(&mut self, target: Target, request: impl Declaration<Answer = ()> + Into<Request>) -> Outcome {
        self.order.shares = true;
        match self.ask(target, request) {
            Err(CUDA_ERROR_NOT_FOUND) if self.unlocked(nccl::is_calling) => nccl::refuse_other_server(),
            Err(CUDA_ERROR_NOT_FOUND) => {
                say_once(format_args!(
                    "cannot open shared GPU memory or an event at {}: its owner has freed it, or uses another server or token; processes that share must use one server and one token",
                    target.session.server
                ));
                Err(CUDA_ERROR_INVALID_HANDLE)
            }
            other => other,
        }
    }

    fn export_allocation(&mut self, allocation: Allocation) -> Outcome<NoteBytes> {
        let chunks = self.heap(allocation.ordinal)?.chunks_under(&heap::extent(&allocation));
        let address = chunks.first().ok_or(CUDA_ERROR_INVALID_VALUE)?.start;
        let chunks_bytes = chunks.iter().map(|chunk| chunk.end - chunk.start).sum();
        let offset = allocation.address - address;
        let key = match allocation.exported {
            Some(key) => key,
            None => {
                let chunks = Exportable::Chunks { address, len_bytes: chunks_bytes };
                self.offer(device(allocation.ordinal)?.session.target(), chunks)?
            }
        };
        self.memory.allocations.entry(allocation.address).and_modify(|allocation| allocation.exported = Some(key));
        let (len_bytes, device) = (allocation.len_bytes, mark_of(allocation.ordinal)?);
        Ok(write_note(&MemoryNote { key, chunks_bytes, offset, len_bytes, device }))
    }

    fn import_allocation(&mut self, note: &NoteBytes, owner: Id) -> Outcome<u64> {
        let (MemoryNote { key, chunks_bytes, offset, len_bytes, .. }, context) = (read_note(note)?, current()?);
        for allocation in self.memory.allocations.values_mut() {
            match &mut allocation.origin {
                _ if allocation.exported == Some(key) => return Err(CUDA_ERROR_INVALID_CONTEXT),
                Origin::Imported { key: known, opened, .. } if *known == key => {
                    *opened += 1;
                    return Ok(allocation.address);
                }
                _ => {}
            }
        }
        require(chunks_bytes.is_multiple_of(GRANULE_BYTES) && offset.saturating_add(len_bytes) <= chunks_bytes)?;
        let space = &mut self.memory.spaces[context.session.number];
        let chunks = space.take(chunks_bytes, GRANULE_BYTES).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        let request = calls::ImportChunks { key, address: chunks.start, len_bytes: chunks_bytes };
        let imported = self.redeem(context.target(), request);
        imported.inspect_err(|_| self.memory.spaces[context.session.number].give(chunks.clone()))?;
        let (address, origin) = (chunks.start + offset, Origin::Imported { key, chunks, opened: 1 });
        Ok(self.add_allocation(Allocation::new(address, len_bytes, context.ordinal, owner, origin)))
    }

    /// For an imported allocation that has been removed, and that no work uses.
    pub(super) fn unmap_import(&mut self, allocation: &Allocation) -> Outcome {
        let Origin::Imported { chunks, .. } = &allocation.origin else { return Err(CUDA_ERROR_INVALID_VALUE) };
        let session = device(allocation.ordinal)?.session;
        self.memory.spaces[session.number].give(chunks.clone());
        self.send(
            session.target(),
            &calls::ReleaseChunks { address: chunks.start, len_bytes: chunks.end - chunks.start }.into(),
            &[],
        )
    }
}

pub fn export(out: &mut CUipcMemHandle, address: u64) -> Outcome {
    let mut client = lock()?;
    let allocation = client.memory.find(address).filter(|found| matches!(found.origin, Origin::Plain)).cloned();
    client
        .export_allocation(allocation.ok_or(CUDA_ERROR_INVALID_VALUE)?)
        .map(|note| out.reserved = note.map(|byte| byte as _))
}

pub fn open(out: &mut u64, handle: CUipcMemHandle, flags: u32) -> Outcome {
    require(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)?;
    lock()?.import_allocation(&handle.reserved.map(|byte| byte as _), current()?.id).map(|address| *out = address)
}

pub fn close(address: u64) -> Outcome {
    let mut client = lock()?;
    let Some(Allocation { origin: Origin::Imported { opened, .. }, ordinal, .. }) =
        client.memory.allocations.get_mut(&address)
    else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    *opened = opened.saturating_sub(1);
    if *opened > 0 {
        return Ok(());
    }
    let session = device(*ordinal)?.session;
    client.synchronize(Scope::Session(session))?;
    client.free_now(address)
}

pub fn export_event(out: &mut CUipcEventHandle, id: Id) -> Outcome {
    let mut client = lock()?;
    let event = *client.event(id)?;
    let key = client.offer(event.context.target(), Exportable::Event(event.backing.typed()?))?;
    out.reserved = write_note(&key).map(|byte| byte as _);
    Ok(())
}

pub fn open_event(out: &mut Id, handle: CUipcEventHandle) -> Outcome {
    let (key, context, mut client) = (read_note(&handle.reserved.map(|byte| byte as _))?, current()?, lock()?);
    let id = client.new_id(Kind::Event, context.session);
    client.redeem(context.target(), calls::CreateSharedEvent { id: id.typed()?, key: Some(key) })?;
    client.events.insert(id, Event::new(id, context, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING));
    *out = id;
    Ok(())
}

pub fn export_file(out: u64, id: Id, kind: CUmemAllocationHandleType, flags: u64) -> Outcome {
    let mut client = lock()?;
    let &mut Physical { len_bytes, ordinal, properties, exported, .. } = client.memory.mappings.get(id)?;
    require(flags == 0 && properties.handle_types & kind != 0)?;
    if client.is_open_to_host(id) {
        return refuse(SHARED_WITH_HOST);
    }
    let key = exported
        .map_or_else(|| client.offer(device(ordinal)?.session.target(), Exportable::Memory(id.typed()?)), Ok)?;
    client.memory.mappings.get(id)?.exported = Some(key);
    note_to_file(out, &(key, len_bytes, mark_of(ordinal)?, properties), kind)
}

pub fn import_file(out: &mut Id, file: u64, kind: CUmemAllocationHandleType) -> Outcome {
    let (key, len_bytes, mark, properties): (_, _, _, MemoryProperties) = note_from_file(file, kind)?;
    let (ordinal, mut client) = (device_marked(mark)?, lock()?);
    let session = device(ordinal)?.session;
    let id = client.new_id(Kind::Memory, session);
    client.redeem(session.target(), calls::ImportMemory { key, id: id.typed()? })?;
    let physical = Physical { len_bytes, ordinal, properties, handles: 1, mappings: 0, ours: false, exported: None };
    client.memory.mappings.physical.insert(id, physical);
    *out = id;
    Ok(())
}

/// A pool's memory is shared allocation by allocation, so the pool's own note only names its device.
pub fn export_pool(out: u64, id: Id, kind: CUmemAllocationHandleType, flags: u64) -> Outcome {
    let &mut Pool { home, handle_types, .. } = lock()?.memory.pools.get(id)?;
    require(flags == 0 && handle_types & kind != 0)?;
    let ordinal = home.device().map_or_else(|| refuse("sharing a pool of host memory with another process"), Ok)?;
    note_to_file(out, &mark_of(ordinal)?, kind)
}

pub fn import_pool(out: &mut Id, file: u64, kind: CUmemAllocationHandleType, flags: u64) -> Outcome {
    require(flags == 0)?;
    let ordinal = device_marked(note_from_file(file, kind)?)?;
    lock()?.add_pool(Pool::new(Home::on_device(ordinal), kind, 0, false)).map(|id| *out = id)
}

pub fn export_from_pool(out: &mut CUmemPoolPtrExportData, address: u64) -> Outcome {
    let mut client = lock()?;
    let allocation = client.memory.find(address).cloned().ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let Origin::Pool(pool) = allocation.origin else { return Err(CUDA_ERROR_INVALID_VALUE) };
    require(client.memory.pools.get(pool)?.handle_types != CU_MEM_HANDLE_TYPE_NONE)?;
    client.export_allocation(allocation).map(|note| out.reserved = note)
}

pub fn import_to_pool(out: &mut u64, id: Id, note: &CUmemPoolPtrExportData) -> Outcome {
    let mut client = lock()?;
    client.memory.pools.get(id)?;
    client.import_allocation(&note.reserved, Id::NONE).map(|address| *out = address)
}
