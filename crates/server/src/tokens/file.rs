//! Reading and changing the file of tokens. Each change is made under the file's lock, and replaces the file whole.

use std::path::Path;

use outboard_base::stored::{self, StoreError, Stored, Unknown};
use outboard_base::units::hex;
use outboard_link::Token;
use outboard_program_token::ProgramToken;
use outboard_protocol::control::pool::{INVITATION_PREFIX, MEMBER_PREFIX};
use serde::{Deserialize, Serialize};

use super::entry::{Entry, LOCAL_TENANT, Scope, Tenant, hash};
use crate::mps_programs::NoMps;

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

impl TokenFile {
    /// Adds `new`, in place of its tenant's old token.
    fn put(&mut self, mut new: Entry) -> Result<(), TokenError> {
        let old = self.tokens.extract_if(.., |entry| entry.tenant.name == new.tenant.name).last();
        if let Some(other) = self.tokens.iter().find(|entry| entry.sha256 == new.sha256) {
            return Err(TokenError::Taken(other.tenant.name.clone()));
        }
        if let Some(old) = old {
            // Caches are named by the token's name and time, and the new token must not get the old one's.
            new.created = new.created.max(old.created.saturating_add(1));
            // The fields of a newer release may be limits too.
            new.unknown = old.unknown;
        }
        self.tokens.push(new);
        Ok(())
    }
}

/// Why the file of tokens was not changed.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    /// A token asks for MPS on a machine that lacks it.
    #[error(transparent)]
    NoMps(NoMps),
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
    /// The token to be replaced or changed has expired, and no new expiry was given.
    #[error("the token of {0} has expired; give --expires TIME, or --expires never")]
    Expired(String),
    /// The tenant of this name has the same token.
    #[error("that token is already {0}'s; give each tenant its own")]
    Taken(String),
    /// The token is a pod's, whose limits its device plugin sets.
    #[error("a pod's token gets its limits from the device plugin; change them in the pod's specification")]
    Issued,
    /// A limit on programs was given for the token of this name, which is an issuer's or an observer's.
    #[error("the token of {0} runs no programs, so it has no memory limit or weight; leave those out")]
    RunsNoPrograms(String),
    /// A request has a value of this kind that the commands would not send.
    #[error("the request has a bad {0}")]
    Malformed(&'static str),
    /// The tokens of the server's pool cannot be read or written.
    #[error("{0}")]
    Pool(String),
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
    store_all(path, &[(&tenant.name, token.clone())], |_, old| match old {
        Some(_) if !replace => Err(TokenError::Exists(tenant.name.clone())),
        _ => Ok(Some((tenant.clone(), Scope::default()))),
    })?;
    Ok(token)
}

/// Lets `change` add and remove entries as it likes.
pub(crate) fn edit(path: &Path, change: impl FnOnce(&mut Vec<Entry>)) -> Result<(), StoreError> {
    stored::update(path, |file: &mut TokenFile| {
        change(&mut file.tokens);
        Ok(())
    })
}

/// Refuses a name that no tenant may have.
pub fn check_name(name: &str) -> Result<(), TokenError> {
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "-._@/".contains(c));
    if !is_plain || !name.starts_with(char::is_alphanumeric) || name.len() > MAX_NAME_BYTES {
        return Err(TokenError::BadName);
    }
    if name == LOCAL_TENANT {
        return Err(TokenError::Reserved);
    }
    Ok(())
}

fn check_token(token: &Token) -> Result<(), TokenError> {
    if token.reveal().len() < MIN_TOKEN_BYTES {
        return Err(TokenError::Short);
    }
    if [INVITATION_PREFIX, MEMBER_PREFIX].iter().any(|prefix| token.reveal().starts_with(prefix)) {
        return Err(TokenError::Malformed("token"));
    }
    if ProgramToken::parse(token.reveal()).is_some() {
        return Err(TokenError::Derived);
    }
    Ok(())
}

/// Stores each of `tokens` for the tenant of its name, in place of the old token. If one fails, none is stored.
///
/// Under the file's lock, `decide` is shown each token's position and the old token's entry. It gives the limits and
/// the scope of the new token, or `None` to keep the old one.
pub(super) fn store_all(
    path: &Path,
    tokens: &[(&str, Token)],
    mut decide: impl FnMut(usize, Option<&Entry>) -> Result<Option<(Tenant, Scope)>, TokenError>,
) -> Result<(), TokenError> {
    for (name, token) in tokens {
        check_name(name)?;
        check_token(token)?;
    }
    stored::update(path, |file: &mut TokenFile| {
        for (position, (name, token)) in tokens.iter().enumerate() {
            let old = file.tokens.iter().rfind(|entry| entry.tenant.name == *name);
            if let Some((tenant, scope)) = decide(position, old)? {
                file.put(Entry::new(tenant, scope, hash(token.reveal())))?;
            }
        }
        Ok(())
    })
}

/// Lets `change` edit the entry of the token of this name, under the file's lock. If it fails, nothing is stored.
pub(super) fn change_entry<T>(
    path: &Path,
    name: &str,
    change: impl FnOnce(&mut Entry) -> Result<T, TokenError>,
) -> Result<T, TokenError> {
    stored::update(path, |file: &mut TokenFile| {
        change(file.tokens.iter_mut().find(|entry| entry.tenant.name == name).ok_or(TokenError::Unknown)?)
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
