//! Measuring and deleting folders that workers have filled. What is in them may belong to the workers' user, and may
//! have any mode and any depth.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::process::Uid;

use crate::config::WORKER_USER;

/// What an entry counts as at least, since even an empty file takes an inode.
const LEAST_ENTRY_BYTES: u64 = 4096;

/// Returns the disk space that a file takes.
pub fn disk_bytes(metadata: &fs::Metadata) -> u64 {
    metadata.blocks() * 512
}

/// Returns the disk space of all that is in `folder`.
pub fn measure(folder: &Path) -> io::Result<u64> {
    with_access(folder, |folder| {
        Ok(contents(folder)?.iter().map(|(_, metadata)| disk_bytes(metadata).max(LEAST_ENTRY_BYTES)).sum())
    })
}

/// Deletes `folder` with all that is in it.
pub fn delete(folder: &Path) -> io::Result<()> {
    with_access(folder, |folder| {
        for (path, metadata) in contents(folder)?.iter().rev() {
            if metadata.is_dir() {
                fs::remove_dir(path)?;
            } else {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    })?;
    fs::remove_dir(folder)
}

/// Lists all that is below `root`, with each folder before its contents. It follows no link, and makes each folder
/// readable that is not.
fn contents(root: &Path) -> io::Result<Vec<(PathBuf, fs::Metadata)>> {
    let mut found = Vec::new();
    let mut unread = vec![root.to_path_buf()];
    while let Some(folder) = unread.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            // A running driver may have deleted the entry meanwhile.
            let Ok(metadata) = entry.metadata() else { continue };
            if metadata.is_dir() {
                if metadata.mode() & 0o700 != 0o700 {
                    fs::set_permissions(entry.path(), Permissions::from_mode(0o700))?;
                }
                unread.push(entry.path());
            }
            found.push((entry.path(), metadata));
        }
    }
    Ok(found)
}

/// Does `work` on `folder`. A root that lacks the capability to override permissions, as in a hardened container, does
/// it on a thread that has become the workers' user.
fn with_access<T: Send>(folder: &Path, work: impl Fn(&Path) -> io::Result<T> + Sync) -> io::Result<T> {
    match work(folder) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied && rustix::process::geteuid().is_root() => {}
        done => return done,
    }
    // The workers' user cannot pass through the state folder, so the folder is reached by a descriptor.
    let opened = File::open(folder)?;
    let path = PathBuf::from(format!("/proc/self/fd/{}", opened.as_raw_fd()));
    let as_worker = || {
        rustix::thread::set_thread_res_uid(None, Uid::from_raw(WORKER_USER), None)?;
        work(&path)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, as_worker)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
