//! `outboard map`: running one command for each of many inputs.

mod args;
mod options;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use outboard_base::text::without_tokens;
use outboard_jobs::fingerprint::Fingerprint;
use outboard_jobs::gpus::{self, ChosenGpu};
use outboard_jobs::groups::GpuGroup;
use outboard_jobs::ids::{JobId, SlotIndex, TaskNumber};
use outboard_jobs::inputs::{self, Input};
use outboard_jobs::plan::{Plan, Reserving};
use outboard_jobs::records::{JobKind, Setup, Spec};
use outboard_jobs::report::Reporter;
use outboard_jobs::store::Store;
use outboard_jobs::template::Template;
use outboard_jobs::words::quoted;
use outboard_jobs::{columns, resume, runner};
use outboard_kube::sweep;
use outboard_link::Address;
use outboard_programs::find_program;
use outboard_spreadsheet::heading_key;

pub use self::args::Args;
use self::options::CommandLine;
use crate::fan_out::check_program;
use crate::output;

/// What a job is to run.
struct Work {
    spec: Spec,
    inputs: Vec<Input>,
    /// How many values each input has.
    source_count: usize,
}

/// Runs the command once for each input that has no result yet.
pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(status) = args.options.hand_over()? {
        return Ok(status);
    }
    let Work { spec, inputs, source_count } = match args.resume {
        Some(Some(job)) => recorded_work(&args, job)?,
        _ => typed_work(&args)?,
    };
    let start = Instant::now();
    let template = Template::parse(&spec.command, source_count, spec.marker.as_deref(), &spec.columns)?;
    template.refuse_inputs_as_code(&inputs)?;
    if args.dry_run {
        print_commands(&template, &inputs)?;
        return Ok(ExitCode::SUCCESS);
    }

    let store = Store::open_default()?;
    let resumed = job_to_resume(&args, &store, &spec, &inputs)?;
    let mut command_line = CommandLine::typed()?;
    if let Some(job) = resumed
        && !args.new_options
    {
        command_line = command_line.with_kept_options(job, &store.setup(job)?.options)?;
    }
    let args = command_line.args()?;
    let options = command_line.options_to_keep()?;

    let servers = if args.cluster.device_plugin { Vec::new() } else { args.options.target.servers()? };
    let gpus = choose_gpus(&args, &servers)?;
    args.options.class.require_allowed(gpus.iter().map(|gpu| &gpu.address))?;
    let cluster = args.cluster.cluster(args.options.class.class)?;
    let groups = if cluster.is_some() { Vec::new() } else { group_gpus(&gpus, args.gpus_per_task.into())? };
    let reserving = reserving(&args, servers, &groups, &spec)?;
    let program = match &cluster {
        Some(cluster) => {
            sweep::check_reachable(&gpus)?;
            Fingerprint::of_image(&cluster.image, cluster.patch.as_deref())
        }
        None => {
            let cannot_enter = || format!("cannot enter {}", spec.folder.display());
            std::env::set_current_dir(&spec.folder).with_context(cannot_enter)?;
            refuse_shell_line(&spec.command)?;
            check_program(&template)?;
            Fingerprint::of_command(&template.fixed_texts())
        }
    };

    let claim = match resumed {
        Some(job) => store.claim(job)?,
        None => store.create(&spec)?,
    };
    resume::check_results(&store, &claim, &program, &inputs, args.if_changed())?;
    store.set_setup(&claim, &Setup { options, program })?;
    let tasks = store.assign_tasks(&claim, inputs)?;
    let plan = args.options.plan(claim.job, template, tasks, args.show())?;
    let plan = Plan {
        slots_per_gpu: args.per_gpu.into(),
        max_running: args.jobs.map(|jobs| jobs as usize),
        reserving,
        retries: args.retries,
        tag_lines: args.tag,
        show_progress: plan.show_progress && !args.no_progress,
        ..plan
    };

    args.options.begin(&store, &claim)?;
    let summary = if plan.tasks.is_empty() {
        // All that is left to do is to print the earlier tasks' output.
        Reporter::start(&plan, &store).finish()?
    } else if let Some(cluster) = &cluster {
        sweep::run(&plan, &spec, &gpus, cluster, &store)?
    } else {
        runner::run(&plan, &groups, &store)?
    };
    drop(claim);
    args.options.conclude(&store, &plan, &summary, start.elapsed())
}

fn typed_work(args: &Args) -> Result<Work> {
    options::refuse_among_inputs(&args.command)?;
    let command = inputs::command_in(&args.command)?;
    let program = command[0].to_string_lossy();
    ensure!(
        !(args.options.csv && program.to_lowercase().ends_with(".csv")),
        "--csv prints the results, and takes no file; to read inputs, write --from-csv {program}"
    );
    let table = args.from_csv.as_ref().map(|path| columns::read(path, command, args.commas())).transpose()?;
    let (headings, rows) = table.map(|table| (table.headings, table.rows)).unzip();
    let sweep = inputs::gather(&args.command, &args.arg_file, args.delimiter(), rows)?;
    let folder = std::env::current_dir().context("cannot find the current folder")?;
    let spec = Spec {
        kind: JobKind::Map,
        command: sweep.command,
        marker: args.replace.clone(),
        columns: headings.unwrap_or_default(),
        folder,
    };
    Ok(Work { spec, inputs: sweep.inputs, source_count: sweep.source_count })
}

fn recorded_work(args: &Args, job: JobId) -> Result<Work> {
    let has_typed_work =
        !args.command.is_empty() || !args.arg_file.is_empty() || args.from_csv.is_some() || args.replace.is_some();
    ensure!(!has_typed_work, "--resume={job} takes the command and inputs from that job; leave them out");
    let store = Store::open_default()?;
    let spec = store.job(job)?.spec;
    ensure!(
        spec.kind == JobKind::Map,
        "job {job} came from `outboard {}`, and cannot be resumed; run it again",
        spec.kind.name()
    );
    let inputs: Vec<Input> = store.tasks(job)?.into_iter().map(|task| task.input).collect();
    let source_count = inputs.iter().map(Vec::len).max().with_context(|| format!("job {job} has no inputs"))?;
    Ok(Work { spec, inputs, source_count })
}

fn print_commands(template: &Template, inputs: &[Input]) -> Result<()> {
    for (number, input) in (1..).zip(inputs) {
        output::line(quoted(&template.expand(input, TaskNumber(number), SlotIndex(0))))?;
    }
    Ok(())
}

/// Returns the job that `--resume` names, or that it finds by its command.
fn job_to_resume(args: &Args, store: &Store, spec: &Spec, inputs: &[Input]) -> Result<Option<JobId>> {
    let Some(named) = args.resume else { return Ok(None) };
    if named.is_some() {
        return Ok(named);
    }
    let Some(job) = store.find(spec, inputs)? else {
        log::warn!("no earlier job has this command and folder, so every input will run");
        return Ok(None);
    };
    // Inputs are recognised by their values in order, so with other columns a result could go to the wrong row.
    let recorded = store.job(job)?.spec.columns;
    let keys = |headings: &[String]| headings.iter().map(|heading| heading_key(heading)).collect::<Vec<_>>();
    ensure!(
        keys(&recorded) == keys(&spec.columns),
        "job {job} had the columns [{}], and now they are [{}]; restore them, or leave out --resume to run every row",
        recorded.join(", "),
        spec.columns.join(", ")
    );
    Ok(Some(job))
}

/// Cuts `gpus` into the groups that tasks get, and warns of those that are left over.
fn group_gpus(gpus: &[ChosenGpu], per_task: usize) -> Result<Vec<GpuGroup>> {
    let groups = GpuGroup::cut(gpus, per_task)?;
    let used = groups.len() * per_task;
    if used < gpus.len() {
        log::warn!(
            "the job uses {used} of its {} GPUs, as the rest make no group of {per_task} on one server",
            gpus.len()
        );
    }
    Ok(groups)
}

/// Returns the GPUs for the tasks, or none if their pods get them from the device plugin.
fn choose_gpus(args: &Args, servers: &[Address]) -> Result<Vec<ChosenGpu>> {
    if args.cluster.device_plugin {
        return Ok(Vec::new());
    }
    let mut wanted = args.options.wanted();
    wanted.memory_bytes = wanted.memory_bytes.max(args.memory.unwrap_or(0));
    gpus::choose(servers, &wanted)
}

/// Returns what each task waits for in the queue, if the options ask for that.
fn reserving(args: &Args, servers: Vec<Address>, groups: &[GpuGroup], spec: &Spec) -> Result<Option<Reserving>> {
    if args.memory.is_none() && !args.exclusive {
        return Ok(None);
    }
    ensure!(
        groups.iter().all(|group| group.gpus().iter().all(|gpu| gpu.address == group.gpus()[0].address)),
        "the queue grants the GPUs of one server, and none has {}; lower --gpus-per-task",
        args.gpus_per_task
    );
    let command = without_tokens(&format!("map {}", quoted(&spec.command)));
    Ok(Some(Reserving { memory_bytes: args.memory.unwrap_or(0), exclusive: args.exclusive, servers, command }))
}

/// Refuses a whole command in one word. GNU parallel's users often write that, for its shell to split.
fn refuse_shell_line(command: &[OsString]) -> Result<()> {
    let [only] = command else { return Ok(()) };
    ensure!(
        !only.to_string_lossy().contains(' ') || find_program(only.as_ref()).is_some(),
        "the command is one word, and no shell will split it; leave out the quotes, or write sh -c '... \"$1\"' sh {{}}"
    );
    Ok(())
}
