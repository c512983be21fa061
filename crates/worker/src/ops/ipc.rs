//! Exporting memory and events to the tenant's other processes, and importing their memory.

use std::collections::VecDeque;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{self, Exportable, ImportChunks, ImportMemory, IpcKey, frame};
use serde::{Deserialize, Serialize};

use crate::connection::IpcExport;
use crate::driver::{CudaResult, Driver, SharedPage};
use crate::hostmem::HostMemory;
use crate::objects::{IpcExports, Objects};
use crate::vram::{Allocation, AllocationId, DeviceMemory, ImportLayout, Provenance};

/// What travels with the descriptors of some memory.
#[derive(Serialize, Deserialize)]
struct Note {
    /// The allocation behind each descriptor, as its owner names it.
    allocations: Vec<AllocationId>,
    /// The size of the allocation behind each descriptor.
    lens_bytes: Vec<u64>,
    /// The export with the chunks that follow.
    next: Option<IpcKey>,
}

/// Offers memory or an event to the other processes of the tenant.
pub fn export(
    driver: &Driver,
    objects: &mut Objects,
    vram: &mut DeviceMemory,
    what: &Exportable,
) -> CudaResult<calls::IpcExport> {
    let exports = &mut objects.exports;
    let key = match *what {
        Exportable::Chunks { address, len_bytes } => {
            let chunks = vram.allocations.chunks_in(address, len_bytes)?;
            export_chain(driver, exports, vram, &chunks)?
        }
        Exportable::Memory(id) => export_chain(driver, exports, vram, &[AllocationId::Created(id)])?,
        Exportable::Event(id) => objects.shared_events.export(id, exports)?,
    };
    Ok(calls::IpcExport { key })
}

/// Publishes allocations in as many exports as they need, and returns the key of the first.
fn export_chain(
    driver: &Driver,
    exports: &mut IpcExports,
    vram: &mut DeviceMemory,
    allocations: &[AllocationId],
) -> CudaResult<IpcKey> {
    // The last export is published first, so that each can name the next.
    let mut head = None;
    for allocations in allocations.chunks(IpcExport::MAX_FILES).rev() {
        let published = pack(driver, vram, allocations, head).and_then(|export| exports.publish(export, head, None));
        if published.is_err()
            && let Some(rest) = head
        {
            exports.withdraw(rest);
        }
        head = Some(published?);
    }
    head.ok_or(CUDA_ERROR_INVALID_VALUE)
}

/// Makes a moving session's exports those that it has at its source, of which `wanted` has the keys and the notes.
pub fn export_as(
    driver: &Driver,
    exports: &mut IpcExports,
    vram: &mut DeviceMemory,
    wanted: Vec<(IpcKey, Vec<u8>)>,
) -> CudaResult {
    let mut unwanted = Map::from_iter(exports.list());
    let missing = Vec::from_iter(wanted.into_iter().filter(|(key, _)| unwanted.remove(key).is_none()));
    unwanted.into_keys().for_each(|key| exports.withdraw(key));
    for (key, note) in missing {
        // The export of an event has no note.
        if note.is_empty() {
            let page = SharedPage::new_file().map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?;
            exports.publish(IpcExport { files: vec![page], note }, None, Some(key))?;
            continue;
        }
        let Note { allocations, next, .. } = frame::decode(&mut &note[..]).map_err(|_| CUDA_ERROR_INVALID_VALUE)?;
        exports.publish(pack(driver, vram, &allocations, next)?, next, Some(key))?;
    }
    Ok(())
}

/// Makes one export. Its allocations stay on the card from then on, since another process is to map them.
fn pack(
    driver: &Driver,
    vram: &mut DeviceMemory,
    allocations: &[AllocationId],
    next: Option<IpcKey>,
) -> CudaResult<IpcExport> {
    let mut export = IpcExport { files: Vec::new(), note: Vec::new() };
    let mut note = Note { allocations: allocations.into(), lens_bytes: Vec::new(), next };
    for id in allocations {
        let allocation = vram.fix(*id)?;
        export.files.push(driver.export_memory(allocation.resident_handle()?)?);
        note.lens_bytes.push(allocation.len_bytes);
    }
    frame::encode(&note, &mut export.note);
    Ok(export)
}

/// Maps another process's chunks into a range of the heap, for the device of the current context.
pub fn import_chunks(
    driver: &Driver,
    objects: &Objects,
    vram: &mut DeviceMemory,
    host_memory: &mut HostMemory,
    request: &ImportChunks,
) -> CudaResult {
    let (_, device) = objects.contexts.current_with_device()?;
    let mut next_key = Some(request.key);
    let mut fetched = VecDeque::new();
    vram.map_chunks(device, request.address, request.len_bytes, host_memory, |_| {
        if fetched.is_empty() {
            let key = next_key.ok_or(CUDA_ERROR_INVALID_VALUE)?;
            let export = objects.exports.fetch(key)?;
            let note: Note = frame::decode(&mut &export.note[..]).map_err(|_| CUDA_ERROR_INVALID_VALUE)?;
            fetched.extend(
                export.files.into_iter().zip(note.lens_bytes).zip((0..).map(|index| Provenance { key, index })),
            );
            next_key = note.next;
        }
        let ((file, len_bytes), provenance) = fetched.pop_front().ok_or(CUDA_ERROR_INVALID_VALUE)?;
        Ok(Allocation::imported(driver.import_memory(&file)?, len_bytes, provenance))
    })
}

/// Opens physical memory that another process has made with `cuMemCreate`.
pub fn import_memory(
    driver: &Driver,
    exports: &IpcExports,
    vram: &mut DeviceMemory,
    host_memory: &mut HostMemory,
    request: &ImportMemory,
) -> CudaResult {
    let export = exports.fetch(request.key)?;
    let handle = driver.import_memory(export.files.first().ok_or(CUDA_ERROR_INVALID_VALUE)?)?;
    let id = AllocationId::Created(request.id);
    // The other process pays for the memory, so its size does not matter here.
    match vram.allocations.insert(id, Allocation::imported(handle, 0, Provenance { key: request.key, index: 0 })) {
        Some(replaced) => vram.release(id, replaced, host_memory),
        None => Ok(()),
    }
}

/// Opens and maps the memory of other processes that a moving session has at its source. Returns whether all of it
/// could be found.
pub fn import_as(
    driver: &Driver,
    exports: &IpcExports,
    vram: &mut DeviceMemory,
    wanted: &[ImportLayout],
) -> CudaResult<bool> {
    let mut has_all = true;
    for of_one_export in wanted.chunk_by(|one, other| one.provenance.key == other.provenance.key) {
        let Ok(export) = exports.fetch(of_one_export[0].provenance.key) else {
            has_all = false;
            continue;
        };
        for import in of_one_export {
            let file = export.files.get(import.provenance.index).ok_or(CUDA_ERROR_INVALID_VALUE)?;
            vram.import_as(import, || driver.import_memory(file))?;
        }
    }
    Ok(has_all)
}
