//! Decides a move, and notes what the two workers report of it.

use std::time::{Duration, Instant};

use outboard_protocol::control::moves::MoveId;
use outboard_protocol::supervisor::Stage;
use parking_lot::Mutex;

use super::group::{gpus_of, group_of};
use crate::ids::SessionKey;
use crate::moves::Leaver;
use crate::presence::Presence;
use crate::redirects;
use crate::session::{Departure, Moving, clip};
use crate::shared::Shared;
use crate::table::{SharedTable, Table};

const RESTARTED: &str = "its server was restarted during the move; try again";

/// Is held while a move is decided. Every worker of a group asks for that, and the disk is written without the table.
static DECIDING: Mutex<()> = Mutex::new(());

/// Returns the sessions that are taking part in a departure.
fn members(table: &mut Table, id: MoveId) -> impl Iterator<Item = (SessionKey, &mut Departure)> {
    table.sessions.iter_mut().filter_map(move |(key, session)| match &mut session.moving {
        Some(Moving::Departing(departure)) if departure.id == id => Some((*key, departure)),
        _ => None,
    })
}

/// Returns a session's departure, or why the session stays.
fn departure_of(table: &Table, key: SessionKey) -> Result<Departure, String> {
    let session = table.sessions.get(&key).filter(|session| !session.is_ending()).ok_or("it has ended")?;
    let departure = session.departure().ok_or(RESTARTED)?;
    departure.refusal.clone().map_or_else(|| Ok(departure.clone()), Err)
}

fn has_departed(table: &Table, key: SessionKey) -> bool {
    table.sessions.get(&key).is_some_and(|session| session.moving == Some(Moving::Departed))
}

fn refuse_all(table: &mut Table, id: MoveId, reason: &str) {
    for (_, departure) in members(table, id) {
        departure.refusal.get_or_insert_with(|| clip(reason));
    }
}

/// Notes the stage that a session is at. Returns the last stage that all of its group have been at together.
pub fn reach(shared: &Shared, key: SessionKey, stage: Stage, group: MoveId) -> Result<Stage, String> {
    let mut table = shared.table.lock();
    // Another session of the group may have had the move decided already, even by the last server.
    let is_unknown = table.sessions.get(&key).is_some_and(|session| session.moving.is_none());
    if has_departed(&table, key) || is_unknown && redirects::is_decided(&shared.state_dir, group) {
        return Ok(Stage::Ready);
    }
    let Departure { id, group_stage, .. } = departure_of(&table, key)?;
    let stages = members(&mut table, id).map(|(member, departure)| {
        if member == key {
            departure.stage = stage;
        }
        departure.stage
    });
    let reached = stages.min().unwrap_or(stage).max(group_stage);
    members(&mut table, id).for_each(|(_, departure)| departure.group_stage = reached);
    Ok(reached)
}

/// Decides that a session and its group are their target's now, unless that cannot be recorded.
pub fn commit(shared: &Shared, key: SessionKey, group: Option<MoveId>) -> Result<(), String> {
    let _deciding = DECIDING.lock();
    let mut table = shared.table.lock();
    let session = table.sessions.get_mut(&key).ok_or("it has ended")?;
    // The last server may have decided, and have been killed before it could say so.
    let was_decided = || match group {
        Some(group) => redirects::is_decided(&shared.state_dir, group),
        None => session.link.is_some_and(|link| redirects::find(&shared.state_dir, link).is_some()),
    };
    if session.moving == Some(Moving::Departed) || session.moving.is_none() && was_decided() {
        session.moving = Some(Moving::Departed);
        return Ok(());
    }
    let Departure { id, redirect, .. } = departure_of(&table, key)?;
    // From this stage on, no other session can open the group's memory.
    members(&mut table, id).for_each(|(_, departure)| departure.group_stage = Stage::Ready);
    let keys = Vec::from_iter(members(&mut table, id).map(|(key, _)| key));
    let is_whole = keys.iter().all(|key| group_of(&table, *key).iter().all(|other| keys.contains(other)));
    let sessions = keys.iter().map(|key| &table.sessions[key]);
    let clients = Vec::from_iter(sessions.map(|session| (session.link, session.keep)));
    let tenant = table.sessions[&key].tenant().to_owned();
    drop(table);

    let record = || {
        for (link, keep) in &clients {
            if let (Some(link), Some(redirect)) = (link, &redirect) {
                redirects::store(&shared.state_dir, *link, &tenant, redirect, group, *keep)?;
            }
        }
        let longest_keep = clients.iter().map(|(_, keep)| *keep).max().unwrap_or_default();
        let keep = longest_keep.max(shared.limits.outage);
        group.map_or(Ok(()), |group| redirects::decide(&shared.state_dir, group, keep))
    };
    let decided = match is_whole {
        true => record().map_err(|error| format!("its server cannot record the move: {error}")),
        false => Err("another process began to share memory with it during the move; try again".to_owned()),
    };
    let mut table = shared.table.lock();
    match &decided {
        Ok(()) => keys.into_iter().for_each(|key| note_departed(&mut table, key)),
        Err(reason) => refuse_all(&mut table, id, reason),
    }
    decided
}

fn note_departed(table: &mut Table, key: SessionKey) {
    let gpus = gpus_of(table, key);
    let Some(session) = table.sessions.get_mut(&key) else { return };
    session.moving = Some(Moving::Departed);
    table.moves.note_leaver(Leaver { tenant: session.tenant().into(), process: session.process.clone(), gpus });
}

/// Notes how much a departing session has sent.
pub fn note_progress(table: &SharedTable, id: &str, sent_bytes: u64, left_bytes: u64) {
    table.lock().moves.update(id, |state| (state.sent_bytes, state.left_bytes) = (sent_bytes, left_bytes));
}

/// Notes that a session has moved away, with how much it has sent in all and in its pause.
pub fn note_moved(
    shared_table: &SharedTable,
    key: SessionKey,
    id: &str,
    pause: Duration,
    [sent_bytes, pause_bytes]: [u64; 2],
) {
    let mut table = shared_table.lock();
    table.moves.update(id, |state| {
        state.sent_bytes = sent_bytes;
        state.pause_bytes = pause_bytes;
        state.pause_seconds = Some(pause.as_secs_f64());
    });
    table.mark_ending(key, "it has moved to another GPU");
    shared_table.notify();
}

/// Notes that a session's move has been given up, unless it is not departing. The rest of its group stays too.
pub fn note_stayed(shared_table: &SharedTable, key: SessionKey, reason: &str) {
    leave_departure(shared_table, key, reason, Stage::Ordered);
}

/// Takes a session out of its departure. The rest of its group stays too, if that has reached `binding_stage`.
fn leave_departure(shared_table: &SharedTable, key: SessionKey, reason: &str, binding_stage: Stage) {
    let mut table = shared_table.lock();
    let Some(session) = table.sessions.get_mut(&key) else { return };
    let Some(departure) = session.departure().cloned() else { return };
    session.moving = None;
    let id = session.id.clone();
    log::info!("session {id} did not move: {}", clip(reason));
    table.moves.update(&id, |state| state.refusal = Some(clip(reason)));
    if departure.group_stage >= binding_stage {
        refuse_all(
            &mut table,
            departure.id,
            &format!("it moves only together with session {id}, which stays as {reason}"),
        );
    }
    shared_table.notify();
}

/// Notes that a session has moved here.
pub fn note_arrived(shared_table: &SharedTable, key: SessionKey) {
    let mut table = shared_table.lock();
    let Some(session) = table.sessions.get_mut(&key) else { return };
    if session.moving.take_if(|moving| *moving == Moving::Arriving).is_some() {
        log::info!("session {} has moved here", session.id);
        if let Presence::Elsewhere { since } = &mut session.presence {
            *since = Instant::now();
        }
        shared_table.notify();
    }
}

/// Gives an outcome to the move of a session whose worker has gone, if the worker has reported none.
pub fn note_worker_gone(shared_table: &SharedTable, key: SessionKey, id: &str) {
    let _not_deciding = DECIDING.lock();
    let has_departed = has_departed(&shared_table.lock(), key);
    if has_departed {
        shared_table.lock().moves.update(id, |state| state.pause_seconds = Some(0.0));
    } else {
        // The others can go on without it, unless they count on it for the contents of shared memory.
        leave_departure(shared_table, key, "it has ended", Stage::Stopped);
    }
}
