//! The head's work between requests, and the way from the head to a member.

use std::time::{Duration, Instant};

use outboard_link::Address;
use outboard_protocol::control::pool::Peer;
use outboard_protocol::control::{Answer, Reason, Refusal};

use super::election::is_elected;
use crate::head::{Head, OWN_ID};
use crate::membership::Membership;
use crate::occupancy;
use crate::shared::Shared;

/// How often the tenants' recent use is stored. A crash loses at most this much of it.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

/// Refuses unless this server is the head of its pool.
pub fn require_head(shared: &Shared) -> Answer<()> {
    if is_elected(shared) {
        return Ok(());
    }
    let message = match &*shared.membership.lock() {
        None => return Ok(()),
        Some(Membership { head, roster, .. }) if roster.store_key.is_some() => {
            format!("this needs the pool's head, which was last {head}")
        }
        Some(Membership { head, .. }) => format!("this needs the pool's head, {head}"),
    };
    Err(Refusal::new(Reason::NotHead, message))
}

/// Returns the address of a server of the pool, with the head's token for it. That depends on the hash of the
/// server's secret, which is empty for the head itself.
pub fn address_of_member(shared: &Shared, peer: &Peer, secret_sha256: &str) -> Answer<Address> {
    let token = shared.certificate()?.pool_key.token_for(secret_sha256);
    match (peer.endpoint.parse(), peer.fingerprint.parse()) {
        (Ok(endpoint), Ok(fingerprint)) => Ok(Address::Tls { token, endpoint, fingerprint }),
        _ => Err(Refusal::new(Reason::Malformed, "the server's host, port or fingerprint is malformed")),
    }
}

/// Tells the queue the state of the head's own GPUs.
pub fn report_own_status(shared: &Shared, head: &mut Head) {
    let status = occupancy::status(&mut shared.table.lock(), &shared.cards);
    head.dispatcher.fleet.report(OWN_ID, status);
}

/// Stores the tenants' recent use, if this server has a pool or a queue to use it for.
pub fn save_shares(head: &mut Head) {
    if head.members.records().is_none() && !head.dispatcher.has_had_jobs {
        return;
    }
    if let Err(error) = head.members.change(|records| records.save_shares(&head.dispatcher.shares)) {
        log::warn!("the tenants' recent use is not stored: {error}");
    }
}

/// Brings the queue's knowledge of the servers up to date. `shares_saved` is when the recent use was last stored.
pub(super) fn look_at_servers(shared: &Shared, shares_saved: &mut Instant) {
    let head = &mut *shared.head.lock();
    for member in head.members.iter().filter(|member| !member.is_reachable()) {
        head.dispatcher.fleet.mark_unreachable(member.record.id);
    }
    report_own_status(shared, head);
    head.dispatcher.pass();
    let advice = head.dispatcher.advice_for(OWN_ID, &shared.tokens.current());
    shared.table.lock().reservations.advice = advice;
    if shares_saved.elapsed() >= SAVE_INTERVAL {
        save_shares(head);
        *shares_saved = Instant::now();
    }
}
