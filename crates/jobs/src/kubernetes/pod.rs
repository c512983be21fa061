//! What runs in a pod: one task of the sweep, under the same runner as on the user's machine.
//!
//! The image may hold another release than the user's, so [`Sweep`] and [`Report`] may only gain fields, and the paths
//! and commands here stay as they are.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use outboard_base::folders;
use outboard_base::text::without_tokens;
use outboard_pool::choose::{Choice, Count, Wanted};
use outboard_pool::job::Job;
use outboard_pool::{Connection, servers};
use outboard_protocol::control::PlaceJob;
use serde::{Deserialize, Serialize};

use crate::inputs::{pack, unpack};
use crate::report::Show;
use crate::runner::{self, Plan, Seat};
use crate::store::{self, Gpu, Outcome, Spec, State, Store, Todo};
use crate::template::Template;

pub(super) const SWEEP: &str = "/.outboard/sweep";
pub(super) const WORK: &str = "/.outboard/work";
pub(super) const INSTALLED: &str = "/.outboard/work/outboard";
/// Where the device plugin mounts this program.
pub(super) const FROM_PLUGIN: &str = "/usr/bin/outboard";
/// The exit status of a pod that was told to end, whose task should run again.
pub(super) const INTERRUPTED: u8 = 143;
const FORMAT: u32 = 1;
/// Kubernetes cuts a termination message at 4,096 bytes.
const MAX_ERROR_CHARS: usize = 600;

/// It holds tokens, so it is not `Debug`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Sweep {
    format: u32,
    servers: Vec<String>,
    gpus: Vec<Gpu>,
    command: Vec<OsString>,
    marker: Option<String>,
    sources: usize,
    retries: u32,
    timeout_seconds: Option<u64>,
    lost_after_seconds: u64,
}

/// The pod's termination message.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Report {
    /// Absent if the task could not be run.
    pub outcome: Option<Outcome>,
    /// Why not. The same would hold for every other task.
    pub fault: Option<String>,
    pub gpu: Option<Gpu>,
    pub attempts: u32,
    /// Of standard output and standard error, to tell whether the pod's log is whole.
    pub log_bytes: [u64; 2],
}

impl Sweep {
    pub fn new(plan: &Plan, spec: &Spec, seats: &[Seat]) -> Sweep {
        // The Secret holds program tokens for the sweep's GPUs, and none of the user's own.
        let job = Job {
            id: plan.id.clone(),
            servers: seats.iter().map(|seat| seat.server.clone()).collect(),
            choices: seats.iter().map(|seat| Choice { server: seat.server.clone(), gpu: seat.gpu.index }).collect(),
            keep: None,
        };
        let servers: std::collections::BTreeSet<_> = job.addresses().iter().map(|server| server.with_token()).collect();
        Sweep {
            format: FORMAT,
            servers: servers.into_iter().collect(),
            gpus: seats.iter().map(|seat| seat.gpu.clone()).collect(),
            command: spec.command.clone(),
            marker: spec.marker.clone(),
            sources: plan.tasks.first().map_or(0, |task| task.input.len()),
            retries: plan.retries,
            timeout_seconds: plan.timeout.map(|time| time.as_secs()),
            lost_after_seconds: plan.lost_after.as_secs(),
        }
    }

    /// The sweep's GPUs that can be reached, the least busy first. Pods that start together begin at different ones.
    /// A pod that has a share from the device plugin takes that GPU, and so stays within its limit.
    fn seats(&self, index: usize) -> Result<Vec<Seat>> {
        let (has_share, start) = (Path::new(folders::MOUNTED_POOL).exists(), Instant::now());
        let pool =
            if has_share { servers::find()? } else { servers::parse_list(&self.servers.join(","), "the sweep")? };
        let mut seats = loop {
            match runner::seats(&pool, &Wanted { count: Count::All, ..Wanted::default() }) {
                Err(_) if start.elapsed().as_secs() < self.lost_after_seconds => {
                    std::thread::sleep(Duration::from_secs(1))
                }
                seats => break seats.context("a pod cannot reach the pool")?,
            }
        };
        let place =
            |seat: &Seat| self.gpus.iter().position(|it| (&it.server, it.index) == (&seat.gpu.server, seat.gpu.index));
        seats.retain(|seat| has_share || place(seat).is_some());
        seats.sort_by_key(|seat| (seat.load, place(seat).map(|place| (place + index) % self.gpus.len())));
        ensure!(!seats.is_empty(), "a pod finds none of the sweep's GPUs");
        Ok(seats)
    }
}

/// The sweep is file 0, and the tasks are cut into the files after it.
pub(super) fn file_name(part: usize) -> String {
    if part == 0 { "sweep.json".into() } else { format!("tasks-{part}") }
}

/// Each task's number, and then its values.
pub(super) fn pack_tasks(tasks: &[Todo]) -> Vec<u8> {
    tasks.iter().flat_map(|task| [pack(&[task.number.to_string().into()]), pack(&task.input)]).flatten().collect()
}

fn read_task(index: usize, sources: usize) -> Option<Todo> {
    let bytes: Vec<u8> =
        (1..).map_while(|part| fs::read(Path::new(SWEEP).join(file_name(part))).ok()).flatten().collect();
    let words = unpack(&bytes);
    let (number, input) = words.chunks_exact(sources + 1).nth(index)?.split_first()?;
    Some(Todo { number: number.to_str()?.parse().ok()?, input: input.into() })
}

/// The init container's `main`: it leaves this program where the task's container finds it.
pub fn install() -> Result<()> {
    fs::copy("/proc/self/exe", INSTALLED).map(drop).with_context(|| format!("cannot write {INSTALLED}"))
}

/// The task container's `main`. `environment` makes a program load the drop-in libraries. Returns the exit status.
pub fn task(environment: Result<Vec<(&'static str, OsString)>>) -> Result<u8> {
    let shorten = |text: &str| without_tokens(text).chars().take(MAX_ERROR_CHARS).collect::<String>();
    let mut report = match environment.and_then(attempt) {
        Ok(Some(report)) => report,
        Ok(None) => return Ok(INTERRUPTED),
        Err(error) => Report { fault: Some(shorten(&format!("{error:#}"))), ..Report::default() },
    };
    if let Some(outcome) = &mut report.outcome {
        outcome.error = outcome.error.as_deref().map(shorten);
    }
    fs::write("/dev/termination-log", serde_json::to_vec(&report)?).context("cannot write the termination message")?;
    Ok(u8::from(report.outcome.is_none_or(|outcome| outcome.error.is_some())))
}

/// `None` if the pod was told to end.
fn attempt(environment: Vec<(&'static str, OsString)>) -> Result<Option<Report>> {
    let index = std::env::var("JOB_COMPLETION_INDEX").ok().and_then(|index| index.parse().ok());
    let index = index.context("this command is for the pods of `outboard map --kubernetes`")?;
    let sweep: Sweep = serde_json::from_slice(&fs::read(Path::new(SWEEP).join(file_name(0)))?)?;
    ensure!(sweep.format <= FORMAT, "the image's outboard is too old for this sweep; put a newer one in it");
    let todo = read_task(index, sweep.sources).context("the sweep's Secrets lack this pod's task")?;
    let (seats, id) = (sweep.seats(index)?, Job::new_id());
    // The server then counts this GPU as busier, in the seconds before the task's first CUDA call.
    let place = PlaceJob { candidates: vec![seats[0].gpu.index], count: 1, job: id.clone() };
    let _ = Connection::open(&seats[0].server).and_then(|mut server| server.ask(&place));

    let store = Store::open(&Path::new(WORK).join("records"))?;
    let template = Template::parse(&sweep.command, sweep.sources, sweep.marker.as_deref())?;
    let claim =
        store.create(&Spec { kind: "map".into(), command: sweep.command, marker: sweep.marker, folder: ".".into() })?;
    store.add(&claim, &todo)?;
    let plan = Plan {
        job: claim.job,
        id,
        template,
        tasks: vec![todo],
        earlier: Vec::new(),
        ranks: false,
        per_gpu: 1,
        at_once: 1,
        retries: sweep.retries,
        timeout: sweep.timeout_seconds.map(Duration::from_secs),
        lost_after: Duration::from_secs(sweep.lost_after_seconds),
        fail_fast: false,
        show: Show::Frames,
        tag: false,
        progress: false,
        environment,
    };
    let summary = runner::run(&plan, &seats, &store)?;
    let task = store.tasks(claim.job)?.pop().context("the task has no record")?;
    if task.state == State::Pending {
        ensure!(summary.signal.is_some(), "a pod has lost every server; add --resume to go on later");
        return Ok(None);
    }
    let log_bytes =
        store::logs(store.folder(), claim.job, task.number).map(|log| log.metadata().map_or(0, |it| it.len()));
    let outcome =
        Outcome { exit_status: task.exit_status, seconds: task.seconds.unwrap_or_default(), error: task.error };
    Ok(Some(Report { outcome: Some(outcome), fault: None, gpu: task.gpu, attempts: task.attempts, log_bytes }))
}
