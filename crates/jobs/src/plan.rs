//! What one run of a job is to do, and how it went.

use std::ffi::OsString;
use std::time::Duration;

use outboard_link::Address;

use crate::ids::{JobId, TaskIndex};
use crate::interrupt::Interruption;
use crate::records::{EarlierTask, TaskInput};
use crate::show::Show;
use crate::template::Template;
use crate::words::quoted;

/// Environment variables, each with its value.
pub type Environment = Vec<(&'static str, OsString)>;

/// How the tasks of a job relate to each other.
#[derive(Clone, Copy, PartialEq)]
pub enum Coupling {
    /// Each task is a program of its own. It may run on any GPU, and may run again.
    Independent,
    /// The tasks are the ranks of one program. Task `n` runs once, on GPU `n`.
    Ranks,
}

/// What each task waits for in the pool's queue.
pub struct Reserving {
    /// How much of each of its GPUs must be free.
    pub memory_bytes: u64,
    /// Whether the task needs its GPUs to itself.
    pub exclusive: bool,
    /// The servers among which the heads are.
    pub servers: Vec<Address>,
    /// What the queue shows as the task's command.
    pub command: String,
}

/// One run of a job.
pub struct Plan {
    /// The job in the records.
    pub job: JobId,
    /// The id by which servers know this run. Independent tasks get ids that begin with it.
    pub id_on_servers: String,
    /// The tasks' command.
    pub template: Template,
    /// The tasks to run. A [`TaskIndex`] is a position in this list.
    pub tasks: Vec<TaskInput>,
    /// The tasks that are not run, and whose output is printed from the records.
    pub earlier: Vec<EarlierTask>,
    /// How the tasks relate to each other.
    pub coupling: Coupling,
    /// How many tasks share each group of GPUs.
    pub slots_per_gpu: usize,
    /// The most tasks at once, if the slots are not the only limit.
    pub max_running: Option<usize>,
    /// What each task waits for, if the tasks go through the pool's queue.
    pub reserving: Option<Reserving>,
    /// How many more attempts a task gets after it has failed.
    pub retries: u32,
    /// How long an attempt may run.
    pub timeout: Option<Duration>,
    /// How long a server may be out of reach before its tasks are ended.
    pub lost_after: Duration,
    /// Whether all tasks are ended as soon as one has failed for good.
    pub fail_fast: bool,
    /// How the tasks' output is printed.
    pub show: Show,
    /// Whether each printed line starts with its task's input or rank.
    pub tag_lines: bool,
    /// Whether there is a progress bar.
    pub show_progress: bool,
    /// The variables that every task gets.
    pub environment: Environment,
}

impl Plan {
    /// Returns the task at `index`.
    pub fn task(&self, index: TaskIndex) -> &TaskInput {
        &self.tasks[index.0]
    }

    /// Returns what messages call a task.
    pub fn task_name(&self, index: TaskIndex) -> String {
        let task = self.task(index);
        match self.coupling {
            Coupling::Ranks => format!("rank {}", index.0),
            Coupling::Independent => format!("task {} ({})", task.number, quoted(&task.input)),
        }
    }
}

/// How one run of a job went. The tasks that it does not count are still pending.
#[derive(Default)]
pub struct Summary {
    /// How many tasks succeeded.
    pub succeeded: usize,
    /// How many tasks failed for good.
    pub failed: usize,
    /// What ended the run early, if anything did.
    pub interruption: Option<Interruption>,
}
