//! What runs in a pod: one task of the sweep, under the same runner as on the user's machine.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use outboard_base::folders;
use outboard_base::text::without_tokens;
use outboard_jobs::gpus::{self, ChosenGpu};
use outboard_jobs::groups::GpuGroup;
use outboard_jobs::ids::TaskIndex;
use outboard_jobs::plan::{Coupling, Environment, Plan};
use outboard_jobs::records::{JobKind, Outcome, Spec, State, TaskInput};
use outboard_jobs::runner;
use outboard_jobs::show::Show;
use outboard_jobs::store::Store;
use outboard_jobs::template::Template;
use outboard_link::Address;
use outboard_pool::choose::{Count, Wanted};
use outboard_pool::job::Job;
use outboard_pool::{Connection, servers};
use outboard_protocol::control::PlaceJob;

use super::exchange::{
    self, INSTALLED_PROGRAM, INTERRUPTED_STATUS, PodReport, SWEEP_FOLDER, SWEEP_FORMAT, SweepFile, WORK_FOLDER,
};
use super::frames::FRAMING;

/// The longest error in a report. Kubernetes cuts a termination message at 4,096 bytes.
const MAX_ERROR_CHARS: usize = 600;
const RECONNECT_INTERVAL: Duration = Duration::from_secs(1);

/// Runs as the init container, which leaves this program where the task's container finds it.
pub fn install() -> Result<()> {
    fs::copy("/proc/self/exe", INSTALLED_PROGRAM).with_context(|| format!("cannot write {INSTALLED_PROGRAM}"))?;
    Ok(())
}

/// Runs as the task's container, and returns its exit status.
///
/// `environment` makes a program load the drop-in libraries. If it is an error, the pod reports that to the user.
pub fn run_task(environment: Result<Environment>) -> Result<u8> {
    let mut report = match environment.and_then(run_attempts) {
        Ok(Some(report)) => report,
        Ok(None) => return Ok(INTERRUPTED_STATUS),
        Err(error) => PodReport { fault: Some(fit_for_report(&format!("{error:#}"))), ..PodReport::default() },
    };
    if let Some(outcome) = &mut report.outcome {
        outcome.error = outcome.error.as_deref().map(fit_for_report);
    }
    fs::write("/dev/termination-log", serde_json::to_vec(&report)?).context("cannot write the termination message")?;
    let has_succeeded = report.outcome.is_some_and(|outcome| outcome.error.is_none());
    Ok(if has_succeeded { 0 } else { 1 })
}

fn fit_for_report(error: &str) -> String {
    without_tokens(error).chars().take(MAX_ERROR_CHARS).collect()
}

/// Runs this pod's task. Returns `None` if the pod was told to end first.
fn run_attempts(environment: Environment) -> Result<Option<PodReport>> {
    let index = std::env::var("JOB_COMPLETION_INDEX").ok().and_then(|index| index.parse().ok());
    let index = TaskIndex(index.context("this command is for the pods of `outboard map --kubernetes`")?);
    let sweep: SweepFile = serde_json::from_slice(&read_part(0)?)?;
    ensure!(sweep.format <= SWEEP_FORMAT, "the image's outboard is too old for this sweep; put a newer one in it");
    let task = read_task(index, sweep.sources).context("the sweep's Secrets lack this pod's task")?;
    let gpus = usable_gpus(&sweep, index)?;
    let id_on_servers = Job::new_id();
    announce(&gpus[0], &id_on_servers);

    let store = Store::open(&Path::new(WORK_FOLDER).join("records"))?;
    let template = Template::parse(&sweep.command, sweep.sources, sweep.marker.as_deref(), &sweep.columns)?;
    let spec = Spec {
        kind: JobKind::Map,
        command: sweep.command,
        marker: sweep.marker,
        columns: sweep.columns,
        folder: ".".into(),
    };
    let claim = store.create(&spec)?;
    store.add_task(&claim, &task)?;
    let plan = Plan {
        job: claim.job,
        id_on_servers,
        template,
        tasks: vec![task],
        earlier: Vec::new(),
        coupling: Coupling::Independent,
        slots_per_gpu: 1,
        max_running: Some(1),
        reserving: None,
        retries: sweep.retries,
        timeout: sweep.timeout_seconds.map(Duration::from_secs),
        lost_after: Duration::from_secs(sweep.lost_after_seconds),
        fail_fast: false,
        show: Show::Framed(FRAMING),
        tag_lines: false,
        show_progress: false,
        environment,
    };
    let summary = runner::run(&plan, &GpuGroup::singles(&gpus), &store)?;

    let task = store.tasks(claim.job)?.pop().context("the task has no record")?;
    if task.state == State::Pending {
        ensure!(summary.interruption.is_some(), "a pod has lost every server; add --resume to go on later");
        return Ok(None);
    }
    let seconds = task.seconds.unwrap_or_default();
    Ok(Some(PodReport {
        outcome: Some(Outcome { exit_status: task.exit_status, seconds, error: task.error }),
        fault: None,
        gpu: task.gpus.into_iter().next(),
        attempts: task.attempts,
        log_bytes: store.logs(claim.job, task.number).len_bytes(),
    }))
}

fn read_part(part: usize) -> std::io::Result<Vec<u8>> {
    fs::read(Path::new(SWEEP_FOLDER).join(exchange::file_name(part)))
}

fn read_task(index: TaskIndex, source_count: usize) -> Option<TaskInput> {
    let parts = (1..).map_while(|part| read_part(part).ok());
    let bytes: Vec<u8> = parts.flatten().collect();
    exchange::unpack_task(&bytes, index, source_count)
}

/// Returns the sweep's GPUs that can be reached, the least busy first. There is at least one.
///
/// A pod that has a share from the device plugin takes that GPU instead, and so stays within its limit.
fn usable_gpus(sweep: &SweepFile, index: TaskIndex) -> Result<Vec<ChosenGpu>> {
    let has_share = Path::new(folders::MOUNTED_POOL).exists();
    let pool = if has_share { servers::find()? } else { servers::parse_list(&sweep.servers.join(","), "the sweep")? };
    let mut gpus = wait_for_gpus(&pool, Duration::from_secs(sweep.lost_after_seconds))?;

    let position_in_sweep = |chosen: &ChosenGpu| {
        sweep.gpus.iter().position(|gpu| gpu.server == chosen.gpu.server && gpu.index == chosen.gpu.index)
    };
    if !has_share {
        gpus.retain(|gpu| position_in_sweep(gpu).is_some());
    }
    // Pods that start together see the same loads, so each breaks ties in another order.
    gpus.sort_by_key(|gpu| {
        let rotated_position = position_in_sweep(gpu).map(|position| (position + index.0) % sweep.gpus.len());
        (gpu.load, rotated_position)
    });
    ensure!(!gpus.is_empty(), "a pod finds none of the sweep's GPUs");
    Ok(gpus)
}

/// Returns all GPUs of the servers that answer, and keeps trying for `patience` while none does.
fn wait_for_gpus(pool: &[Address], patience: Duration) -> Result<Vec<ChosenGpu>> {
    let start = Instant::now();
    loop {
        match gpus::choose(pool, &Wanted { count: Count::All, ..Wanted::default() }) {
            Err(_) if start.elapsed() < patience => std::thread::sleep(RECONNECT_INTERVAL),
            chosen => return chosen.context("a pod cannot reach the pool"),
        }
    }
}

/// Has the server count `gpu` as busier already in the seconds before the task's first CUDA call.
fn announce(gpu: &ChosenGpu, id_on_servers: &str) {
    if let Ok(mut server) = Connection::open(&gpu.address) {
        let _ = server.ask(&PlaceJob { candidates: vec![gpu.gpu.index], count: 1, job: id_on_servers.into() });
    }
}
