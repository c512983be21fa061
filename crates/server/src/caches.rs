//! Each tenant's cache of uploads and code. A worker is given its own tenant's file and no other, so no tenant can learn
//! what another has sent.

use std::os::fd::OwnedFd;

use outboard_pool::files;

use crate::state_dir::StateDir;

/// `None` if there is to be no cache, or there cannot be one, which costs only time.
pub fn open(state_dir: &StateDir, tenant: &str, capacity_bytes: u64) -> Option<OwnedFd> {
    if capacity_bytes == 0 {
        return None;
    }
    let folder = state_dir.path().join("caches");
    let name = outboard_pool::units::hex(tenant.as_bytes());
    let file = files::create_private_dir(&folder).and_then(|()| files::open_lock(&folder.join(name)));
    file.inspect_err(|error| log::warn!("cannot use {}: {error}; uploads will be sent again", folder.display()))
        .ok()
        .map(Into::into)
}
