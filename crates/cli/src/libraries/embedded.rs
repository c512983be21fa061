//! The libraries that the build script has put inside this program, and writing them to a folder.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use outboard_base::files::Durability;
use outboard_base::{files, folders};
use rustix::fs::StatVfsMountFlags;

use super::companions;
use super::marker::{self, is_ours};

// This defines `LIBRARIES`, with the name and the bytes of each library, and `HASH`, which changes when they do.
include!(concat!(env!("OUT_DIR"), "/libraries.rs"));

/// Returns the names that linkers look for, such as `libcuda.so`.
pub fn names() -> impl Iterator<Item = &'static str> {
    LIBRARIES.iter().map(|(name, _)| *name)
}

/// Writes the libraries and their unversioned links into `folder`, and returns their paths. Programs that are running
/// keep the ones that they loaded. It never replaces a library that is not ours.
pub fn write(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = LIBRARIES.iter().flat_map(|(name, _)| [name.to_string(), format!("{name}.1")]);
    let present = names.map(|name| folder.join(name)).find(|path| path.symlink_metadata().is_ok());
    // Another process may be writing the folder. It writes the marker first, so the marker is looked for last.
    if let Some(path) = present
        && !is_ours(folder)
    {
        bail!("{} is not Outboard's, and may be NVIDIA's driver; name another folder", path.display());
    }
    let write = || -> std::io::Result<Vec<PathBuf>> {
        fs::create_dir_all(folder)?;
        marker::mark(folder)?;
        companions::write(folder)?;
        LIBRARIES.iter().map(|(name, bytes)| write_one(folder, name, bytes)).collect()
    };
    write().with_context(|| format!("cannot write the libraries to {}", folder.display()))
}

fn write_one(folder: &Path, name: &str, bytes: &[u8]) -> std::io::Result<PathBuf> {
    let versioned = PathBuf::from(format!("{name}.1"));
    let path = folder.join(&versioned);
    let link = folder.join(name);
    if !fs::read(&path).is_ok_and(|present| present == bytes) {
        files::replace(&path, bytes, 0o755, Durability::Unsynced)?;
    }
    if !fs::read_link(&link).is_ok_and(|target| target == versioned) {
        let temporary = files::temporary_beside(&link);
        std::os::unix::fs::symlink(&versioned, &temporary)?;
        fs::rename(temporary, link)?;
    }
    Ok(path)
}

/// Returns why a program could not load libraries from `folder`, if there is a reason.
pub fn obstacle(folder: &Path) -> Option<&'static str> {
    if folder.as_os_str().as_bytes().iter().any(|byte| b":;".contains(byte)) {
        return Some("has a colon or semicolon in its path, which LD_LIBRARY_PATH cannot hold");
    }
    let no_exec = rustix::fs::statvfs(folder).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC));
    no_exec.then_some("is mounted noexec")
}

/// Returns a folder of this user's that holds the libraries: in the cache, or else among temporary files.
pub fn cached() -> Result<PathBuf> {
    write_to_cache().or_else(|cache_error| {
        write_to_temporary_folder()
            .map_err(|_| anyhow!("{cache_error:#}; set OUTBOARD_CACHE_DIR to a folder that can hold libraries"))
    })
}

fn write_to_cache() -> Result<PathBuf> {
    let base = folders::cache()?;
    files::create_private_dir(&base).with_context(|| format!("cannot make {}", base.display()))?;
    write_below(&base)
}

fn write_to_temporary_folder() -> Result<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let base = std::env::temp_dir().join(format!("outboard-{uid}"));
    files::create_private_dir(&base)?;
    // Anyone can make a name in /tmp, and then plant a library in it.
    let found = base.symlink_metadata()?;
    let is_private = found.is_dir() && found.uid() == uid && found.mode() & 0o022 == 0;
    ensure!(is_private, "{} belongs to another user", base.display());
    write_below(&base)
}

/// Writes the libraries to a folder below `base` that is named for this build, and returns that folder.
fn write_below(base: &Path) -> Result<PathBuf> {
    if let Some(obstacle) = obstacle(base) {
        bail!("{} {obstacle}", base.display());
    }
    let folder = base.join(format!("lib-{}-{HASH}", env!("CARGO_PKG_VERSION")));
    write(&folder)?;
    Ok(folder)
}
