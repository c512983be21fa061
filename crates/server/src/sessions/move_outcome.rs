//! Decides a move, and notes what the two workers report of it.

use std::time::{Duration, Instant};

use crate::ids::SessionKey;
use crate::presence::Presence;
use crate::redirects;
use crate::session::{Moving, clip};
use crate::shared::Shared;
use crate::table::SharedTable;

/// Decides that a session is its target's now, unless that cannot be recorded.
pub fn commit(shared: &Shared, key: SessionKey) -> Result<(), String> {
    let table = shared.table.lock();
    let session = table.sessions.get(&key).filter(|session| !session.is_ending()).ok_or("it has ended")?;
    let (moving, link, keep, tenant) =
        (session.moving.clone(), session.link, session.keep, session.tenant().to_owned());
    drop(table);
    match (moving, link) {
        (Some(Moving::Departing(None)), _) => {}
        (Some(Moving::Departing(Some(redirect))), Some(link)) => {
            let stored = redirects::store(&shared.state_dir, link, &tenant, &redirect, keep);
            stored.map_err(|error| format!("its server cannot record the move: {error}"))?;
        }
        // The last server has decided, and was killed before it could say so.
        (None, Some(link)) if redirects::find(&shared.state_dir, link).is_some() => {}
        _ => return Err("its server was restarted during the move; try again".into()),
    }
    if let Some(session) = shared.table.lock().sessions.get_mut(&key) {
        session.moving = Some(Moving::Departed);
    }
    Ok(())
}

/// Notes how much a departing session has sent.
pub fn note_progress(table: &SharedTable, id: &str, sent_bytes: u64, left_bytes: u64) {
    table.lock().moves.update(id, |state| (state.sent_bytes, state.left_bytes) = (sent_bytes, left_bytes));
}

/// Notes that a session has moved away.
pub fn note_moved(shared_table: &SharedTable, key: SessionKey, id: &str, pause: Duration, sent_bytes: u64) {
    let mut table = shared_table.lock();
    table.moves.update(id, |state| {
        state.sent_bytes = sent_bytes;
        state.pause_seconds = Some(pause.as_secs_f64());
    });
    table.mark_ending(key, "it has moved to another GPU");
    shared_table.notify();
}

/// Notes that a session's move has been given up, unless it is not departing.
pub fn note_stayed(shared_table: &SharedTable, key: SessionKey, reason: &str) {
    let mut table = shared_table.lock();
    let Some(session) = table.sessions.get_mut(&key) else { return };
    if session.moving.take_if(|moving| matches!(moving, Moving::Departing(_))).is_some() {
        let id = session.id.clone();
        log::info!("session {id} did not move: {}", clip(reason));
        table.moves.update(&id, |state| state.refusal = Some(clip(reason)));
        shared_table.notify();
    }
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
    let has_departed = shared_table.lock().sessions.get(&key).is_some_and(|it| it.moving == Some(Moving::Departed));
    if has_departed {
        shared_table.lock().moves.update(id, |state| state.pause_seconds = Some(0.0));
    } else {
        note_stayed(shared_table, key, "it has ended");
    }
}
