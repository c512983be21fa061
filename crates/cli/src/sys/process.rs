//! Settings of a process that the standard library and rustix do not offer.

use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Has the child of `command` use Linux's legacy layout of addresses, where the system allows that.
pub fn use_legacy_address_layout(command: &mut Command) {
    let set_layout = || {
        // SAFETY: the call takes a number, and touches no memory.
        unsafe { libc::personality(libc::ADDR_COMPAT_LAYOUT as _) };
        Ok(())
    };
    // SAFETY: the closure makes one system call, and neither allocates nor locks, so it may run between fork and exec.
    unsafe { command.pre_exec(set_layout) };
}

/// Has writing to a closed pipe fail, and not kill this process.
pub fn ignore_broken_pipes() {
    // SAFETY: ignoring a signal needs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}

/// Returns whether this process ignores `signal`, as it does SIGHUP under nohup.
pub fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only writes to that local.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Closes the descriptors beyond the standard three that this process was started with.
pub fn close_inherited_descriptors() {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in descriptors.into_iter().filter(|descriptor| *descriptor > libc::STDERR_FILENO) {
        // SAFETY: reading a descriptor's flags changes nothing, and fails if the descriptor is closed.
        let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFD) };
        if flags >= 0 && flags & libc::FD_CLOEXEC == 0 {
            // SAFETY: this program opens everything close-on-exec, so no value of it owns a descriptor that is not.
            unsafe { libc::close(descriptor) };
        }
    }
}

/// Goes on in a child that has a session of its own and no standard streams, and ends the parent with success. The
/// process may have no other thread.
pub fn become_daemon() -> std::io::Result<()> {
    if !outboard_base::threads::is_only_thread()? {
        return Err(std::io::Error::other("cannot go on in the background, as the process has started other threads"));
    }
    // SAFETY: this is the only thread, so the child lacks none that could hold a lock.
    if unsafe { libc::daemon(1, 0) } == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use std::os::fd::IntoRawFd;

    use rustix::io::{FdFlags, fcntl_setfd};

    use super::*;

    #[test]
    fn only_descriptors_that_outlive_an_exec_are_closed() {
        let is_writer_open = |reader: &std::io::PipeReader| {
            rustix::io::ioctl_fionbio(reader, true).unwrap();
            rustix::io::read(reader, &mut [0]) == Err(rustix::io::Errno::AGAIN)
        };
        let (own_reader, _own_writer) = std::io::pipe().unwrap();
        let (inherited_reader, inherited_writer) = std::io::pipe().unwrap();
        fcntl_setfd(&inherited_writer, FdFlags::empty()).unwrap();
        let _ = inherited_writer.into_raw_fd();
        close_inherited_descriptors();
        assert!(is_writer_open(&own_reader));
        assert!(!is_writer_open(&inherited_reader));
    }
}
