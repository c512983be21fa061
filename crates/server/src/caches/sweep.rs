//! Deletes the caches whose token has gone, and empties others while all together pass their budget.
//!
//! Any cache can be emptied at any moment, even under a running worker: that costs only time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use outboard_base::units::show_bytes;

use super::folders;
use super::owner::Owner;
use super::store::{Caches, JIT_FOLDER, Leaseholders, PIECES_FOLDER};
use crate::membership::all_tokens;
use crate::state_dir::StateDir;
use crate::tokens::{self, Entry};
use crate::{machine, threads};

const INTERVAL: Duration = Duration::from_secs(1);

/// A file of pieces, or a folder of compiled code.
struct Cache {
    path: PathBuf,
    owner: Owner,
    metadata: fs::Metadata,
}

impl Cache {
    fn measure(&self) -> io::Result<u64> {
        if self.metadata.is_dir() { folders::measure(&self.path) } else { Ok(folders::disk_bytes(&self.metadata)) }
    }

    /// Frees the cache's space. A file keeps its name, or a worker that has it open would go on filling it unseen.
    fn empty(&self) -> io::Result<()> {
        if self.metadata.is_dir() {
            return folders::delete(&self.path);
        }
        File::options().write(true).open(&self.path)?.set_len(0)
    }

    fn delete(&self) -> io::Result<()> {
        let deleted = if self.metadata.is_dir() { folders::delete(&self.path) } else { fs::remove_file(&self.path) };
        match deleted {
            // The server and a command may both be deleting the cache.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            deleted => deleted,
        }
    }
}

/// Returns all caches in the state folder.
fn list(state_dir: &StateDir) -> Vec<Cache> {
    let mut caches = Vec::new();
    for folder in [PIECES_FOLDER, JIT_FOLDER] {
        for entry in fs::read_dir(state_dir.path().join(folder)).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            let name = entry.file_name().to_string_lossy().into_owned();
            let owner = match name.rsplit_once('-') {
                Some((owner, _random)) if folder == JIT_FOLDER => owner,
                _ => &name,
            };
            caches.push(Cache { path: entry.path(), owner: Owner(owner.into()), metadata });
        }
    }
    caches
}

/// Returns the owners whose tokens hold. It returns `None` while the file of tokens cannot be read, which is no reason
/// to delete anything.
///
/// The caller must list the caches first, or a new token's cache could pass for one that has no token.
fn valid_owners(state_dir: &StateDir) -> Option<BTreeSet<Owner>> {
    let entries = all_tokens(state_dir).ok()?;
    let now = tokens::now_seconds();
    let has_expired = |entry: &&Entry| entry.tenant.expires.is_some_and(|expiry| expiry <= now);
    let expired = BTreeSet::from_iter(entries.iter().filter(has_expired).map(|entry| &entry.tenant.name));
    let holds = |entry: &&Entry| {
        !has_expired(entry) && !entry.scope.issued_by.as_ref().is_some_and(|issuer| expired.contains(issuer))
    };
    Some(entries.iter().filter(holds).map(Owner::of_token).chain([Owner::local()]).collect())
}

/// Deletes the caches of revoked and expired tokens now, whether or not a server runs. It warns of what it cannot
/// delete.
pub fn delete_orphans(state_dir: &StateDir) {
    let caches = list(state_dir);
    let Some(owners) = valid_owners(state_dir) else { return };
    for cache in caches.iter().filter(|cache| !cache.owner.is_spare() && !owners.contains(&cache.owner)) {
        if let Err(error) = cache.delete() {
            log::warn!("cannot delete {}, whose token has gone: {error}", cache.path.display());
        }
    }
}

/// A cache, as the budget sees it.
struct Footprint {
    bytes: u64,
    in_use: bool,
    last_used: SystemTime,
}

/// Returns the indices of the caches to empty so that the rest fit in `budget_bytes`. Those that are not in use go
/// first, from the least recently used. Then go those in use, from the largest.
fn evictions(caches: &[Footprint], budget_bytes: u64) -> Vec<usize> {
    let mut order = Vec::from_iter((0..caches.len()).filter(|&index| caches[index].bytes > 0));
    order.sort_by_key(|&index| match &caches[index] {
        Footprint { in_use: false, last_used, .. } => (false, *last_used, Reverse(0)),
        Footprint { in_use: true, bytes, .. } => (true, SystemTime::UNIX_EPOCH, Reverse(*bytes)),
    });
    let mut held_bytes: u64 = caches.iter().map(|cache| cache.bytes).sum();
    let mut chosen = Vec::new();
    for index in order {
        if held_bytes > budget_bytes {
            held_bytes -= caches[index].bytes;
            chosen.push(index);
        }
    }
    chosen
}

/// The part of a server that deletes and empties caches.
pub(crate) struct Sweeper {
    caches: Arc<Caches>,
    /// What each folder held at the last sweep. A folder that nobody has used since is not walked again.
    folder_bytes: BTreeMap<PathBuf, u64>,
    /// The caches whose failure has been logged.
    failing: BTreeSet<PathBuf>,
}

impl Sweeper {
    /// Returns a sweeper whose thread has not started.
    pub fn new(caches: Arc<Caches>) -> Sweeper {
        Sweeper { caches, folder_bytes: BTreeMap::new(), failing: BTreeSet::new() }
    }

    /// Starts the thread that sweeps once a second. That thread also refills the state folder's reserve, when the disk
    /// has room again.
    pub fn start(mut self) -> io::Result<()> {
        threads::spawn("caches", move || {
            loop {
                std::thread::sleep(INTERVAL);
                self.sweep();
                self.caches.state_dir.reserve().fill();
            }
        })
    }

    /// Deletes the caches that have no token, and brings the others within their budget.
    pub fn sweep(&mut self) {
        let mut caches = list(&self.caches.state_dir);
        if caches.is_empty() {
            return;
        }
        let leaseholders = self.caches.take_leases();
        if let Some(owners) = valid_owners(&self.caches.state_dir) {
            let is_orphan = |cache: &mut Cache| {
                let kept = if cache.owner.is_spare() { &leaseholders.recent } else { &owners };
                !kept.contains(&cache.owner)
            };
            for cache in caches.extract_if(.., is_orphan) {
                self.log_failure_once(&cache, cache.delete());
            }
        }
        self.keep_to_budget(&caches, &leaseholders);
    }

    /// Empties caches until all together take no more than their limit, and no more than half of their disk's room.
    fn keep_to_budget(&mut self, caches: &[Cache], leaseholders: &Leaseholders) {
        let known_bytes = std::mem::take(&mut self.folder_bytes);
        let mut footprints = Vec::new();
        for cache in caches {
            let may_have_grown = leaseholders.recent.contains(&cache.owner);
            let known = known_bytes.get(&cache.path).copied();
            let measured = if may_have_grown || known.is_none() { cache.measure().ok() } else { None };
            let bytes = measured.or(known).unwrap_or(0);
            if cache.metadata.is_dir() {
                self.folder_bytes.insert(cache.path.clone(), bytes);
            }
            footprints.push(Footprint {
                bytes,
                in_use: leaseholders.current.contains(&cache.owner),
                last_used: cache.metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH),
            });
        }

        let held_bytes: u64 = footprints.iter().map(|cache| cache.bytes).sum();
        let free_bytes = machine::free_disk_bytes(self.caches.state_dir.path()).unwrap_or(u64::MAX);
        let budget_bytes = held_bytes.midpoint(free_bytes).min(self.caches.total_bytes.unwrap_or(u64::MAX));
        for index in evictions(&footprints, budget_bytes) {
            let cache = &caches[index];
            log::debug!("emptying {}, as caches may hold {} in all", cache.path.display(), show_bytes(budget_bytes));
            self.log_failure_once(cache, cache.empty());
            self.folder_bytes.remove(&cache.path);
        }
    }

    /// Logs a failure once. The next sweep tries again.
    fn log_failure_once(&mut self, cache: &Cache, outcome: io::Result<()>) {
        match outcome {
            Ok(()) => {
                self.failing.remove(&cache.path);
            }
            Err(error) => {
                if self.failing.insert(cache.path.clone()) {
                    log::warn!("cannot delete {}: {error}; if it stays, delete it as root", cache.path.display());
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unused_caches_go_first_from_the_oldest_and_then_the_largest() {
        let cache = |bytes, in_use, second| Footprint {
            bytes,
            in_use,
            last_used: SystemTime::UNIX_EPOCH + Duration::from_secs(second),
        };
        let caches =
            [cache(10, true, 1), cache(30, true, 2), cache(5, false, 4), cache(5, false, 3), cache(0, false, 0)];
        let chosen = [50, 45, 44, 39, 0].map(|budget_bytes| evictions(&caches, budget_bytes));
        assert_eq!(chosen, [&[][..], &[3], &[3, 2], &[3, 2, 1], &[3, 2, 1, 0]]);
    }
}
