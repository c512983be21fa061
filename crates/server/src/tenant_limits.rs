//! Brings running sessions under their tokens' present limits. No session loses what it has been granted.

use crate::ids::SessionKey;
use crate::scheduling::reschedule;
use crate::session_files::SessionFiles;
use crate::state_dir::StateDir;
use crate::table::{SharedTable, Table};
use crate::tokens::{Caller, WatchedTokens};

/// Gives each session the memory limit, the reserve, the weight and the class that its token has now.
pub fn review(table: &SharedTable, tokens: &WatchedTokens, state_dir: &StateDir) {
    let mut table = table.lock();
    if table.sessions.is_empty() {
        return;
    }
    // The tokens are read under the lock, or a session could have newer limits than the snapshot.
    let tokens = tokens.current();
    let mut changed = Vec::new();
    // A session that has no worker may still be writing its record, and is left for the next review.
    for (key, session) in table.live_sessions().filter(|(_, session)| session.worker.is_some()) {
        if let Ok(caller) = tokens.with_present_limits(&session.caller)
            && caller.tenant != session.caller.tenant
        {
            changed.push((key, caller));
        }
    }
    let has_new_limits = !changed.is_empty();
    for (key, caller) in changed {
        apply(&mut table, state_dir, key, caller);
    }
    let settled = table.ledger.settle_reserves();
    for &key in &settled {
        table.pass_on_promises(key);
    }
    if has_new_limits || !settled.is_empty() {
        table.provide_swap();
        reschedule(table);
    }
}

fn apply(table: &mut Table, state_dir: &StateDir, key: SessionKey, caller: Caller) {
    let Some(session) = table.sessions.get_mut(&key) else { return };
    let tenant = &caller.tenant;
    table.turns.set_weight(key, tenant.weight);
    table.ledger.set_limit(key, tenant.memory);
    table.ledger.set_reserve(key, tenant.reserve);
    // The next server ends a session that holds more than its record allows, so the record has the highest limit.
    let files = SessionFiles::new(state_dir, &session.files_name);
    if let Err(error) = files.record_memory_limit(table.ledger.highest_limit(key)) {
        log::warn!("session {} may not outlive this server: {error}", session.id);
    }
    let memory = tenant.memory.map_or("all".into(), |size| size.to_string());
    log::info!("session {} of {} now has memory {memory} and weight {}", session.id, tenant.name, tenant.weight);
    session.caller = caller;
    table.turns.set_class(key, session.class());
}
