//! Reading a Job's pods into the records. A pod is deleted only after its result and log are kept, and deleting it keeps
//! the cost of a look independent of how many tasks have run.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use outboard_base::threads::at_once;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::frames;
use super::kubectl::Kubectl;
use super::manifests::{CONTAINER, LABEL};
use super::pod::{INTERRUPTED, Report};
use crate::store::{self, Outcome, State, Store};

/// How many kubectl processes fetch logs at once.
const FETCHERS: usize = 8;
/// After this long with no pod running, the user is told where to look.
const STALL: Duration = Duration::from_secs(60);

/// A Job on a cluster, and the records that it belongs to.
#[derive(Serialize, Deserialize)]
pub struct Launched {
    pub kubectl: Kubectl,
    pub name: String,
    pub records: PathBuf,
    pub job: u32,
    /// The task of each index.
    pub numbers: Vec<u32>,
}

impl Launched {
    pub fn suspend(&self, suspend: bool) -> Result<()> {
        let patch = format!(r#"--patch={{"spec":{{"suspend":{suspend}}}}}"#);
        self.kubectl.run(&["patch", "job", &self.name, &patch], b"").map(drop)
    }
}

pub enum News {
    /// An index, and its error.
    Ended(usize, Option<String>),
    Note(String),
}

#[derive(Default)]
pub struct Look {
    pub finished: bool,
    /// Why the Job cannot go on.
    pub fault: Option<String>,
}

/// What a pod's status means for its task.
enum Verdict {
    Waiting(Option<String>),
    Running,
    /// It was ended from outside, and Kubernetes makes another.
    Replaced,
    Ended(Report),
    Fault(String),
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).find(|it| it["type"] == kind && it["status"] == status)
}

fn judge(pod: &Value) -> Verdict {
    let status = &pod["status"];
    for container in items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"])) {
        let (waiting, ended, image) =
            (&container["state"]["waiting"], &container["state"]["terminated"], text(&container["image"]));
        if ["ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"].contains(&text(&waiting["reason"])) {
            return Verdict::Fault(format!("the cluster cannot get the image {image}: {}", text(&waiting["message"])));
        }
        if waiting["reason"] == "CreateContainerConfigError" {
            return Verdict::Fault(format!("the cluster cannot make a container: {}", text(&waiting["message"])));
        }
        if ["StartError", "ContainerCannotRun"].contains(&text(&ended["reason"])) {
            return Verdict::Fault(format!(
                "the image {image} cannot run outboard; put the program on its PATH, or name an image that has it with \
                 --outboard-image ({})",
                text(&ended["message"])
            ));
        }
    }
    let container = items(&status["containerStatuses"]).find(|it| it["name"] == CONTAINER);
    let ended = container.map_or(&Value::Null, |it| &it["state"]["terminated"]);
    let disrupted =
        condition(pod, "DisruptionTarget", "True").is_some() || !pod["metadata"]["deletionTimestamp"].is_null();
    match serde_json::from_str(text(&ended["message"])) {
        Ok(Report { fault: Some(fault), .. }) => Verdict::Fault(fault),
        Ok(report @ Report { outcome: Some(_), .. }) => Verdict::Ended(report),
        _ if status["phase"] == "Running" => Verdict::Running,
        _ if status["phase"] != "Succeeded" && status["phase"] != "Failed" => {
            Verdict::Waiting(condition(pod, "PodScheduled", "False").map(|it| text(&it["message"]).into()))
        }
        _ if disrupted || ended.is_null() || ended["exitCode"] == INTERRUPTED => Verdict::Replaced,
        _ => {
            let last_words = text(&ended["message"]).lines().last().unwrap_or_default();
            let error = format!("its pod ended with no result ({}) {last_words}", text(&ended["reason"]));
            let exit_status = ended["exitCode"].as_i64().map(|code| code as i32);
            let outcome = Outcome { exit_status, seconds: 0.0, error: Some(error.trim_end().into()) };
            Verdict::Ended(Report { outcome: Some(outcome), ..Report::default() })
        }
    }
}

pub struct Collector<'a> {
    launched: &'a Launched,
    store: &'a Store,
    /// The pod of each index that is recorded as running.
    running: HashMap<usize, String>,
    settled: HashSet<usize>,
    notes: HashSet<String>,
    active: Instant,
}

impl<'a> Collector<'a> {
    pub fn new(launched: &'a Launched, store: &'a Store) -> Collector<'a> {
        let (running, settled, notes) = Default::default();
        Collector { launched, store, running, settled, notes, active: Instant::now() }
    }

    /// Takes over from a collector that was killed, and wrote these records.
    pub fn succeeding(launched: &'a Launched, store: &'a Store) -> Result<Collector<'a>> {
        let ended =
            store.tasks(launched.job)?.into_iter().filter(|it| matches!(it.state, State::Succeeded | State::Failed));
        let ended: HashSet<u32> = ended.map(|task| task.number).collect();
        let settled = (0..launched.numbers.len()).filter(|index| ended.contains(&launched.numbers[*index])).collect();
        Ok(Collector { settled, ..Collector::new(launched, store) })
    }

    pub fn poll(&mut self, tell: &mut dyn FnMut(News)) -> Result<Look> {
        let Launched { kubectl, name, job, numbers, .. } = self.launched;
        // The Job is read first, so if it has finished, so have the pods that follow.
        let listed = kubectl.run(&["get", "jobs,pods", &format!("--selector={LABEL}={name}"), "--output=json"], b"")?;
        let listed: Value = serde_json::from_slice(&listed).context("kubectl's answer is not JSON")?;
        let (mut look, mut ended, mut spent, mut notes) = (Look::default(), Vec::new(), Vec::new(), Vec::new());
        match items(&listed["items"]).find(|it| it["kind"] == "Job") {
            Some(job) => {
                look.finished = ["Complete", "Failed"].iter().any(|kind| condition(job, kind, "True").is_some())
            }
            None => look.fault = Some(format!("the Job {name} was deleted; add --resume to go on")),
        }
        for pod in items(&listed["items"]).filter(|it| it["kind"] == "Pod") {
            let (metadata, pod_name) = (&pod["metadata"], text(&pod["metadata"]["name"]));
            let index = text(&metadata["annotations"]["batch.kubernetes.io/job-completion-index"]).parse::<usize>();
            let Some(index) = index.ok().filter(|index| *index < numbers.len()) else { continue };
            match judge(pod) {
                // Once its finalizer is gone, the Job has counted it.
                Verdict::Ended(_) if self.settled.contains(&index) => {
                    spent.extend(metadata["finalizers"].is_null().then_some(pod_name))
                }
                _ if self.settled.contains(&index) => {}
                Verdict::Waiting(why) => notes.extend(why.map(|why| format!("a pod is waiting for a node: {why}"))),
                Verdict::Running => self.started(index, pod_name)?,
                Verdict::Replaced if self.running.get(&index).is_some_and(|known| known == pod_name) => {
                    let outcome = Outcome { error: Some("its pod was ended".into()), ..Outcome::default() };
                    self.store.finish(*job, numbers[index], State::Pending, &outcome)?;
                    self.running.remove(&index);
                }
                Verdict::Replaced => {}
                Verdict::Ended(report) => ended.push((index, pod_name, report)),
                Verdict::Fault(fault) => look.fault = Some(fault),
            }
        }
        for batch in ended.chunks(FETCHERS) {
            let logs = at_once(batch, |(_, pod, _)| kubectl.run(&["logs", pod, "--container", CONTAINER], b""));
            for ((index, pod, report), log) in batch.iter().zip(logs) {
                self.settle(*index, pod, report, log, tell)?;
            }
        }
        for pods in spent.chunks(500) {
            kubectl.run(&[&["delete", "pods", "--wait=false", "--ignore-not-found"], pods].concat(), b"")?;
        }
        if self.active.elapsed() > STALL {
            notes.push(format!("no pod is running; `kubectl describe job,pods -l {LABEL}={name}` says why"));
        }
        notes.into_iter().filter(|note| self.notes.insert(note.clone())).map(News::Note).for_each(tell);
        look.finished |= self.settled.len() == numbers.len();
        Ok(look)
    }

    fn started(&mut self, index: usize, pod: &str) -> Result<()> {
        self.active = Instant::now();
        if self.running.insert(index, pod.into()).is_none_or(|known| known != pod) {
            self.store.start(self.launched.job, self.launched.numbers[index], None)?;
        }
        Ok(())
    }

    fn settle(
        &mut self,
        index: usize,
        pod: &str,
        report: &Report,
        log: Result<Vec<u8>>,
        tell: &mut dyn FnMut(News),
    ) -> Result<()> {
        let (job, number) = (self.launched.job, self.launched.numbers[index]);
        let Some(mut outcome) = report.outcome.clone().filter(|_| !self.settled.contains(&index)) else {
            return Ok(());
        };
        self.started(index, pod)?;
        let streams = frames::decode(log.as_deref().unwrap_or_default());
        for (path, bytes) in
            store::logs(self.store.folder(), job, number).iter().zip(&streams).filter(|it| !it.1.is_empty())
        {
            std::fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
        }
        // Output is a task's result as much as its exit status is.
        if outcome.error.is_none() && streams.map(|bytes| bytes.len() as u64) != report.log_bytes {
            let cause = log.map_or_else(
                |error| format!("{error:#}"),
                |_| "the node cut its log; write large results to a volume".into(),
            );
            outcome.error = Some(format!("its output was lost: {cause}"));
        }
        self.store.ran_elsewhere(job, number, report.gpu.as_ref(), report.attempts.max(1))?;
        self.store.finish(job, number, outcome.state(), &outcome)?;
        self.running.remove(&index);
        self.settled.insert(index);
        tell(News::Ended(index, outcome.error));
        Ok(())
    }

    /// Stops the Job, keeps what has finished, and deletes it with its pods and Secrets.
    pub fn wind_up(&mut self, tell: &mut dyn FnMut(News)) -> Result<()> {
        let Launched { kubectl, name, .. } = self.launched;
        // It may never have been made, or be gone.
        let _ = self.launched.suspend(true);
        let delete = ["delete", "job", name, "--ignore-not-found", "--cascade=foreground", "--timeout=90s"];
        let deleted = self.poll(tell).and_then(|_| kubectl.run(&delete, b""));
        deleted.map(drop).with_context(|| format!("the Job may be left in {kubectl}; run `kubectl delete job {name}`"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Spec;

    #[test]
    fn a_task_whose_output_did_not_all_arrive_has_failed() {
        let lines = [frames::encode(0, b"first\n"), frames::encode(1, b"note\n"), frames::encode(0, b"last\n")];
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
        let records = std::env::temp_dir().join(format!("outboard-collect-{}", outboard_pool::job::Job::new_id()));
        let mut store = Store::open(&records).unwrap();
        let spec = Spec { kind: "map".into(), command: vec!["task".into()], marker: None, folder: ".".into() };
        let claim = store.create(&spec).unwrap();
        let tasks = store.enter(&claim, vec![Vec::new(); cases.len()]).unwrap().todo;
        let (kubectl, numbers) = (serde_json::from_str("{}").unwrap(), tasks.iter().map(|it| it.number).collect());
        let launched = Launched { kubectl, name: "job".into(), records, job: claim.job, numbers };

        for (index, (own_error, log, error, kept)) in cases.into_iter().enumerate() {
            let outcome = Some(Outcome { error: own_error.map(Into::into), ..Outcome::default() });
            let (report, mut told) = (Report { outcome, log_bytes: [11, 5], ..Report::default() }, Vec::new());
            Collector::new(&launched, &store).settle(index, "pod", &report, log, &mut |it| told.push(it)).unwrap();
            let task = store.tasks(claim.job).unwrap().swap_remove(index);
            let state = if error.is_some() { State::Failed } else { State::Succeeded };
            assert_eq!((task.state, task.error.as_deref()), (state, error));
            assert!(matches!(&told[..], [News::Ended(at, it)] if *at == index && it.as_deref() == error));
            let [out, _] = store::logs(store.folder(), claim.job, task.number);
            assert_eq!(std::fs::read_to_string(out).unwrap_or_default(), kept);
        }
        std::fs::remove_dir_all(&launched.records).unwrap();
    }
}
