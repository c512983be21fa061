//! Starting child processes that signals from the terminal do not reach.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::process::Signal;

/// Returns a command that runs this program in a process group of its own, even if its file has been replaced.
pub fn this_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("outboard").process_group(0);
    command
}

/// Starts `command` as the leader of a new session, and has the kernel kill it when the calling thread ends.
///
/// The session has no terminal, so a program that asks for a password fails instead of stopping for ever.
#[allow(unsafe_code)]
pub fn spawn_in_own_session(mut command: Command) -> io::Result<Child> {
    let detach = || {
        rustix::process::setsid()?;
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        Ok(())
    };
    // SAFETY: the closure runs between `fork` and `exec`. It makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(detach) };
    command.spawn()
}
