//! The part of a sweep that runs in the user's command: making the Job, following it, and removing it.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use outboard_jobs::gpus::ChosenGpu;
use outboard_jobs::interrupt::{Interruption, on_interrupt};
use outboard_jobs::plan::{Plan, Summary};
use outboard_jobs::records::Spec;
use outboard_jobs::report::Reporter;
use outboard_jobs::store::Store;

use super::cluster::{Cluster, ClusterJob};
use super::collect::{Collector, Event, Progress};
use super::guard::Guard;
use super::manifests;
use crate::kubectl::Kubectl;

/// The most indexes that Kubernetes allows in a Job that limits each index's failures.
const MAX_TASKS: usize = 100_000;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Runs the tasks of `plan` as pods that use `gpus`. With no `gpus`, each pod asks the device plugin for one.
pub fn run(plan: &Plan, spec: &Spec, gpus: &[ChosenGpu], cluster: &Cluster, store: &Store) -> Result<Summary> {
    ensure!(plan.tasks.len() <= MAX_TASKS, "a Kubernetes Job takes at most {MAX_TASKS} tasks; split the sweep");
    let job = ClusterJob {
        kubectl: Kubectl::new(cluster.context.as_deref(), cluster.namespace.as_deref())?,
        name: format!("outboard-{}-{}", plan.job, &plan.id_on_servers[..8]),
        records: store.folder().into(),
        job: plan.job,
        tasks: plan.tasks.iter().map(|task| task.number).collect(),
    };
    let (sender, interruptions) = mpsc::channel();
    on_interrupt(store.job_folder(plan.job).cancel_request(), move |interruption| {
        let _ = sender.send(interruption);
    })?;

    let guard = Guard::start(&job)?;
    let mut sweep = RunningSweep {
        plan,
        job: &job,
        collector: Collector::new(&job, store),
        reporter: Reporter::start(plan, store),
        interruptions,
    };
    let ran = sweep.run(spec, gpus, cluster);
    guard.dismiss();
    let summary = sweep.reporter.finish();
    ran.and(summary)
}

struct RunningSweep<'a> {
    plan: &'a Plan,
    job: &'a ClusterJob,
    collector: Collector<'a>,
    reporter: Reporter<'a>,
    interruptions: Receiver<Interruption>,
}

impl RunningSweep<'_> {
    /// Makes the Job and follows it. Once the Job exists, it is removed again whatever happens.
    fn run(&mut self, spec: &Spec, gpus: &[ChosenGpu], cluster: &Cluster) -> Result<()> {
        let uid = manifests::create_job(self.job, self.plan, gpus, cluster)?;
        self.reporter.note(format!("started the Job {} in {}", self.job.name, self.job.kubectl));
        let followed = manifests::create_secrets(self.job, &uid, self.plan, spec, gpus)
            .and_then(|()| self.job.resume())
            .and_then(|()| self.follow());
        let removed = self.collector.remove_job(&mut |event| report(&mut self.reporter, self.plan, event));
        followed.and(removed)
    }

    /// Polls the Job until it has finished, or must be stopped.
    fn follow(&mut self) -> Result<()> {
        let mut last_answered = Instant::now();
        loop {
            match self.collector.poll(&mut |event| report(&mut self.reporter, self.plan, event)) {
                Ok(Progress::Fault(fault)) => bail!(fault),
                Ok(Progress::Finished) => return Ok(()),
                Ok(Progress::Running) if self.plan.fail_fast && self.reporter.summary().failed > 0 => return Ok(()),
                Ok(Progress::Running) => last_answered = Instant::now(),
                Err(error) if last_answered.elapsed() >= self.plan.lost_after => {
                    bail!("{error:#}; add --resume to go on later")
                }
                Err(error) => self.reporter.note(format!("{error:#}; trying again")),
            }
            if let Ok(interruption) = self.interruptions.recv_timeout(POLL_INTERVAL) {
                self.reporter.interrupted(interruption, "deleting the Job");
                return Ok(());
            }
        }
    }
}

fn report(reporter: &mut Reporter, plan: &Plan, event: Event) {
    match event {
        Event::Note(text) => reporter.note(text),
        Event::TaskEnded(task, None) => reporter.task_succeeded(task),
        Event::TaskEnded(task, Some(error)) => {
            reporter.task_failed(task);
            reporter.note(format!("{} failed: {error}", plan.task_name(task)));
        }
    }
}
