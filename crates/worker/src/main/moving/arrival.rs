//! The target's side of a move.

use std::os::fd::OwnedFd;

use outboard_abi::cuda::*;
use outboard_base::Set;
use outboard_link::WorkerCredentials;
use outboard_protocol::calls::{DeviceInfo, GraphExecId, Notice, Route, Ticket};
use outboard_protocol::control::moves::NewPlace;
use outboard_protocol::supervisor::WorkerMessage;

use super::card::{self, failed, on_card};
use super::messages::{Message, Opening, Place, Remainder, Verdict};
use super::stream::{MoveStream, Received, broken};
use super::{arrays, events, replay};
use crate::admission::MemoryRequest;
use crate::connection::{Call, ServerChannel};
use crate::driver::{CudaResult, HandleTable, exit_at_once, use_seed};
use crate::main::errands::Errands;
use crate::main::worker::{Reading, Worker};
use crate::objects::Objects;
use crate::ops::{greeting, ipc};
use crate::vram::Layout;

/// The attributes that tell where a GPU is and how fast it runs. No library chooses its kernels by them.
const PLACE_ATTRIBUTES: [CUdevice_attribute; 13] = [
    CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
    CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
    CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT,
    CU_DEVICE_ATTRIBUTE_ECC_ENABLED,
    CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
    CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
    CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
    CU_DEVICE_ATTRIBUTE_MULTI_GPU_BOARD_GROUP_ID,
    CU_DEVICE_ATTRIBUTE_NUMA_CONFIG,
    CU_DEVICE_ATTRIBUTE_NUMA_ID,
    CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID,
    CU_DEVICE_ATTRIBUTE_GPU_PCI_DEVICE_ID,
    CU_DEVICE_ATTRIBUTE_GPU_PCI_SUBSYSTEM_ID,
];

/// A move whose first message has come.
pub struct Arrival {
    stream: MoveStream,
    opening: Opening,
}

impl Arrival {
    /// Waits for a move's first message. Also returns the descriptors of the link to a client on this host.
    pub fn open(socket: OwnedFd) -> Result<(Arrival, Vec<OwnedFd>), String> {
        let mut stream = MoveStream::new(socket).map_err(broken)?;
        let Received { message: opening, files, .. } = stream.receive::<Opening>().map_err(broken)?;
        use_seed(opening.seed);
        Ok((Arrival { stream, opening }, files))
    }

    /// Returns the worker's end of the session's TLS, unless the client is on this host.
    pub fn credentials(&self) -> Option<WorkerCredentials> {
        self.opening.credentials.clone()
    }
}

/// Receives the session, and lets it go on here. If the session stays with the source, this ends the process.
pub fn arrive(errands: &Errands, server: &ServerChannel, arrival: Arrival, new_place: &NewPlace) {
    let Arrival { mut stream, opening } = arrival;
    let give_up = |reason: String| -> ! {
        server.tell(&WorkerMessage::Leaving { error: Some(format!("it did not move here: {reason}")) });
        exit_at_once(0)
    };
    if let Err(reason) = receive_session(errands, &mut stream, opening) {
        give_up(reason);
    }
    // Without a word from the source, the session may be in either place. Its client will come only if it is here.
    let decision = stream.receive::<Message>().map(|received| received.message);
    if let Ok(Message::Abort) = decision {
        give_up("the source has kept it".into());
    }
    let new_place = serde_json::to_vec(new_place).unwrap_or_default();
    errands.once(move |worker| {
        worker.server.report_arrival();
        worker.client.is_muted = false;
        worker.reading = Reading::All;
        worker.link.resume();
        worker.client.send(&Notice::Moved, &new_place);
    });
    let _ = stream.send(&Verdict::Ok(()), &[]);
}

/// Applies the source's messages, until the session is whole. A failure is reported at the source's next question.
fn receive_session(errands: &Errands, stream: &mut MoveStream, opening: Opening) -> Verdict {
    let mut verdict = errands.once(|worker| greet(worker, opening));
    stream.send(&verdict, &[])?;
    verdict.clone()?;
    loop {
        let Received { message, payload, .. } = stream.receive::<Message>().map_err(broken)?;
        let is_last = matches!(message, Message::Link(_));
        let is_question = is_last || matches!(message, Message::Confirm | Message::Finish(_));
        verdict = verdict.and_then(|()| apply(errands, message, payload, &mut stream.spare_buffer));
        if is_question {
            stream.send(&verdict, &[])?;
            if is_last || verdict.is_err() {
                return verdict;
            }
        }
    }
}

/// Checks that the GPUs are like the source's, and reserves the session's addresses.
fn greet(worker: &mut Worker, opening: Opening) -> Verdict {
    let own_version = worker.driver.version().map_err(failed("asking for the driver's version"))?;
    if own_version != opening.driver_version {
        let [own, theirs] = [own_version, opening.driver_version].map(|it| format!("{}.{}", it / 1000, it % 1000 / 10));
        return Err(format!("the target's driver is for CUDA {own}, and the session's for CUDA {theirs}"));
    }
    let own = greeting::describe_all(worker.driver, &worker.objects.devices).map_err(failed("describing the GPUs"))?;
    own.iter().zip(&opening.devices).try_for_each(|(own, theirs)| compare(own, theirs))?;
    let mut hello = Call::without_payload(Ticket(0), Route::default(), opening.hello.into());
    worker.make_unasked(&mut hello, None).map_err(failed("reserving its addresses on the target"))
}

fn compare(own: &DeviceInfo, theirs: &DeviceInfo) -> Verdict {
    for (which, (own_value, their_value)) in (0..).zip(own.attributes.iter().zip(&theirs.attributes)) {
        if own_value != their_value && !PLACE_ATTRIBUTES.contains(&which) {
            return Err(format!(
                "the target's {} has other limits than its {} (device attribute {which}); choose a GPU of the same model",
                own.name, theirs.name
            ));
        }
    }
    if own.peers != theirs.peers {
        return Err("the target's GPUs do not reach each other as its own do; choose others with --gpu".into());
    }
    Ok(())
}

/// Applies one message. The buffer of a payload of contents is left in `spare_buffer`.
fn apply(errands: &Errands, message: Message, payload: Vec<u8>, spare_buffer: &mut Vec<u8>) -> Verdict {
    match message {
        Message::Confirm => Ok(()),
        Message::Layout(layout) => apply_layout(errands, layout),
        Message::Exports(wanted) => on_card(errands, |Worker { driver, objects, vram, .. }| {
            ipc::export_as(driver, &mut objects.exports, vram, wanted).map_err(failed("sharing its memory"))
        }),
        Message::Imports { imports, is_final } => on_card(errands, move |Worker { driver, objects, vram, .. }| {
            match ipc::import_as(driver, &objects.exports, vram, &imports).map_err(failed("opening shared memory"))? {
                false if is_final => Err("the target lacks the memory that it shares; try again".into()),
                _ => Ok(()),
            }
        }),
        Message::Step(step) => replay::replay(errands, step, payload),
        Message::Bytes { place, offset } => {
            let (stored, buffer) = on_card(errands, move |worker| (store(worker, place, offset, &payload), payload));
            *spare_buffer = buffer;
            stored.map_err(failed("storing its memory"))
        }
        Message::Zeros(id, range) => on_card(errands, move |worker| {
            card::at_allocation(worker, id, |worker, stream, address| {
                worker.driver.zero(stream, &(address + range.start..address + range.end))?;
                worker.driver.synchronize_stream(stream)
            })
        })
        .map_err(failed("clearing its memory")),
        Message::Rows(rows) => arrays::store(errands, rows, payload),
        Message::Finish(remainder) => on_card(errands, |worker| finish(worker, *remainder)),
        Message::Link(link) => errands.once(move |worker| {
            let taken_over = worker.link.take_over(&link, &mut worker.reader, worker.client.writer());
            taken_over.map_err(|error| format!("cannot take its link over: {error}"))
        }),
        Message::Commit | Message::Abort => Err("the source has kept it".into()),
    }
}

fn apply_layout(errands: &Errands, layout: Layout) -> Verdict {
    let no_room = |error| match error {
        CUDA_ERROR_OUT_OF_MEMORY => "the target has no room for its memory, within the tenant's limit there".into(),
        error => failed("allocating its memory")(error),
    };
    let wanted = layout.clone();
    on_card(errands, move |worker| {
        worker.vram.placeholders.remove(worker.driver)?;
        worker.vram.shrink_to(&wanted, &mut worker.host_memory, &mut worker.objects.contexts)
    })
    .map_err(no_room)?;
    for (device, credit) in (0..).zip(layout.credits) {
        errands
            .until(move |worker| {
                let bytes = credit.charged_bytes.saturating_sub(worker.vram.accounts.credit(device).charged_bytes);
                card::claim(worker, Some(MemoryRequest { device, bytes }))?;
                Some(worker.vram.accounts.set_charge(device, credit.charged_bytes))
            })
            .map_err(no_room)?;
    }
    let mut missing = layout.allocations.into_iter().peekable();
    errands.until(move |worker| {
        while let Some(allocation) = missing.peek() {
            let is_new = worker.vram.allocations.get(allocation.id).is_err();
            let device = allocation.properties.device().filter(|_| is_new);
            card::claim(worker, device.map(|device| MemoryRequest { device, bytes: allocation.len_bytes }))?;
            let Worker { vram, host_memory, objects, client, .. } = worker;
            if let Err(error) = vram.make_as(allocation, host_memory, &mut objects.contexts, client) {
                return Some(Err(no_room(error)));
            }
            missing.next();
        }
        Some(Ok(()))
    })
}

fn store(worker: &mut Worker, place: Place, offset: u64, bytes: &[u8]) -> CudaResult {
    let write = |worker: &mut Worker, stream, address: u64| worker.driver.write_device(stream, address + offset, bytes);
    match place {
        Place::Allocation(id) => card::at_allocation(worker, id, write),
        Place::Variable(context, address) => {
            card::in_context(worker, context, |worker, stream| write(worker, stream, address))
        }
        Place::Mirror(address) => worker.host_memory.mirrors.overwrite(address, offset as usize, bytes),
    }
}

/// A kernel can launch only an instance that has been uploaded, which the journal does not record.
fn upload_graphs(worker: &mut Worker) -> CudaResult {
    let Some(context) = worker.objects.contexts.ids().next() else { return Ok(()) };
    card::in_context(worker, context, |Worker { driver, objects, .. }, stream| {
        let mut instances = objects.handles.all::<GraphExecId>();
        instances.try_for_each(|exec| driver.upload_for_kernels(objects.handles.get(exec)?, stream))
    })
}

fn finish(worker: &mut Worker, remainder: Remainder) -> Verdict {
    let Remainder { call_count, made_up_ids, patch_round, card_mirrors, event_ages, user_objects, .. } = remainder;
    if remainder.has_function_addresses && worker.journal.has_shifted_code {
        return Err("the target's driver may have loaded its relocatable code at other addresses".into());
    }
    upload_graphs(worker).map_err(failed("uploading a graph that its kernels launch"))?;
    worker.vram.placeholders.remove(worker.driver).map_err(failed("freeing scratch memory"))?;
    let Objects { shared_events, contexts, exports, .. } = &mut worker.objects;
    for event in &remainder.shared_events {
        shared_events.make_as(event, contexts, exports).map_err(failed("sharing its events"))?;
    }
    worker.intake.call_count = call_count;
    worker.objects.handles.made_up_ids = made_up_ids;
    worker.host_memory.mirrors.end_round(patch_round);
    worker.card_mirrors.restore(card_mirrors, &mut worker.client).map_err(failed("mirroring its managed memory"))?;
    for (context, ages) in event_ages {
        events::restore(worker, context, &ages).map_err(failed("recording its events"))?;
    }
    let user_objects = Set::from_iter(user_objects);
    worker.objects.destructors.retain(|id, _| user_objects.contains(id));
    Ok(())
}
