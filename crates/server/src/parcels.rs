//! Descriptors that one session offers to the others of its tenant. No other tenant can fetch them, even with the key.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::sessions::SessionKey;

pub type Key = [u8; 16];

const MAX_NOTE_BYTES: usize = 4 << 10;
/// Bounds the server's descriptors and memory that one tenant can tie up. A parcel with no descriptor counts as one.
const MAX_FILES_PER_TENANT: usize = 16_384;

pub struct Parcel {
    pub files: Vec<OwnedFd>,
    pub note: Vec<u8>,
}

#[derive(Default)]
struct Shelf {
    parcels: HashMap<Key, (SessionKey, Arc<Parcel>)>,
    files: usize,
}

#[derive(Default)]
pub struct Parcels {
    by_tenant: HashMap<String, Shelf>,
}

impl Parcel {
    fn weight(&self) -> usize {
        self.files.len().max(1)
    }
}

impl Parcels {
    /// False if the parcel is over a limit.
    pub fn publish(&mut self, tenant: &str, owner: SessionKey, key: Key, parcel: Parcel) -> bool {
        let shelf = self.by_tenant.entry(tenant.into()).or_default();
        if parcel.note.len() > MAX_NOTE_BYTES || shelf.files + parcel.weight() > MAX_FILES_PER_TENANT {
            log::warn!("{tenant} is over the limit of {MAX_FILES_PER_TENANT} handles shared between processes");
            return false;
        }
        shelf.files += parcel.weight();
        shelf.parcels.insert(key, (owner, Arc::new(parcel)));
        true
    }

    pub fn fetch(&self, tenant: &str, key: Key) -> Option<Arc<Parcel>> {
        Some(self.by_tenant.get(tenant)?.parcels.get(&key)?.1.clone())
    }

    pub fn owner(&self, tenant: &str, key: Key) -> Option<SessionKey> {
        Some(self.by_tenant.get(tenant)?.parcels.get(&key)?.0)
    }

    /// Takes away one of `owner`'s parcels.
    pub fn withdraw(&mut self, tenant: &str, owner: SessionKey, key: Key) -> Option<Arc<Parcel>> {
        let shelf = self.by_tenant.get_mut(tenant)?;
        shelf.parcels.get(&key).filter(|(publisher, _)| *publisher == owner)?;
        let (_, parcel) = shelf.parcels.remove(&key)?;
        shelf.files -= parcel.weight();
        Some(parcel)
    }

    /// Takes away all of them. Closing their descriptors can be slow, so that is left to the caller.
    pub fn withdraw_all(&mut self, tenant: &str, owner: SessionKey) -> Vec<Arc<Parcel>> {
        let Some(shelf) = self.by_tenant.get_mut(tenant) else { return Vec::new() };
        let owned = shelf.parcels.extract_if(|_, (publisher, _)| *publisher == owner);
        let taken: Vec<_> = owned.map(|(_, (_, parcel))| parcel).collect();
        shelf.files -= taken.iter().map(|parcel| parcel.weight()).sum::<usize>();
        if shelf.parcels.is_empty() {
            self.by_tenant.remove(tenant);
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWNER: SessionKey = SessionKey(1);

    fn parcel(note: &[u8]) -> Parcel {
        Parcel { files: Vec::new(), note: note.into() }
    }

    #[test]
    fn parcels_stay_within_their_tenant_and_end_with_their_session() {
        let mut parcels = Parcels::default();
        assert!(parcels.publish("a", OWNER, [1; 16], parcel(b"one")));
        assert!(parcels.fetch("b", [1; 16]).is_none());
        assert!(parcels.withdraw("a", SessionKey(2), [1; 16]).is_none());
        assert_eq!(parcels.fetch("a", [1; 16]).unwrap().note, b"one");
        assert_eq!(parcels.withdraw_all("a", OWNER).len(), 1);
        assert!(parcels.fetch("a", [1; 16]).is_none());
    }

    #[test]
    fn one_tenants_limit_does_not_touch_anothers() {
        let mut parcels = Parcels::default();
        let key = |number: usize| (number as u128).to_le_bytes();
        let taken = (0..MAX_FILES_PER_TENANT + 5).filter(|&n| parcels.publish("a", OWNER, key(n), parcel(b""))).count();
        assert_eq!(taken, MAX_FILES_PER_TENANT);
        assert!(parcels.publish("b", SessionKey(2), key(0), parcel(b"")));
        parcels.withdraw("a", OWNER, key(0)).unwrap();
        assert!(parcels.publish("a", OWNER, key(0), parcel(b"")));
    }
}
