//! Which sessions have to move together, and what they may open of each other's meanwhile.
//!
//! Processes can share GPU memory only on one server. So a session's *group* holds those that it has shared with. It
//! also holds its ancestors and descendants on the same GPUs, which may begin to share at any moment.

use std::collections::BTreeSet;

use outboard_protocol::control::{Answer, Process, Reason, Refusal};
use outboard_protocol::supervisor::Stage;

use crate::ids::{GpuIndex, SessionKey};
use crate::session::{Moving, Session};
use crate::table::Table;

fn descends_from(process: &Process, ancestor: &Process) -> bool {
    process.ancestors.contains(&ancestor.pid)
        && process.host == ancestor.host
        && process.pid_namespace == ancestor.pid_namespace
}

/// Returns a session's GPUs.
pub fn gpus_of(table: &Table, key: SessionKey) -> Vec<GpuIndex> {
    table.ledger.holdings(key).iter().map(|holding| holding.gpu).collect()
}

fn overlap(one: &[GpuIndex], other: &[GpuIndex]) -> bool {
    one.iter().any(|gpu| other.contains(gpu))
}

/// Returns the group of a session, with that session first.
pub fn group_of(table: &Table, first: SessionKey) -> Vec<SessionKey> {
    let tenant = table.sessions.get(&first).map(Session::tenant);
    let is_candidate = |(key, session): &(SessionKey, &Session)| {
        let is_here = !matches!(session.moving, Some(Moving::Arriving | Moving::Departed));
        *key != first && Some(session.tenant()) == tenant && is_here
    };
    let mut others = BTreeSet::from_iter(table.live_sessions().filter(is_candidate).map(|(key, _)| key));
    let depends_on = |one: SessionKey, other: SessionKey| {
        let session = &table.sessions[&one];
        session.imported_from.contains(&other)
            || descends_from(&session.process, &table.sessions[&other].process)
                && overlap(&gpus_of(table, one), &gpus_of(table, other))
    };
    let mut group = vec![first];
    let mut visited_count = 0;
    while let Some(&member) = group.get(visited_count) {
        group.extend(others.extract_if(.., |other| depends_on(member, *other) || depends_on(*other, member)));
        visited_count += 1;
    }
    group
}

/// Refuses a new session while an ancestor of its process is leaving `gpus`, or has only just left. The client tries
/// again, and follows that ancestor.
pub fn require_ancestors_settled(table: &Table, tenant: &str, process: &Process, gpus: &[GpuIndex]) -> Answer<()> {
    let is_ancestor = |its_tenant: &str, its_process: &Process, its_gpus: &[GpuIndex]| {
        its_tenant == tenant && descends_from(process, its_process) && overlap(gpus, its_gpus)
    };
    let ancestors =
        table.live_sessions().filter(|(key, it)| is_ancestor(it.tenant(), &it.process, &gpus_of(table, *key)));
    let ancestors = Vec::from_iter(ancestors.map(|(_, session)| session));
    let has_returned = |pid| ancestors.iter().any(|it| it.process.pid == pid && it.moving.is_none());
    let has_left = table
        .moves
        .just_left()
        .any(|it| is_ancestor(&it.tenant, &it.process, &it.gpus) && !has_returned(it.process.pid));
    if has_left || ancestors.iter().any(|it| it.departure().is_some()) {
        return Err(Refusal::new(Reason::Unsettled, "this process's parent is moving to another GPU; try again"));
    }
    Ok(())
}

/// Returns whether `importer` may open an export of `owner`. It may not if only one of them would have the true memory.
pub fn may_import(importer: &Session, owner: &Session) -> bool {
    let has_reached = |session: &Session, stage| session.departure().is_some_and(|it| it.group_stage >= stage);
    if owner.moving == Some(Moving::Departed) {
        false
    } else if importer.moving == Some(Moving::Arriving) || owner.moving == Some(Moving::Arriving) {
        importer.arrival.is_some() && importer.arrival == owner.arrival
    } else if has_reached(importer, Stage::Stopped) || has_reached(owner, Stage::Ready) {
        importer.departure().map(|it| it.id) == owner.departure().map(|it| it.id)
    } else {
        true
    }
}
