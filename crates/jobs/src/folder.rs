//! The files in a job's folder through which commands deal with the one that runs the job.
//!
//! Whether a job is running is not stored. The command that runs it holds a lock, which the kernel releases however
//! that command ends. A request to cancel the job is a file and not a signal, so it needs no process id, and works from
//! any machine or container that shares the records.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use outboard_base::files;
use outboard_base::units::show_seconds;

use crate::ids::JobId;

/// The file that the job's command locks.
const COMMAND_LOCK: &str = "command.lock";
/// The file on which the processes that clean up after the job's command share a lock.
const CLEANUP_LOCK: &str = "keepers.lock";
/// How often a claim tries the command's lock. The pauses between the tries add up to about a second.
const CLAIM_TRIES: u64 = 50;
/// How often a waiting command looks whether the job has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a cancelled job may take to end. Deleting a Job on Kubernetes may take 90 s.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(120);

/// The folder of one job, which need not exist.
pub struct JobFolder {
    job: JobId,
    path: PathBuf,
}

/// The sole right to run a job, for as long as this value is held.
pub struct Claim {
    /// The job that is claimed.
    pub job: JobId,
    lock: File,
}

impl Claim {
    /// Keeps the job claimed until this process exits, even after this value is dropped.
    pub fn hold_until_exit(&self) -> io::Result<()> {
        std::mem::forget(self.lock.try_clone()?);
        Ok(())
    }
}

impl JobFolder {
    /// Names the folder of a job whose records are in the folder `records`.
    pub fn new(records: &Path, job: JobId) -> JobFolder {
        JobFolder { job, path: records.join(job.to_string()) }
    }

    /// Returns the file that asks the job's command to stop. It stays until the job is claimed again.
    pub fn cancel_request(&self) -> PathBuf {
        self.path.join("cancelled")
    }

    /// Returns the file that takes the place of standard error for a command that runs the job in the background.
    pub fn messages(&self) -> PathBuf {
        self.path.join("messages.log")
    }

    /// Returns whether a command is running the job.
    pub fn is_running(&self) -> bool {
        let Ok(lock) = File::open(self.path.join(COMMAND_LOCK)) else { return false };
        lock.try_lock_shared().is_err()
    }

    /// Takes the right to run the job, and forgets how its last run ended.
    pub(crate) fn claim(&self) -> Result<Claim> {
        let job = self.job;
        files::create_private_dir(&self.path).with_context(|| self.cannot_lock())?;
        let lock = files::open_lock(&self.path.join(COMMAND_LOCK)).with_context(|| self.cannot_lock())?;
        ensure!(
            try_lock_repeatedly(&lock),
            "job {job} is still running; use `outboard jobs wait {job}` or `outboard jobs cancel {job}` first"
        );
        self.wait_for_cleanup()?;
        let _ = fs::remove_file(self.cancel_request());
        let _ = fs::remove_file(self.messages());
        Ok(Claim { job, lock })
    }

    /// Marks this process as one that cleans up after the job's command, until the returned file is closed.
    ///
    /// The next claim of the job waits for that, so it never finds a task of the last run still alive.
    pub fn hold_cleanup_lock(&self) -> io::Result<File> {
        let file = files::open_lock(&self.path.join(CLEANUP_LOCK))?;
        file.lock_shared()?;
        Ok(file)
    }

    /// Returns when no command runs the job, and all its tasks have gone.
    pub fn wait(&self) -> Result<()> {
        while self.is_running() {
            std::thread::sleep(POLL_INTERVAL);
        }
        self.wait_for_cleanup()
    }

    /// Asks the job's command to stop, and returns when it and all its tasks have gone.
    pub fn cancel(&self) -> Result<()> {
        let start = Instant::now();
        let request = self.cancel_request();
        while self.is_running() {
            // The request is made again in each round, since a command that has only just claimed the job removes it.
            files::open_lock(&request).with_context(|| format!("cannot write {}", request.display()))?;
            ensure!(
                start.elapsed() < CANCEL_TIMEOUT,
                "job {} has not stopped within {}; its command may be suspended, so resume or kill that",
                self.job,
                show_seconds(CANCEL_TIMEOUT.as_secs())
            );
            std::thread::sleep(POLL_INTERVAL);
        }
        self.wait_for_cleanup()
    }

    /// Deletes the folder with all that is in it.
    pub(crate) fn remove(&self) -> Result<()> {
        fs::remove_dir_all(&self.path).with_context(|| format!("cannot remove {}", self.path.display()))
    }

    /// Waits for the processes that clean up after the last command.
    fn wait_for_cleanup(&self) -> Result<()> {
        match files::lock(&self.path.join(CLEANUP_LOCK)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error).with_context(|| self.cannot_lock()),
            _ => Ok(()),
        }
    }

    fn cannot_lock(&self) -> String {
        format!("cannot lock {}", self.path.display())
    }
}

/// Takes a command's lock, and returns whether it could. One try is not enough, since `is_running` holds the lock too,
/// for an instant.
fn try_lock_repeatedly(lock: &File) -> bool {
    for pause_ms in 0..CLAIM_TRIES {
        std::thread::sleep(Duration::from_millis(pause_ms));
        if lock.try_lock().is_ok() {
            return true;
        }
    }
    false
}
