//! The Landlock rules: which files a worker, or MPS, may read and write.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, PathFd, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    RulesetStatus, Scope, make_bitflags, path_beneath_rules,
};
use outboard_protocol::supervisor::{Landlock, Sandbox};

const LANDLOCK: ABI = ABI::V6;
/// The rights to use files that exist.
const USE_ONLY: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | ReadDir | WriteFile | Truncate | IoctlDev});

/// What the driver and the C library read.
const READABLE: &[&str] = &[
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
/// Where the driver names its threads.
const OWN_THREADS: &str = "/proc/self/task";
/// What the driver writes, beside its devices. WSL has `/dev/dxg` for `/dev/nvidia*`.
const WRITABLE: &[&str] = &[OWN_THREADS, "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/dxg"];

/// Restricts this thread, and those that it starts. `devices` are the driver's.
pub fn restrict(sandbox: &Sandbox, devices: &[PathBuf]) -> Result<Landlock> {
    let mut readable: Vec<PathBuf> = READABLE.iter().map(PathBuf::from).collect();
    readable.extend(driver_folders()?);
    let state_dir = sandbox.state_dir.canonicalize()?;
    let holds_state = |folder: &&PathBuf| folder.canonicalize().is_ok_and(|folder| state_dir.starts_with(folder));
    if let Some(folder) = readable.iter().chain(&sandbox.jit_cache).find(holds_state) {
        bail!("the state folder lies in {}, which workers must read; move it", folder.display());
    }

    let in_proc = proc_without_other_processes()?;
    // A rule names an inode, and /proc makes a new one for an entry that nobody has held open.
    for path in in_proc.iter().map(PathBuf::as_path).chain([Path::new(OWN_THREADS)]) {
        std::mem::forget(PathFd::new(path));
    }
    readable.extend(in_proc);

    // A worker reaches its own tenant's folder of compiled code, and must not learn the names of the others.
    let blind_use =
        make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir});
    let status = driver_rules(&readable, devices)?
        .add_rules(path_beneath_rules(&sandbox.jit_cache, AccessFs::from_all(LANDLOCK)))?
        .add_rules(path_beneath_rules(sandbox.spare_jit_cache.as_deref().and_then(Path::parent), blind_use))?
        .restrict_self()?;
    Ok(match status.ruleset {
        RulesetStatus::FullyEnforced => Landlock::Whole,
        RulesetStatus::PartiallyEnforced => Landlock::Older,
        RulesetStatus::NotEnforced => Landlock::Absent,
    })
}

/// Restricts this thread, which is to run the `programs` of MPS with their sockets in `folder`.
pub fn restrict_for_mps(folder: &Path, programs: &[&Path], devices: &[PathBuf]) -> Result<()> {
    // No driver is loaded in this process, so the loader's search path has to say where it may be.
    let search_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let drivers = std::env::split_paths(&search_path).filter(|folder| folder.join("libcuda.so.1").exists());
    let mut readable: Vec<PathBuf> = READABLE.iter().map(PathBuf::from).chain(drivers).collect();
    readable.extend(programs.iter().map(PathBuf::from));
    driver_rules(&readable, devices)?
        // Each of those processes uses its own folder there, which does not exist yet.
        .add_rules(path_beneath_rules(["/proc"], USE_ONLY))?
        .add_rules(path_beneath_rules([folder], AccessFs::from_all(LANDLOCK)))?
        .restrict_self()?;
    Ok(())
}

/// Returns rules that allow reading `readable`, using the driver's `devices`, and nothing else.
fn driver_rules(readable: &[PathBuf], devices: &[PathBuf]) -> Result<RulesetCreated> {
    Ok(Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK))?
        .handle_access(AccessNet::from_all(LANDLOCK))?
        .scope(Scope::from_all(LANDLOCK))?
        .create()?
        .add_rules(path_beneath_rules(readable, AccessFs::from_read(LANDLOCK)))?
        .add_rules(path_beneath_rules(["/dev"], AccessFs::ReadDir))?
        .add_rules(path_beneath_rules(WRITABLE, USE_ONLY))?
        .add_rules(path_beneath_rules(devices, USE_ONLY))?)
}

/// Returns the folders that hold the driver, which later loads its compiler and other parts from beside itself.
fn driver_folders() -> Result<Vec<PathBuf>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let mapped = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let drivers =
        mapped.filter(|file| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with("libcuda.")));
    Ok(drivers.filter_map(Path::parent).map(Path::to_path_buf).collect())
}

/// Returns the entries of `/proc` that are not process ids, `self` among them. Others' command lines may hold secrets.
fn proc_without_other_processes() -> Result<Vec<PathBuf>> {
    let is_process = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
    Ok(fs::read_dir("/proc")?.flatten().filter(|entry| !is_process(entry)).map(|entry| entry.path()).collect())
}
