//! The file of tokens as a running server sees it, and the check of a caller's token against it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outboard_base::stored::StoreError;
use outboard_program_token::{Audience, ProgramToken, ServerSecret};
use outboard_protocol::control::{Answer, Reason, Refusal};
use parking_lot::Mutex;

use super::caller::Caller;
use super::entry::{Entry, hash};
use super::file::list;

/// The tokens at one moment.
pub(crate) struct Snapshot {
    entries: Vec<Entry>,
}

impl Snapshot {
    /// Returns the holder of `token`, which is a stored token or a program token. For a program token, `audience` is
    /// asked where the token was shown.
    pub fn identify(&self, token: &str, audience: impl FnOnce() -> Answer<Audience>) -> Answer<Caller> {
        let Some(program_token) = ProgramToken::parse(token) else { return self.identify_stored(token) };
        let audience = audience()?;
        for entry in &self.entries {
            if let Some(gpus) = program_token.verify(&entry.sha256, audience) {
                let parent = self.find_valid(&entry.sha256)?;
                return Caller::of_entry(parent).into_program(gpus);
            }
        }
        Err(refusal("is wrong or revoked"))
    }

    /// Returns the holder of a program token that this server has made for a session that moved.
    pub fn identify_issued(&self, token: &str, audience: Audience, secret: &ServerSecret) -> Option<Caller> {
        let token = ProgramToken::parse(token)?;
        self.entries.iter().find_map(|entry| {
            let gpus = secret.verify(&token, &entry.sha256, audience)?;
            Caller::of_entry(self.find_valid(&entry.sha256).ok()?).into_program(gpus).ok()
        })
    }

    /// Returns the holder of the stored token with this name, if that token is good.
    pub fn tenant_named(&self, name: &str) -> Option<Caller> {
        let entry = self.entries.iter().find(|entry| entry.tenant.name == name)?;
        self.find_valid(&entry.sha256).ok().map(Caller::of_entry)
    }

    fn identify_stored(&self, token: &str) -> Answer<Caller> {
        self.find_valid(&hash(token)).map(Caller::of_entry)
    }

    /// Returns whether a token has this name.
    pub fn has_tenant(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.tenant.name == name)
    }

    /// Returns the tokens that a head shares with its members.
    pub fn for_whole_pool(&self) -> Vec<Entry> {
        self.entries.iter().filter(|entry| entry.is_for_whole_pool()).cloned().collect()
    }

    /// Returns the names of the tenants that have a limit on their GPUs.
    pub fn tenants_with_gpu_limits(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().filter(|entry| entry.tenant.max_gpus.is_some()).map(|entry| entry.tenant.name.as_str())
    }

    /// Refuses a caller whose token no longer holds.
    pub fn confirm(&self, caller: &Caller) -> Answer<()> {
        if let Some(sha256) = &caller.sha256 {
            self.find_valid(sha256)?;
        }
        Ok(())
    }

    /// Returns `caller` with the limits that its token has now. Refuses a caller whose token no longer holds.
    pub fn with_present_limits(&self, caller: &Caller) -> Answer<Caller> {
        let mut caller = caller.clone();
        if let Some(sha256) = &caller.sha256 {
            let stored = &self.find_valid(sha256)?.tenant;
            caller.tenant.memory = stored.memory;
            caller.tenant.weight = stored.weight;
            caller.tenant.class = stored.class;
            caller.tenant.max_gpus = stored.max_gpus;
            caller.tenant.reserve = stored.reserve;
        }
        Ok(caller)
    }

    /// Returns the entry with this hash, unless the token or its issuer has expired. The comparison need not take
    /// constant time: its time can only tell about hashes, which do not help to find a token.
    fn find_valid(&self, sha256: &str) -> Answer<&Entry> {
        let Some(entry) = self.entries.iter().find(|entry| entry.sha256 == sha256) else {
            return Err(refusal("is wrong or revoked"));
        };
        let find_by_name = |name: &String| self.entries.iter().find(|other| other.tenant.name == *name);
        let issuer = entry.scope.issued_by.as_ref().and_then(find_by_name);
        if entry.has_expired() || issuer.is_some_and(Entry::has_expired) {
            return Err(refusal("has expired"));
        }
        Ok(entry)
    }
}

fn refusal(what: &str) -> Refusal {
    Refusal::new(Reason::Token, format!("the token {what}; ask the operator for a new address"))
}

/// The parts of a file's metadata that change when the file is replaced or edited.
#[derive(PartialEq)]
struct FileVersion {
    inode: u64,
    len_bytes: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

impl FileVersion {
    fn of(path: &Path) -> Option<FileVersion> {
        let file = std::fs::metadata(path).ok()?;
        Some(FileVersion {
            inode: file.ino(),
            len_bytes: file.len(),
            changed_seconds: file.ctime(),
            changed_nanoseconds: file.ctime_nsec(),
        })
    }
}

/// The file of tokens, which is read again whenever it has changed, and the tokens that come from the pool.
pub(crate) struct WatchedTokens {
    path: PathBuf,
    latest: Mutex<Latest>,
}

struct Latest {
    /// The version that was read last, or `None` if there was no file.
    version: Option<FileVersion>,
    /// The tokens in that version.
    own: Vec<Entry>,
    /// The tokens that come from the pool.
    pooled: Vec<Entry>,
    snapshot: Arc<Snapshot>,
}

impl Latest {
    fn renew_snapshot(&mut self) {
        self.snapshot = Arc::new(Snapshot { entries: [&self.pooled[..], &self.own].concat() });
    }
}

impl WatchedTokens {
    /// Reads the file for the first time.
    pub fn open(path: PathBuf) -> Result<WatchedTokens, StoreError> {
        let version = FileVersion::of(&path);
        let own = list(&path)?;
        let snapshot = Arc::new(Snapshot { entries: own.clone() });
        Ok(WatchedTokens { path, latest: Mutex::new(Latest { version, own, pooled: Vec::new(), snapshot }) })
    }

    /// Replaces the tokens that come from the pool.
    pub fn set_pooled(&self, entries: Vec<Entry>) {
        let mut latest = self.latest.lock();
        latest.pooled = entries;
        latest.renew_snapshot();
    }

    /// Returns the tokens as they are now. While the file is damaged, its last good content holds, since a slip in an
    /// editor must not end everyone's work.
    pub fn current(&self) -> Arc<Snapshot> {
        let mut latest = self.latest.lock();
        let version = FileVersion::of(&self.path);
        if version != latest.version {
            match list(&self.path) {
                Ok(entries) => {
                    latest.version = version;
                    latest.own = entries;
                    latest.renew_snapshot();
                }
                // This may pass, as when descriptors have run out, so the file is tried again.
                Err(error @ StoreError::Read { .. }) => log::error!("{error}"),
                Err(error) => {
                    log::error!("{error}; until then, the tokens from before hold");
                    latest.version = version;
                }
            }
        }
        latest.snapshot.clone()
    }
}

#[cfg(test)]
mod tests {
    use outboard_base::units::Size;

    use super::super::entry::Tenant;
    use super::super::file::create;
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
        let watched = WatchedTokens::open(path.clone()).unwrap();
        let tenant = watched.current().identify_stored("abc").unwrap().tenant;
        assert_eq!((tenant.name.as_str(), tenant.memory, tenant.weight), ("a", Some(Size::Percent(50.0)), 3));

        let token = create(&path, Tenant { name: "b".into(), ..tenant }, false).unwrap();
        assert_eq!(watched.current().identify_stored(token.reveal()).unwrap().tenant.name, "b");
        let saved: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        assert_eq!((&saved["motto"], &saved["tokens"][0]["colour"]), (&"m".into(), &"red".into()));
    }
}
