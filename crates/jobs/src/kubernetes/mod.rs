//! A sweep as an Indexed Job on the user's cluster, with the same records and output as one that runs here.
//!
//! Each index is one task, whose [`pod`] takes a GPU from the pool and does its own retries. This side makes the Job,
//! and records each pod's result and then deletes the pod. Its [`guard`] removes the Job if this process is killed.

mod collect;
pub(crate) mod frames;
pub(crate) mod kubectl;
mod manifests;
pub mod pod;

use std::io::Write;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use outboard_pool::servers;

use self::collect::{Collector, Launched, News};
use self::kubectl::Kubectl;
use crate::keeper::this_program;
use crate::report::Reporter;
use crate::runner::{Plan, Seat, Summary, on_interrupt};
use crate::store::{self, Spec, Store};

/// Kubernetes allows no more indexes with a limit on each one's failures.
const MAX_TASKS: usize = 100_000;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Cluster {
    pub image: String,
    /// Where pods take the `outboard` program from, if `image` lacks it.
    pub outboard_image: Option<String>,
    pub context: Option<String>,
    pub namespace: Option<String>,
    /// A strategic merge patch for the Job.
    pub patch: Option<PathBuf>,
}

/// Refuses addresses that would mean the pod itself.
pub fn check_reach(seats: &[Seat]) -> Result<()> {
    for Seat { server, .. } in seats {
        ensure!(
            !servers::is_only_local(server),
            "pods cannot reach {server}, which is on this machine only; start that server with --listen and join the \
             address that the cluster can reach, or name other servers with --server"
        );
    }
    Ok(())
}

pub fn run(plan: &Plan, spec: &Spec, seats: &[Seat], cluster: &Cluster, store: &Store) -> Result<Summary> {
    ensure!(plan.tasks.len() <= MAX_TASKS, "a Kubernetes Job takes at most {MAX_TASKS} tasks; split the sweep");
    let kubectl = Kubectl::pin(cluster.context.as_deref(), cluster.namespace.as_deref())?;
    let name = format!("outboard-{}-{}", plan.job, &plan.id[..8]);
    let numbers = plan.tasks.iter().map(|task| task.number).collect();
    let launched = Launched { kubectl, name, records: store.folder().into(), job: plan.job, numbers };
    let (signals, interrupts) = mpsc::channel();
    on_interrupt(move |signal| _ = signals.send(signal))?;

    let guard = this_program().args(["kubernetes", "guard"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut guard = guard.context("cannot start a process")?;
    let mut lifeline = guard.stdin.take().context("the guard has no input")?;
    writeln!(lifeline, "{}", serde_json::to_string(&launched)?)?;
    // It closes its output once it is ready.
    std::io::copy(&mut guard.stdout.take().context("the guard has no output")?, &mut std::io::sink())?;

    let reporter = plan.reporter(store);
    let mut follower = Follower { plan, store, reporter, summary: Summary::default() };
    let mut collector = Collector::new(&launched, store);
    let ended = manifests::create_job(&launched, plan, seats, cluster).and_then(|uid| {
        let Launched { name, kubectl, .. } = &launched;
        follower.reporter.note(format!("started the Job {name} in {kubectl}"));
        let followed = manifests::create_secrets(&launched, &uid, plan, spec, seats)
            .and_then(|()| follower.follow(&mut collector, &interrupts));
        followed.and(collector.wind_up(&mut |news| follower.hear(news)))
    });
    let _ = writeln!(lifeline, "done");
    let _ = guard.wait();
    ended.and(follower.reporter.close()).map(|()| follower.summary)
}

/// The guard's `main`. It is told of a Job on standard input, and winds it up if that closes with no further word.
pub fn guard() -> Result<()> {
    let mut lines = std::io::stdin().lines();
    let launched: Launched = serde_json::from_str(&lines.next().context("the command has gone")??)?;
    let _held = store::hold_back_claims(&launched.records, launched.job)?;
    rustix::stdio::dup2_stdout(std::fs::File::create("/dev/null")?)?;
    if lines.next().is_some() {
        return Ok(());
    }
    Collector::succeeding(&launched, &Store::open(&launched.records)?)?.wind_up(&mut drop)
}

struct Follower<'a> {
    plan: &'a Plan,
    store: &'a Store,
    reporter: Reporter,
    summary: Summary,
}

impl Follower<'_> {
    fn follow(&mut self, collector: &mut Collector, interrupts: &Receiver<i32>) -> Result<()> {
        let mut answered = Instant::now();
        loop {
            match collector.poll(&mut |news| self.hear(news)) {
                Ok(look) => {
                    if let Some(fault) = look.fault {
                        bail!(fault);
                    }
                    if look.finished || self.plan.fail_fast && self.summary.failed > 0 {
                        return Ok(());
                    }
                    answered = Instant::now();
                }
                Err(error) if answered.elapsed() >= self.plan.lost_after => {
                    return Err(anyhow!("{error:#}; add --resume to go on later"));
                }
                Err(error) => self.reporter.note(format!("{error:#}; trying again")),
            }
            if let Ok(signal) = interrupts.recv_timeout(POLL_INTERVAL) {
                self.reporter.note("interrupted; deleting the Job");
                self.summary.signal = Some(signal);
                return Ok(());
            }
        }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Note(text) => self.reporter.note(text),
            News::Ended(place, error) => {
                self.reporter.ended(place, self.plan.output(self.store, place), error.is_none());
                match error {
                    None => self.summary.succeeded += 1,
                    Some(error) => {
                        self.summary.failed += 1;
                        self.reporter.note(format!("{} failed: {error}", self.plan.name(place)));
                    }
                }
            }
        }
    }
}
