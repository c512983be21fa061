//! The requests about the queue, which the head answers, and about reservations, which each server answers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use outboard_base::units::show_bytes;
use outboard_pool::Connection;
use outboard_protocol::control::queue::{
    Demand, Enqueue, Grant, ListQueue, QueueList, Release, Renew, Reserve, Reserved, Standing,
};
use outboard_protocol::control::{Answer, Done, Reason, Refusal};
use outboard_queue::{Assignment, Obstacle, ServerId, Submission, Terms};

use super::context::Context;
use super::pool::peer_for;
use crate::head::{Head, OWN_ID, Progress, Waiter};
use crate::membership::MemberRecord;
use crate::occupancy;
use crate::pooling::{address_of_member, is_of_pool, report_own_status, require_head};
use crate::session::clip;
use crate::shared::Shared;

/// How long a head that has just started waits for its members' reports, before it calls a job impossible.
const REPORTS_TIMEOUT: Duration = Duration::from_secs(15);

/// Puts the caller's job in the queue, and tells how it stands. Once it is granted GPUs, it has them reserved.
pub fn enqueue(context: &mut Context, request: Enqueue) -> Answer<Standing> {
    let (shared, connection) = (context.shared, context.connection.id);
    let submission = submission(context, &request)?;
    let job = clip(&request.job);
    let waiter =
        Waiter { job: job.clone(), command: clip(&request.command), waited: Duration::from_millis(request.waited_ms) };
    let Demand { memory_bytes, exclusive, .. } = submission.demand;
    let tenant = submission.tenant.clone();

    let mut head = shared.head.lock();
    if head.dispatcher.is_pass_due() {
        report_own_status(shared, &mut head);
    }
    if let Err(refusal) = require_possible(&head, &submission, waiter.waited) {
        head.dispatcher.withdraw(connection);
        return Err(refusal);
    }
    let Assignment { server, gpus } = match head.dispatcher.ask(connection, submission, waiter) {
        Progress::Waiting(place, obstacle) => return Ok(Standing { grant: None, place, reason: obstacle.to_string() }),
        Progress::Granted(assignment) => assignment,
    };
    let member = head.members.get(server).map(|member| member.record.clone());
    drop(head);

    let reservation = Reserve { tenant: tenant.clone(), job: job.clone(), gpus: gpus.clone(), memory_bytes, exclusive };
    let outcome = match &member {
        Some(member) => reserve_on(shared, member, &reservation),
        None if server == OWN_ID => Ok(reserve_here(shared, reservation)),
        None => Err("its server has left the pool".into()),
    };
    let mut head = shared.head.lock();
    let is_still_in_pool = server == OWN_ID || head.members.get(server).is_some();
    let reason = match outcome {
        Ok(Reserved { is_granted, status }) if is_still_in_pool => {
            head.dispatcher.fleet.report(server, status);
            if is_granted {
                head.dispatcher.withdraw(connection);
                let server = member.map(|it| peer_for(context, &it.peer, &it.secret_sha256)).transpose()?;
                let place = server.as_ref().map_or("this server", |peer| &peer.endpoint);
                log::info!("job {job} of {tenant} has reserved GPUs {gpus:?} of {place}");
                return Ok(Standing { grant: Some(Grant { server, gpus }), ..Standing::default() });
            }
            Obstacle::Busy.to_string()
        }
        Ok(_) => Obstacle::Busy.to_string(),
        Err(cause) => {
            head.dispatcher.fleet.mark_unreachable(server);
            format!("the head cannot reserve its GPUs: {cause}")
        }
    };
    Ok(Standing { grant: None, place: head.dispatcher.put_back(connection), reason })
}

/// Checks that the caller may put a job in this server's queue, and returns the job.
fn submission(context: &Context, request: &Enqueue) -> Answer<Submission> {
    let caller = context.caller;
    caller.require_may_run()?;
    let is_of_pool = is_of_pool(context.shared, caller);
    if let Err(refusal) = require_head(context.shared) {
        // Where another server takes over, a user of the whole pool can wait for that.
        let has_store = context.shared.membership.lock().as_ref().is_some_and(|it| it.roster.store_key.is_some());
        let is_passing = has_store && is_of_pool && caller.stored_hash().is_some() && !request.head_only;
        return Err(if is_passing { Refusal { reason: Reason::Unsettled, ..refusal } } else { refusal });
    }
    if caller.scope.gpus.is_some() {
        let message =
            "this token is for some GPUs only, as under `run` or in a container; give --server your own address";
        return Err(Refusal::new(Reason::Forbidden, message));
    }
    if request.demand.gpus == 0 {
        return Err(Refusal::new(Reason::Malformed, "ask for at least one GPU"));
    }
    if ![0, request.demand.gpus as usize].contains(&request.demand.on_gpus.len()) {
        return Err(Refusal::new(Reason::Malformed, "name as many GPUs as the job needs, or none"));
    }
    let tenant = &caller.tenant;
    Ok(Submission {
        tenant: tenant.name.clone(),
        terms: Terms { weight: tenant.weight, memory: tenant.memory, max_gpus: tenant.max_gpus },
        demand: Demand { model: request.demand.model.as_deref().map(clip), ..request.demand.clone() },
        server: if is_of_pool { only_server(context.shared, request)? } else { Some(OWN_ID) },
    })
}

/// Returns the only server that will do for a job, if there is one.
fn only_server(shared: &Shared, request: &Enqueue) -> Answer<Option<ServerId>> {
    let Some(fingerprint) = &request.server else { return Ok(request.head_only.then_some(OWN_ID)) };
    if *fingerprint == shared.certificate()?.fingerprint.to_string() {
        return Ok(Some(OWN_ID));
    }
    let head = shared.head.lock();
    let member = head.members.iter().find(|member| member.record.peer.fingerprint == *fingerprint);
    let unknown = || Refusal::new(Reason::NotFound, "the job's server is not in this pool");
    Ok(Some(member.ok_or_else(unknown)?.record.id))
}

/// Refuses a job that would wait for ever.
fn require_possible(Head { members, dispatcher }: &Head, submission: &Submission, waited: Duration) -> Answer<()> {
    let would_do = |server: ServerId| submission.server.is_none_or(|only| only == server);
    let silent = members.iter().filter(|member| member.heard.is_none() && would_do(member.record.id)).count();
    // A job that an earlier head has taken may be waiting for a server that this head has not heard yet.
    let may_yet_fit = silent > 0 && dispatcher.uptime() < REPORTS_TIMEOUT.max(waited);
    if submission.is_possible(&dispatcher.fleet) || may_yet_fit {
        return Ok(());
    }
    let Submission { tenant, terms, demand, server } = submission;
    if let Some(limit) = terms.max_gpus.filter(|limit| *limit < demand.gpus) {
        let message = format!("{tenant} may use {limit} GPUs at once; ask for fewer, or ask the operator for more");
        return Err(Refusal::new(Reason::Limit, message));
    }
    let mut most_by_kind = BTreeMap::<String, usize>::new();
    for (_, status) in dispatcher.fleet.servers().filter(|(id, _)| server.is_none_or(|only| only == *id)) {
        let mut counts = BTreeMap::<String, usize>::new();
        for card in &status.cards {
            let bytes = terms.memory.map_or(card.total_bytes, |limit| limit.of(card.total_bytes).min(card.total_bytes));
            *counts.entry(format!("{} ({})", card.name, show_bytes(bytes))).or_default() += 1;
        }
        for (kind, count) in counts {
            let most = most_by_kind.entry(kind).or_default();
            *most = count.max(*most);
        }
    }
    let kinds: Vec<String> = most_by_kind.into_iter().map(|(kind, count)| format!("{count} x {kind}")).collect();
    let mut message =
        format!("the job could never start, as one server offers {tenant} at most {}", kinds.join(" or "));
    if silent > 0 {
        message += ", apart from those that are unreachable";
    }
    Err(Refusal::new(Reason::Limit, message + "; ask for less"))
}

fn reserve_on(shared: &Shared, member: &MemberRecord, reservation: &Reserve) -> Result<Reserved, String> {
    let address = address_of_member(shared, &member.peer, &member.secret_sha256).map_err(|it| it.to_string())?;
    Connection::open(&address).and_then(|mut server| server.ask(reservation)).map_err(|error| error.to_string())
}

fn reserve_here(shared: &Shared, reservation: Reserve) -> Reserved {
    let mut table = shared.table.lock();
    let is_granted = occupancy::reserve(&mut table, &shared.cards, reservation);
    Reserved { is_granted, status: occupancy::status(&mut table, &shared.cards) }
}

/// Lists the waiting jobs of the tenants that the caller sees.
pub fn list(context: &mut Context, _: ListQueue) -> Answer<QueueList> {
    require_head(context.shared)?;
    let mut jobs = context.shared.head.lock().dispatcher.waiting_jobs();
    let waiting = jobs.len() as u32;
    jobs.retain(|job| context.caller.sees_tenant(&job.tenant) && context.caller.scope.gpus.is_none());
    Ok(QueueList { jobs, waiting })
}

/// Sets GPUs of this server aside for a job, if they are free.
pub fn reserve(context: &mut Context, request: Reserve) -> Answer<Reserved> {
    context.require_operator()?;
    context.shared.check_gpus(&request.gpus)?;
    Ok(reserve_here(context.shared, Reserve { tenant: clip(&request.tenant), job: clip(&request.job), ..request }))
}

/// Gives the reservation of one of the caller's jobs a new lease.
pub fn renew(context: &mut Context, Renew { job }: Renew) -> Answer<Done> {
    if context.shared.table.lock().reservations.renew(&context.caller.tenant.name, &job, Instant::now()) {
        return Ok(Done {});
    }
    Err(Refusal::new(Reason::NotFound, "the job's reservation has lapsed, so other programs may share its GPUs"))
}

/// Ends the lease of the reservation of one of the caller's jobs.
pub fn release(context: &mut Context, Release { job }: Release) -> Answer<Done> {
    let mut table = context.shared.table.lock();
    table.reservations.release(&context.caller.tenant.name, &job, Instant::now());
    occupancy::expire_reservations(&mut table);
    Ok(Done {})
}
