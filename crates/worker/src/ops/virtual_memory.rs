//! The program's own calls of virtual memory management.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{CreateMemory, MapMemory};

use crate::connection::ClientLink;
use crate::driver::CudaResult;
use crate::hostmem::{GpuActivity, HostMemory};
use crate::objects::Contexts;
use crate::vram::{AllocationId, DeviceMemory};

/// Allocates physical memory, on a device or on the host.
pub fn create(
    contexts: &mut Contexts,
    vram: &mut DeviceMemory,
    host_memory: &mut HostMemory,
    client: &mut ClientLink,
    gpu: GpuActivity,
    request: &CreateMemory,
) -> CudaResult {
    let id = AllocationId::Created(request.id);
    if vram.allocations.get(id).is_ok() {
        return Err(CUDA_ERROR_INVALID_VALUE);
    }
    let is_on_host = request.properties.device().is_none();
    if is_on_host {
        host_memory.charge(request.len_bytes, gpu, contexts, client)?;
    }
    let allocated = vram.allocate(request.len_bytes, request.properties);
    if is_on_host && allocated.is_err() {
        host_memory.refund(request.len_bytes);
    }
    vram.allocations.insert(id, allocated?);
    Ok(())
}

/// Maps physical memory at addresses of the session.
pub fn map(vram: &mut DeviceMemory, request: &MapMemory) -> CudaResult {
    let id = AllocationId::Created(request.id);
    vram.allocations.check_range(request.address, request.len_bytes)?;
    let allocation = vram.allocations.get(id)?;
    vram.allocations.map(id, &allocation, request.address, request.len_bytes)
}
