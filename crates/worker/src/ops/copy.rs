//! Copies. The rows of an upload or a download pass through a staging slot, which is kept until the copy is done.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, Download, MemoryRef, StreamId, Ticket, Transfer, Upload};

use crate::completion::Tracker;
use crate::driver::{CheckedCopy, CheckedSide, CudaResult, Driver, StagingSlot, StreamHandle};
use crate::hostmem::HostMemory;
use crate::objects::{Contexts, Handles, Objects};

/// Copies the rows of an upload into a staging slot, for one that was not received straight into a slot.
pub fn stage_rows(
    host_memory: &mut HostMemory,
    contexts: &mut Contexts,
    context: ContextId,
    rows: &[u8],
) -> CudaResult<StagingSlot> {
    let mut slot = host_memory.take_slot(context, rows.len(), contexts)?;
    host_memory.staging.pool_mut(context)?.bytes_mut(&mut slot).copy_from_slice(rows);
    Ok(slot)
}

/// Copies the rows in `slot` to memory of the program.
pub fn upload(
    driver: &Driver,
    handles: &Handles,
    host_memory: &HostMemory,
    tracker: &mut Tracker,
    stream: StreamId,
    request: &Upload,
    slot: StagingSlot,
) -> CudaResult {
    let stream = tracker.stream_mut(stream)?;
    let from = slot.as_side(request.extent);
    // The stream takes the slot first, so that the slot comes back even if the upload is refused.
    stream.keep_slot(slot, None);
    let to = host_memory.space.check_side(request.to, request.extent)?;
    driver.copy(stream.handle, &CheckedCopy::new(from?, to)?, handles)
}

/// Copies memory of the program into a staging slot, whose rows are sent when the stream has passed its next marker.
///
/// The caller must put a fence for `ticket` into the stream next.
pub fn download(
    driver: &Driver,
    objects: &mut Objects,
    host_memory: &mut HostMemory,
    tracker: &mut Tracker,
    stream: StreamId,
    request: &Download,
    ticket: Ticket,
) -> CudaResult {
    let stream = tracker.stream_mut(stream)?;
    let from = host_memory.space.check_side(request.from, request.extent)?;
    let slot = host_memory.take_slot(stream.context, StagingSlot::bytes_for(request.extent)?, &mut objects.contexts)?;
    let copy = slot.as_side(request.extent).and_then(|to| CheckedCopy::new(from, to));
    let issued = copy.and_then(|copy| driver.copy(stream.handle, &copy, &objects.handles));
    stream.keep_slot(slot, issued.is_ok().then_some(ticket));
    issued
}

/// Whether a copy reads pinned memory, and so must first have `Tracker::enforce_implicit_order`.
pub fn reads_host_memory(transfer: &Transfer) -> bool {
    matches!(transfer.from.base, MemoryRef::Host(_))
}

/// Copies between two places in the program's memory.
pub fn copy(
    driver: &Driver,
    handles: &Handles,
    host_memory: &HostMemory,
    stream: StreamHandle,
    transfer: &Transfer,
) -> CudaResult {
    driver.copy(stream, &host_memory.check_copy(transfer)?, handles)
}

/// Has the driver check an upload, in the stream of a dry run.
pub fn check_upload(
    driver: &Driver,
    objects: &mut Objects,
    host_memory: &mut HostMemory,
    stream: StreamHandle,
    request: &Upload,
) -> CudaResult {
    let to = host_memory.space.check_side(request.to, request.extent)?;
    check_staged_copy(driver, objects, host_memory, stream, request.extent, |slot| CheckedCopy::new(slot, to))
}

/// Has the driver check a download, in the stream of a dry run.
pub fn check_download(
    driver: &Driver,
    objects: &mut Objects,
    host_memory: &mut HostMemory,
    stream: StreamHandle,
    request: &Download,
) -> CudaResult {
    let from = host_memory.space.check_side(request.from, request.extent)?;
    check_staged_copy(driver, objects, host_memory, stream, request.extent, |slot| CheckedCopy::new(from, slot))
}

/// Issues the copy that `copy_with` makes from a slot. The copy never runs, so the slot goes back at once.
fn check_staged_copy(
    driver: &Driver,
    objects: &mut Objects,
    host_memory: &mut HostMemory,
    stream: StreamHandle,
    extent: [u64; 3],
    copy_with: impl FnOnce(CheckedSide) -> CudaResult<CheckedCopy>,
) -> CudaResult {
    let len_bytes = StagingSlot::bytes_for(extent)?;
    let context = objects.contexts.current().ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    let slot = host_memory.take_slot(context, len_bytes, &mut objects.contexts)?;
    let copy = slot.as_side(extent).and_then(copy_with);
    let verdict = copy.and_then(|copy| driver.copy(stream, &copy, &objects.handles));
    host_memory.staging.pool_mut(context)?.give_back(slot);
    verdict
}
