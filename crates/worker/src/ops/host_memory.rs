//! Pinning host memory, and starting and ending mirrors.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{MirrorMapping, MirrorVariable, Pin, PinnedPages, Unshare};

use crate::completion::Tracker;
use crate::connection::ClientLink;
use crate::driver::{CudaResult, Driver};
use crate::hostmem::{GpuActivity, HostMemory, Mirrors};
use crate::objects::{CodeTable, Contexts};
use crate::vram::DeviceMemory;

/// Returns what pinned memory costs the host. A mirror has a shadow copy of the same size, which counts unless it is
/// tiny. So [`unshare`] costs nothing, and cannot be refused.
fn cost_bytes(len_bytes: u64, pages: PinnedPages) -> u64 {
    match pages {
        PinnedPages::Mirrored if len_bytes > Unshare::MAX_BYTES => len_bytes.saturating_mul(2),
        PinnedPages::Mirrored | PinnedPages::Shared => len_bytes,
    }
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
    let cost_bytes = cost_bytes(request.len_bytes, request.pages);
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

/// Undoes [`pin`].
pub fn unpin(driver: &Driver, host_memory: &mut HostMemory, address: u64) -> CudaResult {
    let len_bytes = host_memory.space.pinned_bytes_at(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let pages = if host_memory.mirrors.contains(address) { PinnedPages::Mirrored } else { PinnedPages::Shared };
    host_memory.refund(cost_bytes(len_bytes, pages));
    host_memory.mirrors.forget(address);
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
