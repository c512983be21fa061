//! Adopting, reaping and killing all descendants of this process.
//!
//! These functions act on every child, so they are for a process that exists only to run one other at a time.

use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};

/// How long [`end_all`] goes on killing. Another user's process cannot be killed, and must not be waited for for ever.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Makes this process the parent of every descendant whose own parent ends.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?)
}

/// Reaps children until `wanted` has ended, and returns its status.
pub fn reap_until(wanted: Pid) -> io::Result<WaitStatus> {
    loop {
        let reaped = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()))?;
        if let Some((pid, status)) = reaped
            && pid == wanted
        {
            return Ok(status);
        }
    }
}

/// Waits up to `patience` for all children to end, and then kills them.
///
/// After [`adopt_orphans`], the children of a killed child become ours, and are killed in turn.
pub fn end_all(patience: Duration) {
    let start = Instant::now();
    while start.elapsed() < patience + KILL_TIMEOUT {
        match rustix::process::wait(WaitOptions::NOHANG) {
            // No child is left.
            Err(_) => return,
            Ok(Some(_)) => continue,
            Ok(None) if start.elapsed() < patience => {}
            Ok(None) => kill_all(),
        }
        thread::sleep(POLL_INTERVAL);
    }
}

fn kill_all() {
    let Ok(entries) = fs::read_dir("/proc") else { return };
    let pids = entries.flatten().filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    for pid in pids {
        if parent_of(pid) == Some(std::process::id()) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
    }
}

fn parent_of(pid: Pid) -> Option<u32> {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The process's name may hold anything. After it come the state and the parent.
    let (_, after_name) = stat.rsplit_once(") ")?;
    after_name.split(' ').nth(1)?.parse().ok()
}
