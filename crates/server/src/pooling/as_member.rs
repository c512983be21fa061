//! A member's side of a pool: joining it, reporting to its head, and following its roster.

use std::time::Duration;

use outboard_base::stored::Unknown;
use outboard_base::units::show_seconds;
use outboard_link::Address;
use outboard_pool::servers::is_only_local;
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::pool::{Advice, Heartbeat, HeartbeatReply, Join, Peer, SignedRoster};
use outboard_protocol::control::{Answer, Reason, Refusal};

use crate::membership::{Membership, Roster};
use crate::occupancy;
use crate::shared::Shared;
use crate::tokens::{self, Caller, Entry, TokenError, now_seconds};

/// How often a member stores that the head has confirmed its roster.
const SAVE_INTERVAL_SECONDS: u64 = 60;

/// Why a server did not join a pool.
#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    /// The server is in another pool.
    #[error("this server is a member of the pool of {0}; have it removed there, or delete its membership.json")]
    MemberElsewhere(String),
    /// The server has members of its own.
    #[error("this server is the head of a pool; remove its members first, with `outboard pool remove`")]
    IsHead,
    /// Others could not reach the server.
    #[error("the pool's users could not reach {0}; give --listen 0.0.0.0:PORT, or --advertise")]
    OnlyLocal(String),
    /// The head cannot be reached, or has refused.
    #[error(transparent)]
    Control(#[from] ControlError),
    /// The head's reply is unusable.
    #[error("the head's reply is malformed; run the same release on both servers")]
    Malformed,
}

/// Uses `invitation` to join a pool as `own`. A server that has joined with it already is left as it is, so that its
/// command line can be given again.
pub fn join(invitation: &Address, own: Peer, present: Option<Membership>) -> Result<Membership, JoinError> {
    let Address::Tls { token, endpoint, fingerprint } = invitation.clone() else { return Err(JoinError::Malformed) };
    let invitation_sha256 = tokens::hash(token.reveal());
    match present {
        Some(present) if present.invitation_sha256 == invitation_sha256 => return Ok(present),
        Some(Membership { head, .. }) if !matches!(head, Address::Tls { fingerprint: it, .. } if it == fingerprint) => {
            return Err(JoinError::MemberElsewhere(head.to_string()));
        }
        _ => {}
    }
    let own_endpoint = own.endpoint.parse().map_err(|_| JoinError::Malformed)?;
    if is_only_local(&Address::Tls { token, endpoint: own_endpoint, fingerprint }) && !is_only_local(invitation) {
        return Err(JoinError::OnlyLocal(own.endpoint));
    }
    let joined = Connection::open(invitation)?.ask(&Join { peer: own })?;
    let token = joined.secret.0.as_str().and_then(|secret| secret.parse().ok()).ok_or(JoinError::Malformed)?;
    Ok(Membership {
        head: Address::Tls { token, endpoint, fingerprint },
        invitation_sha256,
        roster: Roster::verify(&joined.roster, &joined.public_key).ok_or(JoinError::Malformed)?,
        public_key: joined.public_key,
        head_token_sha256: joined.head_token_sha256,
        signed: joined.roster,
        heard: now_seconds(),
        unknown: Unknown::new(),
    })
}

/// Returns whether `caller` depends on one of the tokens in `roster`.
pub fn is_pool_token(roster: &Roster, caller: &Caller) -> bool {
    roster.tokens.iter().any(|entry| Some(entry.hash()) == caller.stored_hash())
}

/// Returns whether this server is a member of a pool, and `caller` depends on one of that pool's tokens.
pub fn has_pool_token_as_member(shared: &Shared, caller: &Caller) -> bool {
    shared.membership.lock().as_ref().is_some_and(|membership| is_pool_token(&membership.roster, caller))
}

/// Refuses a token of the pool if this member has been cut off for so long that the token may well be revoked.
pub fn require_recent_roster(shared: &Shared, caller: &Caller) -> Answer<()> {
    let Some(membership) = &*shared.membership.lock() else { return Ok(()) };
    let silent_seconds = now_seconds().saturating_sub(membership.heard);
    if silent_seconds <= shared.limits.isolation.as_secs() || !is_pool_token(&membership.roster, caller) {
        return Ok(());
    }
    let message = format!(
        "it has not reached the pool's head, {}, for {} (serve --max-isolation); tell the pool's operator",
        membership.head,
        show_seconds(silent_seconds)
    );
    Err(Refusal::new(Reason::Draining, message))
}

/// Reports to the head at each `interval`. Returns once this server is no member.
pub(super) fn report_until_removed(shared: &Shared, interval: Duration) {
    let Some(head) = shared.membership.lock().as_ref().map(|membership| membership.head.clone()) else { return };
    let mut connection = None;
    let mut is_cut_off = false;
    let mut last_saved = 0;
    loop {
        match report(shared, &head, &mut connection) {
            Ok(reply) => {
                if std::mem::take(&mut is_cut_off) {
                    log::info!("reached the pool's head again");
                }
                follow(shared, reply, &mut last_saved);
            }
            Err(error) if error.reason() == Some(Reason::Removed) => return leave(shared),
            Err(error) => {
                if !std::mem::replace(&mut is_cut_off, true) {
                    log::warn!("lost the pool's head, and goes on with the tokens that it has: {error}");
                }
                shared.table.lock().reservations.advice = Advice::default();
            }
        }
        std::thread::sleep(interval);
    }
}

/// Sends one heartbeat. `kept` holds the connection for as long as that works.
fn report(shared: &Shared, head: &Address, kept: &mut Option<Connection>) -> Result<HeartbeatReply, ControlError> {
    let mut connection = kept.take().map_or_else(|| Connection::open(head), Ok)?;
    let peer = shared.own_peer().map_err(|refusal| ControlError::Refused { server: head.to_string(), refusal })?;
    let roster_signature = shared.membership.lock().as_ref().map(|it| it.signed.signature.clone()).unwrap_or_default();
    let status = occupancy::status(&mut shared.table.lock(), &shared.cards);
    let reply = connection.ask(&Heartbeat { peer, roster_signature, status })?;
    *kept = Some(connection);
    Ok(reply)
}

/// Acts on the head's reply. `last_saved` is when the membership was last stored.
fn follow(shared: &Shared, HeartbeatReply { roster, advice }: HeartbeatReply, last_saved: &mut u64) {
    shared.table.lock().reservations.advice = advice;
    let Some(mut membership) = shared.membership.lock().clone() else { return };
    if let Some(signed) = roster {
        if !take_roster(shared, &mut membership, signed) {
            return;
        }
        *last_saved = 0;
    }
    membership.heard = now_seconds();
    if membership.heard.abs_diff(*last_saved) >= SAVE_INTERVAL_SECONDS {
        *last_saved = membership.heard;
        if let Err(error) = membership.save(&shared.state_dir) {
            log::warn!("the pool's tokens are not stored: {error}");
        }
    }
    let tokens = membership.tokens();
    let is_new = shared.membership.lock().replace(membership.clone()).is_none_or(|old| old.signed != membership.signed);
    if is_new {
        shared.tokens.set_pooled(tokens);
    }
}

/// Puts a new roster into `membership`. Returns whether it has the head's signature.
fn take_roster(shared: &Shared, membership: &mut Membership, signed: SignedRoster) -> bool {
    let Some(roster) = Roster::verify(&signed, &membership.public_key) else {
        log::error!("the head's roster has a wrong signature; join the pool again with a new invitation");
        return false;
    };
    let is_gone = |old: &&Entry| !roster.tokens.iter().any(|new| new.hash() == old.hash());
    for name in membership.roster.tokens.iter().filter(is_gone).map(|old| &old.tenant.name) {
        // A person who is shut out of the pool must not keep a way in from before this server joined.
        match shared.state_dir.reserve().lend(|| tokens::revoke(&shared.state_dir.tokens(), name)) {
            Ok(()) => log::info!("revoked this server's own token of {name}, as the pool has revoked that name"),
            Err(TokenError::Unknown) => {}
            Err(error) => log::error!("cannot revoke this server's own token of {name}: {error}"),
        }
    }
    membership.roster = roster;
    membership.signed = signed;
    true
}

/// Forgets the pool and its tokens, which ends their sessions.
fn leave(shared: &Shared) {
    log::warn!("the head has removed this server from its pool, so only this server's own tokens hold now");
    if let Err(error) = std::fs::remove_file(Membership::path(&shared.state_dir)) {
        log::warn!("cannot delete membership.json: {error}");
    }
    shared.tokens.set_pooled(shared.head_entry().into_iter().collect());
    *shared.membership.lock() = None;
}
