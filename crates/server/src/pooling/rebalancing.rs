//! Carries out the moves that rebalancing asks for, one at a time.

use std::collections::BTreeMap;

use outboard_link::Address;
use outboard_pool::servers;
use outboard_queue::{Move, ServerId};

use super::as_head::{address_of_member, require_head};
use super::moves::move_session;
use crate::head::{Head, OWN_ID};
use crate::shared::Shared;

/// Makes the next move, if this server is a head and a move is due.
pub(super) fn step(shared: &Shared) {
    let Some((planned, source, target)) = next_move(shared) else { return };
    let Move { session, from: (_, from_gpu), to: (_, to_gpu), contended } = &planned;
    log::info!(
        "moving session {session} from GPU {from_gpu} of {source} to GPU {to_gpu} of {target}, which is idle, as it \
         has taken turns with another program for {} s",
        contended.as_secs()
    );
    match carry_out(shared, &planned, source, target) {
        Ok(outcome) => log::info!("{outcome}"),
        Err(cause) => log::info!("session {session} stays: {cause}"),
    }
}

/// Returns the next move, with the addresses of its source and its target.
fn next_move(shared: &Shared) -> Option<(Move, Address, Address)> {
    require_head(shared).ok()?;
    let own = shared.own_peer().ok()?;
    let Head { members, dispatcher } = &mut *shared.head.lock();
    let mut endpoints = BTreeMap::from([(OWN_ID, own.endpoint.as_str())]);
    endpoints.extend(members.iter().map(|member| (member.record.id, member.record.peer.endpoint.as_str())));
    let planned = dispatcher.next_move(&endpoints)?;
    let address = |server: ServerId| {
        if server == OWN_ID {
            return address_of_member(shared, &own, "").ok();
        }
        let record = &members.get(server)?.record;
        address_of_member(shared, &record.peer, &record.secret_sha256).ok()
    };
    let (source, target) = (address(planned.from.0)?, address(planned.to.0)?);
    Some((planned, source, target))
}

fn carry_out(shared: &Shared, planned: &Move, source: Address, target: Address) -> Result<String, String> {
    // What a server advertises need not lead to it from its own machine.
    let source = if planned.from.0 == OWN_ID { servers::in_state_dir(shared.state_dir.path()) } else { source };
    if planned.from.0 == planned.to.0 {
        return move_session(shared, &[source], &planned.session, None, &[planned.to.1]);
    }
    move_session(shared, &[source, target.clone()], &planned.session, Some(&target), &[planned.to.1])
}
