//! Parking takes a session wholly off its GPUs, and brings it back for its next call.
//!
//! The session's memory is swapped out as for an eviction. Then the driver saves what is left, which is the contexts
//! with their code and arrays, in a checkpoint. If the driver cannot do that, the contexts stay on the card.

use std::time::{Duration, Instant};

use outboard_protocol::calls::PauseReason;
use outboard_protocol::supervisor::{ContextsStay, ParkOutcome, Usage, WorkerMessage};

use super::errands::{self, Errands};
use super::worker::Worker;
use crate::connection::WorkStatus;
use crate::driver::{exit_at_once, with_call_name};

/// Parking is given up if nothing has finished and nothing has left the card for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a parked session looks whether its client reads again, and whether there is room to return.
const RETRY_EVERY: Duration = Duration::from_millis(100);
/// How often a returning session looks at its allowance.
const POLL_EVERY: Duration = Duration::from_millis(2);
/// A session that has waited this long to return tells its user why.
const EXPLAIN_AFTER: Duration = Duration::from_secs(3);

/// Parks the session, tells the server how that went, and returns once the session is back or has stayed.
pub fn park(errands: &Errands) {
    let mut last_change = (Instant::now(), 0);
    let is_out = errands.until(move |worker| {
        let devices = 0..worker.vram.device_count();
        let used_bytes = devices.filter_map(|device| worker.vram.accounts.usage(device).ok()).map(|it| it.used_bytes);
        worker.scheduler.evict_all(used_bytes.sum());
        if is_swapped_out(worker) {
            return Some(true);
        }
        let calls: u64 = worker.tracker.busy_streams().map(|(_, stream)| u64::from(stream.in_driver.calls)).sum();
        let left =
            calls + (0..worker.vram.device_count()).map(|it| worker.vram.accounts.resident_bytes(it)).sum::<u64>();
        if left != last_change.1 {
            last_change = (Instant::now(), left);
        }
        (last_change.0.elapsed() >= STALL_TIMEOUT).then_some(false)
    });
    // No call may be made between the check and the checkpoint, so the errand checks again.
    errands.until(move |worker| {
        if is_out && !is_swapped_out(worker) {
            return None;
        }
        if is_out {
            stay_parked(worker);
        } else {
            let outcome = match worker.tracker.is_busy() {
                true => ParkOutcome::KernelGoesOn,
                false => ParkOutcome::NoHostMemory,
            };
            worker.server.report_parking(outcome);
        }
        worker.scheduler.stop_evicting_all();
        Some(())
    });
}

/// Whether no work is running, and all memory that can be swapped is off the cards.
fn is_swapped_out(worker: &mut Worker) -> bool {
    !worker.tracker.is_using_gpu(&worker.objects.host_nodes)
        && !worker.vram.swap.is_moving()
        && !worker.card_mirrors.is_using_card(&mut worker.objects.contexts)
        && !worker.vram.allocations.any(|allocation| allocation.is_evictable())
}

/// Has the driver free the session's contexts, or says why it cannot.
fn checkpoint(worker: &Worker) -> Result<(), ContextsStay> {
    // Driver 580 would save a private copy of shared memory, and cannot restore memory that it made on the host.
    if worker.is_sharing() {
        return Err(ContextsStay::SharedMemory);
    }
    if worker.vram.allocations.any(|allocation| allocation.paying_device().is_none()) {
        return Err(ContextsStay::HostAllocations);
    }
    if worker.tracker.is_busy() {
        return Err(ContextsStay::HostNode);
    }
    worker.driver.checkpoint().map_err(|error| {
        log::debug!("cannot make a checkpoint: error {error}");
        ContextsStay::Driver
    })
}

/// Keeps the dispatcher until the session is needed and its contexts are back. Swapping then brings back the rest.
fn stay_parked(worker: &mut Worker) {
    worker.client.note_pause(PauseReason::SwappingOut, false);
    worker.client.note_pause(PauseReason::Parked, true);
    let before_bytes = resident_host_bytes();
    let contexts_stay = checkpoint(worker).err();
    let saved_bytes = resident_host_bytes().saturating_sub(before_bytes);
    let has_checkpoint = contexts_stay.is_none();
    worker.server.report_parking(ParkOutcome::Parked { contexts_stay });

    while !is_needed(worker) {
        report(worker, has_checkpoint, false);
        worker.link.sleep(worker.client.has_link_backlog().then_some(RETRY_EVERY));
    }
    while let Err(refusal) = worker.server.unpark() {
        worker.client.explain_refusal(refusal);
        report(worker, has_checkpoint, false);
        pause(worker, RETRY_EVERY);
    }
    if has_checkpoint {
        restore(worker, saved_bytes);
    }
    worker.client.note_pause(PauseReason::Parked, false);
}

/// Whether the session has calls to make, or the server has something for it to do.
fn is_needed(worker: &mut Worker) -> bool {
    if worker.link.has_ended() {
        // Nobody is left to see the results of the client's last calls.
        leave(worker, None);
    }
    worker.link.has_frames()
        || worker.admission.is_waiting_for_scheduler()
        || worker.client.flush()
        || errands::is_procedure_waiting()
}

/// Restores a checkpoint that has `saved_bytes` of the host's memory, once the cards have room for it.
fn restore(worker: &mut Worker, saved_bytes: u64) {
    let start = Instant::now();
    loop {
        report(worker, true, true);
        let is_allowed_back = worker.vram.accounts.is_covered_by(worker.scheduler.directive_of_server());
        if is_allowed_back && !note_shortages(worker, saved_bytes) {
            break;
        }
        if start.elapsed() >= EXPLAIN_AFTER {
            worker.client.explain_refusal("waiting for room on the GPU, to bring this parked program back".into());
        }
        pause(worker, if start.elapsed() < EXPLAIN_AFTER { POLL_EVERY } else { RETRY_EVERY });
    }
    if let Err(error) = with_call_name("cuCheckpointProcessRestore", worker.driver.restore()) {
        leave(worker, Some(format!("the parked session cannot return to its GPU: {error}")));
    }
}

/// Notes what each card really lacks for a checkpoint, and returns whether any lacks something.
///
/// Programs outside the pool may hold what the scheduler counts on, and the driver allows only one attempt.
fn note_shortages(worker: &mut Worker, saved_bytes: u64) -> bool {
    let devices =
        Vec::from_iter((0..worker.vram.device_count()).filter(|it| worker.vram.accounts.resident_bytes(*it) > 0));
    let mut is_short = false;
    for &device in &devices {
        // The driver also needs memory whose contents it has not saved.
        let margin_bytes = worker.objects.devices.get(device).map_or(0, |it| it.context_bytes / 2);
        let need_bytes = worker.vram.accounts.resident_bytes(device).max(saved_bytes / devices.len() as u64);
        let free_bytes = worker.server.free_on_card(device).unwrap_or(u64::MAX);
        let short_bytes = (need_bytes + margin_bytes).saturating_sub(free_bytes);
        worker.vram.accounts.note_shortage(device, short_bytes);
        is_short |= short_bytes > 0;
    }
    is_short
}

/// Returns how much of this process is in the host's memory.
fn resident_host_bytes() -> u64 {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = sizes.split(' ').nth(1).and_then(|pages| pages.parse::<u64>().ok());
    pages.unwrap_or(0) * rustix::param::page_size() as u64
}

/// Tells the scheduler what the session has on the cards, and whether it wants to return.
fn report(worker: &mut Worker, has_checkpoint: bool, wants_to_return: bool) {
    worker.scheduler.refresh_directive();
    let accounts = &worker.vram.accounts;
    worker.scheduler.report(WorkStatus { has_work: wants_to_return, ..WorkStatus::default() }, |device| {
        let mut usage = accounts.usage(device).unwrap_or_default();
        if has_checkpoint {
            usage = Usage { swapped_bytes: usage.used_bytes, resident_bytes: 0, ..usage };
        }
        if !wants_to_return {
            usage.need_bytes = usage.resident_bytes;
        }
        usage
    });
}

fn pause(worker: &mut Worker, time: Duration) {
    if worker.link.has_ended() {
        leave(worker, None);
    }
    worker.client.flush();
    std::thread::sleep(time);
}

/// Ends the process without a call of the driver, which may be locked.
fn leave(worker: &mut Worker, error: Option<String>) -> ! {
    if let Some(error) = &error {
        worker.client.print_line(error);
        worker.link.close(RETRY_EVERY);
    }
    worker.server.tell(&WorkerMessage::Leaving { error });
    exit_at_once(0)
}
