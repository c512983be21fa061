//! Ends the sessions whose client has died, or whose token no longer holds.

use std::time::Instant;

use outboard_link::ConnectionEvent;

use crate::ids::{ConnectionId, SessionKey};
use crate::presence::{Presence, Verdict};
use crate::table::SharedTable;
use crate::tokens::WatchedTokens;

/// Notes that a control connection has closed. A client that opened a session on it must reach its worker soon.
pub fn note_closed_control_connection(table: &SharedTable, connection: ConnectionId) {
    let mut table = table.lock();
    table.moves.withdraw_tickets_of(connection);
    for session in table.sessions.values_mut() {
        if matches!(session.presence, Presence::Awaited { opener } if opener == connection) {
            session.presence = Presence::Abandoned { since: Instant::now() };
        }
    }
}

/// Notes what a worker has reported of the connection to its client.
pub fn note_connection_event(table: &SharedTable, key: SessionKey, event: ConnectionEvent) {
    if let Some(session) = table.lock().sessions.get_mut(&key) {
        session.presence = Presence::Reported { event, since: Instant::now() };
    }
    review_clients(table);
}

/// Ends the sessions whose client has died, and tells the ledger whose client probably has.
pub fn review_clients(shared_table: &SharedTable) {
    let mut table = shared_table.lock();
    let now = Instant::now();
    let mut verdicts = Vec::new();
    for (&key, session) in &table.sessions {
        verdicts.push((key, session.presence.verdict(now, || table.tunnel_open_since(session))));
    }
    let mut has_changed = false;
    for (key, verdict) in verdicts {
        match verdict {
            Verdict::Present => has_changed |= table.ledger.mark_staying(key),
            Verdict::Doubtful => has_changed |= table.ledger.mark_doubtful(key),
            Verdict::Gone(reason) => table.end(key, reason),
        }
    }
    if has_changed {
        shared_table.notify();
    }
}

/// Ends the sessions whose token was revoked or has expired.
pub fn review_tokens(table: &SharedTable, tokens: &WatchedTokens) {
    let mut table = table.lock();
    if table.sessions.is_empty() {
        return;
    }
    // The tokens are read under the lock, or a session could open with a token that is newer than the snapshot.
    let tokens = tokens.current();
    table.end_where("its token was revoked or has expired", |session| tokens.confirm(&session.caller).is_err());
}
