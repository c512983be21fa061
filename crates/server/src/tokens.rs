//! Tenants and their tokens. Only hashes are stored. The file is the one truth: commands change it whether or not a
//! server runs, and a running server follows it.

mod caller;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use outboard_base::stored::{self, StoreError, Stored, Unknown};
use outboard_base::units::{Size, hex, wall_clock};
use outboard_link::{Fingerprint, Token};
use outboard_pool::program_token::{self, ProgramToken};
use outboard_protocol::control::{Reason, Refusal};
use serde::{Deserialize, Serialize};

pub(crate) use caller::Caller;

/// The tenant of the server's own user, who needs no token on the Unix socket.
pub const LOCAL_TENANT: &str = "local";
pub const MAX_WEIGHT: u32 = 10_000;
const MAX_NAME_BYTES: usize = 128;
/// The shortest token that may be brought from elsewhere. Its hash is fast, so it must not be guessable.
const MIN_TOKEN_BYTES: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tenant {
    pub name: String,
    /// The most that all its processes together may hold of each GPU.
    #[serde(default)]
    pub memory: Option<Size>,
    /// Its share of a contended GPU's time.
    pub weight: u32,
    /// Whether it may see and end every session, and drain and stop the server.
    #[serde(default)]
    pub operator: bool,
    /// Seconds since 1970.
    #[serde(default)]
    pub expires: Option<u64>,
}

/// How a token differs from an ordinary tenant's. Only what is set is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scope {
    /// It may make the tokens of pods, and runs no program.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub issuer: bool,
    /// It sees every tenant, changes nothing and runs no program.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub observer: bool,
    /// The only GPUs that it sees.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Vec<u32>>,
    /// The name of the token that made it, and without which it does not hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issued_by: Option<String>,
    /// The node of the pod that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub tenant: Tenant,
    #[serde(flatten)]
    pub scope: Scope,
    /// Seconds since 1970.
    pub created: u64,
    /// Tokens are 192 random bits, so a fast hash with no salt is enough.
    sha256: String,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Entry {
    pub(crate) fn new(tenant: Tenant, scope: Scope, sha256: String) -> Entry {
        Entry { tenant, scope, created: now_seconds(), sha256, unknown: Unknown::new() }
    }

    pub fn admits(&self, token: &Token) -> bool {
        self.sha256 == hash(token.reveal()) && !self.has_expired()
    }

    /// Whether this is the token that [`program_token::id_of`] calls `id`.
    pub fn has_id(&self, id: &str) -> bool {
        program_token::id_matches(id, &self.sha256)
    }

    /// Whether its time is over.
    pub fn has_expired(&self) -> bool {
        self.tenant.expires.is_some_and(|expiry| expiry <= now_seconds())
    }
}

#[derive(Default, Serialize, Deserialize)]
struct TokenFile {
    tokens: Vec<Entry>,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Stored for TokenFile {
    const FORMAT: u32 = 1;
}

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("a name is 1 to {MAX_NAME_BYTES} letters, digits and -._@/, and starts with a letter or digit")]
    BadName,
    #[error("the name \"{LOCAL_TENANT}\" stands for the server's own user; choose another")]
    Reserved,
    #[error("{0} already has a token; choose another name, or give --replace, which ends the old token's sessions")]
    Exists(String),
    #[error("there is no token of that name; `outboard token list` shows the names")]
    Unknown,
    #[error("a token must have at least {MIN_TOKEN_BYTES} characters; make one with `openssl rand -hex 24`")]
    Short,
    #[error("that is a program token, which cannot be stored; make a token with `openssl rand -hex 24`")]
    Derived,
    #[error("the token of {0} has expired; give --expires TIME, or --expires never")]
    Expired(String),
    #[error("that token is already {0}'s; give each tenant its own")]
    Taken(String),
    #[error("cannot make a token: {0}")]
    Random(#[from] std::io::Error),
}

pub fn now_seconds() -> u64 {
    wall_clock().as_secs()
}

fn hash(token: &str) -> String {
    Fingerprint::of(token.as_bytes()).to_string()
}

pub fn generate() -> std::io::Result<Token> {
    hex(&outboard_base::random::<24>()?).parse().map_err(std::io::Error::other)
}

/// Stores a new token for `tenant`, and returns it. It cannot be had again.
pub fn create(path: &Path, tenant: Tenant, replace: bool) -> Result<Token, TokenError> {
    let token = generate()?;
    store(path, tenant, Scope::default(), &token, replace).map(|()| token)
}

/// Makes `token` the one of `tenant`.
pub fn store(path: &Path, tenant: Tenant, scope: Scope, token: &Token, replace: bool) -> Result<(), TokenError> {
    let name = tenant.name.clone();
    let decide = |old: Option<&Entry>| match old {
        Some(_) if !replace => Err(TokenError::Exists(tenant.name)),
        _ => Ok((tenant, scope)),
    };
    store_with(path, &name, token, decide)
}

/// Makes `token` the one of the tenant `name`, in place of any other. `decide` is shown that other, under the file's
/// lock, and gives the terms of the new one.
pub fn store_with(
    path: &Path,
    name: &str,
    token: &Token,
    decide: impl FnOnce(Option<&Entry>) -> Result<(Tenant, Scope), TokenError>,
) -> Result<(), TokenError> {
    let plain = name.chars().all(|c| c.is_alphanumeric() || "-._@/".contains(c));
    if !plain || !name.starts_with(char::is_alphanumeric) || name.len() > MAX_NAME_BYTES {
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
        // The fields of a newer release may be limits too.
        let unknown = old.map(|old| old.unknown).unwrap_or_default();
        file.tokens.push(Entry { unknown, ..Entry::new(tenant, scope, sha256) });
        Ok(())
    })
}

/// Puts `entries` in place of those with the issuer and the node of `scope`, and drops issued ones that have expired.
pub(crate) fn replace_issued(path: &Path, scope: &Scope, mut entries: Vec<Entry>) -> Result<(), StoreError> {
    stored::update(path, |file: &mut TokenFile| {
        let replaced = |old: &mut Entry| (&old.scope.issued_by, &old.scope.node) == (&scope.issued_by, &scope.node);
        for old in file.tokens.extract_if(.., replaced) {
            entries.iter_mut().filter(|new| new.sha256 == old.sha256).for_each(|new| new.created = old.created);
        }
        file.tokens.retain(|entry| entry.scope.issued_by.is_none() || !entry.has_expired());
        file.tokens.append(&mut entries);
        Ok(())
    })
}

/// Revokes the tokens of that name, and those that they have issued.
pub fn revoke(path: &Path, name: &str) -> Result<(), TokenError> {
    stored::update(path, |file: &mut TokenFile| {
        file.tokens.iter().find(|entry| entry.tenant.name == name).ok_or(TokenError::Unknown)?;
        file.tokens.retain(|entry| entry.tenant.name != name && entry.scope.issued_by.as_deref() != Some(name));
        Ok(())
    })
}

pub fn list(path: &Path) -> Result<Vec<Entry>, StoreError> {
    Ok(stored::load::<TokenFile>(path)?.tokens)
}

/// The tokens at one moment.
pub(crate) struct Snapshot(Vec<Entry>);

impl Snapshot {
    /// The holder of a stored token. [`Caller::identify`] knows program tokens too.
    pub fn identify(&self, token: &str) -> Result<Caller, Refusal> {
        self.find(&hash(token)).map(Caller::of_entry)
    }

    pub fn has_tenant(&self, name: &str) -> bool {
        self.0.iter().any(|entry| entry.tenant.name == name)
    }

    /// Whether a caller's token still holds.
    pub fn confirm(&self, caller: &Caller) -> Result<(), Refusal> {
        caller.sha256.as_ref().map_or(Ok(()), |sha256| self.find(sha256).map(drop))
    }

    /// The time that comparing takes can only tell about hashes, which do not help to find a token.
    fn find(&self, sha256: &str) -> Result<&Entry, Refusal> {
        let entry = self.0.iter().find(|entry| entry.sha256 == sha256);
        let entry = entry.ok_or_else(|| Snapshot::refusal("is wrong or revoked"))?;
        let issuer = entry.scope.issued_by.as_ref().and_then(|name| self.0.iter().find(|it| it.tenant.name == *name));
        if entry.has_expired() || issuer.is_some_and(Entry::has_expired) {
            return Err(Snapshot::refusal("has expired"));
        }
        Ok(entry)
    }

    fn refusal(what: &str) -> Refusal {
        Refusal::new(Reason::Token, format!("the token {what}; ask the operator for a new address"))
    }
}

/// What changes when a file is replaced or edited.
type Stamp = Option<(u64, u64, i64, i64)>;

/// The token file, read again whenever it has changed.
pub(crate) struct Watched {
    path: PathBuf,
    latest: Mutex<(Stamp, Arc<Snapshot>)>,
    /// The server's own, for which its program tokens are made.
    fingerprint: OnceLock<Fingerprint>,
}

impl Watched {
    pub fn open(path: PathBuf) -> Result<Watched, StoreError> {
        let latest = Mutex::new((stamp(&path), Arc::new(Snapshot(list(&path)?))));
        Ok(Watched { path, latest, fingerprint: OnceLock::new() })
    }

    /// While the file is damaged, the last good content holds: a slip in an editor must not end everyone's work.
    pub fn current(&self) -> Arc<Snapshot> {
        let mut latest = crate::lock(&self.latest);
        let stamp = stamp(&self.path);
        if stamp != latest.0 {
            match list(&self.path) {
                Ok(entries) => *latest = (stamp, Arc::new(Snapshot(entries))),
                // This may pass, as when descriptors have run out, so the file is tried again.
                Err(error @ StoreError::Read { .. }) => log::error!("{error}"),
                Err(error) => {
                    log::error!("{error}; until then, the tokens from before hold");
                    latest.0 = stamp;
                }
            }
        }
        latest.1.clone()
    }
}

fn stamp(path: &Path) -> Stamp {
    std::fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_format_1_is_read_and_a_newer_releases_fields_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tokens.json");
        let sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let entry = format!(
            r#"{{"name":"a","memory":{{"percent":50.0}},"weight":3,"created":1,"sha256":"{sha256}","colour":"red"}}"#
        );
        std::fs::write(&path, format!(r#"{{"format":1,"tokens":[{entry}],"motto":"m"}}"#)).unwrap();
        let watched = Watched::open(path.clone()).unwrap();
        let tenant = watched.current().identify("abc").unwrap().tenant;
        assert_eq!((tenant.name.as_str(), tenant.memory, tenant.weight), ("a", Some(Size::Percent(50.0)), 3));

        let token = create(&path, Tenant { name: "b".into(), ..tenant }, false).unwrap();
        assert_eq!(watched.current().identify(token.reveal()).unwrap().tenant.name, "b");
        let saved: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        assert_eq!((&saved["motto"], &saved["tokens"][0]["colour"]), (&"m".into(), &"red".into()));
    }
}
