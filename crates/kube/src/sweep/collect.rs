//! Reading a Job's pods into the records.
//!
//! A pod is deleted once its result and log are recorded, so the cost of a poll does not grow with the number of tasks
//! that have run.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use outboard_base::threads::at_once;
use outboard_jobs::ids::{TaskIndex, TaskNumber};
use outboard_jobs::logs::Stream;
use outboard_jobs::records::{Outcome, State};
use outboard_jobs::store::Store;
use serde_json::Value;

use super::cluster::{ClusterJob, JOB_LABEL, TASK_CONTAINER};
use super::exchange::PodReport;
use super::frames;
use super::pod_state::PodState;
use crate::json::{condition, items, text};

/// How many kubectl processes fetch logs at once.
const PARALLEL_FETCHES: usize = 8;
/// How many pods one kubectl process deletes.
const PODS_PER_DELETE: usize = 500;
/// After this long with no pod running, the user is told where to look.
const STALL_TIME: Duration = Duration::from_secs(60);

/// Something that the user should hear of.
pub enum Event {
    /// A task has ended, with this error if it failed.
    TaskEnded(TaskIndex, Option<String>),
    /// A line to print.
    Note(String),
}

/// How far the Job has got.
pub enum Progress {
    /// Some tasks have yet to end.
    Running,
    /// No further task will end.
    Finished,
    /// The Job cannot go on, for this reason.
    Fault(String),
}

/// What a poll has to do after it has gone through the pods.
#[derive(Default)]
struct Findings<'p> {
    /// The pods whose results are to be recorded.
    ended: Vec<(TaskIndex, &'p str, PodReport)>,
    /// The pods that can be deleted.
    deletable: Vec<&'p str>,
    notes: Vec<String>,
    fault: Option<String>,
}

/// Keeps the records up to date with one Job.
pub struct Collector<'a> {
    job: &'a ClusterJob,
    store: &'a Store,
    /// The name of the pod of each task that is recorded as running.
    running: HashMap<TaskIndex, String>,
    /// The tasks whose results are recorded.
    recorded: HashSet<TaskIndex>,
    /// The notes that the user has had, as none is given twice.
    given_notes: HashSet<String>,
    last_pod_seen_running: Instant,
}

impl<'a> Collector<'a> {
    /// Makes the collector of a new Job.
    pub fn new(job: &'a ClusterJob, store: &'a Store) -> Collector<'a> {
        Collector {
            job,
            store,
            running: HashMap::new(),
            recorded: HashSet::new(),
            given_notes: HashSet::new(),
            last_pod_seen_running: Instant::now(),
        }
    }

    /// Makes a collector that goes on from the records of one that was killed.
    pub fn take_over(job: &'a ClusterJob, store: &'a Store) -> Result<Collector<'a>> {
        let mut tasks = store.tasks(job.job)?;
        tasks.retain(|task| matches!(task.state, State::Succeeded | State::Failed));
        let ended: HashSet<TaskNumber> = tasks.iter().map(|task| task.number).collect();
        let indexes = (0..job.tasks.len()).map(TaskIndex);
        let recorded = indexes.filter(|index| ended.contains(&job.tasks[index.0])).collect();
        Ok(Collector { recorded, ..Collector::new(job, store) })
    }

    /// Lists the Job's pods once, records what has changed, and deletes the pods that are no longer needed.
    pub fn poll(&mut self, on_event: &mut dyn FnMut(Event)) -> Result<Progress> {
        let ClusterJob { kubectl, name, .. } = self.job;
        // The Job is read before its pods, so if it is listed as finished, they are too.
        let listed = kubectl.run(&["get", "jobs,pods", &format!("--selector={JOB_LABEL}={name}"), "--output=json"])?;
        let listed: Value = serde_json::from_slice(&listed).context("kubectl's answer is not JSON")?;
        let mut findings = Findings::default();
        for pod in items(&listed["items"]).filter(|object| object["kind"] == "Pod") {
            self.examine_pod(pod, &mut findings)?;
        }

        for batch in findings.ended.chunks(PARALLEL_FETCHES) {
            let logs = at_once(batch, |(_, pod, _)| kubectl.run(&["logs", pod, "--container", TASK_CONTAINER]));
            for ((task, pod, report), log) in batch.iter().zip(logs) {
                self.record_result(*task, pod, report, log, on_event)?;
            }
        }
        for pods in findings.deletable.chunks(PODS_PER_DELETE) {
            kubectl.run(&[&["delete", "pods", "--wait=false", "--ignore-not-found"], pods].concat())?;
        }
        if self.last_pod_seen_running.elapsed() > STALL_TIME {
            findings
                .notes
                .push(format!("no pod is running; `kubectl describe job,pods -l {JOB_LABEL}={name}` says why"));
        }
        for note in findings.notes {
            if self.given_notes.insert(note.clone()) {
                on_event(Event::Note(note));
            }
        }

        if let Some(fault) = findings.fault {
            return Ok(Progress::Fault(fault));
        }
        let Some(job) = items(&listed["items"]).find(|object| object["kind"] == "Job") else {
            return Ok(Progress::Fault(format!("the Job {name} was deleted; add --resume to go on")));
        };
        let has_ended = ["Complete", "Failed"].iter().any(|kind| condition(job, kind, "True").is_some());
        let all_are_recorded = self.recorded.len() == self.job.tasks.len();
        Ok(if has_ended || all_are_recorded { Progress::Finished } else { Progress::Running })
    }

    /// Stops the Job, records what has finished, and deletes the Job with its pods and Secrets.
    pub fn remove_job(&mut self, on_event: &mut dyn FnMut(Event)) -> Result<()> {
        let ClusterJob { kubectl, name, .. } = self.job;
        let may_be_left = || format!("the Job may be left in {kubectl}; run `kubectl delete job {name}`");
        // The Job may never have been made, or be gone.
        let _ = self.job.suspend();
        self.poll(on_event).with_context(may_be_left)?;
        let delete = ["delete", "job", name, "--ignore-not-found", "--cascade=foreground", "--timeout=90s"];
        kubectl.run(&delete).with_context(may_be_left)?;
        Ok(())
    }

    fn examine_pod<'p>(&mut self, pod: &'p Value, findings: &mut Findings<'p>) -> Result<()> {
        let Some(task) = self.task_of(pod) else { return Ok(()) };
        let pod_name = text(&pod["metadata"]["name"]);
        let state = PodState::of(pod);
        if self.recorded.contains(&task) {
            // The Job removes a pod's finalizer when it has counted that pod.
            if matches!(state, PodState::Ended(_)) && pod["metadata"]["finalizers"].is_null() {
                findings.deletable.push(pod_name);
            }
            return Ok(());
        }
        match state {
            PodState::Waiting(None) => {}
            PodState::Waiting(Some(why)) => findings.notes.push(format!("a pod is waiting for a node: {why}")),
            PodState::Running => self.record_start(task, pod_name)?,
            PodState::Replaced => self.record_replacement(task, pod_name)?,
            PodState::Ended(report) => findings.ended.push((task, pod_name, report)),
            PodState::Fault(fault) => findings.fault = Some(fault),
        }
        Ok(())
    }

    fn task_of(&self, pod: &Value) -> Option<TaskIndex> {
        let index = text(&pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]).parse().ok()?;
        (index < self.job.tasks.len()).then_some(TaskIndex(index))
    }

    fn is_recorded_as_running(&self, task: TaskIndex, pod: &str) -> bool {
        self.running.get(&task).is_some_and(|running| running == pod)
    }

    /// Records that `pod` runs `task`, unless that is recorded already.
    fn record_start(&mut self, task: TaskIndex, pod: &str) -> Result<()> {
        self.last_pod_seen_running = Instant::now();
        if !self.is_recorded_as_running(task, pod) {
            self.running.insert(task, pod.into());
            self.store.start_attempt(self.job.job, self.job.tasks[task.0], &[])?;
        }
        Ok(())
    }

    /// Makes `task` pending again, if `pod` is the one that was running it.
    fn record_replacement(&mut self, task: TaskIndex, pod: &str) -> Result<()> {
        if self.is_recorded_as_running(task, pod) {
            let outcome = Outcome::failure("its pod was ended");
            self.store.finish_attempt(self.job.job, self.job.tasks[task.0], State::Pending, &outcome)?;
            self.running.remove(&task);
        }
        Ok(())
    }

    fn record_result(
        &mut self,
        task: TaskIndex,
        pod: &str,
        report: &PodReport,
        log: Result<Vec<u8>>,
        on_event: &mut dyn FnMut(Event),
    ) -> Result<()> {
        // Two pods of one task may end between two polls.
        if self.recorded.contains(&task) {
            return Ok(());
        }
        let Some(mut outcome) = report.outcome.clone() else { return Ok(()) };
        let job = self.job.job;
        let number = self.job.tasks[task.0];
        self.record_start(task, pod)?;

        let saved_bytes = self.save_logs(number, log.as_deref().unwrap_or_default())?;
        // Output is a task's result as much as its exit status is.
        if outcome.error.is_none() && saved_bytes != report.log_bytes {
            let cause = match log {
                Ok(_) => "the node cut its log; write large results to a volume".into(),
                Err(error) => format!("{error:#}"),
            };
            outcome.error = Some(format!("its output was lost: {cause}"));
        }
        self.store.set_remote_attempts(job, number, report.gpu.as_ref(), report.attempts.max(1))?;
        self.store.finish_attempt(job, number, outcome.state(), &outcome)?;
        self.running.remove(&task);
        self.recorded.insert(task);
        on_event(Event::TaskEnded(task, outcome.error));
        Ok(())
    }

    /// Writes a task's logs from its pod's log, and returns their lengths.
    fn save_logs(&self, task: TaskNumber, pod_log: &[u8]) -> Result<[u64; 2]> {
        let logs = self.store.logs(self.job.job, task);
        let streams = frames::decode(pod_log);
        for (stream, bytes) in Stream::BOTH.into_iter().zip(&streams) {
            if !bytes.is_empty() {
                let path = logs.path(stream);
                std::fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        Ok(streams.map(|bytes| bytes.len() as u64))
    }
}

#[cfg(test)]
mod tests {
    use outboard_jobs::records::{JobKind, Spec};

    use super::*;

    #[test]
    fn a_task_whose_output_did_not_all_arrive_has_failed() {
        let lines = [(Stream::Out, "first\n"), (Stream::Err, "note\n"), (Stream::Out, "last\n")];
        let lines = lines.map(|(stream, line)| frames::encode(stream, line.as_bytes()));
        let whole = lines.concat();
        let cut = Some("its output was lost: the node cut its log; write large results to a volume");
        // What the task said of itself, its pod's log, the error that is recorded, and the output that is kept.
        let cases = [
            (None, Ok(whole.clone()), None, "first\nlast\n"),
            (None, Ok(lines[1..].concat()), cut, "last\n"),
            (None, Ok(whole[..whole.len() - 2].into()), cut, "first\n"),
            (None, Err(anyhow::anyhow!("no such pod")), Some("its output was lost: no such pod"), ""),
            (Some("exit status 3"), Ok(lines[2].clone()), Some("exit status 3"), "last\n"),
        ];
        let records = tempfile::tempdir().unwrap();
        let store = Store::open(records.path()).unwrap();
        let spec = Spec {
            kind: JobKind::Map,
            command: vec!["task".into()],
            marker: None,
            columns: Vec::new(),
            folder: ".".into(),
        };
        let claim = store.create(&spec).unwrap();
        let tasks = store.assign_tasks(&claim, vec![Vec::new(); cases.len()]).unwrap().pending;
        let job = ClusterJob {
            kubectl: serde_json::from_str("{}").unwrap(),
            name: "job".into(),
            records: records.path().into(),
            job: claim.job,
            tasks: tasks.iter().map(|task| task.number).collect(),
        };

        for (index, (own_error, log, error, kept)) in cases.into_iter().enumerate() {
            let outcome = Some(Outcome { error: own_error.map(Into::into), ..Outcome::default() });
            let report = PodReport { outcome, log_bytes: [11, 5], ..PodReport::default() };
            let mut told = Vec::new();
            let mut collector = Collector::new(&job, &store);
            collector.record_result(TaskIndex(index), "pod", &report, log, &mut |event| told.push(event)).unwrap();
            let task = store.tasks(claim.job).unwrap().swap_remove(index);
            let state = if error.is_some() { State::Failed } else { State::Succeeded };
            assert_eq!((task.state, task.error.as_deref()), (state, error));
            assert!(matches!(&told[..], [Event::TaskEnded(at, it)] if at.0 == index && it.as_deref() == error));
            let logs = store.logs(claim.job, task.number);
            assert_eq!(std::fs::read_to_string(logs.path(Stream::Out)).unwrap_or_default(), kept);
        }
    }
}
