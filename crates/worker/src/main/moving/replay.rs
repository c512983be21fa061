//! Replays the journal of a session that is moving here.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{Allocates, ClientMessage, DeviceObject, Request, Ticket, frame};

use super::card::{failed, on_card};
use super::messages::Verdict;
use crate::connection::Call;
use crate::driver::CudaResult;
use crate::journal::{RecordedCall, Step, memory_named_by};
use crate::main::errands::Errands;
use crate::main::worker::Worker;

/// The most texture or surface objects that are made only to use up the numbers below a wanted one.
const MAX_FILLERS: u64 = 1 << 16;

/// Takes one step of the journal.
pub fn replay(errands: &Errands, step: Step, payload: Vec<u8>) -> Verdict {
    match step {
        Step::Call(recorded) => replay_call(errands, recorded, payload),
        Step::OwnKernels(context, placements) => on_card(errands, move |worker| {
            let contexts = &mut worker.objects.contexts;
            contexts.enter(context).map_err(failed("loading the worker's own kernels"))?;
            contexts.load_own_kernels(Some(&placements));
            worker.journal.has_shifted_code |= contexts.unjournalled_loads.last() != Some(&(context, placements));
            Ok(())
        }),
    }
}

/// Makes one call of the journal, and checks that it has the outcome that it had at the source.
fn replay_call(errands: &Errands, recorded: RecordedCall, payload: Vec<u8>) -> Verdict {
    let Ok(ClientMessage::Call { route, request }) = ClientMessage::decode(&recorded.message) else {
        return Err("the source sent a call that cannot be decoded".into());
    };
    if let Allocates::Context { device } = request.properties().allocates {
        errands.once(move |worker| worker.vram.accounts.reserve_context(device));
    }
    on_card(errands, move |worker| {
        let mut call = Call::without_payload(Ticket(0), route, request);
        call.payload = payload;
        // The journal keeps the payload, which may lie in a much larger buffer.
        call.payload.shrink_to_fit();
        make_alike(worker, &mut call, &recorded)
    })
}

fn make_alike(worker: &mut Worker, call: &mut Call, recorded: &RecordedCall) -> Verdict {
    let name = call.request.name();
    worker.objects.handles.made_up_ids = recorded.made_up_ids;
    if recorded.result == CUDA_SUCCESS {
        cover_freed_memory(worker, call).map_err(failed("standing in for memory that a graph has outlived"))?;
    }
    let fillers = use_up_lower_numbers(worker, call, recorded);
    let result = worker.make_unasked(call, Some(&recorded.placements)).err().unwrap_or(CUDA_SUCCESS);
    for filler in fillers {
        let _ = destroy_texture_or_surface(worker, &call.request, filler);
    }
    // The layout has ended the mirror of a mapping that is gone.
    if result != recorded.result && !matches!(call.request, Request::UnmirrorMapping(_)) {
        return Err(match result {
            CUDA_ERROR_OUT_OF_MEMORY => format!("the target has no room for its {name}"),
            CUDA_SUCCESS => format!("{name} had failed at the source, and succeeded at the target"),
            _ => format!("{} ({name})", failed("making one of its objects again")(result)),
        });
    }
    if recorded.answer.as_ref().is_some_and(|answer| answer != worker.answer.bytes()) {
        log::info!(
            "{:?} answered {:x?}, and at the source {:x?}",
            call.request,
            worker.answer.bytes(),
            recorded.answer
        );
        return Err(format!("the target's driver chose another address or handle than the program has ({name})"));
    }
    Ok(())
}

/// Maps scratch memory wherever a call names device memory that the program has freed since.
fn cover_freed_memory(worker: &mut Worker, call: &Call) -> CudaResult {
    let Worker { driver, objects, vram, .. } = worker;
    for range in memory_named_by(call) {
        let context = call.route.context.and_then(|context| objects.contexts.get(context).ok());
        let device = context.map_or(0, |context| context.device);
        vram.placeholders.cover(driver, &vram.allocations, (device, objects.devices.ordinal(device)?), range)?;
    }
    Ok(())
}

/// Makes texture or surface objects until the next will have the number that `call` got at the source, and returns them.
///
/// The driver gives out the lowest free number, and the journal has forgotten the objects that held lower ones.
fn use_up_lower_numbers(worker: &mut Worker, call: &Call, recorded: &RecordedCall) -> Vec<u64> {
    let mut fillers = Vec::new();
    let answer = recorded.answer.as_deref().and_then(|mut answer| frame::decode::<DeviceObject>(&mut answer).ok());
    let (Some(wanted), Some(context)) = (answer, call.route.context) else { return fillers };
    while (fillers.len() as u64) < MAX_FILLERS && worker.objects.contexts.enter(context).is_ok() {
        let made = match &call.request {
            Request::CreateTexture(request) => worker.driver.create_texture(request, &worker.objects.handles),
            Request::CreateSurface(request) => worker.driver.create_surface(request, &worker.objects.handles),
            _ => break,
        };
        let Ok(number) = made else { break };
        if number >= wanted.handle {
            let _ = destroy_texture_or_surface(worker, &call.request, number);
            break;
        }
        fillers.push(number);
    }
    fillers
}

fn destroy_texture_or_surface(worker: &Worker, made_by: &Request, number: u64) -> CudaResult {
    // The number is free at once only if the GPU has nothing left to do with the object.
    worker.driver.synchronize_context()?;
    match made_by {
        Request::CreateSurface(_) => worker.driver.destroy_surface(number)?,
        _ => worker.driver.destroy_texture(number)?,
    }
    worker.driver.synchronize_context()
}
