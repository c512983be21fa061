//! `outboard jobs wait` and `outboard jobs cancel`, which act on a job that another command runs.

use std::process::ExitCode;

use anyhow::Result;
use outboard_jobs::ids::JobId;
use outboard_jobs::records::{Counts, Job, JobKind};
use outboard_jobs::store::Store;

use super::print_log::print_log;
use crate::{fan_out, output};

/// Waits until a job has ended, and returns the exit status that counts its tasks that have not succeeded.
pub fn wait(store: &Store, id: JobId) -> Result<ExitCode> {
    let folder = store.job_folder(id);
    folder.wait()?;
    print_log(&folder.messages(), std::io::stderr())?;
    let job = store.job(id)?;
    output::note(describe(&job));
    let Counts { pending, running, failed, .. } = job.counts;
    Ok(fan_out::exit_status((pending + running + failed) as usize))
}

/// Ends a job's running tasks, and starts no others. A job that has ended already is left as it is.
pub fn cancel(store: &Store, job: &Job) -> Result<()> {
    if !job.is_running {
        output::note(format!("job {} is not running; `outboard jobs` shows which are", job.id));
        return Ok(());
    }
    store.job_folder(job.id).cancel()?;
    output::note(describe(&store.job(job.id)?));
    Ok(())
}

/// Returns the line that sums up a job that has ended, and says what to do if not every task succeeded.
fn describe(job: &Job) -> String {
    let id = job.id;
    let Counts { pending, running, succeeded, failed } = job.counts;
    let unfinished = pending + running;
    let ending = if job.was_cancelled && unfinished > 0 { " was cancelled" } else { "" };
    let mut line = format!("job {id}{ending}: {succeeded} succeeded");
    for (count, what) in [(failed, "failed"), (unfinished, "unfinished")] {
        if count > 0 {
            line += &format!(", {count} {what}");
        }
    }
    if failed + unfinished > 0 {
        line += &format!("; see `outboard jobs show {id}`");
        if job.spec.kind == JobKind::Map {
            line += &format!(", and run only those with `outboard map --resume={id}`");
        }
    }
    line
}
