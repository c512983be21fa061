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
use crate::run::{Fault, Grid, Progress};
use crate::state::{self, Context, Guard};
use crate::work::{ValueOp, Work};

const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);

static READY: Condvar = Condvar::new();
static FINISHED: Condvar = Condvar::new();
static TO_HOST: OnceLock<mpsc::Sender<(Option<TaskId>, Work)>> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId(u64);

struct Job {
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
}

impl Tasks {
    pub fn add(&mut self, context: &Arc<Context>, work: Work, after: &[TaskId]) -> TaskId {
        self.created += 1;
        let id = TaskId(self.created);
        self.all.insert(id, Task { job: None, blockers: 0, dependents: Vec::new() });
        self.schedule(id, Job { context: context.clone(), work, done: 0, grid: None }, after);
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
                    after = state.spawn_plan(body, &[]);
                    if conditional.kind != CU_GRAPH_COND_TYPE_WHILE {
                        job.work = Work::Nothing;
                    }
                    Progress::Working
                }
            },
            Work::Nothing => Progress::Done,
            _ => {
                drop(state);
                let progress = job.advance();
                state = state::always();
                progress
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
            (Work::Kernel(launch), grid) => grid.insert(Box::new(Grid::new(launch.clone())?)).advance(),
            (Work::Copy(copy), _) => copy.advance(&mut self.done),
            (Work::Fill(fill), _) => fill.advance(&mut self.done),
            (Work::Values(ops), _) => ValueOp::advance(ops, &mut self.done),
            (Work::AwaitShared(event, record), _) if event.reached().load(SeqCst) < *record => Ok(Progress::Waiting),
            _ => Ok(Progress::Done),
        }
    }
}
