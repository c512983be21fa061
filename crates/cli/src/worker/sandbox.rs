//! Confines a worker before the driver starts, since a tenant's kernels may be able to take the process over.
//!
//! It gives up root, Landlock limits which files it reaches, and seccomp refuses what no driver needs. Seccomp has a
//! deny list because NVIDIA's system calls are not documented, and change between releases.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope, make_bitflags,
    path_beneath_rules,
};
use libc::*;
use outboard_server::channel::Sandbox;
use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// The user and group `nobody`.
const NOBODY: u32 = 65534;
const LANDLOCK: ABI = ABI::V6;
const NO_LANDLOCK: &str = "WITHOUT Landlock, so they reach all of that user's files";

const READABLE: &[&str] = &[
    "/proc",
    "/sys",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/share/nvidia",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/nvidia",
];
/// The driver names its threads through `/proc/self/task`. WSL has `/dev/dxg` for `/dev/nvidia*`.
const WRITABLE: &[&str] = &["/proc/self/task", "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/dxg"];

#[rustfmt::skip]
const DENIED: &[c_long] = &[
    // Other programs and processes. Connecting would also reach the server's own socket.
    SYS_execve, SYS_execveat, SYS_connect, SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_pidfd_getfd,
    SYS_pidfd_send_signal, SYS_tkill,
    // What Landlock does not govern, or not on every kernel.
    SYS_fchmod, SYS_fchmodat, FCHMODAT2, SYS_fchown, SYS_fchownat, SYS_truncate, SYS_setxattr, SYS_lsetxattr,
    SYS_removexattr, SYS_lremovexattr, SYS_open_by_handle_at, SYS_inotify_add_watch, SYS_fanotify_mark,
    // The kernel's wider surface. Calls through io_uring would pass this filter by.
    SYS_io_uring_setup, SYS_bpf, SYS_perf_event_open, SYS_unshare, SYS_setns, SYS_mount, SYS_umount2, SYS_pivot_root,
    SYS_chroot, SYS_fsopen, SYS_open_tree, SYS_keyctl, SYS_add_key, SYS_request_key, SYS_init_module,
    SYS_finit_module, SYS_delete_module, SYS_kexec_load,
    #[cfg(target_arch = "x86_64")] SYS_fork,
    #[cfg(target_arch = "x86_64")] SYS_vfork,
    #[cfg(target_arch = "x86_64")] SYS_chmod,
    #[cfg(target_arch = "x86_64")] SYS_chown,
    #[cfg(target_arch = "x86_64")] SYS_lchown,
];
/// The same on every architecture.
const FCHMODAT2: c_long = 452;

/// Confines this thread, and all that it starts. Returns what the kernel enforces, in words.
pub fn enter(sandbox: &Sandbox) -> Result<String> {
    let devices: Vec<PathBuf> = std::fs::read_dir("/dev")?.flatten().map(|entry| entry.path()).collect();
    let devices: Vec<PathBuf> =
        devices.into_iter().filter(|it| it.to_string_lossy().starts_with("/dev/nvidia")).collect();
    let layers = sandbox.layers;
    let landlock = if layers.files { restrict_files(sandbox, &devices)? } else { NO_LANDLOCK };
    if layers.user {
        give_up_root(sandbox, &devices).context("cannot become the user nobody")?;
    }
    // A root that stays has some, and so may another user.
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    rustix::thread::set_no_new_privs(true)?;
    // Other workers have the same user, and must not read this one's memory.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    if layers.calls {
        restrict_calls().context("this kernel refuses a seccomp filter")?;
    }
    let seccomp = if layers.calls { "under seccomp" } else { "WITHOUT seccomp" };
    Ok(format!("as user {}, {seccomp} and {landlock}", rustix::process::geteuid().as_raw()))
}

fn restrict_files(sandbox: &Sandbox, devices: &[PathBuf]) -> Result<&'static str> {
    let mut readable: Vec<PathBuf> = READABLE.iter().map(PathBuf::from).collect();
    // The driver loads its compiler and other parts later, from beside itself.
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let mapped = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let drivers = mapped.filter(|file| file.file_name().is_some_and(|it| it.to_string_lossy().starts_with("libcuda.")));
    readable.extend(drivers.filter_map(Path::parent).map(Path::to_path_buf));
    let state_dir = sandbox.state_dir.canonicalize()?;
    let holds_state = |folder: &&PathBuf| folder.canonicalize().is_ok_and(|folder| state_dir.starts_with(folder));
    if let Some(folder) = readable.iter().chain(&sandbox.jit_cache).find(holds_state) {
        bail!("the state folder lies in {}, which workers must read; move it", folder.display());
    }
    // A rule names an inode, and /proc makes a new one for a folder that nobody has held open.
    std::mem::forget(std::fs::File::open("/proc/self/task")?);
    let use_only =
        AccessFs::ReadFile | AccessFs::ReadDir | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev;
    // A worker reaches its own tenant's folder of compiled code, and must not learn the names of the others.
    let blind_use =
        make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir});
    let status = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK))?
        .handle_access(AccessNet::from_all(LANDLOCK))?
        .scope(Scope::from_all(LANDLOCK))?
        .create()?
        .add_rules(path_beneath_rules(&readable, AccessFs::from_read(LANDLOCK)))?
        .add_rules(path_beneath_rules(["/dev"], AccessFs::ReadDir))?
        .add_rules(path_beneath_rules(WRITABLE.iter().map(Path::new).chain(devices.iter().map(|it| &**it)), use_only))?
        .add_rules(path_beneath_rules(&sandbox.jit_cache, AccessFs::from_all(LANDLOCK)))?
        .add_rules(path_beneath_rules(sandbox.spare_jit_cache.as_deref().and_then(Path::parent), blind_use))?
        .restrict_self()?;
    Ok(match status.ruleset {
        RulesetStatus::FullyEnforced => "Landlock",
        RulesetStatus::PartiallyEnforced => "as much of Landlock as this kernel has",
        RulesetStatus::NotEnforced => NO_LANDLOCK,
    })
}

fn give_up_root(sandbox: &Sandbox, devices: &[PathBuf]) -> Result<()> {
    if rustix::process::geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        if let Some(folder) = &sandbox.jit_cache {
            std::os::unix::fs::chown(folder, Some(NOBODY), Some(NOBODY))?;
        }
        // Root is exempt from this limit, and `nobody` shares it among the threads of all workers.
        let maximum = rustix::process::getrlimit(Resource::Nproc).maximum;
        rustix::process::setrlimit(Resource::Nproc, Rlimit { current: maximum, maximum })?;
        // Some systems open the GPUs to one group only.
        let groups = devices.iter().filter_map(|device| Some(device.metadata().ok()?.gid())).filter(|&gid| gid != 0);
        rustix::thread::set_thread_groups(&groups.map(Gid::from_raw).collect::<Vec<_>>())?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    }
    Ok(())
}

fn restrict_calls() -> Result<()> {
    let when = |comparison, value: u64| -> Result<Vec<SeccompRule>> {
        Ok(vec![SeccompRule::new(vec![SeccompCondition::new(0, SeccompCmpArgLen::Dword, comparison, value)?])?])
    };
    let mut rules: BTreeMap<i64, Vec<SeccompRule>> = DENIED.iter().map(|&call| (call, Vec::new())).collect();
    for call in [SYS_kill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo] {
        rules.insert(call, when(SeccompCmpOp::Ne, std::process::id().into())?);
    }
    rules.insert(SYS_prlimit64, when(SeccompCmpOp::Ne, 0)?);
    // The driver listens on a Unix socket of its own.
    rules.insert(SYS_socket, when(SeccompCmpOp::Ne, AF_UNIX as u64)?);
    rules.insert(SYS_clone, when(SeccompCmpOp::MaskedEq(CLONE_THREAD as u64), 0)?);
    let refuse = SeccompAction::Errno(EACCES as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;

    // Two ways round the list are made to look absent: `clone3`, whose flags a filter cannot see, so that the C library
    // falls back on `clone`; and x32, which has other numbers for the same calls.
    const X32_CALLS: u32 = 0x4000_0000;
    let step = |code: u32, k, jt| seccompiler::sock_filter { code: code as u16, jt, jf: 0, k };
    Ok(seccompiler::apply_filter(&[
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone3 as u32, 2),
        step(BPF_JMP | BPF_JGE | BPF_K, X32_CALLS, 1),
        step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0),
        step(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS as u32, 0),
    ])?)
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::PermissionDenied;
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::net::{UnixListener, UnixStream};
    use std::{fs, net, process, thread};

    use super::*;

    /// Everything here is open to all users, so only the sandbox can be what refuses. It binds one thread.
    #[test]
    fn a_sandboxed_worker_reaches_only_what_a_driver_needs() {
        let (state, cache) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (key, socket) = (state.path().join("key"), state.path().join("socket"));
        fs::write(&key, "key").unwrap();
        let (_unix, tcp) = (UnixListener::bind(&socket).unwrap(), net::TcpListener::bind("127.0.0.1:0").unwrap());
        let (all, own) = (state.path().join("jit"), state.path().join("jit/own"));
        fs::create_dir_all(&own).unwrap();
        for path in [state.path(), &key, &socket, &all, &own] {
            fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
        }
        let mut neighbour = process::Command::new("sleep").arg("60").spawn().unwrap();
        let neighbour_id = rustix::process::Pid::from_child(&neighbour);
        let (state_dir, jit_cache) = (state.path().into(), Some(cache.path().into()));
        let spare_jit_cache = Some(own.clone());
        let sandbox = Sandbox {
            state_dir,
            jit_cache,
            spare_jit_cache,
            required: true,
            layers: outboard_server::channel::Layers::ALL,
        };
        let inside = thread::spawn(move || {
            let enforced = enter(&sandbox).unwrap();
            assert!(!rustix::process::geteuid().is_root());
            assert_eq!(net::TcpStream::connect(tcp.local_addr().unwrap()).unwrap_err().kind(), PermissionDenied);
            assert_eq!(UnixStream::connect(&socket).unwrap_err().kind(), PermissionDenied);
            assert_eq!(process::Command::new("/bin/true").status().unwrap_err().kind(), PermissionDenied);
            assert_eq!(rustix::process::test_kill_process(neighbour_id), Err(rustix::io::Errno::ACCESS));
            assert_eq!(
                fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).unwrap_err().kind(),
                PermissionDenied
            );
            if !enforced.contains("WITHOUT Landlock") {
                assert_eq!(fs::read(&key).unwrap_err().kind(), PermissionDenied);
                assert_eq!(fs::write(key.with_extension("new"), "").unwrap_err().kind(), PermissionDenied);
                assert_eq!(fs::read_dir(all).unwrap_err().kind(), PermissionDenied);
            }

            fs::create_dir(own.join("a")).and_then(|()| fs::write(own.join("a/compiled"), "code")).unwrap();
            fs::write(sandbox.jit_cache.unwrap().join("compiled"), "code").unwrap();
            assert!(fs::read_to_string("/proc/meminfo").unwrap().contains("MemTotal"));
            rustix::fs::memfd_create("memory", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
            let name_itself =
                || fs::write(format!("/proc/self/task/{}/comm", rustix::thread::gettid().as_raw_nonzero()), "cuda");
            thread::spawn(name_itself).join().unwrap().unwrap();
        });
        let outcome = inside.join();
        neighbour.kill().and_then(|()| neighbour.wait()).unwrap();
        outcome.unwrap();
    }
}
