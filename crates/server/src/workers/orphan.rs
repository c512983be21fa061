//! The process of a worker that an earlier server started. After a restart it is still a child of this process, and
//! after a crash it is not.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use serde::{Deserialize, Serialize};

/// The pause between two looks at a process that has been killed.
const LOOK_INTERVAL: Duration = Duration::from_millis(5);
/// The position of the start time among the fields of `/proc/PID/stat` that follow the command's name.
const START_TIME_FIELD: usize = 19;

/// What tells one process from every other that has had its id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessIdentity {
    /// The process id.
    pub pid: u32,
    /// When the process started, in clock ticks since the machine did.
    start_ticks: u64,
    /// The id of that boot of the machine.
    boot_id: String,
}

impl ProcessIdentity {
    /// Returns the identity of the process that has the id `pid` now.
    pub fn of(pid: u32) -> io::Result<ProcessIdentity> {
        let fields = stat_fields(pid)?;
        let start_ticks = fields.get(START_TIME_FIELD).and_then(|field| field.parse().ok());
        let start_ticks = start_ticks.ok_or_else(|| io::Error::other(format!("/proc/{pid}/stat has no start time")))?;
        // Some containers hide this file.
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into();
        Ok(ProcessIdentity { pid, start_ticks, boot_id })
    }

    /// Returns whether the process has not been reaped yet.
    fn exists(&self) -> bool {
        ProcessIdentity::of(self.pid).is_ok_and(|found| found == *self)
    }
}

/// Returns the fields of `/proc/PID/stat` that follow the command's name, which may hold any bytes.
fn stat_fields(pid: u32) -> io::Result<Vec<String>> {
    let stat = fs::read(format!("/proc/{pid}/stat"))?;
    let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    Ok(String::from_utf8_lossy(after_name).split_whitespace().map(Into::into).collect())
}

/// A process that an earlier server started. Dropping this leaves the process running.
pub struct OrphanProcess {
    identity: ProcessIdentity,
    pid: Pid,
    /// A descriptor that never comes to name another process. Linux before 5.3 and gVisor have none.
    pidfd: Option<OwnedFd>,
}

impl OrphanProcess {
    /// Finds a process, unless it has been reaped.
    pub fn find(identity: &ProcessIdentity) -> Option<OrphanProcess> {
        let pid = Pid::from_raw(identity.pid.try_into().ok()?)?;
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok();
        // This check comes second, so that it covers the descriptor too.
        identity.exists().then(|| OrphanProcess { identity: identity.clone(), pid, pidfd })
    }

    /// Returns the process id.
    pub fn id(&self) -> u32 {
        self.identity.pid
    }

    /// Returns whether the process has exited.
    pub fn has_exited(&self) -> bool {
        let Some(pidfd) = &self.pidfd else {
            let is_zombie = |fields: Vec<String>| fields.first().is_some_and(|state| state == "Z");
            return !self.identity.exists() || stat_fields(self.id()).is_ok_and(is_zombie);
        };
        rustix::event::poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// Kills the process, and does not wait.
    pub fn kill(&self) {
        let _ = match &self.pidfd {
            Some(pidfd) => rustix::process::pidfd_send_signal(pidfd, Signal::KILL),
            None if self.identity.exists() => rustix::process::kill_process(self.pid, Signal::KILL),
            None => Ok(()),
        };
    }

    /// Kills the process, and returns when it is gone with all that it held, or when `timeout` has passed.
    pub fn end_within(&self, timeout: Duration) {
        self.kill();
        let killed = Instant::now();
        while !self.has_exited() {
            if killed.elapsed() >= timeout {
                return log::warn!("worker {} was killed but has not yet gone; the driver may be stuck", self.id());
            }
            std::thread::sleep(LOOK_INTERVAL);
        }
        if self.identity.exists() {
            // This fails at once unless the process is a child.
            let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_very_process_is_found_and_it_ends_with_or_without_a_pidfd() {
        for has_pidfd in [true, false] {
            let pid = std::process::Command::new("sleep").arg("60").spawn().unwrap().id();
            let identity = ProcessIdentity::of(pid).unwrap();
            let earlier = ProcessIdentity { start_ticks: identity.start_ticks - 1, ..identity.clone() };
            let of_another_boot = ProcessIdentity { boot_id: "other".into(), ..identity.clone() };
            assert!(OrphanProcess::find(&earlier).is_none() && OrphanProcess::find(&of_another_boot).is_none());

            let mut process = OrphanProcess::find(&identity).unwrap();
            process.pidfd.take_if(|_| !has_pidfd);
            assert!(!process.has_exited());
            process.end_within(Duration::from_secs(30));
            assert!(process.has_exited() && OrphanProcess::find(&identity).is_none());
        }
    }
}
