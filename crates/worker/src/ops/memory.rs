//! Credit, and the chunks that back the client's heap.

use outboard_protocol::calls::{AskCredit, Available, CreateChunks, CreditGrant};

use crate::connection::SchedulerLink;
use crate::driver::CudaResult;
use crate::hostmem::HostMemory;
use crate::objects::Contexts;
use crate::vram::{Accounts, DeviceMemory};

/// Gets the client more credit, as far as the server and the card allow.
pub fn ask_credit(accounts: &mut Accounts, contexts: &mut Contexts, request: &AskCredit) -> CudaResult<CreditGrant> {
    let granted_bytes = accounts.ask_credit(request.device, request.need_bytes, request.want_bytes, contexts)?;
    Ok(CreditGrant { granted_bytes })
}

/// Answers how much more credit the client could get.
pub fn available(
    accounts: &Accounts,
    contexts: &mut Contexts,
    scheduler: &mut SchedulerLink,
    device: u32,
) -> CudaResult<Available> {
    // The program may ask NVML next, and the server's answer to that must agree with this one.
    scheduler.report_usage(device, accounts.usage(device)?);
    Ok(Available { bytes: accounts.available_bytes(device, contexts)? })
}

/// Backs a range of the heap with new chunks.
pub fn create_chunks(vram: &mut DeviceMemory, host_memory: &mut HostMemory, request: &CreateChunks) -> CudaResult {
    let &CreateChunks { device, address, chunk_bytes, count } = request;
    let len_bytes = chunk_bytes.saturating_mul(count.into());
    vram.map_chunks(device, address, len_bytes, host_memory, |vram| vram.allocate_chunk(device, chunk_bytes))
}
