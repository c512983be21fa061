//! Files in memory whose size cannot change.
//!
//! Touching a mapping past the end of its file raises SIGBUS, so a peer must not be able to shorten a shared file.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::Resource;

/// Makes a sparse file of `len_bytes`, sealed against resizing.
pub(crate) fn create_sealed(name: &str, len_bytes: u64) -> io::Result<OwnedFd> {
    // Passing the limit would raise SIGXFSZ.
    if rustix::process::getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len_bytes) {
        return Err(io::Error::other(format!("the limit on file size (ulimit -f) is below {len_bytes} bytes")));
    }
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, len_bytes)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Fails unless `file` has at least `len_bytes` and can never shrink.
pub(crate) fn require_sealed(file: BorrowedFd<'_>, len_bytes: u64) -> io::Result<()> {
    let is_sealed = rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    if !is_sealed || (rustix::fs::fstat(file)?.st_size as u64) < len_bytes {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the shared memory is too short or not sealed"));
    }
    Ok(())
}
