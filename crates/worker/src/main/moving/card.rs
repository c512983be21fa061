//! A move's own use of the GPUs, which takes its turn like any other work of the session.

use outboard_abi::cuda::*;
use outboard_protocol::calls::ContextId;
use outboard_protocol::supervisor::RunState;

use crate::admission::{MemoryRequest, Readiness};
use crate::driver::{CudaResult, StreamHandle};
use crate::main::errands::Errands;
use crate::main::worker::Worker;
use crate::vram::AllocationId;

/// Says that the driver has failed a step of a move, for the user.
pub fn failed(step: &'static str) -> impl Fn(CUresult) -> String {
    move |error| {
        let name = outboard_abi::result_name(error).map(|name| name.to_string_lossy().into_owned());
        format!("{step} failed with {}", name.unwrap_or_else(|| format!("error {error}")))
    }
}

/// Asks the scheduler for a turn, and for room for `more` memory. Returns `None` until the session has both.
pub fn claim(worker: &mut Worker, more: Option<MemoryRequest>) -> Option<()> {
    let directive = worker.scheduler.directive();
    let is_allowed = |device: u32| {
        let more_bytes = more.filter(|more| more.device == device).map_or(0, |more| more.bytes);
        let need_bytes = worker.vram.accounts.need_after_spending(device, more_bytes).unwrap_or(0);
        need_bytes <= directive.allowed_bytes_on(device)
    };
    let may_go_on = directive.run_state == RunState::Running
        && worker.vram.swap.is_all_resident()
        && (0..worker.vram.device_count()).all(is_allowed);
    worker.admission.note_other_work(if may_go_on { Readiness::Allowed } else { Readiness::HeldBack(more) });
    may_go_on.then_some(())
}

/// Has the dispatcher run `step` once the session has its turn.
pub fn on_card<T: Send + 'static>(errands: &Errands, step: impl FnOnce(&mut Worker) -> T + Send + 'static) -> T {
    let mut step = Some(step);
    errands.until(move |worker| claim(worker, None).and_then(|()| step.take()).map(|step| step(worker)))
}

/// Runs `work` with a stream of the current context that waits for none of the program's work.
pub fn in_private_stream<T>(
    worker: &mut Worker,
    work: impl FnOnce(&mut Worker, StreamHandle) -> CudaResult<T>,
) -> CudaResult<T> {
    let stream = worker.driver.create_private_stream()?;
    let result = work(worker, stream);
    worker.driver.destroy_stream(stream)?;
    result
}

/// As [`in_private_stream`], in a given context.
pub fn in_context<T>(
    worker: &mut Worker,
    context: ContextId,
    work: impl FnOnce(&mut Worker, StreamHandle) -> CudaResult<T>,
) -> CudaResult<T> {
    worker.objects.contexts.enter(context)?;
    in_private_stream(worker, work)
}

/// Runs `work` with a private stream, and with an address at which that stream reaches all of an allocation.
pub fn at_allocation<T>(
    worker: &mut Worker,
    id: AllocationId,
    work: impl FnOnce(&mut Worker, StreamHandle, u64) -> CudaResult<T>,
) -> CudaResult<T> {
    let driver = worker.driver;
    let allocation = worker.vram.allocations.get(id)?;
    let device = worker.vram.allocations.device_reaching(id)?;
    let ordinal = worker.objects.devices.ordinal(device)?;
    // Memory outlives contexts.
    let own_context = worker.objects.contexts.first_on(device);
    match own_context {
        Some(context) => worker.objects.contexts.enter(context)?,
        None => worker.objects.contexts.enter_foreign(driver.retain_primary_context(ordinal)?)?,
    }
    in_private_stream(worker, |worker, stream| match id {
        AllocationId::Chunk(address) => work(worker, stream, address),
        // The program may have mapped its own memory nowhere, or only to be read.
        AllocationId::Created(_) => {
            let alias = driver.map_alias(allocation.resident_handle()?, allocation.len_bytes, ordinal)?;
            let result = work(worker, stream, alias);
            driver.unmap_alias(alias, allocation.len_bytes)?;
            result
        }
    })
}
