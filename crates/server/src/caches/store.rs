//! Opens each tenant's caches for its workers, and knows which caches are in use.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use outboard_base::files;
use outboard_base::units::hex;
use parking_lot::Mutex;

use super::owner::Owner;
use crate::membership::all_tokens;
use crate::state_dir::StateDir;
use crate::tokens::LOCAL_TENANT;

/// The folder, below the state folder, of the files of uploads and code.
pub(super) const PIECES_FOLDER: &str = "caches";
/// The folder, below the state folder, of the folders of compiled code.
pub(super) const JIT_FOLDER: &str = "jit";

/// A mark that one owner's caches are in use, until it is dropped.
pub(crate) struct Lease {
    _count: Arc<()>,
}

/// The owners whose caches workers use.
pub(super) struct Leaseholders {
    /// The owners that hold a lease now.
    pub current: BTreeSet<Owner>,
    /// The owners that have held a lease at any time since the last sweep, so that their caches may have grown.
    pub recent: BTreeSet<Owner>,
}

/// One tenant's caches, for one session.
pub(crate) struct TenantCaches<'a> {
    caches: &'a Caches,
    owner: Owner,
    /// The lease, which the session must keep for as long as its worker lives.
    pub lease: Lease,
}

/// All caches of a server.
pub(crate) struct Caches {
    pub(super) state_dir: StateDir,
    /// The most that one tenant's file of pieces may hold. With 0 there are no caches at all.
    tenant_bytes: u64,
    /// The most that all caches may hold together, if that is less than half of the disk's room.
    pub(super) total_bytes: Option<u64>,
    /// The owners that have had a lease since the last sweep. Each lease holds a clone of its owner's `Arc`.
    leased: Mutex<BTreeMap<Owner, Arc<()>>>,
}

impl Caches {
    /// Returns the caches in `state_dir`, with the limits for each tenant and for all together.
    pub fn new(state_dir: StateDir, tenant_bytes: u64, total_bytes: Option<u64>) -> Caches {
        let total_bytes = if tenant_bytes == 0 { Some(0) } else { total_bytes };
        // One tenant's pieces must leave room in the total for their table and for compiled code.
        let tenant_bytes = tenant_bytes.min(total_bytes.map_or(u64::MAX, |total_bytes| total_bytes / 4 * 3));
        Caches { state_dir, tenant_bytes, total_bytes, leased: Mutex::default() }
    }

    /// Returns the most that one tenant's file of pieces may hold.
    pub fn tenant_bytes(&self) -> u64 {
        self.tenant_bytes
    }

    /// Returns a tenant's caches, unless there are to be none or its token cannot be found. That costs only time.
    pub fn of_tenant(&self, tenant: &str) -> Option<TenantCaches<'_>> {
        if self.tenant_bytes == 0 {
            return None;
        }
        let owner = if tenant == LOCAL_TENANT {
            Owner::local()
        } else {
            let entries = all_tokens(&self.state_dir).ok()?;
            Owner::of_token(entries.iter().find(|entry| entry.tenant.name == tenant)?)
        };
        Some(TenantCaches { caches: self, lease: self.lease(&owner), owner })
    }

    /// Makes a folder for what a worker's driver compiles before the worker has a tenant. The folder is deleted once
    /// the lease is dropped.
    pub fn spare_jit_folder(&self) -> Option<(PathBuf, Lease)> {
        if self.tenant_bytes == 0 {
            return None;
        }
        let owner = Owner::new_spare().ok()?;
        let lease = self.lease(&owner);
        let folder = self.jit_folder(&owner).inspect_err(|error| log::warn!("cannot keep compiled code: {error}"));
        Some((folder.ok()?, lease))
    }

    /// Returns the owners that hold leases, and forgets the leases that have ended.
    pub(super) fn take_leases(&self) -> Leaseholders {
        let mut leased = self.leased.lock();
        let recent = leased.keys().cloned().collect();
        leased.retain(|_, count| Arc::strong_count(count) > 1);
        Leaseholders { current: leased.keys().cloned().collect(), recent }
    }

    fn lease(&self, owner: &Owner) -> Lease {
        Lease { _count: self.leased.lock().entry(owner.clone()).or_default().clone() }
    }

    /// Returns an owner's folder of compiled code, which is made if there is none.
    ///
    /// A worker is confined before its tenant is known, so Landlock lets it write anywhere below [`JIT_FOLDER`]. But
    /// the worker may not list that folder, and the names in it cannot be guessed. A worker that was root may not enter
    /// it either.
    fn jit_folder(&self, owner: &Owner) -> io::Result<PathBuf> {
        // Two sessions of one tenant must not each make a folder.
        let _alone = self.leased.lock();
        let parent = self.state_dir.path().join(JIT_FOLDER);
        files::create_private_dir(&parent)?;
        let prefix = format!("{}-", owner.0);
        let is_owners = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(&prefix);
        if let Some(entry) = fs::read_dir(&parent)?.flatten().find(is_owners) {
            return Ok(entry.path());
        }
        let folder = parent.join(prefix + &hex(&outboard_base::random::<16>()?));
        fs::create_dir(&folder)?;
        // Workers may be of another user.
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777))?;
        Ok(folder)
    }
}

impl TenantCaches<'_> {
    /// Opens the file of uploads and code. If that fails, the session only loses time.
    pub fn open_pieces(&self) -> Option<OwnedFd> {
        let folder = self.caches.state_dir.path().join(PIECES_FOLDER);
        let file = files::create_private_dir(&folder).and_then(|()| files::open_lock(&folder.join(&self.owner.0)));
        let warn = |error: &_| log::warn!("cannot use {}: {error}; uploads will be sent again", folder.display());
        file.inspect_err(warn).ok().map(mark_as_used)
    }

    /// Opens the folder in which the driver keeps what it has compiled. If that fails, the session only loses time.
    pub fn open_jit(&self) -> Option<OwnedFd> {
        let folder = self.caches.jit_folder(&self.owner).and_then(File::open);
        folder.inspect_err(|error| log::warn!("cannot keep compiled code: {error}")).ok().map(mark_as_used)
    }
}

/// Sets a cache's time to now. The sweeper empties the caches with the oldest times first.
fn mark_as_used(cache: File) -> OwnedFd {
    let _ = cache.set_modified(SystemTime::now());
    cache.into()
}
