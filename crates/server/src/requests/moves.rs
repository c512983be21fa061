//! The requests that move a session. A tenant moves only its own, and an operator any.

use std::time::Duration;

use outboard_protocol::control::moves::{
    BeginMove, Begun, DescribeMove, ExpectMove, Expected, Group, MoveState, Traveller, WatchMove,
};
use outboard_protocol::control::{Answer, Process, Reason, Refusal, SessionInfo};

use super::context::Context;
use super::sessions::find;
use crate::ids::SessionKey;
use crate::moves::has_outcome;
use crate::presence::Presence;
use crate::session::{Moving, clip};
use crate::sessions::{Member, group_of};
use crate::table::Table;

/// How long [`watch`] waits for an outcome.
const WATCH_TIME: Duration = Duration::from_millis(500);

fn describe_one(context: &Context, table: &Table, key: SessionKey) -> Traveller {
    let session = &table.sessions[&key];
    // A session that asked for no class has the default of its token on the target.
    let process = Process { class: session.process.class.map(|_| session.class()), ..session.process.clone() };
    Traveller {
        session: SessionInfo { worker_pid: None, process, ..table.describe(key, session) },
        cards: table.ledger.holdings(key).iter().map(|holding| context.shared.cards[holding.gpu.0].clone()).collect(),
        link: session.link.map(|link| link.0),
        arena: session.arena,
        is_own: session.tenant() == context.caller.tenant.name,
        client_knows_server: !matches!(session.presence, Presence::Elsewhere { .. }),
        release: session.release.clone(),
    }
}

/// Tells what the target of a move has to know of a session and its group.
pub fn describe(context: &mut Context, DescribeMove { session }: DescribeMove) -> Answer<Group> {
    let table = context.shared.table.lock();
    let group = group_of(&table, find(context.caller, &table, &session)?);
    if group.iter().any(|key| find(context.caller, &table, &table.sessions[key].id).is_err()) {
        let message = "it shares memory with a session that this token may not move; give --server your own address";
        return Err(Refusal::new(Reason::Forbidden, message));
    }
    Ok(Group { members: group.into_iter().map(|key| describe_one(context, &table, key)).collect() })
}

/// Prepares for a session from another server. The caller's own stays the caller's, and any other keeps its tenant.
pub fn expect(context: &mut Context, request: ExpectMove) -> Answer<Expected> {
    context.require_may_run_on(&request.gpus)?;
    let traveller = &request.traveller;
    let mut owner = context.caller.clone();
    if !traveller.is_own && traveller.session.tenant != owner.tenant.name {
        context.require_operator()?;
        let name = clip(&traveller.session.tenant);
        let unknown = format!("the target has no token named {name}; make one there with `outboard token create`");
        owner = context.shared.tokens.current().tenant_named(&name).ok_or(Refusal::new(Reason::Token, unknown))?;
        owner.require_may_run()?;
    }
    Ok(Expected { ticket: crate::sessions::expect(context.shared, &owner, request, context.connection.id)? })
}

/// Starts to move a group.
pub fn begin(context: &mut Context, request: BeginMove) -> Answer<Begun> {
    let table = context.shared.table.lock();
    let mut members = Vec::new();
    for itinerary in request.members {
        context.require_may_run_on(&itinerary.gpus)?;
        let key = find(context.caller, &table, &itinerary.session)
            .map_err(|it| Refusal { reason: Reason::Unsettled, ..it })?;
        members.push(Member { key, traveller: describe_one(context, &table, key), itinerary });
    }
    drop(table);
    let is_there = |Member { traveller, itinerary, .. }: &Member| {
        itinerary.target.is_none() && traveller.session.gpus.iter().map(|gpu| &gpu.index).eq(&itinerary.gpus)
    };
    if members.iter().all(is_there) {
        return Err(Refusal::new(Reason::Malformed, "it is there already; name another GPU or another server"));
    }
    Ok(Begun { relay_tickets: crate::sessions::depart(context.shared, &members, context.connection.id)? })
}

/// Tells how a move is going. A session counts as moved once the source's worker has gone and freed its memory.
pub fn watch(context: &mut Context, WatchMove { session: id }: WatchMove) -> Answer<MoveState> {
    let state_in = |table: &Table| {
        let (_, state) = table.moves.report(&id).filter(|(tenant, _)| context.caller.sees_tenant(tenant))?;
        let is_leaving = table.sessions.values().any(|it| it.id == id && it.moving == Some(Moving::Departed));
        Some(MoveState { pause_seconds: state.pause_seconds.filter(|_| !is_leaving), ..state.clone() })
    };
    let table = context.shared.table.wait_until(WATCH_TIME, |table| state_in(table).is_none_or(|it| has_outcome(&it)));
    let unknown = "the server knows of no such move, and may have been restarted; `outboard ps` shows the session";
    state_in(&table).ok_or_else(|| Refusal::new(Reason::NotFound, unknown))
}
