//! Reading and changing the file of tokens. Each change is made under the file's lock, and replaces the file whole.

use std::path::Path;

use outboard_base::stored::{self, StoreError, Stored, Unknown};
use outboard_base::units::hex;
use outboard_link::Token;
use outboard_program_token::ProgramToken;
use serde::{Deserialize, Serialize};

use super::entry::{Entry, LOCAL_TENANT, Scope, Tenant, hash};

const MAX_NAME_BYTES: usize = 128;
/// The shortest token that may be brought from elsewhere. Its hash is fast, so it must not be guessable.
const MIN_TOKEN_BYTES: usize = 32;

#[derive(Default, Serialize, Deserialize)]
struct TokenFile {
    tokens: Vec<Entry>,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Stored for TokenFile {
    const FORMAT: u32 = 1;
}

/// Why the file of tokens was not changed.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    /// The file cannot be read or written.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The tenant's name is malformed.
    #[error("a name is 1 to {MAX_NAME_BYTES} letters, digits and -._@/, and starts with a letter or digit")]
    BadName,
    /// The name is that of the server's own user.
    #[error("the name \"{LOCAL_TENANT}\" stands for the server's own user; choose another")]
    Reserved,
    /// The tenant of this name has a token already.
    #[error("{0} already has a token; choose another name, or give --replace, which ends the old token's sessions")]
    Exists(String),
    /// No token has the name.
    #[error("there is no token of that name; `outboard token list` shows the names")]
    Unknown,
    /// The token is too short.
    #[error("a token must have at least {MIN_TOKEN_BYTES} characters; make one with `openssl rand -hex 24`")]
    Short,
    /// The token is a program token.
    #[error("that is a program token, which cannot be stored; make a token with `openssl rand -hex 24`")]
    Derived,
    /// The token to be replaced has expired, and the new one was given no expiry.
    #[error("the token of {0} has expired; give --expires TIME, or --expires never")]
    Expired(String),
    /// The tenant of this name has the same token.
    #[error("that token is already {0}'s; give each tenant its own")]
    Taken(String),
    /// The system gave no random bytes.
    #[error("cannot make a token: {0}")]
    Random(#[from] std::io::Error),
}

/// Returns a new random token.
pub fn generate() -> std::io::Result<Token> {
    hex(&outboard_base::random::<24>()?).parse().map_err(std::io::Error::other)
}

/// Stores a new token for `tenant`, and returns it. The token cannot be had again. If the tenant has a token already,
/// that is an error unless `replace` is set.
pub fn create(path: &Path, tenant: Tenant, replace: bool) -> Result<Token, TokenError> {
    let token = generate()?;
    let name = tenant.name.clone();
    store_with(path, &name, &token, |old| match old {
        Some(_) if !replace => Err(TokenError::Exists(tenant.name)),
        _ => Ok((tenant, Scope::default())),
    })?;
    Ok(token)
}

/// Stores `token` for the tenant `name`, in place of its old token. Under the file's lock, `decide` is shown the old
/// token's entry, and gives the limits and the scope of the new one.
pub fn store_with(
    path: &Path,
    name: &str,
    token: &Token,
    decide: impl FnOnce(Option<&Entry>) -> Result<(Tenant, Scope), TokenError>,
) -> Result<(), TokenError> {
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "-._@/".contains(c));
    if !is_plain || !name.starts_with(char::is_alphanumeric) || name.len() > MAX_NAME_BYTES {
        return Err(TokenError::BadName);
    }
    if name == LOCAL_TENANT {
        return Err(TokenError::Reserved);
    }
    if token.reveal().len() < MIN_TOKEN_BYTES {
        return Err(TokenError::Short);
    }
    if ProgramToken::parse(token.reveal()).is_some() {
        return Err(TokenError::Derived);
    }
    let sha256 = hash(token.reveal());
    stored::update(path, |file: &mut TokenFile| {
        let old = file.tokens.extract_if(.., |entry| entry.tenant.name == name).last();
        let (tenant, scope) = decide(old.as_ref())?;
        if let Some(other) = file.tokens.iter().find(|entry| entry.sha256 == sha256) {
            return Err(TokenError::Taken(other.tenant.name.clone()));
        }
        let mut new = Entry::new(tenant, scope, sha256);
        if let Some(old) = old {
            // Caches are named by the token's name and time, and the new token must not get the old one's.
            new.created = new.created.max(old.created.saturating_add(1));
            // The fields of a newer release may be limits too.
            new.unknown = old.unknown;
        }
        file.tokens.push(new);
        Ok(())
    })
}

/// Puts `entries` in place of the tokens with the issuer and the node of `scope`. It also drops all issued tokens that
/// have expired.
pub(crate) fn replace_issued(path: &Path, scope: &Scope, mut entries: Vec<Entry>) -> Result<(), StoreError> {
    stored::update(path, |file: &mut TokenFile| {
        let is_replaced = |old: &mut Entry| (&old.scope.issued_by, &old.scope.node) == (&scope.issued_by, &scope.node);
        for old in file.tokens.extract_if(.., is_replaced) {
            for renewed in entries.iter_mut().filter(|new| new.sha256 == old.sha256) {
                renewed.created = old.created;
            }
        }
        file.tokens.retain(|entry| entry.scope.issued_by.is_none() || !entry.has_expired());
        file.tokens.append(&mut entries);
        Ok(())
    })
}

/// Revokes the token of this name, and the tokens that it has issued.
pub fn revoke(path: &Path, name: &str) -> Result<(), TokenError> {
    stored::update(path, |file: &mut TokenFile| {
        if !file.tokens.iter().any(|entry| entry.tenant.name == name) {
            return Err(TokenError::Unknown);
        }
        file.tokens.retain(|entry| entry.tenant.name != name && entry.scope.issued_by.as_deref() != Some(name));
        Ok(())
    })
}

/// Returns all stored tokens, also those that have expired.
pub fn list(path: &Path) -> Result<Vec<Entry>, StoreError> {
    Ok(stored::load::<TokenFile>(path)?.tokens)
}
