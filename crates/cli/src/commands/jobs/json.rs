//! Jobs and their results as JSON.

use std::ffi::OsString;

use anyhow::Result;
use outboard_base::text::without_tokens;
use outboard_jobs::ids::JobId;
use outboard_jobs::logs::Stream;
use outboard_jobs::records::{Counts, Job, Task};
use outboard_jobs::store::Store;
use serde_json::{Value, json};

use super::log_tail::LogTail;
use crate::output;

/// The most of a log that JSON holds. Of a longer log it has the end, and the path of the whole.
const MAX_LOG_BYTES: u64 = 1 << 20;

/// Prints a job as JSON, with its tasks and their output.
pub fn print_json(store: &Store, id: JobId) -> Result<()> {
    let mut job = job_json(&store.job(id)?);
    job["tasks"] = store.tasks(id)?.iter().map(|task| task_json(store, id, task)).collect::<Result<_>>()?;
    output::json(&job)
}

/// Returns a job without its tasks.
pub fn job_json(job: &Job) -> Value {
    json!({
        "id": job.id,
        "kind": job.spec.kind.name(),
        "state": state_name(job),
        "command": texts_without_tokens(&job.spec.command),
        "columns": job.spec.columns,
        "folder": job.spec.folder.to_string_lossy(),
        "created": job.created,
        "counts": job.counts,
    })
}

fn task_json(store: &Store, job: JobId, task: &Task) -> Result<Value> {
    let logs = store.logs(job, task.number);
    let out = LogTail::read(logs.path(Stream::Out), MAX_LOG_BYTES)?;
    let err = LogTail::read(logs.path(Stream::Err), MAX_LOG_BYTES)?;
    Ok(json!({
        "number": task.number,
        "input": texts_without_tokens(&task.input),
        "state": task.state,
        "attempts": task.attempts,
        "gpu": task.gpus.first(),
        "gpus": task.gpus,
        "started": task.started,
        "seconds": task.seconds,
        "exit_status": task.exit_status,
        "error": task.error,
        "stdout": out.text,
        "stderr": err.text,
        "truncated": out.is_truncated || err.is_truncated,
        "stdout_file": out.path,
        "stderr_file": err.path,
    }))
}

fn texts_without_tokens(words: &[OsString]) -> Vec<String> {
    words.iter().map(|word| without_tokens(&word.to_string_lossy())).collect()
}

/// Returns the word for a job's state, in JSON and in tables.
pub fn state_name(job: &Job) -> &'static str {
    match job.counts {
        _ if job.is_running => "running",
        Counts { pending: 1.., .. } if job.was_cancelled => "cancelled",
        Counts { pending: 1.., .. } => "unfinished",
        Counts { failed: 1.., .. } => "failed",
        _ => "succeeded",
    }
}
