//! Running a program as a child, for when something remains to be done after it, so that nobody can tell the
//! difference: it has the terminal, it gets our signals, it dies with us, and we end as it ended.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions};

/// The child's id; before there is one, 0 or minus a signal that awaits it; after it, `GONE`.
static CHILD: AtomicI32 = AtomicI32::new(0);
const GONE: i32 = i32::MIN;

extern "C" fn pass_on(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let Err(child) = CHILD.compare_exchange(0, -signal, SeqCst, SeqCst) else { return };
    // SAFETY: the kernel passes a valid `info` to a handler that was installed with `SA_SIGINFO`.
    let (code, sender) = unsafe { ((*info).si_code, (*info).si_pid()) };
    // The terminal signals the whole process group, and so does a child that signals us: it has had its own.
    let has_it = if code > 0 { matches!(signal, SIGINT | SIGQUIT | SIGWINCH) } else { sender == child };
    if child > 0 && !has_it {
        // SAFETY: `kill` may be called in a handler, and the id is still the child's, as it has not been reaped.
        unsafe { libc::kill(child, signal) };
    }
}

pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH] {
        // SAFETY: all zeros is a valid `sigaction`, and the handler does only what a handler may.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            // What is ignored, as under nohup, stays so for the child.
            if action.sa_sigaction != libc::SIG_IGN {
                action.sa_sigaction = pass_on as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
    }
    let parent = rustix::process::getpid();
    // SAFETY: the closure makes two system calls, and does not allocate.
    unsafe { command.pre_exec(move || die_with(parent)) };
    let mut child = command.spawn()?;
    let pid = Pid::from_child(&child);
    if let Some(signal) = Signal::from_named_raw(-CHILD.swap(pid.as_raw_nonzero().get(), SeqCst)) {
        rustix::process::kill_process(pid, signal)?;
    }
    let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let _ = rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(pid), exited));
    CHILD.store(GONE, SeqCst);
    child.wait()
}

/// Has this process killed when the thread that started it ends. Fails if `parent` has already gone.
pub fn die_with(parent: Pid) -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::process::getppid() == Some(parent) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
}

/// Dies of the signal that killed the child, which is how a shell knows to leave a loop; or gives its exit status.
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
