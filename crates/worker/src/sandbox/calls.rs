//! The seccomp filter: the system calls that a worker, its C library and NVIDIA's driver may make.
//!
//! NVIDIA does not document its driver's calls. So the list has every call whose effect stays within the process or
//! goes through a path that Landlock checks, and not only those that one release was seen to make.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::refusals::{REFUSED, log_refusals};

/// The calls that are allowed with any arguments.
#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Descriptors that the process has.
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2,
    SYS_pwritev2, SYS_lseek, SYS_close, SYS_dup, SYS_dup3, SYS_fstat, SYS_fstatfs, SYS_ftruncate, SYS_fallocate,
    SYS_fsync, SYS_fdatasync, SYS_fadvise64, SYS_flock, SYS_getdents64, SYS_sendfile, SYS_copy_file_range,
    // Looking at paths, and keeping the cache of compiled code.
    SYS_newfstatat, SYS_statx, SYS_statfs, SYS_faccessat, SYS_readlinkat, SYS_getcwd, SYS_umask, SYS_mkdirat,
    SYS_unlinkat, SYS_renameat, SYS_renameat2,
    // Memory, and its place among NUMA nodes.
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_mincore, SYS_mlock, SYS_mlock2,
    SYS_munlock, SYS_mlockall, SYS_munlockall, SYS_membarrier, SYS_memfd_create, SYS_mbind, SYS_get_mempolicy,
    SYS_set_mempolicy,
    // Threads. `pthread_create` names a new thread by its id to set its affinity, and fails if it may not.
    SYS_futex, SYS_set_robust_list, SYS_set_tid_address, SYS_rseq, SYS_exit, SYS_exit_group, SYS_sched_yield,
    SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_sched_getparam, SYS_sched_getscheduler, SYS_sched_getattr,
    SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_getpriority, SYS_getcpu,
    // The process's own signals.
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigsuspend, SYS_rt_sigtimedwait,
    SYS_sigaltstack, SYS_restart_syscall,
    // Waiting, and time.
    SYS_ppoll, SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2, SYS_pipe2, SYS_nanosleep,
    SYS_clock_nanosleep, SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday, SYS_timerfd_create, SYS_timerfd_settime,
    SYS_timerfd_gettime, SYS_timer_create, SYS_timer_settime, SYS_timer_gettime, SYS_timer_getoverrun, SYS_timer_delete,
    // Sockets that the server passes, and the one on which the driver listens. There is no `connect`: it would reach
    // the server's own socket.
    SYS_bind, SYS_listen, SYS_accept, SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_shutdown, SYS_getsockname,
    SYS_getpeername, SYS_getsockopt, SYS_setsockopt,
    // Facts about the process and the machine.
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getresuid, SYS_getgid, SYS_getegid, SYS_getresgid,
    SYS_getgroups, SYS_getpgid, SYS_getsid, SYS_capget, SYS_getrlimit, SYS_setrlimit, SYS_getrusage, SYS_times,
    SYS_uname, SYS_sysinfo, SYS_getrandom,
];

/// Older forms of the calls above, which the C library prefers where they exist.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_OLDER: &[c_long] = &[
    SYS_dup2, SYS_getdents, SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_creat, SYS_mkdir, SYS_rmdir, SYS_unlink,
    SYS_rename, SYS_poll, SYS_select, SYS_epoll_create, SYS_epoll_wait, SYS_eventfd, SYS_pipe, SYS_pause, SYS_time,
    SYS_getpgrp, SYS_arch_prctl,
];
#[cfg(not(target_arch = "x86_64"))]
const ALLOWED_OLDER: &[c_long] = &[];

/// The commands of `fcntl`. Those that name an owner for a descriptor would have the kernel signal another process.
#[rustfmt::skip]
const FCNTL_COMMANDS: &[c_int] = &[
    F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK, F_OFD_SETLK,
    F_OFD_SETLKW, F_ADD_SEALS, F_GET_SEALS, F_GETPIPE_SZ, F_SETPIPE_SZ,
];

/// The options of `prctl`. None makes the process's memory readable again.
#[rustfmt::skip]
const PRCTL_OPTIONS: &[c_int] = &[
    PR_SET_NAME, PR_GET_NAME, PR_SET_TIMERSLACK, PR_GET_TIMERSLACK, PR_SET_VMA, PR_GET_DUMPABLE, PR_CAPBSET_READ,
    PR_SET_THP_DISABLE, PR_GET_THP_DISABLE, PR_GET_SECCOMP, PR_GET_NO_NEW_PRIVS,
];

// From the kernel's `asm-generic/sockios.h` and `linux/fs.h`.
const FIOSETOWN: u32 = 0x8901;
const SIOCSPGRP: u32 = 0x8902;
const FS_IOC_FSSETXATTR: u32 = 0x401c_5820;

/// A driver's requests cannot be listed. These are the kernel's own that type into a terminal, name a process to be
/// signalled, or change the attributes of a file that is only open for reading.
const REFUSED_IOCTLS: &[u32] =
    &[TIOCSTI as u32, TIOCLINUX as u32, FIOSETOWN, SIOCSPGRP, FS_IOC_SETFLAGS as u32, FS_IOC_FSSETXATTR];

/// The part of a socket's type that is not flags.
const SOCKET_TYPE_MASK: c_int = 0xf;

/// A test of one argument. A call is allowed if it passes all the tests of any one of its rules.
type Test = seccompiler::Result<SeccompCondition>;

fn test(argument: u8, comparison: SeccompCmpOp, value: u32) -> Test {
    Ok(SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value.into())?)
}

fn equals(argument: u8, value: c_int) -> Test {
    test(argument, SeccompCmpOp::Eq, value as u32)
}

fn has_bits(argument: u8, mask: c_int, value: c_int) -> Test {
    test(argument, SeccompCmpOp::MaskedEq(mask as u64), value as u32)
}

fn is_null(argument: u8) -> Test {
    Ok(SeccompCondition::new(argument, SeccompCmpArgLen::Qword, SeccompCmpOp::Eq, 0)?)
}

/// Returns the rules of each allowed call. A call with no rules is allowed with any arguments.
fn rules() -> Result<BTreeMap<c_long, Vec<SeccompRule>>> {
    let mut rules = BTreeMap::from_iter(ALLOWED.iter().chain(ALLOWED_OLDER).map(|&call| (call, Vec::new())));
    let mut allow = |call: c_long, tests: Vec<Test>| -> Result<()> {
        let rule = SeccompRule::new(tests.into_iter().collect::<Result<_, _>>()?)?;
        rules.entry(call).or_default().push(rule);
        Ok(())
    };
    let own_pid = std::process::id() as c_int;

    // Threads, and no processes.
    allow(SYS_clone, vec![has_bits(0, CLONE_THREAD, CLONE_THREAD)])?;
    for call in [SYS_kill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_pidfd_open] {
        allow(call, vec![equals(0, own_pid)])?;
    }
    for itself in [0, own_pid] {
        for call in [SYS_prlimit64, SYS_move_pages, SYS_migrate_pages, SYS_sched_setscheduler, SYS_sched_setparam] {
            allow(call, vec![equals(0, itself)])?;
        }
        allow(SYS_setpriority, vec![equals(0, PRIO_PROCESS as c_int), equals(1, itself)])?;
    }

    // Before Linux 6.2, Landlock lets `O_TRUNC` empty a file that is not opened for writing.
    #[rustfmt::skip]
    let openers = [(SYS_openat, 2), #[cfg(target_arch = "x86_64")] (SYS_open, 1)];
    for (call, flags) in openers {
        allow(call, vec![has_bits(flags, O_TRUNC, 0)])?;
        allow(call, vec![has_bits(flags, O_ACCMODE, O_WRONLY)])?;
        allow(call, vec![has_bits(flags, O_ACCMODE, O_RDWR)])?;
    }

    // No datagrams and no TCP Fast Open, which reach an address without `connect`.
    for call in [SYS_socket, SYS_socketpair] {
        for kind in [SOCK_STREAM, SOCK_SEQPACKET] {
            allow(call, vec![equals(0, AF_UNIX), has_bits(1, SOCKET_TYPE_MASK, kind)])?;
        }
    }
    allow(SYS_sendmsg, vec![has_bits(2, MSG_FASTOPEN, 0)])?;
    // With no address, `sendto` is `send`.
    allow(SYS_sendto, vec![is_null(4)])?;

    allow(SYS_ioctl, REFUSED_IOCTLS.iter().map(|&request| test(1, SeccompCmpOp::Ne, request)).collect())?;
    for &command in FCNTL_COMMANDS {
        allow(SYS_fcntl, vec![equals(1, command)])?;
    }
    for &option in PRCTL_OPTIONS {
        allow(SYS_prctl, vec![equals(0, option)])?;
    }
    // A spare asks to die with its server, and takes that back when it gets a session.
    for signal in [SIGKILL, 0] {
        allow(SYS_prctl, vec![equals(0, PR_SET_PDEATHSIG), equals(1, signal)])?;
    }
    Ok(rules)
}

/// Makes `clone3` and every later call look absent, as before Linux 5.3, so that the C library and the driver fall back
/// on older ones. A filter cannot see the flags of `clone3` or `openat2`. The numbers of x32 lie in this range too.
fn hide_newer_calls() -> BpfProgram {
    let step = |code: u32, k, jf| seccompiler::sock_filter { code: code as u16, jt: 0, jf, k };
    vec![
        step(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JGE | BPF_K, SYS_clone3 as u32, 1),
        step(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS as u32, 0),
    ]
}

/// Puts this thread, and those that it starts, under the filter.
pub fn restrict() -> Result<()> {
    let refusal = if log::log_enabled!(log::Level::Debug) {
        log_refusals()?;
        SeccompAction::Trap
    } else {
        SeccompAction::Errno(REFUSED as u32)
    };
    let filter = SeccompFilter::new(rules()?, refusal, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?;
    let mut program = hide_newer_calls();
    program.extend(BpfProgram::try_from(filter)?);
    Ok(seccompiler::apply_filter(&program)?)
}
