//! Pinning host memory, and starting and ending mirrors.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{MirrorMapping, MirrorPart, MirrorVariable, Pin, PinnedPages, Unshare};

use crate::completion::Tracker;
use crate::connection::ClientLink;
use crate::driver::{CudaResult, Driver};
use crate::hostmem::{GpuActivity, HostMemory, Mirrors};
use crate::objects::{CodeTable, Contexts};
use crate::peers::Peers;
use crate::vram::DeviceMemory;

/// The smallest size that a page has on any machine.
const SMALLEST_PAGE_BYTES: u64 = 4096;

/// Returns what a mirror's shadow copy costs the host. A tiny one does not count, so [`unshare`] cannot be refused.
fn shadow_bytes(mirror_bytes: u64) -> u64 {
    if mirror_bytes > Unshare::MAX_BYTES { mirror_bytes } else { 0 }
}

/// Maps host memory at the address that it has in the client, and lets the GPU reach it.
pub fn pin(
    driver: &Driver,
    contexts: &mut Contexts,
    host_memory: &mut HostMemory,
    client: &mut ClientLink,
    gpu: GpuActivity,
    request: &Pin,
) -> CudaResult {
    let mirror_bytes = if request.pages == PinnedPages::Mirrored { request.len_bytes } else { 0 };
    let cost_bytes = request.len_bytes.saturating_add(shadow_bytes(mirror_bytes));
    host_memory.charge(cost_bytes, gpu, contexts, client)?;
    let memory = match host_memory.space.pin(driver, request.address, request.len_bytes, request.pages) {
        Ok(memory) => memory,
        Err(error) => {
            host_memory.refund(cost_bytes);
            return Err(error);
        }
    };
    if request.pages == PinnedPages::Mirrored {
        host_memory.mirrors.insert(&memory);
    }
    Ok(())
}

/// Makes shared pages a mirror. `bytes` are what they held when the client took its copy.
pub fn unshare(host_memory: &mut HostMemory, address: u64, bytes: &[u8]) -> CudaResult {
    let len_bytes = bytes.len() as u64;
    let fits = host_memory.space.pinned_bytes_at(address) == Some(len_bytes) && len_bytes <= Unshare::MAX_BYTES;
    let memory = host_memory.space.pinned_at(address).filter(|_| fits).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    host_memory.mirrors.insert_known(&memory, bytes);
    Ok(())
}

/// Mirrors a part of pinned memory, and sends what it holds.
pub fn mirror_part(
    contexts: &mut Contexts,
    host_memory: &mut HostMemory,
    client: &mut ClientLink,
    gpu: GpuActivity,
    MirrorPart { pinned, part }: &MirrorPart,
) -> CudaResult {
    let is_new = part.start.is_multiple_of(SMALLEST_PAGE_BYTES) && host_memory.mirrors.overlapping(part).is_empty();
    let memory = host_memory.space.pinned_at(*pinned).and_then(|whole| whole.part(part.clone()));
    let memory = memory.filter(|_| is_new).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    host_memory.charge(shadow_bytes(part.end - part.start), gpu, contexts, client)?;
    host_memory.mirrors.insert_with_counters(&memory);
    host_memory.mirrors.send_changes_of(part.start, client);
    Ok(())
}

/// Undoes [`pin`] and [`mirror_part`].
pub fn unpin(
    driver: &Driver,
    host_memory: &mut HostMemory,
    peers: &mut Peers,
    client: &mut ClientLink,
    address: u64,
) -> CudaResult {
    let len_bytes = host_memory.space.pinned_bytes_at(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    peers.abandon_messages_in(address, client);
    host_memory.refund(len_bytes);
    for (start, mirror_bytes) in host_memory.mirrors.overlapping(&(address..address + len_bytes)) {
        host_memory.refund(shadow_bytes(mirror_bytes));
        host_memory.mirrors.forget(start);
    }
    host_memory.space.unpin(driver, address)
}

/// Mirrors pages of a managed variable, once the client has pages of its own there, and sends what they hold.
pub fn mirror_variable(
    code: &mut CodeTable,
    mirrors: &mut Mirrors,
    client: &mut ClientLink,
    request: &MirrorVariable,
) -> CudaResult {
    let pages = code.note_mirror(request.variable, request.pages.clone())?;
    mirrors.insert(&pages);
    mirrors.send_changes_of(pages.start(), client);
    Ok(())
}

/// Mirrors a mapping of memory that `cuMemCreate` has put on the host, and sends what it holds.
pub fn mirror_mapping(
    contexts: &mut Contexts,
    vram: &DeviceMemory,
    host_memory: &mut HostMemory,
    tracker: &mut Tracker,
    client: &mut ClientLink,
    request: &MirrorMapping,
) -> CudaResult {
    let memory = vram.allocations.open_to_host(request.address, request.location.0)?;
    host_memory.mirrors.insert(&memory);
    tracker.report_everything(contexts, host_memory, client);
    Ok(())
}

/// Undoes [`mirror_mapping`].
pub fn unmirror_mapping(vram: &DeviceMemory, mirrors: &mut Mirrors, address: u64) -> CudaResult {
    if !vram.allocations.is_mapped(address) {
        return Err(CUDA_ERROR_INVALID_VALUE);
    }
    mirrors.forget(address);
    Ok(())
}
