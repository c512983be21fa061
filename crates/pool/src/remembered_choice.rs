//! The GPUs that a process has chosen for itself, where `run` has not chosen any.
//!
//! The process's CUDA and NVML libraries share no memory, and the one that starts second must learn what the first one
//! chose. Setting a variable would not be safe beside the program's threads. So the choice is kept in a memfd, which is
//! found again by its name among the descriptors.

use std::fs::{self, File};
use std::io::Write;

use rustix::fs::{MemfdFlags, memfd_create};

const NAME: &str = "outboard-devices";

/// Returns what either library of this process has stored.
pub fn load() -> Option<String> {
    let wanted_target = format!("/memfd:{NAME} (deleted)");
    for descriptor in fs::read_dir("/proc/self/fd").ok()?.flatten() {
        let path = descriptor.path();
        if fs::read_link(&path).is_ok_and(|target| target.as_os_str() == wanted_target.as_str()) {
            return fs::read_to_string(path).ok();
        }
    }
    None
}

/// Keeps `text` until the process ends or runs another program.
pub fn store(text: &str) {
    let Ok(mut file) = memfd_create(NAME, MemfdFlags::CLOEXEC).map(File::from) else { return };
    if file.write_all(text.as_bytes()).is_ok() {
        std::mem::forget(file);
    }
}
