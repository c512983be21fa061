//! The file `membership.json`, which makes a server a member of another's pool. In a pool whose records are in
//! etcd, the head has one too.

use std::collections::BTreeMap;
use std::path::PathBuf;

use outboard_base::stored::{self, StoreError, Stored, Unknown};
use outboard_link::Address;
use outboard_protocol::control::pool::{Peer, SignedRoster};
use serde::{Deserialize, Serialize};

use super::records::RecordsError;
use super::roster::Roster;
use crate::etcd::EtcdNodes;
use crate::state_dir::StateDir;
use crate::tokens::{self, Entry};

/// The content of the file. It holds the member's secret, and so does not implement `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct MemberFile {
    head: String,
    invitation_sha256: String,
    public_key: Vec<u8>,
    head_token_sha256: String,
    roster: SignedRoster,
    heard: u64,
    store: Option<String>,
    former_heads: BTreeMap<String, String>,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Stored for MemberFile {
    const FORMAT: u32 = 1;
}

/// A server's membership of a pool.
#[derive(Clone)]
pub(crate) struct Membership {
    /// The head's address, with the member's secret for a token.
    pub head: Address,
    /// The hash of the invitation with which the server joined.
    pub invitation_sha256: String,
    /// The key that signs rosters.
    pub public_key: Vec<u8>,
    /// The hash of the token that the head shows.
    pub head_token_sha256: String,
    /// The latest roster, as it came.
    pub signed: SignedRoster,
    /// The content of `signed`.
    pub roster: Roster,
    /// When the head last confirmed the roster, in seconds since 1970.
    pub heard: u64,
    /// The etcd that the server was started with.
    pub store: Option<EtcdNodes>,
    /// The hash of the token of each earlier head, by its fingerprint. Its own user may still run programs here.
    pub former_heads: BTreeMap<String, String>,
    /// The fields that a newer release has written.
    pub unknown: Unknown,
}

impl Membership {
    /// Returns the path of the file.
    pub fn path(state_dir: &StateDir) -> PathBuf {
        state_dir.path().join("membership.json")
    }

    /// Reads the file, and checks the roster's signature. Returns `None` if the server is no member.
    pub fn load(state_dir: &StateDir) -> Result<Option<Membership>, RecordsError> {
        let path = Membership::path(state_dir);
        let file: MemberFile = stored::load(&path)?;
        if file.head.is_empty() {
            return Ok(None);
        }
        let MemberFile {
            head,
            invitation_sha256,
            public_key,
            head_token_sha256,
            roster: signed,
            heard,
            store,
            former_heads,
            unknown,
        } = file;
        let (Ok(head), Some(roster)) = (head.parse(), Roster::verify(&signed, &public_key)) else {
            return Err(RecordsError::Altered(path));
        };
        let store = store.and_then(|nodes| nodes.parse().ok());
        Ok(Some(Membership {
            head,
            invitation_sha256,
            public_key,
            head_token_sha256,
            signed,
            roster,
            heard,
            store,
            former_heads,
            unknown,
        }))
    }

    /// Replaces the file.
    pub fn save(&self, state_dir: &StateDir) -> Result<(), StoreError> {
        let Membership {
            head,
            invitation_sha256,
            public_key,
            head_token_sha256,
            signed,
            heard,
            store,
            former_heads,
            unknown,
            ..
        } = self.clone();
        let head = head.with_token();
        let store = store.map(|nodes| nodes.to_string());
        let file = MemberFile {
            head,
            invitation_sha256,
            public_key,
            head_token_sha256,
            roster: signed,
            heard,
            store,
            former_heads,
            unknown,
        };
        state_dir.reserve().lend(|| stored::save(&Membership::path(state_dir), &file))
    }

    /// Returns the tokens that the membership makes good on this server.
    pub fn tokens(&self) -> Vec<Entry> {
        let mut entries = self.roster.tokens.clone();
        entries.push(Entry::of_head(self.head_token_sha256.clone()));
        let former = self.roster.servers.iter().filter_map(|server| self.former_heads.get(&server.fingerprint));
        entries.extend(former.cloned().map(Entry::of_head));
        entries
    }

    /// Returns the hash of the member's secret, by which the pool's records know it.
    pub fn secret_sha256(&self) -> String {
        self.head.token().map(|secret| tokens::hash(secret.reveal())).unwrap_or_default()
    }

    /// Returns the address of another server of the pool, with the member's secret for a token.
    pub fn address_of(&self, peer: &Peer) -> Option<Address> {
        let token = self.head.token()?.clone();
        Some(Address::Tls { token, endpoint: peer.endpoint.parse().ok()?, fingerprint: peer.fingerprint.parse().ok()? })
    }
}

/// Returns the address of the head, if the server of `state_dir` is a member of another's pool.
pub fn head_of(state_dir: &StateDir) -> Option<Address> {
    Some(Membership::load(state_dir).ok()??.head)
}

/// Returns the server's own tokens, and after them its stored copy of the pool's.
pub(crate) fn all_tokens(state_dir: &StateDir) -> Result<Vec<Entry>, RecordsError> {
    let mut entries = tokens::list(&state_dir.tokens())?;
    entries.extend(Membership::load(state_dir)?.into_iter().flat_map(|membership| membership.roster.tokens));
    Ok(entries)
}
