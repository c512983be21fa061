//! Each tenant's caches in the state folder: a file of uploads and code in `caches/`, and a folder of compiled code in
//! `jit/`. A worker is given its own tenant's and no others, so no tenant can learn what another has sent.
//!
//! A cache is named after its token. So a new token of the same name starts with none, and whatever has no token's name
//! can be deleted, however long ago that token went.

mod folders;
mod sweep;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use outboard_base::files;
use outboard_base::units::hex;
use outboard_link::Fingerprint;
use outboard_protocol::control::pods::{pod_of_tenant, tenant_of_pod};

use crate::lock;
use crate::state_dir::StateDir;
use crate::tokens::{self, Entry, LOCAL_TENANT};
pub(crate) use sweep::Sweeper;
pub use sweep::delete_those_without_a_token;

const PIECES_FOLDER: &str = "caches";
const JIT_FOLDER: &str = "jit";
/// So much of a tenant's name starts its caches' names, for an operator to tell whose they are.
const SHOWN_NAME_BYTES: usize = 48;
const SPARE_PREFIX: &str = "-spare";

/// Whose a cache is. It is the name of the file of pieces, and the start of the name of the folder of compiled code.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Owner(String);

impl Owner {
    fn new(name: &str, token_created: u64) -> Owner {
        let shown = hex(&name.as_bytes()[..name.len().min(SHOWN_NAME_BYTES)]);
        let digest = Fingerprint::of(format!("{token_created} {name}").as_bytes());
        Owner(format!("{shown}-{}", hex(&digest.0[..16])))
    }

    /// The server's own user, who has no token.
    fn local() -> Owner {
        Owner::new(LOCAL_TENANT, 0)
    }

    /// The pods of one namespace share their caches, which last while any of them has a token.
    fn of_token(entry: &Entry) -> Owner {
        match pod_of_tenant(&entry.tenant.name).filter(|_| entry.scope.issued_by.is_some()) {
            Some((namespace, _)) => Owner::new(&tenant_of_pod(namespace, ""), 0),
            None => Owner::new(&entry.tenant.name, entry.created),
        }
    }

    /// Whether this stands for a worker that has no tenant yet.
    fn is_spare(&self) -> bool {
        self.0.starts_with(SPARE_PREFIX)
    }
}

/// Marks one owner's caches as in use, until it is dropped.
pub(crate) struct Lease {
    _count: Arc<()>,
}

/// One tenant's caches, for one session.
pub(crate) struct TenantCaches<'a> {
    caches: &'a Caches,
    owner: Owner,
    pub lease: Lease,
}

/// All caches of a server.
pub(crate) struct Caches {
    state_dir: StateDir,
    /// The most that one tenant's file of pieces may hold. With 0 there are no caches at all.
    tenant_bytes: u64,
    /// The most that all caches may hold together, if that is less than half of the disk's room.
    total_bytes: Option<u64>,
    /// Owners that have had a lease since the last sweep. Each lease holds a further count of the value.
    leased: Mutex<BTreeMap<Owner, Arc<()>>>,
}

impl Caches {
    pub fn new(state_dir: StateDir, tenant_bytes: u64, total_bytes: Option<u64>) -> Caches {
        let total_bytes = if tenant_bytes == 0 { Some(0) } else { total_bytes };
        // One tenant's pieces must leave room in the total for their table and for compiled code.
        let tenant_bytes = tenant_bytes.min(total_bytes.map_or(u64::MAX, |total_bytes| total_bytes / 4 * 3));
        Caches { state_dir, tenant_bytes, total_bytes, leased: Mutex::default() }
    }

    /// The most that one tenant's file of pieces may hold.
    pub fn tenant_bytes(&self) -> u64 {
        self.tenant_bytes
    }

    /// `None` if there are to be no caches, or the tenant's token cannot be found, which costs only time.
    pub fn of_tenant(&self, tenant: &str) -> Option<TenantCaches<'_>> {
        let owner = match tenant {
            _ if self.tenant_bytes == 0 => return None,
            LOCAL_TENANT => Owner::local(),
            _ => Owner::of_token(
                tokens::list(&self.state_dir.tokens()).ok()?.iter().find(|it| it.tenant.name == tenant)?,
            ),
        };
        Some(TenantCaches { caches: self, lease: self.lease(&owner), owner })
    }

    /// A new folder for what one worker's driver compiles before the worker has a tenant. It goes with the lease.
    pub fn spare_jit_folder(&self) -> Option<(PathBuf, Lease)> {
        if self.tenant_bytes == 0 {
            return None;
        }
        let owner = Owner(format!("{SPARE_PREFIX}{}", hex(&outboard_base::random::<8>().ok()?)));
        let lease = self.lease(&owner);
        let folder = self.jit_folder(&owner).inspect_err(|error| log::warn!("cannot keep compiled code: {error}"));
        Some((folder.ok()?, lease))
    }

    fn lease(&self, owner: &Owner) -> Lease {
        Lease { _count: lock(&self.leased).entry(owner.clone()).or_default().clone() }
    }

    /// A worker is confined before its tenant is known, so Landlock lets it write below the folder of all of them. It may
    /// not list that folder, and the names cannot be guessed. A worker that was root may not enter it either.
    fn jit_folder(&self, owner: &Owner) -> io::Result<PathBuf> {
        // Two sessions of one tenant must not each make one.
        let _alone = lock(&self.leased);
        let all = self.state_dir.path().join(JIT_FOLDER);
        files::create_private_dir(&all)?;
        let prefix = format!("{}-", owner.0);
        let is_its = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(&prefix);
        if let Some(entry) = fs::read_dir(&all)?.flatten().find(is_its) {
            return Ok(entry.path());
        }
        let folder = all.join(prefix + &hex(&outboard_base::random::<16>()?));
        fs::create_dir(&folder)?;
        // Workers may be of another user.
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777))?;
        Ok(folder)
    }
}

impl TenantCaches<'_> {
    /// The file of uploads and code. `None` if there cannot be one, which costs only time.
    pub fn open_pieces(&self) -> Option<OwnedFd> {
        let folder = self.caches.state_dir.path().join(PIECES_FOLDER);
        let file = files::create_private_dir(&folder).and_then(|()| files::open_lock(&folder.join(&self.owner.0)));
        let warn = |error: &_| log::warn!("cannot use {}: {error}; uploads will be sent again", folder.display());
        file.inspect_err(warn).ok().map(mark_as_used)
    }

    /// The folder in which the driver keeps what it has compiled. `None` if there cannot be one.
    pub fn open_jit(&self) -> Option<OwnedFd> {
        let folder = self.caches.jit_folder(&self.owner).and_then(File::open);
        folder.inspect_err(|error| log::warn!("cannot keep compiled code: {error}")).ok().map(mark_as_used)
    }
}

/// The sweeper empties the caches with the oldest times first.
fn mark_as_used(cache: File) -> OwnedFd {
    let _ = cache.set_modified(SystemTime::now());
    cache.into()
}
