//! Does the work of all streams and graphs, as tasks that wait for other tasks.
//!
//! One thread gives each ready task a slice in turn, so that any may wait for another or for the host. It sleeps
//! when there is none, and naps while all of them are only waiting. Host functions have a thread of their own.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;

use crate::Result;
use crate::run::nested::{self, Child};
use crate::run::{Fault, Grid, Progress};
use crate::state::{self, Context, Guard, Handle, State};
use crate::work::{ValueOp, Work};

const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);

static READY: Condvar = Condvar::new();
static FINISHED: Condvar = Condvar::new();
static TO_HOST: OnceLock<mpsc::Sender<(Option<TaskId>, Work)>> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId(u64);

/// One launch of a graph.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Flight {
    pub number: Handle,
    /// The instance, if kernels can launch it.
    pub exec: Handle,
}

struct Job {
    flight: Flight,
    context: Arc<Context>,
    work: Work,
    /// How many bytes or operations are done.
    done: u64,
    grid: Option<Box<Grid>>,
}

struct Task {
    /// Absent while it runs.
    job: Option<Job>,
    blockers: usize,
    dependents: Vec<TaskId>,
}

/// The tasks that have not finished.
#[derive(Default)]
pub struct Tasks {
    created: u64,
    all: HashMap<TaskId, Task>,
    ready: VecDeque<TaskId>,
    engine_sleeps: bool,
    waiters: usize,
    /// What new tasks are part of.
    flight: Flight,
    /// The instances that kernels have asked to be launched when a flight ends.
    tails: HashMap<Flight, Vec<Handle>>,
}

impl Tasks {
    pub fn add(&mut self, context: &Arc<Context>, work: Work, after: &[TaskId]) -> TaskId {
        self.created += 1;
        let id = TaskId(self.created);
        self.all.insert(id, Task { job: None, blockers: 0, dependents: Vec::new() });
        self.schedule(id, Job { flight: self.flight, context: context.clone(), work, done: 0, grid: None }, after);
        id
    }

    fn schedule(&mut self, id: TaskId, job: Job, after: &[TaskId]) {
        let mut blockers = 0;
        for earlier in after {
            if let Some(earlier) = self.all.get_mut(earlier) {
                earlier.dependents.push(id);
                blockers += 1;
            }
        }
        self.all.entry(id).and_modify(|task| (task.job, task.blockers) = (Some(job), blockers));
        if blockers == 0 {
            self.make_ready(id);
        }
    }

    fn make_ready(&mut self, id: TaskId) {
        self.ready.push_back(id);
        if std::mem::take(&mut self.engine_sleeps) {
            READY.notify_one();
        }
    }

    pub fn is_finished(&self, id: TaskId) -> bool {
        !self.all.contains_key(&id)
    }

    fn finish(&mut self, id: TaskId) {
        for dependent in self.all.remove(&id).map(|task| task.dependents).unwrap_or_default() {
            let Some(task) = self.all.get_mut(&dependent) else { continue };
            task.blockers -= 1;
            if task.blockers == 0 {
                self.make_ready(dependent);
            }
        }
        if self.waiters > 0 {
            FINISHED.notify_all();
        }
    }
}

impl State {
    /// Makes the tasks that `spawn` adds part of a flight.
    pub fn in_flight<T>(&mut self, flight: Flight, spawn: impl FnOnce(&mut State) -> T) -> T {
        let outer = std::mem::replace(&mut self.tasks.flight, flight);
        let spawned = spawn(self);
        self.tasks.flight = outer;
        spawned
    }

    /// Spawns what a job's kernels have launched, one after another, and gives the last task.
    fn spawn_children(&mut self, job: &Job, mut children: Vec<(Child, bool)>) -> Vec<TaskId> {
        let mut after = Vec::new();
        children.sort_by_key(|(_, is_tail)| *is_tail);
        for child in children {
            match child {
                (Child::Kernel(launch), _) => after = vec![self.tasks.add(&job.context, Work::Kernel(launch), &after)],
                // Only a graph's kernels may launch graphs, and only those made for it.
                (Child::Graph(exec), _)
                    if job.flight.number == 0 || !self.exec(exec).is_ok_and(|it| it.is_for_kernels()) =>
                {
                    job.context.fail(CUDA_ERROR_LAUNCH_FAILED)
                }
                (Child::Graph(exec), true) => self.tasks.tails.entry(job.flight).or_default().push(exec),
                (Child::Graph(exec), false) => after = Vec::from_iter(self.spawn_flight(exec, &job.context, after)),
            }
        }
        after
    }
}

fn wait_while(mut state: Guard, pending: impl Fn(&Tasks) -> bool) {
    state.tasks.waiters += 1;
    FINISHED.wait_while(state, |state| pending(&state.tasks)).unwrap_or_else(PoisonError::into_inner).tasks.waiters -=
        1;
}

/// Waits for tasks, or until the context fails, and gives the context's error.
pub fn wait(state: Guard, context: &Context, ids: &[TaskId]) -> Result {
    wait_while(state, |tasks| context.check().is_ok() && !ids.iter().all(|&id| tasks.is_finished(id)));
    context.check()
}

/// Waits even if the context fails, for a task that uses memory which the caller will then have back.
pub fn wait_to_the_end(state: Guard, context: &Context, id: TaskId) -> Result {
    wait_while(state, |tasks| !tasks.is_finished(id));
    context.check()
}

pub fn start() -> std::io::Result<()> {
    let (to_host, calls) = mpsc::channel();
    TO_HOST.get_or_init(|| to_host);
    std::thread::Builder::new().name("sim-host".into()).spawn(move || call_host_functions(&calls))?;
    std::thread::Builder::new().name("sim-engine".into()).spawn(run).map(drop)
}

/// Has a host function called, and then finishes its task if it has one.
pub fn call_on_host(task: Option<TaskId>, work: Work) {
    TO_HOST.get().map(|to_host| to_host.send((task, work)));
}

fn call_host_functions(calls: &mpsc::Receiver<(Option<TaskId>, Work)>) {
    state::IN_HOST_FUNCTION.set(true);
    for (id, work) in calls {
        if let Work::Host(function, data) = work {
            // SAFETY: whoever queued the function vouches for it and for its data.
            unsafe { function(data as *mut _) };
        }
        id.inspect(|&id| state::always().tasks.finish(id));
    }
}

fn run() {
    let mut state = state::always();
    // How many slices in a row have only waited.
    let (mut fruitless, mut nap) = (0, SHORTEST_NAP);
    loop {
        if fruitless >= state.tasks.ready.len() {
            state.tasks.engine_sleeps = true;
            state = match state.tasks.ready.is_empty() {
                true => READY.wait(state).unwrap_or_else(PoisonError::into_inner),
                false => READY.wait_timeout(state, nap).unwrap_or_else(PoisonError::into_inner).0,
            };
            (state.tasks.engine_sleeps, fruitless, nap) = (false, 0, LONGEST_NAP.min(nap * 2));
        }
        let Some(id) = state.tasks.ready.pop_front() else { continue };
        let Some(mut job) = state.tasks.all.get_mut(&id).and_then(|task| task.job.take()) else { continue };
        let (mut after, looped) = (Vec::new(), matches!(job.work, Work::Branch(..)));
        let progress = match &job.work {
            Work::Mark(time, shared) => {
                time.get_or_init(Instant::now);
                // Even in a failed context, since another process may be waiting.
                shared.iter().for_each(|(event, record)| _ = event.reached().fetch_max(*record, SeqCst));
                Progress::Done
            }
            _ if job.context.check().is_err() => Progress::Done,
            Work::Host(..) => {
                call_on_host(Some(id), job.work);
                continue;
            }
            Work::Branch(conditional, bodies) => match bodies.get(conditional.choose()) {
                None => Progress::Done,
                Some(body) => {
                    after = state.in_flight(job.flight, |state| state.spawn_plan(body, &[]));
                    if conditional.kind != CU_GRAPH_COND_TYPE_WHILE {
                        job.work = Work::Nothing;
                    }
                    Progress::Working
                }
            },
            Work::Nothing => Progress::Done,
            Work::Keep { .. } => {
                let tails = state.tasks.tails.remove(&job.flight).unwrap_or_default();
                after = state.spawn_children(&job, tails.into_iter().map(|exec| (Child::Graph(exec), false)).collect());
                if after.is_empty() { Progress::Done } else { Progress::Working }
            }
            _ => {
                drop(state);
                let progress = job.advance();
                let children = job.grid.take_if(|_| progress == Progress::Done).map(|grid| grid.into_children());
                state = state::always();
                after = state.spawn_children(&job, children.unwrap_or_default());
                if after.is_empty() {
                    progress
                } else {
                    job.work = Work::Nothing;
                    Progress::Working
                }
            }
        };
        (fruitless, nap) = if progress == Progress::Waiting { (fruitless + 1, nap) } else { (0, SHORTEST_NAP) };
        if progress == Progress::Done {
            state.tasks.finish(id)
        } else {
            state.tasks.schedule(id, job, &after)
        }
        if looped {
            // A loop whose body needs no slice must not keep callers out.
            drop(state);
            std::thread::yield_now();
            state = state::always();
        }
    }
}

impl Job {
    fn advance(&mut self) -> Progress {
        let broken = |_| Err(Fault(CUDA_ERROR_UNKNOWN, "the simulator itself failed".into()));
        catch_unwind(AssertUnwindSafe(|| self.slice())).unwrap_or_else(broken).unwrap_or_else(|Fault(code, what)| {
            log::info!("fault on simulated GPU {}: {what}", self.context.device);
            self.context.fail(code);
            Progress::Done
        })
    }

    fn slice(&mut self) -> std::result::Result<Progress, Fault> {
        match (&self.work, &mut self.grid) {
            (_, Some(grid)) => grid.advance(),
            // Such a launch is accepted only when unknown kernels are to be skipped.
            (Work::Kernel(launch), _) if launch.function.kernel().obstacle.is_some() => Ok(Progress::Done),
            (Work::Kernel(launch), grid) => match nested::updated(launch) {
                Some(launch) => grid.insert(Box::new(Grid::new(launch, self.flight.exec)?)).advance(),
                None => Ok(Progress::Done),
            },
            (Work::Copy(copy), _) => copy.advance(&mut self.done),
            (Work::Fill(fill), _) => fill.advance(&mut self.done),
            (Work::Values(ops), _) => ValueOp::advance(ops, &mut self.done),
            (Work::AwaitShared(event, record), _) if event.reached().load(SeqCst) < *record => Ok(Progress::Waiting),
            _ => Ok(Progress::Done),
        }
    }
}
