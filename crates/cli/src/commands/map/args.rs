//! The command line of `outboard map`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::value_parser;
use outboard_jobs::columns::Commas;
use outboard_jobs::ids::JobId;
use outboard_jobs::inputs::Delimiter;
use outboard_jobs::resume::IfChanged;
use outboard_jobs::show::Show;
use outboard_kube::sweep::Cluster;
use outboard_protocol::control::Class;

use crate::fan_out::Options;
use crate::launch::parse_bytes;

#[derive(clap::Args)]
#[command(after_help = "\
In COMMAND, {} is the input, {.} the input without its extension, {/} its file name, {//} its folder, {/.} its bare \
name, {2} the value of the second source, {NAME} that of a column of --from-csv, {#} the task's number and {%} its \
slot. No shell is run.")]
pub struct Args {
    #[command(flatten)]
    pub options: Options,
    /// Read inputs from this file, one to a line; - is standard input
    #[arg(short, long, value_name = "FILE")]
    pub arg_file: Vec<PathBuf>,
    /// Run a task for each row of this CSV file, whose columns the command names as {NAME}; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "replace")]
    pub from_csv: Option<PathBuf>,
    /// With --from-csv, whether a value such as 0,5 has a decimal comma or is kept as it is [default: stop]
    #[arg(long, value_name = "MEANING", requires = "from_csv")]
    pub commas: Option<CommaMeaning>,
    /// Inputs in files and on standard input end with NUL, as from find -print0
    #[arg(short = '0', long)]
    pub null: bool,
    /// Replace this text with the input, and leave all braces alone
    #[arg(short = 'I', long, value_name = "TEXT")]
    pub replace: Option<String>,
    /// How many GPUs each task gets, from one server if any has that many
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    #[arg(conflicts_with = "kubernetes")]
    pub gpus_per_task: u16,
    /// How many tasks share each GPU
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    pub per_gpu: u16,
    /// Have each task wait in the queue until this much of its GPUs is free, such as 20G, and reserve it
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, conflicts_with = "kubernetes")]
    pub memory: Option<u64>,
    /// Have each task wait in the queue until its GPUs are idle, and keep all other programs off them
    #[arg(long, conflicts_with_all = ["kubernetes", "per_gpu"])]
    pub exclusive: bool,
    /// The most tasks at once [default: as many as the GPUs take]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub jobs: Option<u32>,
    /// Run a failed task up to this many more times
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub retries: u32,
    /// Run only what has not succeeded in the last job with this command, or in job JOB, and print all results
    #[arg(long, value_name = "JOB", require_equals = true)]
    pub resume: Option<Option<JobId>>,
    /// With --resume, what to do with results whose program or input file has changed [default: stop]
    #[arg(long, value_name = "ACTION", requires = "resume")]
    pub if_changed: Option<Action>,
    /// With --resume, drop the options that the job ran with
    #[arg(long, requires = "resume")]
    pub new_options: bool,
    /// Print the tasks' output in the order of the inputs
    #[arg(short, long)]
    pub keep_order: bool,
    /// Print lines as they come, and not each task's output whole
    #[arg(long, conflicts_with = "keep_order")]
    pub line_buffer: bool,
    /// Put the input and a tab before each line
    #[arg(long)]
    pub tag: bool,
    /// Show no progress bar
    #[arg(long)]
    pub no_progress: bool,
    /// Print the commands, and run nothing
    #[arg(long, conflicts_with_all = ["resume", "json", "csv", "detach"])]
    pub dry_run: bool,
    /// The program and its arguments, then any of ::: INPUT... and :::: FILE...
    #[arg(required_unless_present = "resume", trailing_var_arg = true)]
    pub command: Vec<OsString>,
    #[command(flatten, next_help_heading = "On a cluster")]
    pub cluster: ClusterArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Action {
    Keep,
    Rerun,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum CommaMeaning {
    Decimal,
    Keep,
}

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// Run the tasks as the pods of an Indexed Job, through kubectl
    #[arg(long, requires = "image", conflicts_with = "line_buffer")]
    pub kubernetes: bool,
    /// The image that holds the command
    #[arg(long, requires = "kubernetes")]
    pub image: Option<String>,
    /// An image with outboard on its PATH, if --image has none
    #[arg(long, value_name = "IMAGE", requires = "kubernetes")]
    pub outboard_image: Option<String>,
    /// kubectl's context [default: the current one]
    #[arg(long, value_name = "NAME", requires = "kubernetes")]
    pub context: Option<String>,
    /// The namespace [default: the context's]
    #[arg(long, value_name = "NAME", requires = "kubernetes")]
    pub namespace: Option<String>,
    /// A patch for the Job, as for `kubectl patch`: volumes, resources, variables. The container is named "task"
    #[arg(long, value_name = "FILE", requires = "kubernetes")]
    pub patch: Option<PathBuf>,
    /// Have each pod ask the cluster for outboard.dev/gpu; you then need no pool, nor outboard in the image
    #[arg(long, requires = "kubernetes", conflicts_with_all = ["server", "state_dir", "gpus", "model", "min_memory", "per_gpu"])]
    pub device_plugin: bool,
}

impl Args {
    /// Returns what ends each input in a file.
    pub fn delimiter(&self) -> Delimiter {
        if self.null { Delimiter::Nul } else { Delimiter::Newline }
    }

    /// Returns what becomes of a CSV file's numbers that have a comma.
    pub fn commas(&self) -> Commas {
        match self.commas {
            None => Commas::Refuse,
            Some(CommaMeaning::Decimal) => Commas::Decimal,
            Some(CommaMeaning::Keep) => Commas::Keep,
        }
    }

    /// Returns what becomes of results that are out of date.
    pub fn if_changed(&self) -> IfChanged {
        match self.if_changed {
            None => IfChanged::Stop,
            Some(Action::Keep) => IfChanged::Keep,
            Some(Action::Rerun) => IfChanged::Rerun,
        }
    }

    /// Returns how the tasks' output is printed.
    pub fn show(&self) -> Show {
        if self.keep_order {
            Show::InOrder
        } else if self.line_buffer {
            Show::Lines
        } else {
            Show::Whole
        }
    }
}

impl ClusterArgs {
    /// Returns the cluster that the tasks run on, or `None` if they run on this machine.
    pub fn cluster(&self, class: Option<Class>) -> Result<Option<Cluster>> {
        let Some(image) = &self.image else { return Ok(None) };
        Ok(Some(Cluster {
            image: image.clone(),
            outboard_image: self.outboard_image.clone(),
            context: self.context.clone(),
            namespace: self.namespace.clone(),
            patch: self.patch.as_ref().map(std::path::absolute).transpose()?,
            class,
        }))
    }
}
