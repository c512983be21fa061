//! A note that a process leaves for itself. Its CUDA and NVML libraries share no memory, and where `run` has not
//! chosen GPUs, the one that starts second must learn what the first one chose.
//!
//! The note is a file in memory, found by its name among the descriptors. Setting a variable would not be safe beside
//! the program's threads.

use std::fs::{self, File};
use std::io::Write;

use rustix::fs::{MemfdFlags, memfd_create};

const NAME: &str = "outboard-devices";

pub fn read() -> Option<String> {
    let mut descriptors = fs::read_dir("/proc/self/fd").ok()?.flatten().map(|entry| entry.path());
    let link = format!("/memfd:{NAME} (deleted)");
    fs::read_to_string(
        descriptors.find(|path| fs::read_link(path).is_ok_and(|target| target.as_os_str() == link.as_str()))?,
    )
    .ok()
}

/// It lasts until the process ends or runs another program.
pub fn leave(text: &str) {
    let Ok(mut file) = memfd_create(NAME, MemfdFlags::CLOEXEC).map(File::from) else { return };
    if file.write_all(text.as_bytes()).is_ok() {
        std::mem::forget(file);
    }
}
