//! IPC exports: descriptors that one session offers to the other sessions of its tenant. No other tenant can fetch an
//! export, even with its key.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use outboard_protocol::calls::IpcKey;

use crate::ids::SessionKey;

const MAX_NOTE_BYTES: usize = 4 << 10;
/// The bound on the server's descriptors and memory that one tenant can tie up.
const MAX_FILES_PER_TENANT: usize = 16_384;

/// One export. Closing its descriptors can be slow, so it should be dropped outside the table's lock.
pub struct IpcExport {
    /// The session that published the export.
    pub owner: SessionKey,
    /// The descriptors.
    pub files: Vec<OwnedFd>,
    /// What an importer needs to know beside the descriptors. The server does not read it.
    pub note: Vec<u8>,
}

impl IpcExport {
    /// Returns how many files the export counts as. One with no descriptor still takes memory.
    fn counted_files(&self) -> usize {
        self.files.len().max(1)
    }
}

#[derive(Default)]
struct TenantExports {
    /// While a session moves between two GPUs of this server, both of its workers have an export with the same key.
    by_key: BTreeMap<(IpcKey, SessionKey), Arc<IpcExport>>,
    counted_files: usize,
}

/// The exports of all tenants.
#[derive(Default)]
pub struct IpcExports {
    by_tenant: HashMap<String, TenantExports>,
}

impl IpcExports {
    /// Offers `export` to the tenant's sessions. Returns false if that would pass a limit, or its owner has used the key.
    pub fn publish(&mut self, tenant: &str, key: IpcKey, export: IpcExport) -> bool {
        let exports = self.by_tenant.entry(tenant.into()).or_default();
        let key = (key, export.owner);
        if exports.by_key.contains_key(&key) {
            return false;
        }
        let counted_files = exports.counted_files + export.counted_files();
        if export.note.len() > MAX_NOTE_BYTES || counted_files > MAX_FILES_PER_TENANT {
            log::warn!("{tenant} is over the limit of {MAX_FILES_PER_TENANT} handles shared between processes");
            return false;
        }
        exports.counted_files = counted_files;
        exports.by_key.insert(key, Arc::new(export));
        true
    }

    /// Returns one of the tenant's exports, of an owner for which `is_visible` holds.
    pub fn fetch(&self, tenant: &str, key: IpcKey, is_visible: impl Fn(SessionKey) -> bool) -> Option<Arc<IpcExport>> {
        let with_key = self.by_tenant.get(tenant)?.by_key.range((key, SessionKey(0))..=(key, SessionKey(u64::MAX)));
        with_key.map(|(_, export)| export).find(|export| is_visible(export.owner)).cloned()
    }

    /// Removes an export and returns it, if it is one of `owner`.
    pub fn withdraw(&mut self, tenant: &str, owner: SessionKey, key: IpcKey) -> Option<Arc<IpcExport>> {
        let exports = self.by_tenant.get_mut(tenant)?;
        let export = exports.by_key.remove(&(key, owner))?;
        exports.counted_files -= export.counted_files();
        Some(export)
    }

    /// Removes all exports of `owner`, and returns them.
    pub fn withdraw_all(&mut self, tenant: &str, owner: SessionKey) -> Vec<Arc<IpcExport>> {
        let Some(exports) = self.by_tenant.get_mut(tenant) else { return Vec::new() };
        let mut withdrawn = Vec::new();
        for (_, export) in exports.by_key.extract_if(.., |_, export| export.owner == owner) {
            exports.counted_files -= export.counted_files();
            withdrawn.push(export);
        }
        if exports.by_key.is_empty() {
            self.by_tenant.remove(tenant);
        }
        withdrawn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWNER: SessionKey = SessionKey(1);
    const KEY: IpcKey = IpcKey([1; 16]);

    fn export(owner: SessionKey, note: &[u8]) -> IpcExport {
        IpcExport { owner, files: Vec::new(), note: note.into() }
    }

    #[test]
    fn exports_stay_within_their_tenant_and_end_with_their_session() {
        let mut exports = IpcExports::default();
        assert!(exports.publish("a", KEY, export(OWNER, b"one")));
        assert!(exports.fetch("b", KEY, |_| true).is_none());
        assert!(exports.withdraw("a", SessionKey(2), KEY).is_none());
        assert_eq!(exports.fetch("a", KEY, |_| true).unwrap().note, b"one");
        assert_eq!(exports.withdraw_all("a", OWNER).len(), 1);
        assert!(exports.fetch("a", KEY, |_| true).is_none());
    }

    #[test]
    fn one_tenants_limit_does_not_touch_anothers() {
        let mut exports = IpcExports::default();
        let key = |number: usize| IpcKey((number as u128).to_le_bytes());
        let mut taken = 0;
        for number in 0..MAX_FILES_PER_TENANT + 5 {
            taken += usize::from(exports.publish("a", key(number), export(OWNER, b"")));
        }
        assert_eq!(taken, MAX_FILES_PER_TENANT);
        assert!(exports.publish("b", key(0), export(SessionKey(2), b"")));
        exports.withdraw("a", OWNER, key(0)).unwrap();
        assert!(exports.publish("a", key(0), export(OWNER, b"")));
    }
}
