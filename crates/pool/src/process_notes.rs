//! Texts that a process keeps for its other libraries and for its descendants.
//!
//! Setting a variable would not be safe beside the program's threads. So a text is kept in a memfd, which is found again
//! by its name among the process's descriptors. Only the process's own user can open those.

use std::fs::{self, File};
use std::io;

use rustix::fs::{MemfdFlags, memfd_create};

/// The most ancestors of a process that are looked at.
const MAX_ANCESTORS: usize = 32;

/// Makes a note, which lasts until it is closed, or until the process ends or runs another program.
pub fn create(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MemfdFlags::CLOEXEC)?.into())
}

/// Returns a note of a process, which is named as in `/proc`.
pub fn read(process: &str, name: &str) -> Option<String> {
    let wanted_target = format!("/memfd:{name} (deleted)");
    let mut paths = fs::read_dir(format!("/proc/{process}/fd")).ok()?.flatten().map(|descriptor| descriptor.path());
    let path =
        paths.find(|path| fs::read_link(path).is_ok_and(|target| target.as_os_str() == wanted_target.as_str()))?;
    fs::read_to_string(path).ok()
}

/// Returns the ids of this process's parent, that one's parent, and so on.
pub fn ancestors() -> impl Iterator<Item = u32> {
    fn parent_of(process: impl std::fmt::Display) -> Option<u32> {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        parent.trim().parse().ok().filter(|pid| *pid != 0)
    }
    std::iter::successors(parent_of("self"), |pid| parent_of(pid)).take(MAX_ANCESTORS)
}
