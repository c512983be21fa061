//! `outboard jobs`. It reads the records, and needs no server.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use outboard_base::text::without_tokens;
use outboard_base::units::show_seconds;
use outboard_jobs::report::quoted;
use outboard_jobs::store::{self, Counts, Job, State, Store, Task};
use serde_json::{Value, json};

use crate::output;

/// JSON holds only the end of a longer log, and the path of the whole.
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
        job: Which,
        /// Print JSON, with each task's output
        #[arg(long)]
        json: bool,
    },
    /// Print what a task wrote, or all of a job's tasks in order
    Log {
        /// The job's number, or "last"
        #[arg(default_value = "last")]
        job: Which,
        /// The task's number
        task: Option<u32>,
    },
    /// Delete jobs' records and logs
    Remove {
        /// The jobs' numbers, or "last"
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<Which>,
    },
}

#[derive(Clone)]
struct Which(Option<u32>);

impl std::str::FromStr for Which {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Which, Self::Err> {
        (text != "last").then(|| text.parse()).transpose().map(Which).map_err(|_| "give a job's number, or \"last\"")
    }
}

impl Which {
    fn find(&self, store: &Store) -> Result<Job> {
        store.job(
            self.0.or(store.last_job()?).context("there are no jobs; `outboard map` and `outboard each` make them")?,
        )
    }
}

fn state_of(job: &Job) -> &'static str {
    match job.counts {
        _ if job.running => "running",
        Counts { pending: 1.., .. } => "unfinished",
        Counts { failed: 1.., .. } => "failed",
        _ => "succeeded",
    }
}

fn texts(words: &[OsString]) -> Vec<String> {
    words.iter().map(|word| without_tokens(&word.to_string_lossy())).collect()
}

fn job_json(job: &Job) -> Value {
    json!({
        "id": job.id, "kind": job.spec.kind, "state": state_of(job), "command": texts(&job.spec.command),
        "folder": job.spec.folder.to_string_lossy(), "created": job.created, "counts": job.counts,
    })
}

/// A log's text, whether that is all of it, and its path if it exists.
fn read_log(path: &Path) -> Result<(String, bool, Option<String>)> {
    let read = || {
        let (mut log, mut bytes) = (File::open(path)?, Vec::new());
        let skipped = log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(MAX_JSON_LOG_BYTES)))?;
        log.take(MAX_JSON_LOG_BYTES).read_to_end(&mut bytes)?;
        io::Result::Ok((String::from_utf8_lossy(&bytes).into(), skipped == 0, Some(path.to_string_lossy().into())))
    };
    match read() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok((String::new(), true, None)),
        read => read.with_context(|| format!("cannot read {}", path.display())),
    }
}

pub fn print_json(store: &Store, id: u32) -> Result<()> {
    let task_json = |task: Task| {
        let [out, err] = store::logs(store.folder(), id, task.number);
        let (out, err) = (read_log(&out)?, read_log(&err)?);
        Ok(json!({
            "number": task.number, "input": texts(&task.input), "state": task.state, "attempts": task.attempts,
            "gpu": task.gpu, "started": task.started, "seconds": task.seconds, "exit_status": task.exit_status,
            "error": task.error, "stdout": out.0, "stderr": err.0, "truncated": !(out.1 && err.1),
            "stdout_file": out.2, "stderr_file": err.2,
        }))
    };
    let mut job = job_json(&store.job(id)?);
    job["tasks"] = store.tasks(id)?.into_iter().map(task_json).collect::<Result<_>>()?;
    output::json(&job)
}

fn list(store: &Store, json: bool) -> Result<()> {
    let jobs = store.jobs()?;
    if json {
        return output::json(&json!({ "jobs": jobs.iter().map(job_json).collect::<Vec<_>>() }));
    }
    let row = |job: &Job| {
        let Counts { pending, running, succeeded, failed } = job.counts;
        let [pending, running, succeeded, failed] = [pending, running, succeeded, failed].map(|it| it.to_string());
        let (age, command) = (show_seconds((store::now() - job.created) as u64), quoted(&job.spec.command));
        [
            job.id.to_string(),
            job.spec.kind.clone(),
            state_of(job).into(),
            age,
            pending,
            running,
            succeeded,
            failed,
            command,
        ]
    };
    let heads = ["JOB", "KIND", "STATE", "AGE", "PENDING", "RUNNING", "SUCCEEDED", "FAILED", "COMMAND"];
    output::table(heads, jobs.iter().map(row))
}

fn show(store: &Store, job: &Job) -> Result<()> {
    let row = |task: Task| {
        let so_far = task.started.filter(|_| task.state == State::Running).map(|started| store::now() - started);
        let time = |seconds: f64| if seconds < 120.0 { format!("{seconds:.2}s") } else { show_seconds(seconds as u64) };
        [
            task.number.to_string(),
            quoted(&task.input),
            task.state.name().into(),
            task.gpu.map_or("-".into(), |gpu| format!("{}#{} ({})", gpu.server, gpu.index, gpu.name)),
            task.seconds.or(so_far).map_or("-".into(), time),
            task.attempts.to_string(),
            task.exit_status.map_or("-".into(), |status| status.to_string()),
            without_tokens(&task.error.unwrap_or_default()),
        ]
    };
    let input = if job.spec.kind == "each" { "RANK" } else { "INPUT" };
    output::table(
        ["TASK", input, "STATE", "GPU", "TIME", "ATTEMPTS", "EXIT", "ERROR"],
        store.tasks(job.id)?.into_iter().map(row),
    )
}

fn log(store: &Store, job: u32, task: Option<u32>) -> Result<()> {
    let mut numbers: Vec<u32> = store.tasks(job)?.iter().map(|task| task.number).collect();
    if let Some(task) = task {
        anyhow::ensure!(numbers.contains(&task), "job {job} has no task {task}; `outboard jobs show {job}` lists them");
        numbers = vec![task];
    }
    for number in numbers {
        let sinks: [&mut dyn Write; 2] = [&mut io::stdout(), &mut io::stderr()];
        for (path, sink) in store::logs(store.folder(), job, number).iter().zip(sinks) {
            match File::open(path).and_then(|mut log| io::copy(&mut log, sink)).and_then(|_| sink.flush()) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::BrokenPipe) => {}
                copied => copied.with_context(|| format!("cannot print {}", path.display()))?,
            }
        }
    }
    Ok(())
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut store = Store::usual()?;
    match args.action {
        None => list(&store, args.json),
        Some(Action::Show { job, json: true }) => print_json(&store, job.find(&store)?.id),
        Some(Action::Show { job, json: false }) => show(&store, &job.find(&store)?),
        Some(Action::Log { job, task }) => log(&store, job.find(&store)?.id, task),
        Some(Action::Remove { jobs }) => {
            let jobs = jobs.iter().map(|job| job.find(&store)).collect::<Result<Vec<_>>>()?;
            jobs.iter().try_for_each(|job| store.remove(job.id))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
