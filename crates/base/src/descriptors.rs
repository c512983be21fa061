//! The standard file descriptors, for libraries that are loaded into somebody else's program.

use std::os::fd::AsRawFd;

use rustix::fs::{Mode, OFlags};

/// Puts a placeholder on each of the descriptors 0 to 2 that the program has closed.
///
/// The program may still print to those, so no socket or file of ours may get their numbers. Reading or writing a
/// placeholder fails with `EBADF`, just as it did while the descriptor was closed.
pub fn fill_standard() {
    while let Ok(placeholder) = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
        if placeholder.as_raw_fd() > rustix::stdio::raw_stderr() {
            return;
        }
        std::mem::forget(placeholder);
    }
}
