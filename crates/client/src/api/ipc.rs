//! Memory and events that are shared between processes of one tenant on one server.
//!
//! The program passes a handle from process to process, in 64 bytes or in a file descriptor. That handle holds the key
//! of an export, which the other process's worker can import.

use std::os::fd::{BorrowedFd, OwnedFd};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    self, ContextId, Declaration, EventId, Exportable, IpcKey, MemoryId, MemoryProperties, PoolId, Request, frame,
};
use rustix::fs::MemfdFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::api::virtual_memory::{self, SHARED_WITH_HOST};
use crate::api::wait;
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, refuse, require, warn_once};
use crate::memory::allocations::{Allocation, Origin};
use crate::memory::allocator;
use crate::memory::credit::GRANULE_BYTES;
use crate::memory::location::Placement;
use crate::memory::mappings::PhysicalMemory;
use crate::memory::pools::Pool;
use crate::nccl;
use crate::objects::events::Event;
use crate::process::connected::process;
use crate::process::current;
use crate::process::device::Device;
use crate::process::ids::{self, Handle};
use crate::queue::send::HasQueue;
use crate::queue::stream_ref::Scope;
use crate::transport::session::Target;

type HandleBytes = [u8; 64];

/// Begins every handle, and names its format.
const MAGIC: [u8; 4] = *b"OBN2";

/// Stands for a device's UUID, for which a handle has no room.
type ShortUuid = [u8; 8];

/// The content of a handle for an allocation of the heap.
#[derive(Serialize, Deserialize)]
struct SharedAllocation {
    key: IpcKey,
    /// The size of all the chunks that hold the allocation.
    chunks_bytes: u64,
    /// Where in those chunks the allocation begins.
    offset: u64,
    len_bytes: u64,
    device: ShortUuid,
}

/// The content of a handle for memory from `cuMemCreate`.
#[derive(Serialize, Deserialize)]
struct SharedPhysicalMemory {
    key: IpcKey,
    len_bytes: u64,
    device: ShortUuid,
    properties: MemoryProperties,
}

fn encode_handle(content: &impl Serialize) -> HandleBytes {
    let mut bytes = MAGIC.to_vec();
    frame::encode(content, &mut bytes);
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

fn decode_handle<T: DeserializeOwned>(bytes: &HandleBytes) -> Outcome<T> {
    let mut content = bytes.strip_prefix(&MAGIC).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    frame::decode(&mut content).or(Err(CUDA_ERROR_INVALID_VALUE))
}

fn write_handle_file(content: &impl Serialize) -> Outcome<OwnedFd> {
    let file = rustix::fs::memfd_create("outboard-handle", MemfdFlags::CLOEXEC).or(Err(CUDA_ERROR_OPERATING_SYSTEM))?;
    rustix::io::write(&file, &encode_handle(content)).or(Err(CUDA_ERROR_OPERATING_SYSTEM))?;
    Ok(file)
}

fn read_handle_file<T: DeserializeOwned>(file: BorrowedFd<'_>) -> Outcome<T> {
    let mut bytes = [0; 64];
    rustix::io::pread(file, &mut bytes, 0).or(Err(CUDA_ERROR_INVALID_VALUE))?;
    decode_handle(&bytes)
}

fn short_uuid(device: &Device) -> ShortUuid {
    std::array::from_fn(|index| device.uuid[index] ^ device.uuid[index + 8])
}

/// Returns the device that a handle names if this process sees it, and else the current context's.
fn find_device(uuid: ShortUuid) -> Outcome<&'static Device> {
    match process()?.devices.iter().find(|device| short_uuid(device) == uuid) {
        Some(device) => Ok(device),
        None => Ok(current::context()?.device),
    }
}

fn export(client: &mut Client, target: Target, what: Exportable) -> Outcome<IpcKey> {
    client.queue.work.note_sharing();
    Ok(client.ask(target, calls::ExportIpc { what })?.key)
}

fn import(client: &mut Client, target: Target, request: impl Declaration<Answer = ()> + Into<Request>) -> Outcome {
    client.queue.work.note_sharing();
    match client.ask(target, request) {
        Err(CUDA_ERROR_NOT_FOUND) if client.unlocked(nccl::is_calling) => nccl::refuse_other_server(),
        Err(CUDA_ERROR_NOT_FOUND) => {
            warn_once(format_args!(
                "cannot open shared GPU memory or an event at {}: its owner has freed it, or uses another server \
                 or token; processes that share must use one server and one token",
                target.session.server()
            ));
            Err(CUDA_ERROR_INVALID_HANDLE)
        }
        imported => imported,
    }
}

fn export_allocation(client: &mut Client, allocation: Allocation) -> Outcome<HandleBytes> {
    let Allocation { address, len_bytes, device, .. } = allocation;
    let chunks = client.heaps.of(device).chunks_under(&allocation.heap_range());
    let first_chunk = chunks.first().ok_or(CUDA_ERROR_INVALID_VALUE)?.start;
    let chunks_bytes = chunks.iter().map(|chunk| chunk.end - chunk.start).sum();
    let what = Exportable::Chunks { address: first_chunk, len_bytes: chunks_bytes };
    let key = match allocation.export {
        Some(key) => key,
        None => export(client, device.session.target(), what)?,
    };
    client.allocations.all.entry(address).and_modify(|allocation| allocation.export = Some(key));
    let offset = address - first_chunk;
    Ok(encode_handle(&SharedAllocation { key, chunks_bytes, offset, len_bytes, device: short_uuid(device) }))
}

/// Maps another process's allocation, and returns its address here. It dies with the context `owner`, if one is given.
fn import_allocation(client: &mut Client, handle: &HandleBytes, owner: Option<ContextId>) -> Outcome<u64> {
    let SharedAllocation { key, chunks_bytes, offset, len_bytes, .. } = decode_handle(handle)?;
    let context = current::context()?;
    for allocation in client.allocations.all.values_mut() {
        if allocation.export == Some(key) {
            return Err(CUDA_ERROR_INVALID_CONTEXT);
        }
        if let Origin::Imported { key: known, open_count, .. } = &mut allocation.origin
            && *known == key
        {
            *open_count += 1;
            return Ok(allocation.address);
        }
    }
    require(chunks_bytes.is_multiple_of(GRANULE_BYTES) && offset.saturating_add(len_bytes) <= chunks_bytes)?;
    let unused = client.heaps.unused_addresses(context.session);
    let chunks = unused.take(chunks_bytes, GRANULE_BYTES).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    let request = calls::ImportChunks { key, address: chunks.start, len_bytes: chunks_bytes };
    if let Err(error) = import(client, context.target(), request) {
        client.heaps.unused_addresses(context.session).give(chunks);
        return Err(error);
    }
    let address = chunks.start + offset;
    let origin = Origin::Imported { key, chunks, open_count: 1 };
    client
        .allocations
        .insert(Allocation { context: owner, ..Allocation::new(address, len_bytes, context.device, origin) });
    Ok(address)
}

/// Handles `cuIpcGetMemHandle`.
pub fn export_memory(out: &mut CUipcMemHandle, address: u64) -> Outcome {
    let client = &mut lock()?;
    let allocation = client.allocations.find(address).cloned().ok_or(CUDA_ERROR_INVALID_VALUE)?;
    require(matches!(allocation.origin, Origin::Plain))?;
    out.reserved = export_allocation(client, allocation)?.map(|byte| byte as _);
    Ok(())
}

/// Handles `cuIpcOpenMemHandle`.
pub fn open_memory(out: &mut u64, handle: CUipcMemHandle, flags: u32) -> Outcome {
    require(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)?;
    *out = import_allocation(&mut lock()?, &handle.reserved.map(|byte| byte as _), Some(current::context()?.id))?;
    Ok(())
}

/// Handles `cuIpcCloseMemHandle`.
pub fn close_memory(address: u64) -> Outcome {
    let client = &mut lock()?;
    let allocation = client.allocations.all.get_mut(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let Origin::Imported { open_count, .. } = &mut allocation.origin else { return Err(CUDA_ERROR_INVALID_VALUE) };
    *open_count = open_count.saturating_sub(1);
    if *open_count > 0 {
        return Ok(());
    }
    let session = allocation.device.session;
    wait::until_finished(client, Scope::Session(session))?;
    allocator::free_now(client, address)
}

/// Handles `cuIpcGetEventHandle`.
pub fn export_event(out: &mut CUipcEventHandle, id: EventId) -> Outcome {
    let client = &mut lock()?;
    let event = *client.events.get(id)?;
    let key = export(client, event.context.target(), Exportable::Event(event.in_worker))?;
    out.reserved = encode_handle(&key).map(|byte| byte as _);
    Ok(())
}

/// Handles `cuIpcOpenEventHandle`.
pub fn open_event(out: &mut Handle<EventId>, handle: CUipcEventHandle) -> Outcome {
    let key = decode_handle(&handle.reserved.map(|byte| byte as _))?;
    let context = current::context()?;
    let client = &mut lock()?;
    let id = EventId::new(context.session.number, ids::new_number());
    import(client, context.target(), calls::CreateSharedEvent { id, key: Some(key) })?;
    client.events.add(Event::new(id, context, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING));
    *out = id.into();
    Ok(())
}

/// Does the work of `cuMemExportToShareableHandle`.
pub fn export_physical(id: MemoryId) -> Outcome<OwnedFd> {
    let client = &mut lock()?;
    let PhysicalMemory { len_bytes, device, properties, export: known_key, .. } = *client.mappings.get(id)?;
    require(properties.handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR != 0)?;
    if virtual_memory::is_open_to_host(client, id) {
        return refuse(SHARED_WITH_HOST);
    }
    let key = match known_key {
        Some(key) => key,
        None => export(client, device.session.target(), Exportable::Memory(id))?,
    };
    client.mappings.get(id)?.export = Some(key);
    write_handle_file(&SharedPhysicalMemory { key, len_bytes, device: short_uuid(device), properties })
}

/// Does the work of `cuMemImportFromShareableHandle`.
pub fn import_physical(file: BorrowedFd<'_>) -> Outcome<MemoryId> {
    let SharedPhysicalMemory { key, len_bytes, device, properties } = read_handle_file(file)?;
    let device = find_device(device)?;
    let client = &mut lock()?;
    let id = MemoryId::new(device.session.number, ids::new_number());
    import(client, device.session.target(), calls::ImportMemory { key, id })?;
    let physical = PhysicalMemory { is_imported: true, ..PhysicalMemory::new(len_bytes, device, properties) };
    client.mappings.physical.insert(id, physical);
    Ok(id)
}

/// Does the work of `cuMemPoolExportToShareableHandle`. A pool's memory is shared allocation by allocation, so the
/// pool's own handle only names its device.
pub fn export_pool(id: PoolId) -> Outcome<OwnedFd> {
    let Pool { placement, handle_types, .. } = *lock()?.pools.get(id)?;
    require(handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR != 0)?;
    match placement.device()? {
        Some(device) => write_handle_file(&short_uuid(device)),
        None => refuse("sharing a pool of host memory with another process"),
    }
}

/// Does the work of `cuMemPoolImportFromShareableHandle`.
pub fn import_pool(file: BorrowedFd<'_>) -> Outcome<PoolId> {
    let device = find_device(read_handle_file(file)?)?;
    lock()?.pools.add(Pool::new(Placement::on_device(device.ordinal), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR))
}

/// Handles `cuMemPoolExportPointer`.
pub fn export_from_pool(out: &mut CUmemPoolPtrExportData, address: u64) -> Outcome {
    let client = &mut lock()?;
    let allocation = client.allocations.find(address).cloned().ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let Origin::Pool(pool) = allocation.origin else { return Err(CUDA_ERROR_INVALID_VALUE) };
    require(client.pools.get(pool)?.handle_types != CU_MEM_HANDLE_TYPE_NONE)?;
    out.reserved = export_allocation(client, allocation)?;
    Ok(())
}

/// Handles `cuMemPoolImportPointer`.
pub fn import_to_pool(out: &mut u64, pool: PoolId, handle: &CUmemPoolPtrExportData) -> Outcome {
    let client = &mut lock()?;
    client.pools.get(pool)?;
    *out = import_allocation(client, &handle.reserved, None)?;
    Ok(())
}
