//! The head's answers to other servers, which show an invitation or a member's secret in place of a token.

use outboard_link::{Endpoint, Fingerprint, Token};
use outboard_protocol::control::pool::{
    Heartbeat, HeartbeatReply, INVITATION_PREFIX, Join, Joined, MEMBER_PREFIX, Peer, SignedRoster,
};
use outboard_protocol::control::{Answer, Envelope, Reason, Refusal, Request, Secret};
use outboard_queue::ServerId;
use serde_json::{Value, json};

use crate::head::Members;
use crate::membership::RecordsError;
use crate::pooling::require_head;
use crate::shared::Shared;
use crate::tokens::{self, now_seconds};

/// What another server has shown.
pub enum Credential {
    /// An invitation with this hash.
    Invitation(String),
    /// A member's secret with this hash.
    Member(String),
}

impl Credential {
    /// Returns the credential in a hello's token, unless that is a tenant's token.
    pub fn in_token(token: &str) -> Option<Credential> {
        if token.starts_with(INVITATION_PREFIX) {
            return Some(Credential::Invitation(tokens::hash(token)));
        }
        token.starts_with(MEMBER_PREFIX).then(|| Credential::Member(tokens::hash(token)))
    }

    /// Refuses a credential that does not hold. Returns the name under which its connection is counted.
    pub fn check(&self, shared: &Shared) -> Answer<String> {
        require_head(shared)?;
        let members = &shared.head.lock().members;
        match self {
            Credential::Invitation(sha256) => check_invitation(members, sha256).map(|()| "(invited)".into()),
            Credential::Member(sha256) => find_member(members, sha256).map(|id| format!("(member {})", id.0)),
        }
    }

    /// Answers one request.
    pub fn answer(&self, shared: &Shared, Envelope { ask, with }: Envelope) -> Answer<Value> {
        // The lease may have passed to another server since this connection was let in.
        require_head(shared)?;
        let malformed = |_| Refusal::new(Reason::Malformed, "the request is malformed");
        match (self, ask.as_str()) {
            (Credential::Invitation(sha256), Join::NAME) => {
                Ok(json!(join(shared, sha256, serde_json::from_value(with).map_err(malformed)?)?))
            }
            (Credential::Member(sha256), Heartbeat::NAME) => {
                Ok(json!(heartbeat(shared, sha256, serde_json::from_value(with).map_err(malformed)?)?))
            }
            _ => Err(Refusal::new(Reason::Forbidden, "this address is for `outboard serve --join`; ask for a token")),
        }
    }
}

/// Returns a new random secret that starts with `prefix`.
pub(super) fn new_secret(prefix: &str) -> Answer<Token> {
    let failed = |cause: &dyn ToString| Refusal::new(Reason::Other, cause.to_string());
    let random = tokens::generate().map_err(|error| failed(&error))?;
    format!("{prefix}{}", random.reveal()).parse().map_err(|error| failed(&error))
}

/// Logs that the records cannot be used, and returns the refusal that says so.
pub(super) fn storing_failed(error: RecordsError) -> Refusal {
    log::error!("{error}");
    Refusal::new(Reason::Other, "the head cannot use its records; see its log")
}

fn check_invitation(members: &Members, sha256: &str) -> Answer<()> {
    let found = members.records().map_or(Ok(false), |records| records.has_invitation(sha256, now_seconds()));
    if found.map_err(storing_failed)? {
        return Ok(());
    }
    let message = "the invitation is wrong, used or expired; make another with `outboard pool invite`";
    Err(Refusal::new(Reason::Token, message))
}

fn find_member(members: &Members, sha256: &str) -> Answer<ServerId> {
    if let Some(member) = members.iter().find(|member| member.record.secret_sha256 == sha256) {
        return Ok(member.record.id);
    }
    // A member that is merely unknown, as to a head from an old backup, keeps its tokens and its programs.
    let is_removed = members.records().map_or(Ok(false), |records| records.is_removed(sha256));
    if is_removed.map_err(storing_failed)? {
        return Err(Refusal::new(Reason::Removed, "this server has been removed from the pool"));
    }
    Err(Refusal::new(Reason::Token, "the head does not know this server; join again with a new invitation"))
}

/// Checks the way to a member, and returns it as it is stored.
fn checked(shared: &Shared, peer: &Peer) -> Answer<Peer> {
    let (Ok(endpoint), Ok(fingerprint)) = (peer.endpoint.parse::<Endpoint>(), peer.fingerprint.parse::<Fingerprint>())
    else {
        return Err(Refusal::new(Reason::Malformed, "the server's host, port or fingerprint is malformed"));
    };
    if shared.record.advertise == Some(endpoint.to_string()) {
        return Err(Refusal::new(
            Reason::Malformed,
            format!("{endpoint} is the head itself; give another --advertise"),
        ));
    }
    Ok(Peer { endpoint: endpoint.to_string(), fingerprint: fingerprint.to_string(), token: None })
}

fn roster(shared: &Shared, members: &mut Members) -> Answer<std::sync::Arc<SignedRoster>> {
    Ok(members.roster(&shared.certificate()?.pool_key, shared.own_peer()?, shared.tokens.current()))
}

fn join(shared: &Shared, invitation_sha256: &str, Join { peer }: Join) -> Answer<Joined> {
    let peer = checked(shared, &peer)?;
    let key = &shared.certificate()?.pool_key;
    let secret = new_secret(MEMBER_PREFIX)?;
    let secret_sha256 = tokens::hash(secret.reveal());
    let head = &mut *shared.head.lock();
    check_invitation(&head.members, invitation_sha256)?;
    let replaced = head.members.iter().map(|member| &member.record).find(|it| it.peer.endpoint == peer.endpoint);
    if replaced.is_some_and(|replaced| replaced.peer.fingerprint != peer.fingerprint) {
        let message = format!("another member is at {}; remove it first, with `outboard pool remove`", peer.endpoint);
        return Err(Refusal::new(Reason::Malformed, message));
    }
    let replaced = replaced.map(|record| record.id);
    let stored = head.members.change(|records| records.add_member(invitation_sha256, &secret_sha256, &peer));
    stored.map_err(storing_failed)?;
    if let Some(replaced) = replaced {
        head.dispatcher.fleet.remove(replaced);
    }
    log::info!("{} joined the pool", peer.endpoint);
    Ok(Joined {
        secret: Secret(secret.reveal().into()),
        public_key: key.public_key(),
        head_token_sha256: tokens::hash(key.token_for(&secret_sha256).reveal()),
        roster: SignedRoster::clone(&*roster(shared, &mut head.members)?),
    })
}

fn heartbeat(shared: &Shared, secret_sha256: &str, request: Heartbeat) -> Answer<HeartbeatReply> {
    let peer = checked(shared, &request.peer)?;
    let head = &mut *shared.head.lock();
    let id = find_member(&head.members, secret_sha256)?;
    if head.members.get(id).is_some_and(|member| member.record.peer != peer) {
        if head.members.iter().any(|other| other.record.id != id && other.record.peer.endpoint == peer.endpoint) {
            let message = format!("another member is at {}; give another --advertise", peer.endpoint);
            return Err(Refusal::new(Reason::Malformed, message));
        }
        head.members.change(|records| records.move_member(id, &peer)).map_err(storing_failed)?;
        log::info!("a member is now at {}", peer.endpoint);
    }
    head.members.note_heard(id);
    head.dispatcher.fleet.report(id, request.status);
    let signed = roster(shared, &mut head.members)?;
    let key = &shared.certificate()?.pool_key;
    Ok(HeartbeatReply {
        public_key: key.public_key(),
        head_token_sha256: tokens::hash(key.token_for(secret_sha256).reveal()),
        roster: (signed.signature != request.roster_signature).then(|| SignedRoster::clone(&signed)),
        advice: head.dispatcher.advice_for(id, &shared.tokens.current()),
    })
}
