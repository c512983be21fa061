//! A member's side of a pool: joining it, reporting to its head, and following its roster.

use std::collections::BTreeMap;
use std::time::Duration;

use outboard_base::stored::Unknown;
use outboard_base::threads::at_once;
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
/// How long the head may take to answer a report, before the member looks for it afresh.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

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
        store: None,
        former_heads: BTreeMap::new(),
        unknown: Unknown::new(),
    })
}

/// Returns whether `caller` depends on one of the tokens in `roster`.
pub fn is_pool_token(roster: &Roster, caller: &Caller) -> bool {
    roster.tokens.iter().any(|entry| Some(entry.hash()) == caller.stored_hash())
}

/// Returns whether `caller` has a say in this server's pool. A token that a member has of its own gives none, even
/// while that member is the head.
pub fn is_of_pool(shared: &Shared, caller: &Caller) -> bool {
    let membership = shared.membership.lock();
    caller.stored_hash().is_none() || membership.as_ref().is_none_or(|it| is_pool_token(&it.roster, caller))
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

/// What a member remembers between its reports.
#[derive(Default)]
pub(super) struct Reporter {
    /// The connection to the head, for as long as that works.
    connection: Option<Connection>,
    is_cut_off: bool,
    /// When the membership was last stored, in seconds since 1970.
    last_saved: u64,
}

impl Reporter {
    /// Reports to the head, and acts on its reply.
    pub fn report(&mut self, shared: &Shared) {
        let Some(membership) = shared.membership.lock().clone() else { return };
        let Ok(peer) = shared.own_peer() else { return };
        let status = occupancy::status(&mut shared.table.lock(), &shared.cards);
        let heartbeat = Heartbeat { peer, roster_signature: membership.signed.signature.clone(), status };
        match self.send(&membership, &heartbeat) {
            Ok((connection, mut reply)) => {
                let head = connection.address().clone();
                if std::mem::take(&mut self.is_cut_off) || head != membership.head {
                    log::info!("reached the pool's head, {head}");
                }
                self.connection = Some(connection);
                shared.table.lock().reservations.advice = std::mem::take(&mut reply.advice);
                self.follow(shared, membership, head, reply);
            }
            Err(error) if error.reason() == Some(Reason::Removed) => leave(shared),
            Err(error) => {
                if !std::mem::replace(&mut self.is_cut_off, true) {
                    log::warn!("lost the pool's head, and goes on with the tokens that it has: {error}");
                }
                shared.table.lock().reservations.advice = Advice::default();
            }
        }
    }

    /// Sends a heartbeat to the head. If that has failed in a pool whose head can change, it tries all other servers.
    fn send(
        &mut self,
        membership: &Membership,
        heartbeat: &Heartbeat,
    ) -> Result<(Connection, HeartbeatReply), ControlError> {
        let ask = |mut connection: Connection| {
            let reply = connection.ask_within(heartbeat, REPORT_TIMEOUT, &mut Vec::new())?;
            Ok((connection, reply))
        };
        if let Some(connection) = self.connection.take() {
            return ask(connection);
        }
        let mut candidates = vec![membership.head.clone()];
        if membership.roster.store_key.is_some() {
            let others = membership.roster.servers.iter().filter(|peer| peer.fingerprint != heartbeat.peer.fingerprint);
            candidates
                .extend(others.filter_map(|peer| membership.address_of(peer)).filter(|it| *it != membership.head));
        }
        let replies: Vec<Result<_, ControlError>> = at_once(&candidates, |server| ask(Connection::open(server)?));
        let rank =
            |reply: &Result<_, ControlError>| reply.as_ref().err().map(|it| it.reason() != Some(Reason::Removed));
        replies.into_iter().min_by_key(rank).expect("the head is always asked")
    }

    /// Has a member that is the head itself take the roster that it gives to the others.
    pub fn follow_own_roster(&mut self, shared: &Shared) {
        self.connection = None;
        let Some(membership) = shared.membership.lock().clone() else { return };
        let (Ok(own), Ok(certificate)) = (shared.own_peer(), shared.certificate()) else { return };
        let Some(address) = membership.address_of(&own) else { return };
        let key = &certificate.pool_key;
        let mut head = shared.head.lock();
        // The lease may have been lost this moment, and with it all that the roster is made from.
        if !head.members.is_from_store() {
            return;
        }
        let signed = head.members.roster(key, own, shared.tokens.current());
        drop(head);
        let reply = HeartbeatReply {
            roster: (*signed != membership.signed).then(|| SignedRoster::clone(&signed)),
            public_key: key.public_key(),
            head_token_sha256: tokens::hash(key.token_for("").reveal()),
            advice: Advice::default(),
        };
        self.follow(shared, membership, address, reply);
    }

    /// Takes in the reply of `head`, and stores what is new.
    fn follow(&mut self, shared: &Shared, mut membership: Membership, head: Address, reply: HeartbeatReply) {
        let is_new = reply.roster.is_some();
        if let Some(signed) = reply.roster {
            if head != membership.head {
                // The new head has proved to be a server of the last roster, so its own key counts from now on.
                let Address::Tls { fingerprint, .. } = std::mem::replace(&mut membership.head, head) else { return };
                let former = std::mem::replace(&mut membership.head_token_sha256, reply.head_token_sha256);
                membership.former_heads.insert(fingerprint.to_string(), former);
                membership.public_key = reply.public_key;
            }
            if !take_roster(shared, &mut membership, signed) {
                return;
            }
        }
        membership.heard = now_seconds();
        if is_new || membership.heard.abs_diff(self.last_saved) >= SAVE_INTERVAL_SECONDS {
            self.last_saved = membership.heard;
            if let Err(error) = membership.save(&shared.state_dir) {
                log::warn!("the pool's tokens are not stored: {error}");
            }
        }
        let tokens = membership.tokens();
        *shared.membership.lock() = Some(membership);
        if is_new {
            shared.tokens.set_pooled(tokens);
        }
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
