//! Tenants and their tokens.
//!
//! Only the tokens' hashes are stored, in one file. Commands change that file whether or not a server runs, and a
//! running server follows it.

pub(crate) mod admin;
mod caller;
mod entry;
mod file;
pub mod limits;
mod watched;

pub(crate) use caller::Caller;
pub(crate) use entry::hash;
pub use entry::{Entry, LOCAL_TENANT, MAX_WEIGHT, Scope, Tenant, now_seconds};
pub use file::{TokenError, check_name, create, generate, list, revoke};
pub(crate) use file::{edit, replace_issued};
pub(crate) use watched::{Snapshot, WatchedTokens};
