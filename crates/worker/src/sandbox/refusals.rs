//! Logs the system calls that the filter refuses, for finding out what a driver lacks in the sandbox.
//!
//! The filter then raises `SIGSYS` in place of returning an error, and the handler returns that error. The kernel kills
//! a process whose thread has that signal blocked, so this is done only for debugging.

use std::ffi::{c_int, c_void};
use std::io::{self, Cursor, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The error of a call that the filter refuses.
pub const REFUSED: c_int = libc::EACCES;

/// A copy of standard error, since a session takes that descriptor over.
static LOG: OnceLock<OwnedFd> = OnceLock::new();
/// Whether each call has been logged, by its number. Higher numbers look absent, and raise no signal.
static LOGGED: [AtomicBool; libc::SYS_clone3 as usize] = [const { AtomicBool::new(false) }; _];

/// Installs the handler, which logs the first refusal of each call.
pub fn log_refusals() -> io::Result<()> {
    let _ = LOG.set(io::stderr().as_fd().try_clone_to_owned()?);
    // SAFETY: all zeros is a valid `sigaction`, and the handler neither locks nor allocates.
    let status = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_refusal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGSYS, &action, std::ptr::null_mut())
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

extern "C" fn on_refusal(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: with `SA_SIGINFO` the kernel passes a valid `info`, which for `SIGSYS` holds the call's number.
    let number = unsafe { (*info).si_syscall() };
    // SAFETY: the third argument is the interrupted thread's context, which nothing else uses meanwhile.
    let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext };
    let arguments = fail_call(registers);

    let Some(logged) = LOGGED.get(number as usize) else { return };
    if logged.swap(true, Relaxed) {
        return;
    }
    let pid = std::process::id();
    let mut line = Cursor::new([0; 200]);
    let _ = writeln!(line, "outboard: the sandbox of worker {pid} refused system call {number} with {arguments:x?}");
    if let Some(log) = LOG.get() {
        let _ = rustix::io::write(log, &line.get_ref()[..line.position() as usize]);
    }
}

/// Sets the call's result, and returns its first three arguments.
#[cfg(target_arch = "x86_64")]
fn fail_call(registers: &mut libc::mcontext_t) -> [u64; 3] {
    registers.gregs[libc::REG_RAX as usize] = -i64::from(REFUSED);
    [libc::REG_RDI, libc::REG_RSI, libc::REG_RDX].map(|register| registers.gregs[register as usize] as u64)
}

/// Sets the call's result, and returns its first three arguments.
#[cfg(target_arch = "aarch64")]
fn fail_call(registers: &mut libc::mcontext_t) -> [u64; 3] {
    let arguments = [registers.regs[0], registers.regs[1], registers.regs[2]];
    registers.regs[0] = -i64::from(REFUSED) as u64;
    arguments
}
