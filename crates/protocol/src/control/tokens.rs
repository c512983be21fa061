//! Managing a server's tokens. Only an operator may send these requests.

use serde::{Deserialize, Serialize};

use super::class::Class;
use super::request::{Done, Request};
use super::sessions::Secret;

/// The value of [`Limits::memory`] that stands for no limit.
pub const ALL_MEMORY: &str = "all";
/// The value of [`Limits::max_gpus`] that stands for no limit.
pub const ALL_GPUS: u32 = u32::MAX;
/// The value of [`Limits::reserve`] that stands for no reserve.
pub const NO_RESERVE: &str = "none";

requests! {
    "list_tokens" ListTokens -> TokenList;
    "create_tokens" CreateTokens -> TokensCreated;
    "update_token" UpdateToken -> TokenInfo;
    "revoke_token" RevokeToken -> Done;
}

messages! {
    /// Asks for all stored tokens, also those that have expired.
    pub struct ListTokens {}

    /// The reply to [`ListTokens`].
    pub struct TokenList {
        /// The tokens, the oldest first.
        pub tokens: Vec<TokenInfo>,
    }

    /// What is known of a token, without the secret or its hash.
    pub struct TokenInfo {
        /// The tenant's name.
        pub name: String,
        /// `tenant`, `operator`, `issuer`, `observer` or `pod`.
        pub role: String,
        /// The limit on device memory, as `token create --memory` takes it.
        pub memory: Option<String>,
        /// The tenant's share of a GPU's time, relative to other tenants.
        pub weight: u32,
        /// The highest class that the tenant's programs may ask for.
        pub class: Class,
        /// The most GPUs that the tenant may use at once.
        pub max_gpus: Option<u32>,
        /// The memory that is never swapped out, as `token create --reserve` takes it.
        pub reserve: Option<String>,
        /// Whether the tenant's programs run side by side, under MPS.
        pub mps: bool,
        /// When the token was made, in seconds since 1970.
        pub created: u64,
        /// When the token expires, in seconds since 1970.
        pub expires: Option<u64>,
        /// The numbers of the only GPUs that the token sees.
        pub gpus: Option<Vec<u32>>,
        /// The node of the pod that has the token.
        pub node: Option<String>,
    }

    /// Stores tokens. If one is refused, none is stored.
    pub struct CreateTokens {
        /// The tokens.
        pub tokens: Vec<NewToken>,
        /// The role of all these tokens, unless they are ordinary tenants'.
        pub role: Option<Role>,
        /// What happens for a tenant that has a token already.
        pub if_exists: IfExists,
    }

    /// One token to store.
    pub struct NewToken {
        /// The tenant's name.
        pub name: String,
        /// The token, as a string.
        pub token: Secret,
        /// The token's limits. One that is left out is that of the replaced token, or else the default.
        pub limits: Limits,
    }

    /// The limits that are to be set for a token.
    pub struct Limits {
        /// The limit on device memory, as a size or [`ALL_MEMORY`].
        pub memory: Option<String>,
        /// The tenant's share of a GPU's time, relative to other tenants.
        pub weight: Option<u32>,
        /// The highest class that the tenant's programs may ask for.
        pub class: Option<Class>,
        /// The most GPUs that the tenant may use at once, or [`ALL_GPUS`].
        pub max_gpus: Option<u32>,
        /// The memory that is never swapped out, as a size or [`NO_RESERVE`].
        pub reserve: Option<String>,
        /// Whether the tenant's programs run side by side, under MPS.
        pub mps: Option<bool>,
        /// When the token expires.
        pub expires: Option<Expiry>,
    }

    /// The reply to [`CreateTokens`].
    pub struct TokensCreated {
        /// The names of the tenants that keep their old tokens, by [`IfExists::Skip`].
        pub skipped: Vec<String>,
        /// What the user should know of the tokens that were replaced, in sentences.
        pub notes: Vec<String>,
    }

    /// Changes a token's limits. The token stays the same, and its sessions go on under the new limits.
    pub struct UpdateToken {
        /// The tenant's name.
        pub name: String,
        /// The new limits. One that is left out stays as it is.
        pub limits: Limits,
    }

    /// Revokes a token and those that it has issued, which ends their sessions.
    pub struct RevokeToken {
        /// The tenant's name.
        pub name: String,
    }
}

/// A role other than that of an ordinary tenant.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The holder may see and end every session, and manage the server and its tokens.
    Operator,
    /// The holder may make the tokens of pods, and runs no program.
    Issuer,
    /// The holder sees every tenant, changes nothing and runs no program.
    Observer,
}

/// What [`CreateTokens`] does for a tenant that has a token already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IfExists {
    /// The whole request is refused.
    #[default]
    Refuse,
    /// The tenant keeps its old token and limits.
    Skip,
    /// The old token is revoked.
    Replace,
}

/// When a token expires.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expiry {
    /// The token does not expire.
    Never,
    /// The token expires this many seconds from now, by the server's clock.
    After(u64),
    /// The token expires at this time, in seconds since 1970.
    At(u64),
}
