//! Which jobs have each GPU, by their sessions and their reservations: who may come, and what the head is told.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use outboard_base::units::wall_clock;
use outboard_protocol::control::pool::{CardStatus, MovableSession, ServerStatus};
use outboard_protocol::control::queue::Reserve;
use outboard_protocol::control::{Answer, Card, RELEASE, Reason, Refusal};

use crate::ids::{GpuIndex, SessionKey};
use crate::session::{Session, SessionState};
use crate::table::{Phase, Table};
use crate::tokens::Tenant;

/// A program that has had no work for less than this is only between two steps.
const SHORT_PAUSE: Duration = Duration::from_secs(2);
/// The most sessions of one GPU that a status offers for moving.
const MAX_MOVABLE: usize = 3;

/// The value of [`ServerStatus::instance`]. It can be static, as a process runs one server.
static INSTANCE: LazyLock<u64> = LazyLock::new(|| wall_clock().as_micros() as u64);

/// A job, by its tenant and its id.
type JobName<'a> = (&'a str, &'a str);

fn job_of(session: &Session) -> JobName<'_> {
    (session.tenant(), &session.process.job)
}

/// What one job has of one GPU.
#[derive(Default)]
struct JobShare {
    /// What the job's sessions are promised, with their contexts.
    promised_bytes: u64,
    /// What the job's sessions may allocate.
    granted_bytes: u64,
    /// What the job has reserved, if it has a reservation.
    reserved_bytes: Option<u64>,
}

/// Returns the jobs that have a GPU. Those whose sessions are ending count, as their memory is not free yet.
fn jobs_on(table: &Table, gpu: GpuIndex) -> BTreeMap<JobName<'_>, JobShare> {
    let mut jobs = BTreeMap::<JobName, JobShare>::new();
    for (&key, session) in &table.sessions {
        for holding in table.ledger.holdings(key).iter().filter(|holding| holding.gpu == gpu) {
            let share = jobs.entry(job_of(session)).or_default();
            share.promised_bytes += holding.promised_bytes();
            share.granted_bytes += holding.granted_bytes;
        }
    }
    for Reserve { tenant, job, memory_bytes, .. } in table.reservations.on(gpu.number()) {
        jobs.entry((tenant, job)).or_default().reserved_bytes = Some(*memory_bytes);
    }
    jobs
}

/// Returns what jobs have reserved of a GPU, and have not taken yet.
pub fn unused_reserved_bytes(table: &Table, gpu: GpuIndex) -> u64 {
    if table.reservations.on(gpu.number()).next().is_none() {
        return 0;
    }
    let context_bytes = table.ledger.budget(gpu).context_bytes;
    let unused = |share: JobShare| Some((share.reserved_bytes? + context_bytes).saturating_sub(share.promised_bytes));
    jobs_on(table, gpu).into_values().filter_map(unused).sum()
}

/// Returns whether a job in the queue waits for a GPU, and would get it if new programs kept away. That is not so if a
/// program that has no work, and so no end in sight, sits on one of the awaited GPUs.
pub fn is_awaited(table: &Table, gpu: GpuIndex) -> bool {
    let awaited = &table.reservations.advice.awaited;
    awaited.contains(&gpu.number())
        && awaited.iter().all(|&other| table.turns.resting_on(GpuIndex(other as usize)) == 0)
}

/// Refuses a session on `gpus` of `job`, or of a new job, if another job has one of them exclusively, or if they would
/// take the tenant more than `excess` GPUs past its limit.
pub fn admit(table: &Table, tenant: &Tenant, job: Option<&str>, gpus: &[GpuIndex], excess: usize) -> Answer<()> {
    let name = tenant.name.as_str();
    for gpu in gpus.iter().map(|gpu| gpu.number()) {
        if table.reservations.on(gpu).any(|it| it.exclusive && (it.tenant != name || Some(it.job.as_str()) != job)) {
            return Err(Refusal::new(Reason::Occupied, format!("another job has GPU {gpu} exclusively")));
        }
    }
    let Some(limit) = tenant.max_gpus else { return Ok(()) };
    if gpus.len() > limit as usize {
        let message = format!("{name} may use {limit} GPUs at once; ask for fewer, or ask the operator for more");
        return Err(Refusal::new(Reason::Limit, message));
    }
    let own_sessions = table.live_sessions().filter(|(_, session)| session.tenant() == name);
    let mut used: BTreeSet<u32> =
        own_sessions.flat_map(|(key, _)| table.ledger.holdings(key)).map(|holding| holding.gpu.number()).collect();
    used.extend(table.reservations.gpus_of(name));
    let new_gpus = gpus.iter().filter(|gpu| !used.contains(&gpu.number())).count();
    let elsewhere = table.reservations.advice.gpus_elsewhere.get(name).copied().unwrap_or(0) as usize;
    if new_gpus > 0 && used.len() + elsewhere + new_gpus > limit as usize + excess {
        let message = format!("{name} may use {limit} GPUs at once, and its other programs have them");
        return Err(Refusal::new(Reason::Occupied, message));
    }
    Ok(())
}

/// Sets GPUs aside for a job, if they are free. Returns whether the job has them.
pub fn reserve(table: &mut Table, cards: &[Card], reservation: Reserve) -> bool {
    let now = Instant::now();
    expire_reservations(table);
    if let Some(present) = table.reservations.of(&reservation.tenant, &reservation.job) {
        return *present == reservation && table.reservations.renew(&reservation.tenant, &reservation.job, now);
    }
    let is_free = |&gpu: &u32| {
        let card = describe(table, GpuIndex(gpu as usize), &cards[gpu as usize], now);
        !card.is_exclusive && card.free_bytes >= reservation.memory_bytes && !(reservation.exclusive && card.jobs > 0)
    };
    if table.phase != Phase::Serving || !reservation.gpus.iter().all(is_free) {
        return false;
    }
    table.reservations.add(reservation, now);
    true
}

/// Drops the reservations whose job has no session here, and whose lease is over.
pub fn expire_reservations(table: &mut Table) {
    let sessions = &table.sessions;
    let has_session = |it: &Reserve| sessions.values().any(|session| job_of(session) == (&it.tenant, &it.job));
    table.reservations.expire(Instant::now(), has_session);
}

/// Returns what the head needs to know of this server.
pub fn status(table: &mut Table, cards: &[Card]) -> ServerStatus {
    expire_reservations(table);
    table.reservations.status_count += 1;
    let now = Instant::now();
    ServerStatus {
        release: RELEASE.into(),
        instance: *INSTANCE,
        sequence: table.reservations.status_count,
        is_open: table.phase == Phase::Serving,
        cards: GpuIndex::all(cards.len()).map(|gpu| describe(table, gpu, &cards[gpu.0], now)).collect(),
    }
}

fn describe(table: &Table, gpu: GpuIndex, card: &Card, now: Instant) -> CardStatus {
    let jobs = jobs_on(table, gpu);
    let total_bytes = table.ledger.visible_bytes(gpu, None);
    let taken_bytes = jobs.values().map(|share| share.promised_bytes).sum::<u64>() + unused_reserved_bytes(table, gpu);
    let mut tenants = BTreeMap::<String, u64>::new();
    for (&(tenant, _), share) in &jobs {
        *tenants.entry(tenant.into()).or_default() += share.granted_bytes.max(share.reserved_bytes.unwrap_or(0));
    }
    CardStatus {
        name: card.name.clone(),
        simulated: card.simulated,
        total_bytes,
        free_bytes: total_bytes.saturating_sub(taken_bytes),
        context_bytes: table.ledger.budget(gpu).context_bytes,
        jobs: jobs.len() as u32 + table.placement.expected_on(gpu.number(), now),
        is_exclusive: table.reservations.on(gpu.number()).any(|reservation| reservation.exclusive),
        tenants,
        movable: movable_on(table, gpu),
    }
}

/// Returns the smallest sessions that could leave a GPU, if several jobs have work for it.
fn movable_on(table: &Table, gpu: GpuIndex) -> Vec<MovableSession> {
    let has_work = |key: SessionKey| {
        matches!(table.turns.state(key), SessionState::Running | SessionState::Waiting)
            || table.turns.idle_time(key).is_some_and(|idle| idle < SHORT_PAUSE)
    };
    let here = table.live_sessions().filter(|&(key, _)| table.ledger.device_of(key, gpu).is_some());
    let working: Vec<_> = here.filter(|&(key, _)| has_work(key)).collect();
    if BTreeSet::from_iter(working.iter().map(|(_, session)| job_of(session))).len() < 2 {
        return Vec::new();
    }
    let mut movable = Vec::new();
    for &(key, session) in working.iter().filter(|(key, session)| may_be_rebalanced(table, *key, session, gpu)) {
        let bytes = table.ledger.holdings(key).iter().map(|holding| holding.granted_bytes).sum();
        movable.push(MovableSession { id: session.id.clone(), bytes, reaches: session.process.reaches.clone() });
    }
    movable.sort_by_key(|session| session.bytes);
    movable.truncate(MAX_MOVABLE);
    movable
}

/// Returns whether a move that nobody has asked for would break no promise to a session or to its tenant.
fn may_be_rebalanced(table: &Table, key: SessionKey, session: &Session, gpu: GpuIndex) -> bool {
    let (tenant, job) = job_of(session);
    let mut others = table.live_sessions().filter(|(other, _)| *other != key);
    let has_limit = session.caller.tenant.max_gpus.is_some();
    // A job's processes may come to share memory. A tenant that keeps this GPU too would use one more.
    let ties_it_here = |(other_key, other): (SessionKey, &Session)| {
        let is_neighbour = other.tenant() == tenant && table.ledger.device_of(other_key, gpu).is_some();
        job_of(other) == (tenant, job) || (has_limit && is_neighbour)
    };
    // Kubernetes counts a pod against the GPU that it was given.
    let is_pod = session.caller.scope.issued_by.is_some();
    table.ledger.holdings(key).len() == 1
        && session.moving.is_none()
        && session.presence.is_connected()
        && !is_pod
        && table.reservations.of(tenant, job).is_none()
        && !others.any(ties_it_here)
}
