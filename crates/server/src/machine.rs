//! What the server's own machine has.

use std::io;
use std::path::Path;

/// The space that is free on the disk of `path`. `None` if it is not known, or the file system has no size.
pub fn free_disk_bytes(path: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(path).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// The machine's memory and how much of it is free, within the limits of this process's control groups.
pub fn host_memory() -> io::Result<(u64, u64)> {
    let info = std::fs::read_to_string("/proc/meminfo")?;
    let field = |name: &str| {
        let value =
            info.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok());
        value.map(|kib| kib << 10).ok_or_else(|| io::Error::other(format!("/proc/meminfo lacks {name}")))
    };
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = Path::new("/sys/fs/cgroup").join(groups.lines().find_map(|it| it.strip_prefix("0::/")).unwrap_or(""));
    let files = group.ancestors().map(|folder| folder.join("memory.max"));
    let limits = files.chain(["/sys/fs/cgroup/memory/memory.limit_in_bytes".into()]);
    let limit = limits.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min();
    Ok((field("MemTotal:")?.min(limit.unwrap_or(u64::MAX)), field("MemAvailable:")?.min(limit.unwrap_or(u64::MAX))))
}
