//! When sessions are parked, and what the table notes as they go and return.

use std::time::{Duration, Instant};

use outboard_base::units::{show_bytes, show_seconds};
use outboard_protocol::supervisor::{ContextsStay, Order, ParkOutcome, WithDirective};

use crate::ids::{GpuIndex, SessionKey};
use crate::ledger::{Counted, Obstacle, Residence};
use crate::scheduling::{reschedule, reschedule_for};
use crate::session::{Parking, Session};
use crate::table::{SharedTable, Table, TableGuard};

/// How long parking may take. A card's worth of memory may have to go to a disk.
const PARK_TIMEOUT: Duration = Duration::from_secs(600);
/// How long after a failure the server tries to park the same session again by itself.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// Returns what the ledger sets aside for a session.
pub fn residence_of(parking: Parking) -> Residence {
    match parking {
        Parking::NotTried | Parking::Over(..) => Residence::Active,
        Parking::Ordered => Residence::Parking,
        Parking::Parked(Some(_)) => Residence::FloorOnly,
        Parking::Parked(None) => Residence::Off,
    }
}

/// Changes how far parking has got, and what is set aside for the session with it.
fn set_parking(table: &mut Table, key: SessionKey, parking: Parking) {
    if let Some(session) = table.sessions.get_mut(&key) {
        session.parking = parking;
    }
    table.ledger.set_residence(key, residence_of(parking));
    table.provide_swap();
    table.pass_on_promises(key);
}

/// Orders a session's worker to park, unless it has been ordered to. The error is for the user.
fn order(mut table: TableGuard, key: SessionKey, why: &str) -> Result<(), String> {
    let session = table.sessions.get(&key).filter(|it| !it.is_ending()).ok_or("it has ended")?;
    if matches!(session.parking, Parking::Ordered | Parking::Parked(_)) {
        return Ok(());
    }
    if session.moving.is_some() {
        return Err("it is moving; try again when that has ended".into());
    }
    let worker = session.worker.clone().ok_or("it is still starting; try again in a moment")?;
    let id = session.id.clone();
    if !table.ledger.begin_parking(key) || !table.provide_swap() {
        set_parking(&mut table, key, Parking::Over(ParkOutcome::NoHostMemory, Instant::now()));
        let used = show_bytes(table.ledger.holdings(key).iter().map(|holding| holding.used_bytes).sum());
        return Err(format!("the server has no room for its {used}; give the server more --swap, or a --spill folder"));
    }
    set_parking(&mut table, key, Parking::Ordered);
    // The worker must have its spill file first.
    reschedule(table);
    log::info!("parking session {id}: {why}");
    // A worker that takes no orders is about to end.
    let _ = worker.order(&Order::Park, &[]);
    Ok(())
}

/// Parks a session, and waits for that. Returns why its contexts stay, if they do. The error is for the user.
pub fn park(shared_table: &SharedTable, key: SessionKey, why: &str) -> Result<Option<ContextsStay>, String> {
    order(shared_table.lock(), key, why)?;
    let parking_of = |table: &Table| table.sessions.get(&key).map(|session| session.parking);
    let table = shared_table.wait_until(PARK_TIMEOUT, |table| parking_of(table) != Some(Parking::Ordered));
    match parking_of(&table).ok_or("it has ended")? {
        Parking::Parked(contexts_stay) | Parking::Over(ParkOutcome::Parked { contexts_stay }, _) => Ok(contexts_stay),
        Parking::Over(ParkOutcome::KernelGoesOn, _) => {
            Err("one of its kernels is still running; try again later".into())
        }
        Parking::Over(ParkOutcome::NoHostMemory, _) => Err("the server's machine is out of memory".into()),
        Parking::NotTried | Parking::Ordered => Err("it is taking long; `outboard ps` shows when it is parked".into()),
    }
}

/// Notes what a worker has made of the order to park.
pub fn note_outcome(shared_table: &SharedTable, key: SessionKey, outcome: ParkOutcome) {
    let mut table = shared_table.lock();
    let parking = match outcome {
        ParkOutcome::Parked { contexts_stay } => Parking::Parked(contexts_stay),
        ParkOutcome::KernelGoesOn | ParkOutcome::NoHostMemory => Parking::Over(outcome, Instant::now()),
    };
    set_parking(&mut table, key, parking);
    reschedule(table);
    shared_table.notify();
}

/// Lets a parked session hold again what it held before. If it cannot, the answer says what the session waits for.
pub fn unpark(shared_table: &SharedTable, key: SessionKey, idle_after: Duration) -> WithDirective<Option<String>> {
    let fits = |table: &Table, counted| table.ledger.check_return(key, counted).is_ok();
    make_room(shared_table, key, idle_after, |table| fits(table, Counted::Staying));
    let mut table = shared_table.wait_for_room(key, fits);
    let refusal = match table.ledger.check_return(key, Counted::All) {
        Ok(()) => None,
        Err(Obstacle::Limit) => Some("its tenant's other programs have taken the tenant's memory limit"),
        Err(Obstacle::Room) => Some("other programs have filled the GPU"),
    };
    if let (None, Some(session)) = (refusal, table.sessions.get(&key))
        && let Parking::Parked(contexts_stay) = session.parking
    {
        log::info!("session {} returns from being parked", session.id);
        set_parking(&mut table, key, Parking::Over(ParkOutcome::Parked { contexts_stay }, Instant::now()));
    }
    let answer = refusal.map(|why| format!("this parked program waits to return, as {why}; see `outboard ps`"));
    WithDirective { answer, directive: reschedule_for(table, key) }
}

/// Whether the server may park a session without being asked, as far as earlier attempts go.
fn may_be_parked(session: &Session) -> bool {
    let is_due = match session.parking {
        Parking::NotTried | Parking::Over(ParkOutcome::Parked { .. }, _) => true,
        Parking::Over(_, since) => since.elapsed() >= RETRY_AFTER,
        Parking::Ordered | Parking::Parked(_) => false,
    };
    // Parking would swap a reserve out.
    is_due && session.moving.is_none() && !session.is_ending() && session.caller.tenant.reserve.is_none()
}

/// Parks the sessions that have no work, and whose clients have been silent for `silent_after`.
pub fn park_silent(shared_table: &SharedTable, silent_after: Duration) {
    let table = shared_table.lock();
    let is_due = |&(key, session): &(SessionKey, &Session)| {
        may_be_parked(session)
            && session.presence.silent_since().is_some_and(|since| since.elapsed() >= silent_after)
            && table.turns.idle_time(key).is_some()
    };
    let due = Vec::from_iter(table.live_sessions().filter(is_due).map(|(key, session)| (key, session.id.clone())));
    drop(table);
    let why = format!("its client has been silent for {}", show_seconds(silent_after.as_secs()));
    for (key, id) in due {
        if let Err(cause) = order(shared_table.lock(), key, &why) {
            log::warn!("cannot park session {id}: {cause}");
        }
    }
}

/// Returns the sessions that could be parked to make room for `key` on a GPU, the longest idle first.
pub fn idle_on(table: &Table, key: SessionKey, gpu: GpuIndex, idle_after: Duration) -> Vec<(SessionKey, u64)> {
    let mut idle = Vec::new();
    for (other, _) in table.live_sessions().filter(|(other, session)| *other != key && may_be_parked(session)) {
        let holding = table.ledger.holdings(other).iter().find(|holding| holding.gpu == gpu);
        let floor_bytes = holding.map_or(0, |holding| holding.floor_bytes());
        if let Some(time) = table.turns.idle_time(other).filter(|time| *time >= idle_after && floor_bytes > 0) {
            idle.push((time, other, floor_bytes));
        }
    }
    idle.sort();
    idle.into_iter().rev().map(|(_, other, floor_bytes)| (other, floor_bytes)).collect()
}

/// Parks long-idle sessions on the GPUs of `key` until something `fits`, unless it would not fit without them either.
pub fn make_room(shared_table: &SharedTable, key: SessionKey, idle_after: Duration, fits: impl Fn(&Table) -> bool) {
    loop {
        let mut table = shared_table.lock();
        if fits(&table) {
            return;
        }
        let gpus = table.ledger.holdings(key).iter().map(|holding| holding.gpu);
        let idle = Vec::from_iter(gpus.flat_map(|gpu| idle_on(&table, key, gpu, idle_after)).map(|(other, _)| other));
        let suppose =
            |table: &mut Table, residence| idle.iter().for_each(|it| table.ledger.set_residence(*it, residence));
        suppose(&mut table, Residence::SupposedlyOff);
        let would_help = fits(&table);
        suppose(&mut table, Residence::Active);
        drop(table);
        let Some(&longest_idle) = idle.first().filter(|_| would_help) else { return };
        if park(shared_table, longest_idle, "another session needs the room of its context").is_err() {
            return;
        }
    }
}
