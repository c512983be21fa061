//! What the records say of jobs and their tasks.

use std::ffi::OsString;
use std::path::PathBuf;

use outboard_base::units::wall_clock;
use serde::{Deserialize, Serialize};

use crate::fingerprint::Fingerprint;
use crate::ids::{JobId, TaskNumber};
use crate::inputs::Input;
use crate::stamp::Stamp;

/// Returns the present time as the records hold times, in seconds since 1970.
pub fn now() -> f64 {
    wall_clock().as_secs_f64()
}

/// The command of `outboard` that made a job.
#[derive(Clone, PartialEq)]
pub enum JobKind {
    /// `outboard map`: a task for each input.
    Map,
    /// `outboard each`: a task for each GPU.
    Each,
    /// A command of this name in a later release, which shares the records.
    Unknown(String),
}

impl JobKind {
    /// Returns the command's name, which is also what the records hold.
    pub fn name(&self) -> &str {
        match self {
            JobKind::Map => "map",
            JobKind::Each => "each",
            JobKind::Unknown(name) => name,
        }
    }

    /// Returns the kind that has this name.
    pub(crate) fn from_name(name: String) -> JobKind {
        let mut known = [JobKind::Map, JobKind::Each].into_iter();
        known.find(|kind| kind.name() == name).unwrap_or(JobKind::Unknown(name))
    }
}

/// What identifies a job: `--resume` goes on with an earlier job that agrees in all of this.
pub struct Spec {
    /// The command that made the job.
    pub kind: JobKind,
    /// The tasks' command, with its replacement strings.
    pub command: Vec<OsString>,
    /// The replacement string that `-I` gave in place of `{}`.
    pub marker: Option<String>,
    /// The headings of the last values of each input, which come from a CSV file.
    pub columns: Vec<String>,
    /// The folder that the tasks run in.
    pub folder: PathBuf,
}

/// How a sweep last ran.
pub struct Setup {
    /// The options, as words of `map`'s command line.
    pub options: Vec<OsString>,
    /// The version of the program that the results belong to.
    pub program: Fingerprint,
}

/// The record of a job.
pub struct Job {
    /// The job's number.
    pub id: JobId,
    /// What the job runs.
    pub spec: Spec,
    /// When the job was made, in seconds since 1970.
    pub created: f64,
    /// Whether a command is running the job now.
    pub is_running: bool,
    /// Whether the job's last run was asked to stop.
    pub was_cancelled: bool,
    /// How far the job's tasks have got.
    pub counts: Counts,
}

/// How many of a job's tasks are in each [`State`].
#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    /// The tasks that have yet to run.
    pub pending: u32,
    /// The tasks that are running.
    pub running: u32,
    /// The tasks that have succeeded.
    pub succeeded: u32,
    /// The tasks that have failed.
    pub failed: u32,
}

impl Counts {
    /// Counts `tasks` more in `state`.
    pub(crate) fn add(&mut self, state: State, tasks: u32) {
        match state {
            State::Pending => self.pending += tasks,
            State::Running => self.running += tasks,
            State::Succeeded => self.succeeded += tasks,
            State::Failed => self.failed += tasks,
        }
    }
}

/// The state of a task.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The task has yet to run, or to run again.
    Pending,
    /// An attempt is running.
    Running,
    /// The last attempt succeeded.
    Succeeded,
    /// The last attempt failed, and no other will follow unless the job is resumed.
    Failed,
}

impl State {
    /// Returns the state's name, which is also what the records hold.
    pub fn name(self) -> &'static str {
        match self {
            State::Pending => "pending",
            State::Running => "running",
            State::Succeeded => "succeeded",
            State::Failed => "failed",
        }
    }

    /// Returns the state that has this name. A name that only a later release knows counts as pending.
    pub(crate) fn from_name(name: &str) -> State {
        let mut others = [State::Running, State::Succeeded, State::Failed].into_iter();
        others.find(|state| state.name() == name).unwrap_or(State::Pending)
    }
}

/// A GPU that an attempt ran on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    /// The server's address, without a token.
    pub server: String,
    /// The GPU's number on that server.
    pub index: u32,
    /// The GPU's model.
    pub name: String,
}

/// Returns what messages and listings call `gpus`, such as `gpu1:7462#0 gpu1:7462#1`.
pub fn name_gpus(gpus: &[Gpu]) -> String {
    gpus.iter().map(|gpu| format!("{}#{}", gpu.server, gpu.index)).collect::<Vec<_>>().join(" ")
}

/// How an attempt ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    /// The exit status as a shell gives it, which after a signal is 128 plus the signal's number.
    pub exit_status: Option<i32>,
    /// How long the attempt ran.
    pub seconds: f64,
    /// Why the attempt failed. It is `None` exactly if the attempt succeeded.
    pub error: Option<String>,
}

impl Outcome {
    /// Makes the outcome of an attempt that failed with no exit status.
    pub fn failure(error: impl Into<String>) -> Outcome {
        Outcome { error: Some(error.into()), ..Outcome::default() }
    }

    /// Returns the state of a task whose last attempt ended so.
    pub fn state(&self) -> State {
        if self.error.is_none() { State::Succeeded } else { State::Failed }
    }
}

/// The record of a task. The optional fields describe its last attempt.
pub struct Task {
    /// The task's number.
    pub number: TaskNumber,
    /// The task's input.
    pub input: Input,
    /// The task's state.
    pub state: State,
    /// How many attempts have started, in all runs of the job.
    pub attempts: u32,
    /// The GPUs that the attempt ran on, if they are known.
    pub gpus: Vec<Gpu>,
    /// When the attempt started, in seconds since 1970.
    pub started: Option<f64>,
    /// How long the attempt ran.
    pub seconds: Option<f64>,
    /// The attempt's exit status.
    pub exit_status: Option<i32>,
    /// Why the attempt failed.
    pub error: Option<String>,
    /// The state of the task's files when it succeeded.
    pub stamp: Option<Stamp>,
}

/// A task's number and input, which is all that is needed to run it.
#[derive(Clone)]
pub struct TaskInput {
    /// The task's number.
    pub number: TaskNumber,
    /// The task's input.
    pub input: Input,
}

/// A task that succeeded in an earlier run of its job.
pub struct EarlierTask {
    /// The task.
    pub task: TaskInput,
    /// How many tasks that are still to be run come before it, in the order of the inputs.
    pub pending_before: usize,
}

/// The tasks for a list of inputs, in that list's order.
#[derive(Default)]
pub struct TaskList {
    /// The tasks that are to be run.
    pub pending: Vec<TaskInput>,
    /// The tasks that have succeeded already.
    pub earlier: Vec<EarlierTask>,
}
