//! Applies the layers of the sandbox, in their order.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use outboard_protocol::supervisor::{Confinement, Landlock, Layers, Sandbox};
use rustix::fs::Access;
use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::{calls, files};

/// What the sandbox must know of the server's ways, beside what the server's first message says.
#[derive(Clone, Copy)]
pub struct ServerConventions {
    /// The user and group that a worker becomes if it is started as root.
    pub worker_user: u32,
    /// Names a file in the given state folder that only the server's user may open.
    pub private_file: fn(&Path) -> PathBuf,
}

/// Confines this thread, and all that it starts. Returns what the kernel enforces.
pub fn enter(sandbox: &Sandbox, conventions: ServerConventions) -> Result<Confinement> {
    // The first question about the size of a page reads the auxiliary vector, which a confined process cannot.
    rustix::param::page_size();
    let devices = driver_devices()?;
    let layers = sandbox.layers;
    let landlock = if layers.files { files::restrict(sandbox, &devices)? } else { Landlock::Absent };
    give_up_privileges(layers, sandbox.jit_cache.as_deref(), &devices, conventions.worker_user)?;
    // Other workers have the same user, and must not read this one's memory.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    if layers.calls {
        calls::restrict().context("this kernel refuses a seccomp filter")?;
    }
    Ok(Confinement {
        user: rustix::process::geteuid().as_raw(),
        seccomp: layers.calls,
        landlock,
        reaches_state: landlock == Landlock::Absent && permissions_admit(&sandbox.state_dir, conventions),
    })
}

/// Confines this thread, which is to run the `programs` of MPS with their sockets in `folder`.
///
/// MPS serves only clients of its own user, so this thread becomes `worker_user` if workers do. It gets no seccomp
/// filter, since those programs start processes and connect to each other.
pub fn enter_for_mps(layers: Layers, folder: &Path, programs: &[&Path], worker_user: u32) -> Result<()> {
    let devices = driver_devices()?;
    if layers.files {
        files::restrict_for_mps(folder, programs, &devices)?;
    }
    give_up_privileges(layers, Some(folder), &devices, worker_user)
}

fn driver_devices() -> Result<Vec<PathBuf>> {
    let devices = std::fs::read_dir("/dev")?.flatten().map(|entry| entry.path());
    Ok(devices.filter(|path| path.to_string_lossy().starts_with("/dev/nvidia")).collect())
}

/// Gives up all capabilities, and root if `layers` say so. `own_folder` must stay usable, and so must `devices`.
fn give_up_privileges(layers: Layers, own_folder: Option<&Path>, devices: &[PathBuf], user: u32) -> Result<()> {
    if layers.user {
        give_up_root(own_folder, devices, user).context("cannot become the user nobody")?;
    }
    // A worker that stays root has capabilities, and so may one of another user.
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

/// Whether this thread's user may open the server's private files, or put others in their place.
fn permissions_admit(state_dir: &Path, conventions: ServerConventions) -> bool {
    let may_open = std::fs::File::open((conventions.private_file)(state_dir)).is_ok();
    may_open || rustix::fs::access(state_dir, Access::WRITE_OK).is_ok()
}

/// Becomes `user`, if this thread is root.
fn give_up_root(own_folder: Option<&Path>, devices: &[PathBuf], user: u32) -> Result<()> {
    if rustix::process::geteuid().is_root() {
        let uid = Uid::from_raw(user);
        let gid = Gid::from_raw(user);
        if let Some(folder) = own_folder {
            std::os::unix::fs::chown(folder, Some(user), Some(user))?;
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
        let state = tempfile::tempdir().unwrap();
        let cache = tempfile::tempdir().unwrap();
        let key = state.path().join("key");
        let socket = state.path().join("socket");
        fs::write(&key, "key").unwrap();
        let _unix = UnixListener::bind(&socket).unwrap();
        let tcp = net::TcpListener::bind("127.0.0.1:0").unwrap();
        let all = state.path().join("jit");
        let own = state.path().join("jit/own");
        fs::create_dir_all(&own).unwrap();
        for path in [state.path(), &key, &socket, &all, &own] {
            fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
        }
        let mut neighbour = process::Command::new("sleep").arg("60").spawn().unwrap();
        let neighbour_id = rustix::process::Pid::from_child(&neighbour);
        let neighbours_command = format!("/proc/{}/cmdline", neighbour.id());
        let state_dir = state.path().into();
        let jit_cache = Some(cache.path().into());
        let spare_jit_cache = Some(own.clone());
        let sandbox = Sandbox { state_dir, jit_cache, spare_jit_cache, required: true, layers: Layers::ALL };
        let inside = thread::spawn(move || {
            let conventions = ServerConventions { worker_user: 65534, private_file: |folder| folder.join("key") };
            let enforced = enter(&sandbox, conventions).unwrap();
            assert!(!rustix::process::geteuid().is_root());
            assert_eq!(net::TcpStream::connect(tcp.local_addr().unwrap()).unwrap_err().kind(), PermissionDenied);
            assert_eq!(UnixStream::connect(&socket).unwrap_err().kind(), PermissionDenied);
            assert_eq!(process::Command::new("/bin/true").status().unwrap_err().kind(), PermissionDenied);
            assert_eq!(rustix::process::test_kill_process(neighbour_id), Err(rustix::io::Errno::ACCESS));
            assert_eq!(
                fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).unwrap_err().kind(),
                PermissionDenied
            );
            assert_eq!(enforced.reaches_state, enforced.landlock == Landlock::Absent);
            if enforced.landlock != Landlock::Absent {
                assert_eq!(fs::read(&key).unwrap_err().kind(), PermissionDenied);
                assert_eq!(fs::write(key.with_extension("new"), "").unwrap_err().kind(), PermissionDenied);
                assert_eq!(fs::read_dir(all).unwrap_err().kind(), PermissionDenied);
                assert_eq!(fs::read(neighbours_command).unwrap_err().kind(), PermissionDenied);
            }

            fs::create_dir(own.join("a")).and_then(|()| fs::write(own.join("a/compiled"), "code")).unwrap();
            fs::write(sandbox.jit_cache.unwrap().join("compiled"), "code").unwrap();
            assert!(fs::read_to_string("/proc/meminfo").unwrap().contains("MemTotal"));
            for path in ["/proc/self/maps", "/proc/self/status", "/proc/devices", "/proc/sys/vm/mmap_min_addr"] {
                assert!(!fs::read(path).unwrap().is_empty());
            }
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
