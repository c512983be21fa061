//! `outboard map`.

mod options;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use outboard_jobs::compile::find_program;
use outboard_jobs::fingerprint::Fingerprint;
use outboard_jobs::inputs::{self, Input};
use outboard_jobs::kubernetes::{self, Cluster};
use outboard_jobs::report::{Show, quoted};
use outboard_jobs::resume::{self, IfChanged};
use outboard_jobs::runner::{self, Plan};
use outboard_jobs::store::{Setup, Spec, Store};
use outboard_jobs::template::Template;

use self::options::CommandLine;
use crate::fan_out::{Options, check_program};
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "\
In COMMAND, {} is the input, {.} the input without its extension, {/} its file name, {//} its folder, {/.} its bare \
name, {2} the value of the second source, {#} the task's number and {%} its slot. No shell is run.")]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Read inputs from this file, one to a line; - is standard input
    #[arg(short, long, value_name = "FILE")]
    arg_file: Vec<PathBuf>,
    /// Inputs in files and on standard input end with NUL, as from find -print0
    #[arg(short = '0', long)]
    null: bool,
    /// Replace this text with the input, and leave all braces alone
    #[arg(short = 'I', long, value_name = "TEXT")]
    replace: Option<String>,
    /// How many tasks share each GPU
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    per_gpu: u16,
    /// The most tasks at once [default: as many as the GPUs take]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    jobs: Option<u32>,
    /// Run a failed task up to this many more times
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// Run only what has not succeeded in the last job with this command, or in job JOB, and print all results
    #[arg(long, value_name = "JOB", require_equals = true)]
    resume: Option<Option<u32>>,
    /// With --resume, what to do with results whose program or input file has changed [default: stop]
    #[arg(long, value_name = "ACTION", requires = "resume")]
    if_changed: Option<Action>,
    /// With --resume, drop the options that the job ran with
    #[arg(long, requires = "resume")]
    new_options: bool,
    /// Print the tasks' output in the order of the inputs
    #[arg(short, long)]
    keep_order: bool,
    /// Print lines as they come, and not each task's output whole
    #[arg(long, conflicts_with = "keep_order")]
    line_buffer: bool,
    /// Put the input and a tab before each line
    #[arg(long)]
    tag: bool,
    /// Show no progress bar
    #[arg(long)]
    no_progress: bool,
    /// Print the commands, and run nothing
    #[arg(long, conflicts_with_all = ["resume", "json"])]
    dry_run: bool,
    /// The program and its arguments, then any of ::: INPUT... and :::: FILE...
    #[arg(required_unless_present = "resume", trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten, next_help_heading = "On a cluster")]
    cluster: ClusterArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    Keep,
    Rerun,
}

#[derive(clap::Args)]
struct ClusterArgs {
    /// Run the tasks as the pods of an Indexed Job, through kubectl
    #[arg(long, requires = "image", conflicts_with = "line_buffer")]
    kubernetes: bool,
    /// The image that holds the command
    #[arg(long, requires = "kubernetes")]
    image: Option<String>,
    /// An image with outboard on its PATH, if --image has none
    #[arg(long, value_name = "IMAGE", requires = "kubernetes")]
    outboard_image: Option<String>,
    /// kubectl's context [default: the current one]
    #[arg(long, value_name = "NAME", requires = "kubernetes")]
    context: Option<String>,
    /// The namespace [default: the context's]
    #[arg(long, value_name = "NAME", requires = "kubernetes")]
    namespace: Option<String>,
    /// A patch for the Job, as for `kubectl patch`: volumes, resources, variables. The container is named "task"
    #[arg(long, value_name = "FILE", requires = "kubernetes")]
    patch: Option<PathBuf>,
    /// Have each pod ask the cluster for outboard.dev/gpu; you then need no pool, nor outboard in the image
    #[arg(long, requires = "kubernetes", conflicts_with_all = ["server", "state_dir", "gpus", "model", "min_memory", "per_gpu"])]
    device_plugin: bool,
}

impl ClusterArgs {
    fn cluster(self) -> Result<Option<Cluster>> {
        let ClusterArgs { image, outboard_image, context, namespace, patch, .. } = self;
        let patch = patch.map(std::path::absolute).transpose()?;
        Ok(image.map(|image| Cluster { image, outboard_image, context, namespace, patch }))
    }
}

/// The job as it was typed, or as it was recorded.
fn describe(args: &Args) -> Result<(Spec, Vec<Input>, usize)> {
    if let Some(Some(job)) = args.resume {
        let typed = !args.command.is_empty() || !args.arg_file.is_empty() || args.replace.is_some();
        ensure!(!typed, "--resume={job} takes the command and inputs from that job; leave them out");
        let store = Store::usual()?;
        let spec = store.job(job)?.spec;
        ensure!(
            spec.kind == "map",
            "job {job} came from `outboard {}`, and cannot be resumed; run it again",
            spec.kind
        );
        let inputs: Vec<Input> = store.tasks(job)?.into_iter().map(|task| task.input).collect();
        let sources = inputs.iter().map(Vec::len).max().with_context(|| format!("job {job} has no inputs"))?;
        return Ok((spec, inputs, sources));
    }
    options::refuse_among_inputs(&args.command)?;
    let sweep = inputs::gather(&args.command, &args.arg_file, args.null)?;
    let folder = std::env::current_dir().context("cannot find the current folder")?;
    let spec = Spec { kind: "map".into(), command: sweep.command, marker: args.replace.clone(), folder };
    Ok((spec, sweep.inputs, sweep.sources))
}

/// GNU parallel's users often quote the whole command, for its shell to split.
fn refuse_shell_line(command: &[OsString]) -> Result<()> {
    let [only] = command else { return Ok(()) };
    ensure!(
        !only.to_string_lossy().contains(' ') || find_program(only.as_ref()).is_some(),
        "the command is one word, and no shell will split it; leave out the quotes, or write sh -c '... \"$1\"' sh {{}}"
    );
    Ok(())
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (spec, inputs, sources) = describe(&args)?;
    let (start, template) = (Instant::now(), Template::parse(&spec.command, sources, spec.marker.as_deref())?);
    template.refuse_inputs_as_code(&inputs)?;
    if args.dry_run {
        (1..).zip(&inputs).try_for_each(|(number, input)| output::line(quoted(&template.expand(input, number, 1))))?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut store = Store::usual()?;
    let resumed = match args.resume {
        Some(None) => store.find(&spec, &inputs)?,
        named => named.flatten(),
    };
    if args.resume.is_some() && resumed.is_none() {
        log::warn!("no earlier job has this command and folder, so every input will run");
    }
    let mut command_line = CommandLine::typed()?;
    if let Some(job) = resumed.filter(|_| !args.new_options) {
        command_line = command_line.resuming(job, &store.setup(job)?.options)?;
    }
    let args = command_line.args()?;
    let kept_options = command_line.to_keep()?;

    let seats = if args.cluster.device_plugin { Vec::new() } else { args.options.seats()? };
    let cluster = args.cluster.cluster()?;
    let program = if let Some(cluster) = &cluster {
        kubernetes::check_reach(&seats)?;
        Fingerprint::of_pods(cluster)
    } else {
        std::env::set_current_dir(&spec.folder).with_context(|| format!("cannot enter {}", spec.folder.display()))?;
        refuse_shell_line(&spec.command)?;
        check_program(&template)?;
        Fingerprint::of_command(&template.fixed_texts())
    };

    let claim = resumed.map_or_else(|| store.create(&spec), |job| store.claim(job))?;
    let if_changed = match args.if_changed {
        None => IfChanged::Stop,
        Some(Action::Keep) => IfChanged::Keep,
        Some(Action::Rerun) => IfChanged::Rerun,
    };
    resume::check_results(&store, &claim, &program, &inputs, if_changed)?;
    store.set_setup(&claim, &Setup { options: kept_options, program })?;
    let tasks = store.enter(&claim, inputs)?;
    let show = match (args.keep_order, args.line_buffer) {
        (true, _) => Show::InOrder,
        (_, true) => Show::Lines,
        _ => Show::Whole,
    };
    let plan = args.options.plan(claim.job, template, tasks, show)?;
    let plan = Plan {
        per_gpu: args.per_gpu.into(),
        at_once: args.jobs.map_or(usize::MAX, |jobs| jobs as usize),
        retries: args.retries,
        tag: args.tag,
        progress: plan.progress && !args.no_progress,
        ..plan
    };
    let summary = match &cluster {
        _ if plan.tasks.is_empty() => runner::print_earlier(&plan, &store)?,
        Some(cluster) => kubernetes::run(&plan, &spec, &seats, cluster, &store)?,
        None => runner::run(&plan, &seats, &store)?,
    };
    drop(claim);
    args.options.conclude(&store, &plan, &summary, start.elapsed())
}
