//! What passes between the user's command and a sweep's pods: files in Secrets one way, and a report the other.
//!
//! The pods' image may hold another release than the user's. So [`SweepFile`] and [`PodReport`] may only gain fields,
//! and the paths here stay as they are.

use std::collections::BTreeSet;
use std::ffi::OsString;

use outboard_jobs::gpus::ChosenGpu;
use outboard_jobs::ids::TaskIndex;
use outboard_jobs::plan::Plan;
use outboard_jobs::records::{Gpu, Outcome, Spec, TaskInput};
use outboard_jobs::words::{pack, unpack};
use outboard_pool::job::Job;
use serde::{Deserialize, Serialize};

/// Where a pod has the files of the sweep's Secrets.
pub const SWEEP_FOLDER: &str = "/.outboard/sweep";
/// Where a pod keeps its records and its cache.
pub const WORK_FOLDER: &str = "/.outboard/work";
/// Where a pod's init container leaves this program.
pub const INSTALLED_PROGRAM: &str = "/.outboard/work/outboard";
/// The exit status of a pod that was told to end, and whose task should run again.
pub const INTERRUPTED_STATUS: u8 = 143;
/// The newest version of [`SweepFile`] that this release reads.
pub const SWEEP_FORMAT: u32 = 2;
/// The version of a [`SweepFile`] that has no columns, which the pods of every release can run.
const FORMAT_WITHOUT_COLUMNS: u32 = 1;

/// What is the same for all pods of a sweep. It holds tokens, so it is not `Debug`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SweepFile {
    /// The version of this structure.
    pub format: u32,
    /// The servers' addresses, with program tokens for the sweep's GPUs and none of the user's own.
    pub servers: Vec<String>,
    /// The GPUs that pods may use.
    pub gpus: Vec<Gpu>,
    /// The tasks' command, with its replacement strings.
    pub command: Vec<OsString>,
    /// The replacement string that `-I` gave.
    pub marker: Option<String>,
    /// The headings of the last values of each input.
    pub columns: Vec<String>,
    /// How many values each input has.
    pub sources: usize,
    /// How many more attempts a task gets after it has failed.
    pub retries: u32,
    /// How long an attempt may run.
    pub timeout_seconds: Option<u64>,
    /// How long a server may be out of reach.
    pub lost_after_seconds: u64,
}

impl SweepFile {
    /// Describes a sweep that runs on `gpus`.
    pub fn new(plan: &Plan, spec: &Spec, gpus: &[ChosenGpu]) -> SweepFile {
        let job = Job {
            id: plan.id_on_servers.clone(),
            servers: gpus.iter().map(|gpu| gpu.address.clone()).collect(),
            choices: gpus.iter().map(ChosenGpu::choice).collect(),
            keep: None,
        };
        let servers: BTreeSet<String> = job.addresses().iter().map(|server| server.with_token()).collect();
        SweepFile {
            format: if spec.columns.is_empty() { FORMAT_WITHOUT_COLUMNS } else { SWEEP_FORMAT },
            servers: servers.into_iter().collect(),
            gpus: gpus.iter().map(|chosen| chosen.gpu.clone()).collect(),
            command: spec.command.clone(),
            marker: spec.marker.clone(),
            columns: spec.columns.clone(),
            sources: plan.tasks.first().map_or(0, |task| task.input.len()),
            retries: plan.retries,
            timeout_seconds: plan.timeout.map(|timeout| timeout.as_secs()),
            lost_after_seconds: plan.lost_after.as_secs(),
        }
    }
}

/// A pod's termination message.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PodReport {
    /// How the last attempt ended, or `None` if the task could not be run.
    pub outcome: Option<Outcome>,
    /// Why the task could not be run. The same would hold for every other task.
    pub fault: Option<String>,
    /// Where the last attempt ran.
    pub gpu: Option<Gpu>,
    /// How many attempts the pod made.
    pub attempts: u32,
    /// The lengths of standard output and standard error, by which the command tells whether the pod's log is whole.
    pub log_bytes: [u64; 2],
}

/// Returns the name of the file in one Secret. Part 0 is the [`SweepFile`], and the later parts hold the tasks.
pub fn file_name(part: usize) -> String {
    if part == 0 { "sweep.json".into() } else { format!("tasks-{part}") }
}

/// Returns the tasks as words: each task's number, and then its values.
pub fn pack_tasks(tasks: &[TaskInput]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for task in tasks {
        bytes.extend(pack(&[task.number.to_string().into()]));
        bytes.extend(pack(&task.input));
    }
    bytes
}

/// Returns one of the tasks that [`pack_tasks`] made `bytes` of.
pub fn unpack_task(bytes: &[u8], index: TaskIndex, source_count: usize) -> Option<TaskInput> {
    let words = unpack(bytes);
    let (number, input) = words.chunks_exact(1 + source_count).nth(index.0)?.split_first()?;
    Some(TaskInput { number: number.to_str()?.parse().ok()?, input: input.into() })
}
