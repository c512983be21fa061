//! Running a program as a child, for when something remains to be done after it. The user should notice no difference
//! from `exec`: the child has the terminal, gets this process's signals and dies with it, and this process ends as the
//! child ended.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions};

/// What the signal handler knows of the child. A positive value is the child's process id. Before the child has started
/// the value is [`NOT_STARTED`], or minus a signal that has come early. After the child has ended it is [`GONE`].
static CHILD: AtomicI32 = AtomicI32::new(NOT_STARTED);
const NOT_STARTED: i32 = 0;
const GONE: i32 = i32::MIN;

/// The signal handler, which passes a signal on to the child unless the child has had it too.
///
/// # Safety
/// `info` must be what the kernel gives to a handler that was installed with `SA_SIGINFO`.
unsafe extern "C" fn pass_on(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let Err(child) = CHILD.compare_exchange(NOT_STARTED, -signal, SeqCst, SeqCst) else { return };
    // SAFETY: the kernel guarantees that `info` is readable.
    let is_from_kernel = unsafe { (*info).si_code } > 0;
    // SAFETY: as above. The sender is a plain number, and is used only for a signal that a process has sent.
    let sender = unsafe { (*info).si_pid() };
    // The terminal signals the whole process group, and so does a child that signals this process.
    let child_has_had_it = if is_from_kernel { matches!(signal, SIGINT | SIGQUIT | SIGWINCH) } else { sender == child };
    if child > 0 && !child_has_had_it {
        // SAFETY: `kill` may be called in a handler, and the id is still the child's, as it has not been reaped.
        unsafe { libc::kill(child, signal) };
    }
}

/// Makes [`pass_on`] the handler of `signal`. A signal that is ignored, as under nohup, stays so for the child.
fn install_handler(signal: c_int) {
    // SAFETY: all zeros is a valid `sigaction`, the pointers are to a local or null, and `pass_on` has the signature
    // that `SA_SIGINFO` asks for and does only what a handler may.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        if action.sa_sigaction != libc::SIG_IGN {
            action.sa_sigaction = pass_on as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

/// Runs `command` to its end, and passes signals on to it. A process can do this once.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH] {
        install_handler(signal);
    }
    let parent = rustix::process::getpid();
    // SAFETY: the closure makes two system calls, and neither allocates nor locks, so it may run between fork and exec.
    unsafe { command.pre_exec(move || die_with(parent)) };
    let mut child = command.spawn()?;
    let pid = Pid::from_child(&child);
    let before_start = CHILD.swap(pid.as_raw_nonzero().get(), SeqCst);
    if let Some(early_signal) = Signal::from_named_raw(-before_start) {
        rustix::process::kill_process(pid, early_signal)?;
    }
    // The child is reaped only after the handler has forgotten its id, which another process could then get.
    let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let _ = rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(pid), exited));
    CHILD.store(GONE, SeqCst);
    child.wait()
}

/// Has this process killed when the thread that started it ends. Fails if `parent` has already gone.
fn die_with(parent: Pid) -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::process::getppid() == Some(parent) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
}

/// Dies of the signal that killed the child, which is how a shell knows to leave a loop. If no signal did, it returns
/// the child's exit status.
pub fn end_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // The child's core file is the one that is wanted.
        let _ = rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        // SAFETY: restoring a signal's default action and raising it touch no memory of ours.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    ExitCode::from(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8)
}
