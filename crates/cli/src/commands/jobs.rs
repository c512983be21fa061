//! `outboard jobs`: showing and deleting the records of jobs. It needs no server.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_base::text::without_tokens;
use outboard_base::units::show_seconds;
use outboard_jobs::ids::{JobId, TaskNumber};
use outboard_jobs::logs::Stream;
use outboard_jobs::records::{self, Counts, Job, JobKind, State, Task};
use outboard_jobs::store::Store;
use outboard_jobs::words::quoted;
use serde_json::{Value, json};

use crate::output;

/// The most of a log that JSON holds. Of a longer log it has the end, and the path of the whole.
const MAX_JSON_LOG_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show a job's tasks
    Show {
        /// The job's number, or "last"
        #[arg(default_value = "last")]
        job: JobName,
        /// Print JSON, with each task's output
        #[arg(long)]
        json: bool,
    },
    /// Print what a task wrote, or all of a job's tasks in order
    Log {
        /// The job's number, or "last"
        #[arg(default_value = "last")]
        job: JobName,
        /// The task's number
        task: Option<TaskNumber>,
    },
    /// Delete jobs' records and logs
    Remove {
        /// The jobs' numbers, or "last"
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<JobName>,
    },
}

/// A job as the user names it.
#[derive(Clone, Copy)]
enum JobName {
    Last,
    Number(JobId),
}

impl std::str::FromStr for JobName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<JobName, Self::Err> {
        if text == "last" {
            return Ok(JobName::Last);
        }
        text.parse().map(JobName::Number).map_err(|_| "give a job's number, or \"last\"")
    }
}

impl JobName {
    fn find(self, store: &Store) -> Result<Job> {
        let id = match self {
            JobName::Number(id) => id,
            JobName::Last => {
                store.last_job()?.context("there are no jobs; `outboard map` and `outboard each` make them")?
            }
        };
        store.job(id)
    }
}

/// Lists the jobs, or does what the subcommand says.
pub fn run(args: Args) -> Result<ExitCode> {
    let store = Store::open_default()?;
    match args.action {
        None if args.json => {
            let jobs: Vec<Value> = store.jobs()?.iter().map(job_json).collect();
            output::json(&json!({ "jobs": jobs }))?;
        }
        None => print_jobs(&store)?,
        Some(Action::Show { job, json: true }) => print_json(&store, job.find(&store)?.id)?,
        Some(Action::Show { job, json: false }) => print_tasks(&store, &job.find(&store)?)?,
        Some(Action::Log { job, task }) => print_logs(&store, job.find(&store)?.id, task)?,
        Some(Action::Remove { jobs }) => {
            // Nothing is removed unless every name is known, and "last" keeps its meaning meanwhile.
            let jobs = jobs.iter().map(|job| job.find(&store)).collect::<Result<Vec<_>>>()?;
            for job in jobs {
                store.remove(job.id)?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints a job as JSON, with its tasks and their output.
pub fn print_json(store: &Store, id: JobId) -> Result<()> {
    let mut job = job_json(&store.job(id)?);
    job["tasks"] = store.tasks(id)?.iter().map(|task| task_json(store, id, task)).collect::<Result<_>>()?;
    output::json(&job)
}

fn job_json(job: &Job) -> Value {
    json!({
        "id": job.id,
        "kind": job.spec.kind.name(),
        "state": state_name(job),
        "command": texts_without_tokens(&job.spec.command),
        "folder": job.spec.folder.to_string_lossy(),
        "created": job.created,
        "counts": job.counts,
    })
}

fn task_json(store: &Store, job: JobId, task: &Task) -> Result<Value> {
    let logs = store.logs(job, task.number);
    let out = LogTail::read(logs.path(Stream::Out))?;
    let err = LogTail::read(logs.path(Stream::Err))?;
    Ok(json!({
        "number": task.number,
        "input": texts_without_tokens(&task.input),
        "state": task.state,
        "attempts": task.attempts,
        "gpu": task.gpu,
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

fn state_name(job: &Job) -> &'static str {
    match job.counts {
        _ if job.is_running => "running",
        Counts { pending: 1.., .. } => "unfinished",
        Counts { failed: 1.., .. } => "failed",
        _ => "succeeded",
    }
}

fn texts_without_tokens(words: &[OsString]) -> Vec<String> {
    words.iter().map(|word| without_tokens(&word.to_string_lossy())).collect()
}

/// As much of a log as JSON holds.
#[derive(Default)]
struct LogTail {
    text: String,
    is_truncated: bool,
    /// The log's path, or `None` if the task wrote nothing.
    path: Option<String>,
}

impl LogTail {
    fn read(path: &Path) -> Result<LogTail> {
        match LogTail::read_existing(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(LogTail::default()),
            tail => tail.with_context(|| format!("cannot read {}", path.display())),
        }
    }

    fn read_existing(path: &Path) -> io::Result<LogTail> {
        let mut log = File::open(path)?;
        let skipped_bytes = log.metadata()?.len().saturating_sub(MAX_JSON_LOG_BYTES);
        log.seek(SeekFrom::Start(skipped_bytes))?;
        let mut bytes = Vec::new();
        log.take(MAX_JSON_LOG_BYTES).read_to_end(&mut bytes)?;
        Ok(LogTail {
            text: String::from_utf8_lossy(&bytes).into(),
            is_truncated: skipped_bytes > 0,
            path: Some(path.to_string_lossy().into()),
        })
    }
}

fn print_jobs(store: &Store) -> Result<()> {
    let row = |job: &Job| {
        [
            job.id.to_string(),
            job.spec.kind.name().into(),
            state_name(job).into(),
            show_seconds((records::now() - job.created) as u64),
            job.counts.pending.to_string(),
            job.counts.running.to_string(),
            job.counts.succeeded.to_string(),
            job.counts.failed.to_string(),
            quoted(&job.spec.command),
        ]
    };
    let headings = ["JOB", "KIND", "STATE", "AGE", "PENDING", "RUNNING", "SUCCEEDED", "FAILED", "COMMAND"];
    output::table(headings, store.jobs()?.iter().map(row))
}

fn print_tasks(store: &Store, job: &Job) -> Result<()> {
    let row = |task: Task| {
        let time = show_time(&task);
        [
            task.number.to_string(),
            quoted(&task.input),
            task.state.name().into(),
            task.gpu.map_or("-".into(), |gpu| format!("{}#{} ({})", gpu.server, gpu.index, gpu.name)),
            time,
            task.attempts.to_string(),
            task.exit_status.map_or("-".into(), |status| status.to_string()),
            without_tokens(&task.error.unwrap_or_default()),
        ]
    };
    let input_heading = if job.spec.kind == JobKind::Each { "RANK" } else { "INPUT" };
    let headings = ["TASK", input_heading, "STATE", "GPU", "TIME", "ATTEMPTS", "EXIT", "ERROR"];
    output::table(headings, store.tasks(job.id)?.into_iter().map(row))
}

/// Returns how long a task's last attempt ran, or has run so far.
fn show_time(task: &Task) -> String {
    let seconds = match (task.seconds, task.started) {
        (Some(seconds), _) => seconds,
        (None, Some(started)) if task.state == State::Running => records::now() - started,
        _ => return "-".into(),
    };
    if seconds < 120.0 { format!("{seconds:.2}s") } else { show_seconds(seconds as u64) }
}

/// Prints the logs of one task, or of all.
fn print_logs(store: &Store, job: JobId, only: Option<TaskNumber>) -> Result<()> {
    let mut numbers: Vec<TaskNumber> = store.tasks(job)?.iter().map(|task| task.number).collect();
    if let Some(task) = only {
        ensure!(numbers.contains(&task), "job {job} has no task {task}; `outboard jobs show {job}` lists them");
        numbers = vec![task];
    }
    for number in numbers {
        let logs = store.logs(job, number);
        print_log(logs.path(Stream::Out), io::stdout())?;
        print_log(logs.path(Stream::Err), io::stderr())?;
    }
    Ok(())
}

fn print_log(path: &Path, mut sink: impl Write) -> Result<()> {
    let mut copy = || {
        io::copy(&mut File::open(path)?, &mut sink)?;
        sink.flush()
    };
    match copy() {
        // A task that wrote nothing has no log, and a reader such as `head` may leave early.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::BrokenPipe) => Ok(()),
        copied => copied.with_context(|| format!("cannot print {}", path.display())),
    }
}
