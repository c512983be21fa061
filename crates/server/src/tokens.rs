//! Tenants and their tokens. Only hashes are stored. The file is the one truth: commands change it whether or not a
//! server runs, and a running server follows it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use outboard_link::{Fingerprint, Token};
use outboard_pool::stored::{self, StoreError, Stored, Unknown};
use outboard_pool::units::{Size, hex, wall_clock};
use outboard_wire::control::{Reason, Refusal};
use serde::{Deserialize, Serialize};

/// The tenant of the server's own user, who needs no token on the Unix socket.
pub const LOCAL_TENANT: &str = "local";
const MAX_NAME_BYTES: usize = 128;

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

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub tenant: Tenant,
    /// Seconds since 1970.
    pub created: u64,
    /// Tokens are 192 random bits, so a fast hash with no salt is enough.
    sha256: String,
    #[serde(flatten)]
    unknown: Unknown,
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
    #[error("cannot make a token: {0}")]
    Random(#[from] std::io::Error),
}

pub fn now_seconds() -> u64 {
    wall_clock().as_secs()
}

fn hash(token: &str) -> String {
    Fingerprint::of(token.as_bytes()).to_string()
}

/// Stores a new token for `tenant`, and returns it. It cannot be had again.
pub fn create(path: &Path, tenant: Tenant, replace: bool) -> Result<Token, TokenError> {
    let name = &tenant.name;
    let plain = name.chars().all(|c| c.is_alphanumeric() || "-._@/".contains(c));
    if !plain || !name.starts_with(char::is_alphanumeric) || name.len() > MAX_NAME_BYTES {
        return Err(TokenError::BadName);
    }
    if name == LOCAL_TENANT {
        return Err(TokenError::Reserved);
    }
    let token: Token = hex(&outboard_pool::random::<24>()?).parse().map_err(std::io::Error::other)?;
    stored::update(path, |file: &mut TokenFile| {
        if !replace && file.tokens.iter().any(|entry| entry.tenant.name == tenant.name) {
            return Err(TokenError::Exists(tenant.name));
        }
        file.tokens.retain(|entry| entry.tenant.name != tenant.name);
        file.tokens.push(Entry {
            tenant,
            created: now_seconds(),
            sha256: hash(token.reveal()),
            unknown: Unknown::new(),
        });
        Ok(token)
    })
}

pub fn revoke(path: &Path, name: &str) -> Result<(), TokenError> {
    stored::update(path, |file: &mut TokenFile| {
        let index = file.tokens.iter().position(|entry| entry.tenant.name == name).ok_or(TokenError::Unknown)?;
        file.tokens.remove(index);
        Ok(())
    })
}

pub fn list(path: &Path) -> Result<Vec<Entry>, StoreError> {
    Ok(stored::load::<TokenFile>(path)?.tokens)
}

/// Who is at the other end of a connection.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub tenant: Tenant,
    /// Absent for the server's own user.
    sha256: Option<String>,
}

impl Caller {
    pub fn local() -> Caller {
        let tenant = Tenant { name: LOCAL_TENANT.into(), memory: None, weight: 1, operator: true, expires: None };
        Caller { tenant, sha256: None }
    }
}

/// The tokens at one moment.
pub(crate) struct Snapshot(Vec<Entry>);

impl Snapshot {
    pub fn identify(&self, token: &str) -> Result<Caller, Refusal> {
        let sha256 = hash(token);
        Ok(Caller { tenant: self.find(&sha256)?.clone(), sha256: Some(sha256) })
    }

    /// Whether a caller's token still holds.
    pub fn confirm(&self, caller: &Caller) -> Result<(), Refusal> {
        caller.sha256.as_ref().map_or(Ok(()), |sha256| self.find(sha256).map(drop))
    }

    /// The time that comparing takes can only tell about hashes, which do not help to find a token.
    fn find(&self, sha256: &str) -> Result<&Tenant, Refusal> {
        let refuse =
            |what| Refusal::new(Reason::Token, format!("the token {what}; ask the operator for a new address"));
        let entry = self.0.iter().find(|entry| entry.sha256 == sha256).ok_or_else(|| refuse("is wrong or revoked"))?;
        match entry.tenant.expires {
            Some(expiry) if expiry <= now_seconds() => Err(refuse("has expired")),
            _ => Ok(&entry.tenant),
        }
    }
}

/// What changes when a file is replaced or edited.
type Stamp = Option<(u64, u64, i64, i64)>;

/// The token file, read again whenever it has changed.
pub(crate) struct Watched {
    path: PathBuf,
    latest: Mutex<(Stamp, Arc<Snapshot>)>,
}

impl Watched {
    pub fn open(path: PathBuf) -> Result<Watched, StoreError> {
        let latest = Mutex::new((stamp(&path), Arc::new(Snapshot(list(&path)?))));
        Ok(Watched { path, latest })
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
