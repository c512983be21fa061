//! `outboard jobs`: showing, awaiting, cancelling and deleting jobs. It needs no server.

mod control;
mod csv;
mod json;
mod log_tail;
mod print_log;

use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_base::text::without_tokens;
use outboard_base::units::show_seconds;
use outboard_jobs::ids::{JobId, TaskNumber};
use outboard_jobs::logs::Stream;
use outboard_jobs::records::{self, Job, JobKind, State, Task, name_gpus};
use outboard_jobs::store::Store;
use outboard_jobs::words::quoted;
use serde_json::{Value, json};

pub use self::csv::print_csv;
pub use self::json::print_json;
use self::json::{job_json, state_name};
use self::print_log::print_log;
use crate::output;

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
        /// Print CSV, with each task's inputs and output
        #[arg(long, conflicts_with = "json")]
        csv: bool,
    },
    /// Wait until a job has ended, and exit as its own command would
    Wait {
        /// The job's number, or "last"
        #[arg(default_value = "last")]
        job: JobName,
    },
    /// Stop a running job, and keep the results that it has
    Cancel {
        /// The job's number, or "last"
        #[arg(default_value = "last")]
        job: JobName,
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

impl Args {
    /// Returns whether the command's exit status counts a job's tasks.
    pub fn reports_on_tasks(&self) -> bool {
        matches!(self.action, Some(Action::Wait { .. }))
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
        Some(Action::Show { job, json: true, .. }) => print_json(&store, job.find(&store)?.id)?,
        Some(Action::Show { job, csv: true, .. }) => print_csv(&store, job.find(&store)?.id)?,
        Some(Action::Show { job, .. }) => print_tasks(&store, &job.find(&store)?)?,
        Some(Action::Wait { job }) => return control::wait(&store, job.find(&store)?.id),
        Some(Action::Cancel { job }) => control::cancel(&store, &job.find(&store)?)?,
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
            task.gpus.first().map_or("-".into(), |first| format!("{} ({})", name_gpus(&task.gpus), first.name)),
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
