//! Each tenant's cache of uploads and code. A worker is given its own tenant's file and no other, so no tenant can learn
//! what another has sent.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use outboard_pool::files;
use outboard_pool::units::hex;
use outboard_wire::control::pods::{pod_of_tenant, tenant_of_pod};

use crate::state_dir::StateDir;

/// Pods come and go, so those of one namespace share their caches.
fn file_name(tenant: &str) -> String {
    hex(pod_of_tenant(tenant).map_or(tenant.into(), |(namespace, _)| tenant_of_pod(namespace, "")).as_bytes())
}

/// `None` if there is to be no cache, or there cannot be one, which costs only time.
pub fn open(state_dir: &StateDir, tenant: &str, capacity_bytes: u64) -> Option<OwnedFd> {
    if capacity_bytes == 0 {
        return None;
    }
    let folder = state_dir.path().join("caches");
    let name = file_name(tenant);
    let file = files::create_private_dir(&folder).and_then(|()| files::open_lock(&folder.join(name)));
    file.inspect_err(|error| log::warn!("cannot use {}: {error}; uploads will be sent again", folder.display()))
        .ok()
        .map(Into::into)
}

/// The folder in which the driver keeps what it has compiled for a tenant.
///
/// A worker is confined before its tenant is known, so Landlock lets it write below the folder of all of them. It may
/// not list that folder, and the names cannot be guessed. A worker that was root may not enter it either.
pub fn jit_folder(state_dir: &StateDir, tenant: &str) -> io::Result<PathBuf> {
    static MAKING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let (_alone, all) = (crate::lock(&MAKING), state_dir.path().join("jit"));
    files::create_private_dir(&all)?;
    let prefix = format!("{}-", file_name(tenant));
    let is_its = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(&prefix);
    if let Some(entry) = fs::read_dir(&all)?.flatten().find(is_its) {
        return Ok(entry.path());
    }
    let folder = all.join(prefix + &hex(&outboard_pool::random::<16>()?));
    fs::create_dir(&folder)?;
    // Workers may be of another user.
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).map(|()| folder)
}

/// `None` if there cannot be one, which costs only time.
pub fn open_jit(state_dir: &StateDir, tenant: &str) -> Option<OwnedFd> {
    let folder = jit_folder(state_dir, tenant).and_then(fs::File::open);
    folder.inspect_err(|error| log::warn!("cannot keep compiled code for {tenant}: {error}")).ok().map(Into::into)
}
