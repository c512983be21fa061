//! The drop-in libraries that this program carries, and putting them where a program will load them.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use outboard_base::files::Durability;
use outboard_base::{files, folders};
use rustix::fs::StatVfsMountFlags;

pub use crate::finding::environment;

include!(concat!(env!("OUT_DIR"), "/libraries.rs"));

/// Marks a folder whose libraries are ours.
const MARKER: &str = ".outboard-libraries";

/// The names that linkers look for.
pub fn names() -> impl Iterator<Item = &'static str> {
    LIBRARIES.iter().map(|(name, _)| *name)
}

pub fn is_ours(folder: &Path) -> bool {
    folder.join(MARKER).exists()
}

/// Writes the libraries and their unversioned links into `folder`, and returns their paths. Programs that are running
/// keep the ones that they loaded. It never replaces a library that is not ours.
pub fn write(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = LIBRARIES.iter().flat_map(|(name, _)| [name.to_string(), format!("{name}.1")]);
    let present = names.map(|name| folder.join(name)).find(|path| path.symlink_metadata().is_ok());
    // The marker is written first, and so is read last.
    if let Some(path) = present.filter(|_| !is_ours(folder)) {
        bail!("{} is not Outboard's, and may be NVIDIA's driver; name another folder", path.display());
    }
    let write = || -> std::io::Result<Vec<PathBuf>> {
        fs::create_dir_all(folder)?;
        if !is_ours(folder) {
            fs::write(folder.join(MARKER), "")?;
        }
        crate::finding::write_companions(folder)?;
        LIBRARIES.iter().map(|(name, bytes)| write_one(folder, name, bytes)).collect()
    };
    write().with_context(|| format!("cannot write the libraries to {}", folder.display()))
}

fn write_one(folder: &Path, name: &str, bytes: &[u8]) -> std::io::Result<PathBuf> {
    let versioned = PathBuf::from(format!("{name}.1"));
    let (path, link) = (folder.join(&versioned), folder.join(name));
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

/// Why a program could not load libraries from `folder`, if there is a reason.
pub fn obstacle(folder: &Path) -> Option<&'static str> {
    if folder.as_os_str().as_bytes().iter().any(|byte| b":;".contains(byte)) {
        return Some("has a colon or semicolon in its path, which LD_LIBRARY_PATH cannot hold");
    }
    let no_exec = rustix::fs::statvfs(folder).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC));
    no_exec.then_some("is mounted noexec")
}

/// A folder of this user's that holds the libraries: in the cache, or else among temporary files.
pub fn cached() -> Result<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let fill = |base: PathBuf, shared_parent: bool| {
        files::create_private_dir(&base).with_context(|| format!("cannot make {}", base.display()))?;
        // Anyone can make a name in /tmp, and then plant a library in it.
        let found = base.symlink_metadata()?;
        let private = found.is_dir() && found.uid() == uid && found.mode() & 0o022 == 0;
        ensure!(private || !shared_parent, "{} belongs to another user", base.display());
        if let Some(obstacle) = obstacle(&base) {
            bail!("{} {obstacle}", base.display());
        }
        let folder = base.join(format!("lib-{}-{HASH}", env!("CARGO_PKG_VERSION")));
        write(&folder).map(|_| folder)
    };
    folders::cache().map_err(Into::into).and_then(|base| fill(base, false)).or_else(|first| {
        fill(std::env::temp_dir().join(format!("outboard-{uid}")), true)
            .map_err(|_| anyhow::anyhow!("{first:#}; set OUTBOARD_CACHE_DIR to a folder that can hold libraries"))
    })
}

/// `LD_LIBRARY_PATH` less the folders that hold our libraries, unless that leaves nothing.
pub fn search_path_without_ours() -> Option<OsString> {
    let path = std::env::var_os("LD_LIBRARY_PATH")?;
    std::env::join_paths(std::env::split_paths(&path).filter(|folder| !is_ours(folder)))
        .ok()
        .filter(|it| !it.is_empty())
}
