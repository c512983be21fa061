//! What is stored of one token.

use outboard_base::stored::Unknown;
use outboard_base::units::{Size, wall_clock};
use outboard_link::{Fingerprint, Token};
use outboard_protocol::control::Class;
use serde::{Deserialize, Serialize};

/// The tenant of the server's own user, who needs no token on the Unix socket.
pub const LOCAL_TENANT: &str = "local";
/// The largest weight that a tenant may have.
pub const MAX_WEIGHT: u32 = 10_000;

/// The holder of one token, with its limits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tenant {
    /// The name that listings show.
    pub name: String,
    /// The most that all the tenant's processes together may hold of each GPU.
    #[serde(default)]
    pub memory: Option<Size>,
    /// The tenant's share of a contended GPU's time.
    pub weight: u32,
    /// The highest class that the tenant's programs may ask for, if it has been set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<Class>,
    /// The most GPUs of the pool that the tenant may use at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_gpus: Option<u32>,
    /// How much of the tenant's memory on each GPU is never swapped out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserve: Option<Size>,
    /// Whether the tenant's programs run side by side, under MPS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mps: bool,
    /// Whether the tenant may see and end every session, manage tokens, and drain and stop the server.
    #[serde(default)]
    pub operator: bool,
    /// When the token expires, in seconds since 1970.
    #[serde(default)]
    pub expires: Option<u64>,
}

impl Tenant {
    /// Returns an ordinary tenant with no limits.
    pub fn named(name: &str) -> Tenant {
        Tenant {
            name: name.into(),
            memory: None,
            weight: 1,
            class: None,
            max_gpus: None,
            reserve: None,
            mps: false,
            operator: false,
            expires: None,
        }
    }
}

/// How a token differs from an ordinary tenant's. Only what is set is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scope {
    /// Whether the token may make the tokens of pods. Such a token runs no program.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub issuer: bool,
    /// Whether the token sees every tenant. Such a token changes nothing and runs no program.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub observer: bool,
    /// The only GPUs that the token sees.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Vec<u32>>,
    /// The name of the token that issued this one. This one holds only as long as its issuer does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issued_by: Option<String>,
    /// The node of the pod that has the token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

impl Scope {
    /// Returns whether a token with this scope means nothing on another server, as those for Kubernetes do.
    pub(super) fn is_for_one_server(&self) -> bool {
        self.issuer || self.gpus.is_some() || self.issued_by.is_some()
    }
}

/// One token in the file of tokens.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// The token's holder.
    #[serde(flatten)]
    pub tenant: Tenant,
    /// How the token differs from an ordinary tenant's.
    #[serde(flatten)]
    pub scope: Scope,
    /// When the token was made, in seconds since 1970.
    pub created: u64,
    /// The token's hash.
    pub(super) sha256: String,
    #[serde(flatten)]
    pub(super) unknown: Unknown,
}

impl Entry {
    /// Returns the entry of a token that is made now.
    pub(crate) fn new(tenant: Tenant, scope: Scope, sha256: String) -> Entry {
        Entry { tenant, scope, created: now_seconds(), sha256, unknown: Unknown::new() }
    }

    /// Returns the entry of the token with which a pool's head, and its own user, are operators of a server.
    pub(crate) fn of_head(sha256: String) -> Entry {
        Entry::new(Tenant { operator: true, ..Tenant::named(LOCAL_TENANT) }, Scope::default(), sha256)
    }

    /// Returns whether this is the kind of token that a head shares with its members.
    pub(crate) fn is_for_whole_pool(&self) -> bool {
        self.tenant.name != LOCAL_TENANT && !self.scope.is_for_one_server()
    }

    /// Returns the token's hash.
    pub(crate) fn hash(&self) -> &str {
        &self.sha256
    }

    /// Returns whether this is the entry of `token`, and has not expired.
    pub fn admits(&self, token: &Token) -> bool {
        self.sha256 == hash(token.reveal()) && !self.has_expired()
    }

    /// Returns whether this is the token that [`outboard_program_token::id_of`] calls `id`.
    pub fn has_id(&self, id: &str) -> bool {
        outboard_program_token::id_matches(id, &self.sha256)
    }

    /// Returns whether the token's time is over.
    pub fn has_expired(&self) -> bool {
        self.tenant.expires.is_some_and(|expiry| expiry <= now_seconds())
    }
}

/// Returns the seconds since 1970.
pub fn now_seconds() -> u64 {
    wall_clock().as_secs()
}

/// Returns a token's hash as it is stored. Tokens are 192 random bits, so a fast hash with no salt is enough.
pub(crate) fn hash(token: &str) -> String {
    Fingerprint::of(token.as_bytes()).to_string()
}
