//! The requests that open, list, park and end sessions. A tenant sees and changes only its own.

use std::time::Duration;

use outboard_protocol::control::{
    Answer, Done, Kill, ListSessions, Open, Opened, Park, Parked, Reason, Refusal, SessionList,
};

use super::context::Context;
use crate::ids::SessionKey;
use crate::session::{Moving, Session};
use crate::sessions::Transport;
use crate::table::Table;
use crate::tokens::Caller;

/// How long a killed worker may take to go.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// Opens a session for the caller.
pub fn open(context: &mut Context, request: Open) -> Answer<Opened> {
    context.require_may_run_on(&request.gpus)?;
    crate::pooling::require_recent_roster(context.shared, context.caller)?;
    let transport = if context.connection.peer.is_on_unix_socket() {
        Transport::SharedMemory
    } else {
        Transport::Tls { opener: context.connection.id }
    };
    let (opened, socket) = crate::sessions::open(context.shared, context.caller, request, transport)?;
    context.descriptor = socket;
    Ok(opened)
}

/// Lists the sessions that the caller sees.
pub fn list(context: &mut Context, _: ListSessions) -> Answer<SessionList> {
    let table = context.shared.table.lock();
    let mut sessions = Vec::new();
    for (&key, session) in &table.sessions {
        if sees(context.caller, &table, key, session) {
            let mut info = table.describe(key, session);
            if !context.caller.tenant.operator {
                info.worker_pid = None;
            }
            sessions.push(info);
        }
    }
    Ok(SessionList { sessions })
}

/// Ends a session, and answers once its worker has gone.
pub fn kill(context: &mut Context, Kill { session: id, is_copy }: Kill) -> Answer<Done> {
    let caller = context.caller;
    let mut table = context.shared.table.lock();
    let key = find(caller, &table, &id)?;
    let deed = if is_copy { "tried to move it here, but the source has kept it" } else { "killed it" };
    table.end(key, &format!("{} {deed}", caller.tenant.name));
    drop(table);
    let table = context.shared.table.wait_until(KILL_TIMEOUT, |table| !table.sessions.contains_key(&key));
    if table.sessions.contains_key(&key) {
        return Err(Refusal::new(Reason::Other, "the worker was killed but has not yet gone; the driver may be stuck"));
    }
    Ok(Done {})
}

/// Parks a session, and answers once it is off its GPUs.
pub fn park(context: &mut Context, Park { session: id }: Park) -> Answer<Parked> {
    let table = &context.shared.table;
    let key = find(context.caller, &table.lock(), &id)?;
    let parked = crate::sessions::park(table, key, &format!("{} asked for that", context.caller.tenant.name));
    let contexts_stay = parked.map_err(|cause| Refusal::new(Reason::Other, cause))?;
    Ok(Parked { contexts_stay: contexts_stay.map(|why| why.to_string()) })
}

/// Finds a session that the caller may end, park and move. Of the two ends of a move, that is the one that has it.
pub(super) fn find(caller: &Caller, table: &Table, id: &str) -> Answer<SessionKey> {
    let named =
        table.sessions.iter().filter(|&(&key, session)| session.id == id && may_end(caller, table, key, session));
    let found = named.min_by_key(|(_, session)| {
        (session.is_ending() || session.moving == Some(Moving::Departed), session.moving == Some(Moving::Arriving))
    });
    let not_found = || Refusal::new(Reason::NotFound, "there is no such session; `outboard ps` lists them");
    found.map(|(key, _)| *key).ok_or_else(not_found)
}

fn sees(caller: &Caller, table: &Table, key: SessionKey, session: &Session) -> bool {
    let gpus = table.ledger.holdings(key).iter().map(|holding| holding.gpu.number());
    caller.sees_session(session.tenant(), gpus)
}

fn may_end(caller: &Caller, table: &Table, key: SessionKey, session: &Session) -> bool {
    let is_own = session.tenant() == caller.tenant.name;
    caller.tenant.operator || (is_own && sees(caller, table, key, session))
}
