//! What the worker needs of the C library for its own process.

use std::io;

use super::mps;

/// Ends the process, and skips the driver's exit handlers, which wait for running kernels.
pub fn exit_at_once(status: i32) -> ! {
    mps::leave();
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Gives the free pages of the heap back to the kernel.
pub fn trim_heap() {
    // SAFETY: `malloc_trim` has no preconditions.
    unsafe { libc::malloc_trim(0) };
}

/// Sets an environment variable for the driver to read. Fails if the process has another thread, which could be
/// reading the environment.
pub fn set_variable_while_single_threaded(name: &str, value: &str) -> io::Result<()> {
    if !outboard_base::threads::is_only_thread()? {
        return Err(io::Error::other(format!("cannot set {name}, as the process has started other threads")));
    }
    // SAFETY: this is the only thread, so no other can have been started since the check.
    unsafe { std::env::set_var(name, value) };
    Ok(())
}
