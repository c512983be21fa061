//! What the server's own machine has.

use std::io;
use std::path::Path;

/// Returns the space that is free on the disk of `path`, unless that is not known or the file system has no size.
pub fn free_disk_bytes(path: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(path).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// The machine's memory, within the limits of this process's control groups.
pub struct HostMemory {
    /// How much memory there is.
    pub total_bytes: u64,
    /// How much of it is free.
    pub free_bytes: u64,
}

/// Reads how much memory the machine has.
pub fn host_memory() -> io::Result<HostMemory> {
    let info = std::fs::read_to_string("/proc/meminfo")?;
    let field_bytes = |name: &str| {
        let kib = info.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok());
        kib.map(|kib| kib << 10).ok_or_else(|| io::Error::other(format!("/proc/meminfo lacks {name}")))
    };
    let limit_bytes = control_group_limit_bytes().unwrap_or(u64::MAX);
    Ok(HostMemory {
        total_bytes: field_bytes("MemTotal:")?.min(limit_bytes),
        free_bytes: field_bytes("MemAvailable:")?.min(limit_bytes),
    })
}

/// Returns the lowest memory limit of this process's control group and its parents, in cgroup v2 or v1.
fn control_group_limit_bytes() -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own_group = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or("");
    let own_folder = Path::new("/sys/fs/cgroup").join(own_group);
    let v2_files = own_folder.ancestors().map(|folder| folder.join("memory.max"));
    let files = v2_files.chain(["/sys/fs/cgroup/memory/memory.limit_in_bytes".into()]);
    files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}
