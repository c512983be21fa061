//! The GPUs that a process has chosen for itself, where `run` has not chosen any.
//!
//! The process's CUDA and NVML libraries share no memory, and the one that starts second must learn what the first one
//! chose.

use std::io::Write;

use crate::process_notes;

const NAME: &str = "outboard-devices";

/// Returns what either library of this process has stored.
pub fn load() -> Option<String> {
    process_notes::read("self", NAME)
}

/// Keeps `text` until the process ends or runs another program.
pub fn store(text: &str) {
    let Ok(mut file) = process_notes::create(NAME) else { return };
    if file.write_all(text.as_bytes()).is_ok() {
        std::mem::forget(file);
    }
}
