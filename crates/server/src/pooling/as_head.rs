//! The head's work between requests, and the way from the head to a member.

use std::time::{Duration, Instant};

use outboard_link::Address;
use outboard_protocol::control::pool::Peer;
use outboard_protocol::control::{Answer, Reason, Refusal};

use crate::head::{Head, OWN_ID};
use crate::occupancy;
use crate::shared::Shared;

/// How often the tenants' recent use is stored. A crash loses at most this much of it.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

/// Refuses unless this server is the head of its pool.
pub fn require_head(shared: &Shared) -> Answer<()> {
    let Some(head) = shared.membership.lock().as_ref().map(|membership| membership.head.to_string()) else {
        return Ok(());
    };
    Err(Refusal::new(Reason::NotHead, format!("this needs the pool's head, {head}")))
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

/// Keeps the queue's knowledge of the servers up to date, for as long as the process runs.
pub(super) fn keep_watch(shared: &Shared, interval: Duration) {
    let mut last_saved = Instant::now();
    loop {
        std::thread::sleep(interval);
        let head = &mut *shared.head.lock();
        for member in head.members.iter().filter(|member| !member.is_reachable()) {
            head.dispatcher.fleet.mark_unreachable(member.record.id);
        }
        report_own_status(shared, head);
        head.dispatcher.pass();
        let advice = head.dispatcher.advice_for(OWN_ID, &shared.tokens.current());
        shared.table.lock().reservations.advice = advice;
        if last_saved.elapsed() >= SAVE_INTERVAL {
            save_shares(head);
            last_saved = Instant::now();
        }
    }
}
