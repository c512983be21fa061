//! The engine, which does the work of all streams and graphs. Each piece of work is a task that waits for other tasks.
//!
//! One thread gives each ready task a time slice in turn, so a kernel may spin until another task or the host writes
//! something. The thread sleeps while no task is ready, and polls ever more slowly while all ready tasks are only
//! waiting. Host functions run on a second thread, since they may block.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;

use crate::Result;
use crate::handle::{ExecId, GraphLaunchId};
use crate::objects::Context;
use crate::raw::HostFunction;
use crate::run::device_runtime::{self, ChildLaunch, ChildWork};
use crate::run::{Fault, Grid, Progress};
use crate::state::{self, State, StateGuard};
use crate::transfer::MemOp;
use crate::work::Work;

const SHORTEST_POLL_INTERVAL: Duration = Duration::from_micros(20);
const LONGEST_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Wakes the engine's thread.
static TASK_READY: Condvar = Condvar::new();
/// Wakes the threads that wait in a driver call.
static TASK_FINISHED: Condvar = Condvar::new();
/// The queue of the thread that runs host functions. Each function comes with the task that its return finishes.
static HOST_QUEUE: OnceLock<mpsc::Sender<(HostFunction, Option<TaskId>)>> = OnceLock::new();

/// The id of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId(u64);

/// The launch of a graph that a task is part of.
#[derive(Clone, Copy)]
pub struct GraphLaunch {
    /// The launch's id.
    pub id: GraphLaunchId,
    /// The executable graph, if kernels may launch it. `cudaGetCurrentGraphExec` returns it.
    pub device_exec: Option<ExecId>,
}

/// A task's work, and how far it has got. The engine takes this out of the task while it runs a time slice.
struct Job {
    graph_launch: Option<GraphLaunch>,
    context: Arc<Context>,
    work: Work,
    /// The bytes of a copy or memset that are done, or the number of memory operations that are.
    done: u64,
    /// The threads of a kernel that has started.
    grid: Option<Box<Grid>>,
}

struct Task {
    /// The job, unless it is running.
    job: Option<Job>,
    /// How many unfinished tasks this one waits for.
    unmet_dependencies: usize,
    /// The tasks that wait for this one.
    dependents: Vec<TaskId>,
}

/// The tasks that have not finished.
#[derive(Default)]
pub struct Tasks {
    created_count: u64,
    unfinished: HashMap<TaskId, Task>,
    /// The tasks that wait for no other, in the order of their turns.
    ready: VecDeque<TaskId>,
    is_engine_asleep: bool,
    /// How many threads wait on `TASK_FINISHED`.
    waiting_threads: usize,
    /// The graph launch that new tasks become part of.
    current_graph_launch: Option<GraphLaunch>,
    /// The graphs that kernels have asked to be launched at the end of each graph launch.
    tail_launches: HashMap<GraphLaunchId, Vec<ExecId>>,
}

impl Tasks {
    /// Adds a task, which runs once the tasks in `after` have finished.
    pub fn add(&mut self, context: &Arc<Context>, work: Work, after: &[TaskId]) -> TaskId {
        self.created_count += 1;
        let id = TaskId(self.created_count);
        self.unfinished.insert(id, Task { job: None, unmet_dependencies: 0, dependents: Vec::new() });
        let job = Job { graph_launch: self.current_graph_launch, context: context.clone(), work, done: 0, grid: None };
        self.schedule(id, job, after);
        id
    }

    /// Puts a job into its task, whose next turn comes once the tasks in `after` have finished.
    fn schedule(&mut self, id: TaskId, job: Job, after: &[TaskId]) {
        let mut unmet_dependencies = 0;
        for earlier in after {
            if let Some(earlier) = self.unfinished.get_mut(earlier) {
                earlier.dependents.push(id);
                unmet_dependencies += 1;
            }
        }
        if let Some(task) = self.unfinished.get_mut(&id) {
            task.job = Some(job);
            task.unmet_dependencies = unmet_dependencies;
        }
        if unmet_dependencies == 0 {
            self.make_ready(id);
        }
    }

    fn make_ready(&mut self, id: TaskId) {
        self.ready.push_back(id);
        if self.is_engine_asleep {
            self.is_engine_asleep = false;
            TASK_READY.notify_one();
        }
    }

    /// Takes out the job whose turn is next.
    fn take_ready(&mut self) -> Option<(TaskId, Job)> {
        let id = self.ready.pop_front()?;
        let job = self.unfinished.get_mut(&id)?.job.take()?;
        Some((id, job))
    }

    /// Returns whether a task has finished.
    pub fn is_finished(&self, id: TaskId) -> bool {
        !self.unfinished.contains_key(&id)
    }

    fn finish(&mut self, id: TaskId) {
        let Some(finished) = self.unfinished.remove(&id) else { return };
        for dependent in finished.dependents {
            let Some(task) = self.unfinished.get_mut(&dependent) else { continue };
            task.unmet_dependencies -= 1;
            if task.unmet_dependencies == 0 {
                self.make_ready(dependent);
            }
        }
        if self.waiting_threads > 0 {
            TASK_FINISHED.notify_all();
        }
    }
}

impl State {
    /// Calls `spawn`, and makes the tasks that it adds part of a graph launch.
    pub fn within_graph_launch<T>(&mut self, launch: Option<GraphLaunch>, spawn: impl FnOnce(&mut State) -> T) -> T {
        let outer = std::mem::replace(&mut self.tasks.current_graph_launch, launch);
        let spawned = spawn(self);
        self.tasks.current_graph_launch = outer;
        spawned
    }

    /// Makes tasks of what a job's kernel has launched, to run one after another. Returns the last, if there is any.
    fn spawn_children(&mut self, parent: &Job, mut children: Vec<ChildLaunch>) -> Vec<TaskId> {
        let mut after = Vec::new();
        children.sort_by_key(|child| child.is_tail);
        for child in children {
            match child.work {
                ChildWork::Kernel(launch) => {
                    after = vec![self.tasks.add(&parent.context, Work::Kernel(launch), &after)];
                }
                ChildWork::Graph(exec) => {
                    // Only a graph's kernels may launch graphs, and only graphs that were instantiated for that.
                    let is_launchable = self.execs.get(exec).is_ok_and(|exec| exec.is_device_launchable());
                    let Some(graph_launch) = parent.graph_launch.filter(|_| is_launchable) else {
                        parent.context.fail(CUDA_ERROR_LAUNCH_FAILED);
                        continue;
                    };
                    if child.is_tail {
                        self.tasks.tail_launches.entry(graph_launch.id).or_default().push(exec);
                    } else {
                        after = Vec::from_iter(self.spawn_graph_launch(exec, &parent.context, after));
                    }
                }
            }
        }
        after
    }

    /// Makes tasks of the tail launches that are due at the end of a job's graph launch. Returns the last, if any.
    fn spawn_tail_launches(&mut self, job: &Job) -> Vec<TaskId> {
        let Some(launch) = job.graph_launch else { return Vec::new() };
        let execs = self.tasks.tail_launches.remove(&launch.id).unwrap_or_default();
        let children = execs.into_iter().map(|exec| ChildLaunch { work: ChildWork::Graph(exec), is_tail: false });
        self.spawn_children(job, children.collect())
    }
}

fn wait_while(mut state: StateGuard, is_pending: impl Fn(&Tasks) -> bool) {
    state.tasks.waiting_threads += 1;
    while is_pending(&state.tasks) {
        state = TASK_FINISHED.wait(state).unwrap_or_else(PoisonError::into_inner);
    }
    state.tasks.waiting_threads -= 1;
}

/// Unlocks the state, and waits until some tasks have finished or their context has failed. Returns its sticky error.
pub fn wait(state: StateGuard, context: &Context, ids: &[TaskId]) -> Result {
    wait_while(state, |tasks| context.check().is_ok() && !ids.iter().all(|&id| tasks.is_finished(id)));
    context.check()
}

/// Like [`wait`], but waits on even if the context fails. This is for a task that uses the caller's pageable memory,
/// which the caller may free as soon as the call returns.
pub fn wait_even_if_failed(state: StateGuard, context: &Context, id: TaskId) -> Result {
    wait_while(state, |tasks| !tasks.is_finished(id));
    context.check()
}

/// Starts the engine's thread, and the thread that runs host functions.
pub fn start() -> std::io::Result<()> {
    let (sender, receiver) = mpsc::channel();
    HOST_QUEUE.get_or_init(|| sender);
    std::thread::Builder::new().name("sim-host".into()).spawn(move || run_host_functions(&receiver))?;
    std::thread::Builder::new().name("sim-engine".into()).spawn(run_tasks)?;
    Ok(())
}

/// Queues a call of a host function. If a task is given, it finishes when the function returns.
pub fn queue_host_function(function: HostFunction, task: Option<TaskId>) {
    if let Some(queue) = HOST_QUEUE.get() {
        // The receiving thread never ends.
        let _ = queue.send((function, task));
    }
}

fn run_host_functions(queue: &mpsc::Receiver<(HostFunction, Option<TaskId>)>) {
    state::IS_HOST_FUNCTION_THREAD.set(true);
    for (function, task) in queue {
        function.call();
        if let Some(task) = task {
            state::lock_for_engine().tasks.finish(task);
        }
    }
}

/// The loop of the engine's thread.
fn run_tasks() {
    let mut state = state::lock_for_engine();
    // How many turns in a row have only waited.
    let mut idle_turns = 0;
    let mut poll_interval = SHORTEST_POLL_INTERVAL;
    loop {
        if idle_turns >= state.tasks.ready.len() {
            state = sleep(state, poll_interval);
            idle_turns = 0;
            poll_interval = LONGEST_POLL_INTERVAL.min(poll_interval * 2);
        }
        let Some((id, job)) = state.tasks.take_ready() else { continue };
        if let Work::Host(function) = job.work
            && job.context.check().is_ok()
        {
            queue_host_function(function, Some(id));
            continue;
        }
        let progress;
        (state, progress) = take_turn(state, id, job);
        if progress == Progress::Waiting {
            idle_turns += 1;
        } else {
            idle_turns = 0;
            poll_interval = SHORTEST_POLL_INTERVAL;
        }
    }
}

/// Sleeps until a task becomes ready. If some are ready but only waiting, sleeps for at most `poll_interval`.
fn sleep(mut state: StateGuard, poll_interval: Duration) -> StateGuard {
    state.tasks.is_engine_asleep = true;
    if state.tasks.ready.is_empty() {
        state = TASK_READY.wait(state).unwrap_or_else(PoisonError::into_inner);
    } else {
        (state, _) = TASK_READY.wait_timeout(state, poll_interval).unwrap_or_else(PoisonError::into_inner);
    }
    state.tasks.is_engine_asleep = false;
    state
}

/// Gives a task one turn, and then finishes it or schedules its next turn.
fn take_turn(mut state: StateGuard, id: TaskId, mut job: Job) -> (StateGuard, Progress) {
    let is_conditional = matches!(job.work, Work::RunConditional(..));
    // The tasks that this turn adds. The task's next turn comes after them.
    let mut spawned = Vec::new();
    let mut progress = Progress::Done;
    match &job.work {
        // A record completes even in a failed context, since another process may be waiting for it.
        Work::CompleteRecord(time, shared_record) => {
            time.get_or_init(Instant::now);
            if let Some(record) = shared_record {
                record.complete();
            }
        }
        _ if job.context.check().is_err() => {}
        Work::Empty => {}
        Work::RunConditional(conditional, bodies) => {
            if let Some(body) = bodies.get(conditional.selected_body()) {
                spawned = state.within_graph_launch(job.graph_launch, |state| state.spawn_plan(body, &[]));
                progress = Progress::Working;
                // Only a loop tests its condition again.
                if conditional.kind != CU_GRAPH_COND_TYPE_WHILE {
                    job.work = Work::Empty;
                }
            }
        }
        Work::EndGraphLaunch { .. } => {
            spawned = state.spawn_tail_launches(&job);
            if !spawned.is_empty() {
                progress = Progress::Working;
            }
        }
        _ => {
            drop(state);
            progress = job.advance();
            let mut children = Vec::new();
            if progress == Progress::Done
                && let Some(grid) = job.grid.take()
            {
                children = grid.into_children();
            }
            state = state::lock_for_engine();
            spawned = state.spawn_children(&job, children);
            // A kernel counts as finished only when all that it launched has finished.
            if !spawned.is_empty() {
                job.work = Work::Empty;
                progress = Progress::Working;
            }
        }
    }
    if progress == Progress::Done {
        state.tasks.finish(id);
    } else {
        state.tasks.schedule(id, job, &spawned);
    }
    if is_conditional {
        // A loop whose body never unlocks the state would keep all driver calls out.
        drop(state);
        std::thread::yield_now();
        state = state::lock_for_engine();
    }
    (state, progress)
}

impl Job {
    /// Runs one time slice. A fault, or a panic in the simulator, becomes the context's sticky error and ends the job.
    fn advance(&mut self) -> Progress {
        let fault = match catch_unwind(AssertUnwindSafe(|| self.run_slice())) {
            Ok(Ok(progress)) => return progress,
            Ok(Err(fault)) => fault,
            Err(_panic) => Fault::new(CUDA_ERROR_UNKNOWN, "the simulator itself failed"),
        };
        log::info!("fault on simulated GPU {}: {}", self.context.device, fault.message);
        self.context.fail(fault.code);
        Progress::Done
    }

    fn run_slice(&mut self) -> std::result::Result<Progress, Fault> {
        if let Some(grid) = &mut self.grid {
            return grid.advance();
        }
        match &self.work {
            // Such a launch is accepted only when unknown kernels are to be skipped.
            Work::Kernel(launch) if launch.function.kernel().unsupported.is_some() => Ok(Progress::Done),
            Work::Kernel(launch) => {
                let Some(launch) = device_runtime::with_updates(launch) else { return Ok(Progress::Done) };
                let device_exec = self.graph_launch.and_then(|launch| launch.device_exec);
                let grid = self.grid.insert(Box::new(Grid::new(launch, device_exec)?));
                grid.advance()
            }
            Work::Memcpy(memcpy) => memcpy.advance(&mut self.done),
            Work::Memset(memset) => memset.advance(&mut self.done),
            Work::MemOps(ops) => MemOp::advance(ops, &mut self.done),
            Work::WaitSharedRecord(record) if !record.is_complete() => Ok(Progress::Waiting),
            _ => Ok(Progress::Done),
        }
    }
}
