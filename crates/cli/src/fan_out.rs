//! What `each` and `map` share: their common options, and how a job begins and ends.

mod detach;

use std::io::IsTerminal;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use outboard_base::units::{parse_duration, show_seconds};
use outboard_jobs::folder::Claim;
use outboard_jobs::ids::JobId;
use outboard_jobs::interrupt::Interruption;
use outboard_jobs::plan::{Coupling, Plan, Summary};
use outboard_jobs::records::TaskList;
use outboard_jobs::show::Show;
use outboard_jobs::store::Store;
use outboard_jobs::template::Template;
use outboard_jobs::words::quoted;
use outboard_pool::choose::{Count, Wanted};
use outboard_pool::job::Job;
use outboard_programs::find_program;

use crate::class::ClassOption;
use crate::commands::{jobs, run};
use crate::target::Target;
use crate::{libraries, output};

/// The highest exit status. As with GNU parallel, the status counts the tasks that did not succeed.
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
    #[command(flatten)]
    pub class: ClassOption,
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
    /// Print the results as CSV at the end, and not the tasks' output
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    /// Print the job's number, and run it in the background; see `outboard jobs`
    #[arg(long, conflicts_with_all = ["json", "csv"])]
    detach: bool,
    /// This is the process that --detach has started.
    #[arg(long, hide = true)]
    in_background: bool,
}

fn parse_limit(text: &str) -> Result<Duration> {
    match parse_duration(text)? {
        Duration::ZERO => bail!("it must be at least 1s"),
        time => Ok(time),
    }
}

/// Refuses a program that every task would fail to start.
pub fn check_program(template: &Template) -> Result<()> {
    let Some(program) = template.program() else { return Ok(()) };
    let path = Path::new(&program);
    // Tasks find a stand-in for nvidia-smi on their `PATH`, if this machine has none.
    if program == "nvidia-smi" || find_program(path).is_some() {
        return Ok(());
    }
    let name = quoted(std::slice::from_ref(&program));
    if path.is_file() && !program.to_string_lossy().contains('/') {
        bail!("cannot find the program {name} on PATH; write ./{name}");
    }
    if path.exists() {
        bail!("{name} is not a program; make it executable, or name its interpreter first");
    }
    bail!("cannot find the program {name}; check its name and PATH")
}

/// Returns the exit status of a job in which so many tasks did not succeed.
pub fn exit_status(unsuccessful: usize) -> ExitCode {
    ExitCode::from(unsuccessful.min(MAX_STATUS) as u8)
}

impl Options {
    /// Has another process run the job, if `--detach` asks for that. Returns this command's exit status if it did.
    pub fn hand_over(&self) -> Result<Option<ExitCode>> {
        if self.detach && !self.in_background { detach::start().map(Some) } else { Ok(None) }
    }

    /// Leaves the terminal, if this process runs the job for `--detach`. The job's tasks must be recorded.
    pub fn begin(&self, store: &Store, claim: &Claim) -> Result<()> {
        if self.in_background { detach::enter_background(store, claim) } else { Ok(()) }
    }

    /// Returns which GPUs the options ask for.
    pub fn wanted(&self) -> Wanted {
        Wanted { count: self.gpus, model: self.model.clone(), memory_bytes: self.min_memory.unwrap_or(0) }
    }

    /// Returns a plan for independent tasks, with one at a time on each GPU and no retries.
    pub fn plan(&self, job: JobId, template: Template, tasks: TaskList, show: Show) -> Result<Plan> {
        let mut environment = libraries::environment(&libraries::cached()?);
        environment.extend(self.class.variable().map(|(name, value)| (name, value.into())));
        Ok(Plan {
            job,
            id_on_servers: Job::new_id(),
            template,
            tasks: tasks.pending,
            earlier: tasks.earlier,
            coupling: Coupling::Independent,
            slots_per_gpu: 1,
            max_running: None,
            reserving: None,
            retries: 0,
            timeout: self.timeout,
            lost_after: self.lost_after,
            fail_fast: self.fail_fast,
            show: if self.json || self.csv || self.in_background { Show::Nothing } else { show },
            tag_lines: false,
            show_progress: !self.in_background && std::io::stderr().is_terminal(),
            environment,
        })
    }

    /// Prints how a run went, and returns the exit status. If a signal ended the run, this process dies of it.
    pub fn conclude(&self, store: &Store, plan: &Plan, summary: &Summary, time: Duration) -> Result<ExitCode> {
        if self.json {
            jobs::print_json(store, plan.job)?;
        }
        if self.csv {
            jobs::print_csv(store, plan.job)?;
        }
        // For a job in the background, `jobs wait` sums up.
        if !self.in_background {
            output::note(describe_run(plan, summary, time));
        }
        if let Some(Interruption::Signal(signal)) = summary.interruption {
            // A shell leaves a loop only if its child has died of the signal.
            signal_hook::low_level::emulate_default_handler(signal)?;
        }
        Ok(exit_status(plan.tasks.len() - summary.succeeded))
    }
}

/// Returns the line that sums up a run, and says what to do if not every task succeeded.
fn describe_run(plan: &Plan, summary: &Summary, time: Duration) -> String {
    let job = plan.job;
    let unfinished = plan.tasks.len() - summary.succeeded - summary.failed;
    let mut line = format!("job {job}: {} succeeded", summary.succeeded);
    let others = [(plan.earlier.len(), "had succeeded before"), (summary.failed, "failed"), (unfinished, "unfinished")];
    for (count, what) in others {
        if count > 0 {
            line += &format!(", {count} {what}");
        }
    }
    line += &format!(" in {}", show_seconds(time.as_secs()));
    if summary.succeeded < plan.tasks.len() {
        line += &format!("; see `outboard jobs show {job}`");
        if plan.coupling == Coupling::Independent {
            line += ", and add --resume to run only those";
        }
    }
    line
}
