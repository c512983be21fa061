//! The requests with which a client chooses GPUs.

use std::time::Instant;

use outboard_protocol::control::gang::{Agree, Agreed};
use outboard_protocol::control::{Answer, Gpu, GpuList, JobPlacement, ListGpus, PlaceJob, Reason, Refusal};

use super::context::Context;
use crate::ids::GpuIndex;
use crate::session::clip;
use crate::table::{Phase, Table};
use crate::{occupancy, pooling};

/// Lists the GPUs that the caller sees.
pub fn list(context: &mut Context, _: ListGpus) -> Answer<GpuList> {
    // Clients pass a draining server by, as they should one that would refuse their sessions for being cut off.
    let is_cut_off = pooling::require_recent_roster(context.shared, context.caller).is_err();
    let table = context.shared.table.lock();
    let now = Instant::now();
    let seen = GpuIndex::all(context.shared.cards.len()).filter(|gpu| context.caller.sees_gpu(gpu.number()));
    let gpus = seen.map(|gpu| describe(context, &table, gpu, now)).collect();
    Ok(GpuList {
        cuda_version: context.shared.cuda_version,
        draining: table.phase != Phase::Serving || is_cut_off,
        highest_class: context.caller.highest_class(),
        gpus,
    })
}

/// Picks the best of some GPUs for a job, and counts the job as their load until it opens a session.
pub fn place(context: &mut Context, PlaceJob { candidates, count, job }: PlaceJob) -> Answer<JobPlacement> {
    context.require_may_run_on(&candidates)?;
    let candidates = context.shared.check_gpus(&candidates)?;
    if !(1..=candidates.len()).contains(&(count as usize)) {
        return Err(Refusal::new(Reason::Malformed, format!("cannot pick {count} of {} GPUs", candidates.len())));
    }
    let mut table = context.shared.table.lock();
    let now = Instant::now();
    table.require_serving()?;
    let candidates = candidates.into_iter().map(|gpu| describe(context, &table, gpu, now)).collect();
    Ok(JobPlacement { gpus: table.placement.place(candidates, count as usize, clip(&job), now) })
}

/// Gives each rank of a job the plan that the first of them proposed.
pub fn agree(context: &mut Context, Agree { topic, proposal }: Agree) -> Answer<Agreed> {
    let mut table = context.shared.table.lock();
    let decision = table.agreements.decide(&context.caller.tenant.name, topic, proposal, Instant::now());
    Ok(Agreed { decision })
}

/// Describes a GPU as the caller's tenant sees it.
fn describe(context: &Context, table: &Table, gpu: GpuIndex, now: Instant) -> Gpu {
    let tenant = &context.caller.tenant;
    let load = table.ledger.load(gpu);
    let reserved_bytes = occupancy::unused_reserved_bytes(table, gpu);
    Gpu {
        index: gpu.number(),
        card: context.shared.cards[gpu.0].clone(),
        memory_bytes: table.ledger.visible_bytes(gpu, tenant.memory),
        free_bytes: table.ledger.free_bytes(gpu, &tenant.name, tenant.memory).saturating_sub(reserved_bytes),
        room_bytes: table.ledger.room_for_new_session_bytes(gpu, tenant),
        used_bytes: load.used_bytes,
        pool_bytes: table.ledger.visible_bytes(gpu, None),
        sessions: load.sessions,
        resting: table.turns.resting_on(gpu),
        expected: table.placement.expected_on(gpu.number(), now),
        occupied: occupancy::admit(table, tenant, None, &[gpu], 0).is_err(),
        awaited: occupancy::is_awaited(table, gpu),
    }
}
