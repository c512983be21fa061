//! What `each` and `map` share: their common options, and how a job begins and ends.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use outboard_base::units::{parse_duration, show_seconds};
use outboard_jobs::compile::find_program;
use outboard_jobs::report::{Show, quoted};
use outboard_jobs::runner::{self, Plan, Seat, Summary};
use outboard_jobs::store::{Entered, Store};
use outboard_jobs::template::Template;
use outboard_pool::choose::{Count, Wanted};
use outboard_pool::job::Job;

use crate::commands::{jobs, run};
use crate::target::Target;
use crate::{libraries, output};

/// As with GNU parallel, the exit status counts the tasks that did not succeed, up to this.
const MAX_STATUS: usize = 101;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub target: Target,
    /// How many of the pool's GPUs to use
    #[arg(long, value_name = "N|all", default_value = "all")]
    gpus: Count,
    /// Take only GPUs with this in their name, such as H100
    #[arg(long, value_name = "TEXT")]
    model: Option<String>,
    /// Take only GPUs of which you may use this much, such as 40G
    #[arg(long, value_name = "SIZE", value_parser = run::parse_bytes)]
    min_memory: Option<u64>,
    /// End a task that runs longer than this, such as 90s or 2h
    #[arg(long, value_name = "TIME", value_parser = parse_limit)]
    timeout: Option<Duration>,
    /// End the tasks of a server that has been out of reach this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_limit)]
    lost_after: Duration,
    /// End all tasks as soon as one has failed
    #[arg(long)]
    fail_fast: bool,
    /// Print the results as JSON at the end, and not the tasks' output
    #[arg(long)]
    json: bool,
}

fn parse_limit(text: &str) -> Result<Duration> {
    match parse_duration(text)? {
        Duration::ZERO => bail!("it must be at least 1s"),
        time => Ok(time),
    }
}

/// Refuses a program that every task would fail to start.
pub fn check_program(template: &Template) -> Result<()> {
    // Tasks find a stand-in for nvidia-smi on their `PATH`, if this machine has none.
    let missing = |name: &OsString| name != "nvidia-smi" && find_program(Path::new(name)).is_none();
    let Some(program) = template.program().filter(missing) else { return Ok(()) };
    let (name, text) = (quoted(std::slice::from_ref(&program)), program.to_string_lossy());
    match Path::new(&program) {
        path if path.is_file() && !text.contains('/') => {
            bail!("cannot find the program {name} on PATH; write ./{name}")
        }
        path if path.exists() => bail!("{name} is not a program; make it executable, or name its interpreter first"),
        _ => bail!("cannot find the program {name}; check its name and PATH"),
    }
}

impl Options {
    pub fn wanted(&self) -> Wanted {
        Wanted { count: self.gpus, model: self.model.clone(), memory_bytes: self.min_memory.unwrap_or(0) }
    }

    pub fn seats(&self) -> Result<Vec<Seat>> {
        runner::seats(&self.target.servers()?, &self.wanted())
    }

    /// A plan with one task at a time on each GPU, and no retries.
    pub fn plan(&self, job: u32, template: Template, tasks: Entered, show: Show) -> Result<Plan> {
        Ok(Plan {
            job,
            id: Job::new_id(),
            template,
            tasks: tasks.todo,
            earlier: tasks.earlier,
            ranks: false,
            per_gpu: 1,
            at_once: usize::MAX,
            retries: 0,
            timeout: self.timeout,
            lost_after: self.lost_after,
            fail_fast: self.fail_fast,
            show: if self.json { Show::Nothing } else { show },
            tag: false,
            progress: std::io::stderr().is_terminal(),
            environment: libraries::environment(&libraries::cached()?),
        })
    }

    /// Prints the summary, and gives the exit status.
    pub fn conclude(&self, store: &Store, plan: &Plan, summary: &Summary, time: Duration) -> Result<ExitCode> {
        if self.json {
            jobs::print_json(store, plan.job)?;
        }
        let (job, missing) = (plan.job, plan.tasks.len() - summary.succeeded);
        let others = [
            (plan.earlier.len(), "had succeeded before"),
            (summary.failed, "failed"),
            (missing - summary.failed, "unfinished"),
        ];
        let others: String =
            others.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}")).collect();
        let advice = match (missing, plan.ranks) {
            (0, _) => String::new(),
            (_, true) => format!("; see `outboard jobs show {job}`"),
            (_, false) => format!("; see `outboard jobs show {job}`, and add --resume to run only those"),
        };
        let time = show_seconds(time.as_secs());
        output::note(format!("job {job}: {} succeeded{others} in {time}{advice}", summary.succeeded));
        if let Some(signal) = summary.signal {
            // Dying of it is how a shell knows to leave a loop.
            signal_hook::low_level::emulate_default_handler(signal)?;
        }
        Ok(ExitCode::from(missing.min(MAX_STATUS) as u8))
    }
}
