//! The requests with which people see and change the servers of a pool.

use outboard_link::Address;
use outboard_protocol::control::pool::{
    Discover, Discovered, INVITATION_PREFIX, Invitation, Invite, ListMembers, MemberGpu, MemberInfo, MemberList, Peer,
    RemoveMember, ServerStatus,
};
use outboard_protocol::control::{Answer, Done, Reason, Refusal, Secret};

use super::context::Context;
use super::members::{new_secret, storing_failed};
use crate::head::OWN_ID;
use crate::pooling::{is_of_pool, is_pool_token, report_own_status, require_head};
use crate::tokens::{self, now_seconds};

/// Refuses unless this server is the head, and the caller is an operator of its whole pool.
fn require_pool_operator(context: &Context) -> Answer<()> {
    context.require_operator()?;
    require_head(context.shared)?;
    if is_of_pool(context.shared, context.caller) {
        return Ok(());
    }
    Err(Refusal::new(Reason::Forbidden, "this token is this server's own; use an operator's token of the pool"))
}

/// Makes an invitation.
pub fn invite(context: &mut Context, Invite { seconds }: Invite) -> Answer<Invitation> {
    require_pool_operator(context)?;
    let shared = context.shared;
    let own = shared.own_peer()?;
    let endpoint = own.endpoint.parse().map_err(|_| Refusal::new(Reason::Other, "its own endpoint is malformed"))?;
    let token = new_secret(INVITATION_PREFIX)?;
    let now = now_seconds();
    let sha256 = tokens::hash(token.reveal());
    let stored = shared.head.lock().members.change(|it| it.add_invitation(&sha256, now.saturating_add(seconds), now));
    stored.map_err(storing_failed)?;
    log::info!("{} made an invitation to the pool", context.caller.tenant.name);
    let address = Address::Tls { token, endpoint, fingerprint: shared.certificate()?.fingerprint };
    Ok(Invitation { address: Secret(address.with_token().into()) })
}

/// Takes a member out of the pool.
pub fn remove(context: &mut Context, RemoveMember { endpoint }: RemoveMember) -> Answer<Done> {
    require_pool_operator(context)?;
    if context.shared.record.advertise.as_ref() == Some(&endpoint) {
        return Err(Refusal::new(Reason::Malformed, "that is the head, which cannot leave its pool; name a member"));
    }
    let head = &mut *context.shared.head.lock();
    let id = head.members.iter().find(|member| member.record.peer.endpoint == endpoint).map(|member| member.record.id);
    let unknown = || Refusal::new(Reason::NotFound, "the pool has no such member; `outboard pool members` lists them");
    let id = id.ok_or_else(unknown)?;
    head.members.change(|records| records.remove_member(id)).map_err(storing_failed)?;
    head.dispatcher.fleet.remove(id);
    log::info!("{} removed {endpoint} from the pool", context.caller.tenant.name);
    Ok(Done {})
}

/// Lists the pool's servers, with their GPUs.
pub fn members(context: &mut Context, _: ListMembers) -> Answer<MemberList> {
    let shared = context.shared;
    require_head(shared)?;
    if context.caller.scope.gpus.is_some() {
        return Err(Refusal::new(
            Reason::Forbidden,
            "this token is for some GPUs only; give --server your own address",
        ));
    }
    let head = &mut *shared.head.lock();
    report_own_status(shared, head);
    let fleet = &head.dispatcher.fleet;
    let own_endpoint = shared.record.advertise.clone().unwrap_or_default();
    let mut members = vec![describe(own_endpoint, "head", fleet.status(OWN_ID), true, Some(0))];
    for member in head.members.iter() {
        let silent_seconds = member.heard.map(|heard| heard.elapsed().as_secs());
        let (endpoint, status) = (member.record.peer.endpoint.clone(), fleet.status(member.record.id));
        members.push(describe(endpoint, "member", status, member.is_reachable(), silent_seconds));
    }
    Ok(MemberList { members })
}

fn describe(
    server: String,
    role: &str,
    status: Option<&ServerStatus>,
    is_reachable: bool,
    silent_seconds: Option<u64>,
) -> MemberInfo {
    let state = match status {
        Some(status) if is_reachable && status.is_open => "up",
        Some(_) if is_reachable => "draining",
        _ => "unreachable",
    };
    let gpus = status.into_iter().flat_map(|status| &status.cards).map(|card| MemberGpu {
        name: card.name.clone(),
        memory_bytes: card.total_bytes,
        free_bytes: card.free_bytes,
        jobs: card.jobs,
        exclusive: card.is_exclusive,
    });
    let release = status.map(|status| status.release.clone());
    MemberInfo { server, role: role.into(), state: state.into(), release, gpus: gpus.collect(), silent_seconds }
}

/// Lists the pool's other servers, if the caller is known there.
pub fn discover(context: &mut Context, _: Discover) -> Answer<Discovered> {
    let (shared, caller) = (context.shared, context.caller);
    let is_own_user = caller.stored_hash().is_none();
    let has_portable_token = caller.is_for_whole_pool() && !context.connection.peer.is_on_unix_socket();
    let is_heads_own_user = is_own_user && require_head(shared).is_ok();
    if let Some(membership) = shared.membership.lock().as_ref().filter(|_| !is_heads_own_user) {
        if !has_portable_token || !is_pool_token(&membership.roster, caller) {
            return Ok(Discovered::default());
        }
        let own = shared.own_peer()?;
        return Ok(Discovered { others: membership.roster.servers.iter().filter(|it| **it != own).cloned().collect() });
    }
    let mut others = Vec::new();
    for member in shared.head.lock().members.iter().filter(|_| is_own_user || has_portable_token) {
        others.push(peer_for(context, &member.record.peer, &member.record.secret_sha256)?);
    }
    Ok(Discovered { others })
}

/// Returns the way to a member for the caller. The head's own user has no token, and so is given the head's.
pub(super) fn peer_for(context: &Context, peer: &Peer, secret_sha256: &str) -> Answer<Peer> {
    let mut peer = peer.clone();
    if context.caller.stored_hash().is_none() {
        peer.token = Some(Secret(context.shared.certificate()?.pool_key.token_for(secret_sha256).reveal().into()));
    }
    Ok(peer)
}
