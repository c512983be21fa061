//! Running a job's tasks on this machine, each with one group of the pool's GPUs.
//!
//! One thread decides everything, from the events of the executors, the servers' watchers and interruptions. An
//! outcome is recorded before it is shown, and before its slot gets another task.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Result, bail};
use outboard_base::units::show_seconds;
use outboard_link::Address;
use outboard_pool::job::Job;

use crate::admission::{Admission, Grant, Waiter};
use crate::executor::{Attempt, Executor, ExecutorEvent, Order};
use crate::gpus::ChosenGpu;
use crate::groups::GpuGroup;
use crate::ids::{GpuIndex, SlotIndex, TaskIndex};
use crate::interrupt::{Interruption, on_interrupt};
use crate::plan::{Coupling, Plan, Summary};
use crate::queue::{Next, Queue};
use crate::records::{Outcome, State, name_gpus};
use crate::report::Reporter;
use crate::servers::{Server, health_of, is_taken, room_of, servers_of};
use crate::store::Store;
use crate::watch::{Health, Status, Watcher};

/// The least time for which a task's session outlives a broken connection.
const SHORTEST_KEEP: Duration = Duration::from_secs(60);

/// How often a task runs again after a failure that was not its own. There is a limit because the task may be what
/// brings its servers down.
const MAX_EXCUSED_FAILURES: u32 = 5;

/// Runs the tasks of `plan` on `groups`, and returns when none is running and no other can start.
pub fn run(plan: &Plan, groups: &[GpuGroup], store: &Store) -> Result<Summary> {
    let (events, received) = mpsc::channel();
    let interruptions = events.clone();
    on_interrupt(store.job_folder(plan.job).cancel_request(), move |interruption| {
        let _ = interruptions.send(Event::Interrupted(interruption));
    })?;
    let mut runner = Runner::new(plan, groups, store, events);
    let ran = runner.run(&received);
    // Dropping an executor waits until its task has ended, so nothing writes to a log while the rest is printed.
    drop(runner.slots);
    let summary = runner.reporter.finish();
    ran.and(summary)
}

/// A server's position in [`Runner::servers`].
#[derive(Clone, Copy)]
struct ServerIndex(usize);

enum Event {
    Executor(SlotIndex, ExecutorEvent),
    /// A server was checked. The slots had asked for this check, to have their failures judged.
    Checked(ServerIndex, Status, Vec<SlotIndex>),
    Admission(SlotIndex, Admission),
    Interrupted(Interruption),
}

#[derive(Default)]
struct Slot {
    /// The slot's process, which is started for its first attempt.
    executor: Option<Executor>,
    attempt: Option<SlotAttempt>,
    /// How many servers have yet to be checked before the attempt's failure is judged.
    awaited_checks: usize,
    /// The slot's place in the pool's queue, while it waits there.
    waiter: Option<Waiter>,
    /// What the pool's queue has granted, until the attempt on it has ended.
    grant: Option<Grant>,
    /// Why the pool's queue has last refused the slot.
    refusal: Option<String>,
}

/// The attempt that holds a slot.
struct SlotAttempt {
    task: TaskIndex,
    /// How the attempt failed. It holds its slot until a check has shown whether its server is there and has room.
    unjudged_failure: Option<Outcome>,
    /// Whether the attempt was told to stop because its server is lost.
    stopped_for_lost_server: bool,
}

/// What most likely made an attempt fail.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Task,
    /// The server has gone, or takes no programs.
    Server,
    /// Other programs hold memory of the GPU.
    CrowdedGpu,
}

/// How often one task has failed in this run.
#[derive(Default)]
struct Failures {
    own: u32,
    excused: u32,
}

struct Runner<'a> {
    plan: &'a Plan,
    store: &'a Store,
    groups: &'a [GpuGroup],
    servers: Vec<Server>,
    slots: Vec<Slot>,
    queue: Queue,
    failures: HashMap<TaskIndex, Failures>,
    events: Sender<Event>,
    reporter: Reporter<'a>,
    /// Whether the running tasks have been told to stop, and no other may start.
    is_stopping: bool,
    /// The head that has last granted GPUs.
    last_head: Option<Address>,
    /// Whether the user has been told that the job waits in the pool's queue, since a task last started.
    has_told_of_waiting: bool,
}

impl<'a> Runner<'a> {
    fn new(plan: &'a Plan, groups: &'a [GpuGroup], store: &'a Store, events: Sender<Event>) -> Runner<'a> {
        let mut servers: Vec<Server> = Vec::new();
        for address in groups.iter().flat_map(GpuGroup::servers) {
            if servers.iter().any(|server| server.address == address) {
                continue;
            }
            let index = ServerIndex(servers.len());
            let events = events.clone();
            let watcher = Watcher::start(address.clone(), plan.id_on_servers.clone(), move |status, slots| {
                let _ = events.send(Event::Checked(index, status, slots));
            });
            servers.push(Server::new(address, watcher));
        }
        let mut queue = Queue::new(plan.tasks.len(), groups.len(), plan.slots_per_gpu, plan.max_running, plan.coupling);
        for (position, group) in groups.iter().enumerate() {
            let is_occupied = group.gpus().iter().any(|gpu| gpu.is_occupied);
            queue.set_usable(GpuIndex(position), plan.reserving.is_some() || !is_occupied);
        }
        for slot in (0..groups.len() * plan.slots_per_gpu).map(SlotIndex) {
            queue.set_admitted(slot, plan.reserving.is_none());
        }
        Runner {
            plan,
            store,
            groups,
            servers,
            slots: std::iter::repeat_with(Slot::default).take(groups.len() * plan.slots_per_gpu).collect(),
            queue,
            failures: HashMap::new(),
            events,
            reporter: Reporter::start(plan, store),
            is_stopping: false,
            last_head: None,
            has_told_of_waiting: false,
        }
    }

    fn run(&mut self, events: &Receiver<Event>) -> Result<()> {
        loop {
            self.fill_slots()?;
            self.queue_for_slots();
            if self.queue.running() == 0 {
                if self.is_stopping || self.queue.waiting() == 0 {
                    return Ok(());
                }
                if self.slots.iter().all(|slot| slot.refusal.is_some()) {
                    bail!("{}", self.slots[0].refusal.take().unwrap_or_default());
                }
                if self.has_lost_every_group() {
                    let time = show_seconds(self.plan.lost_after.as_secs());
                    self.reporter.note(format!("no server has taken tasks for {time}"));
                    return Ok(());
                }
            }
            self.handle(events.recv()?)?;
        }
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Executor(slot, ExecutorEvent::AttemptEnded(outcome)) => self.attempt_ended(slot, outcome)?,
            Event::Executor(slot, ExecutorEvent::Gone) => {
                self.slots[slot.0].executor = None;
                self.attempt_ended(slot, Outcome::failure("the process that ran it was killed"))?;
            }
            Event::Checked(server, status, slots) => {
                self.server_checked(server, status);
                for slot in slots {
                    self.slots[slot.0].awaited_checks -= 1;
                    if self.slots[slot.0].awaited_checks == 0 {
                        self.judge_failure(slot)?;
                    }
                }
            }
            Event::Admission(slot, admission) => self.admission_changed(slot, admission)?,
            Event::Interrupted(interruption) => {
                self.reporter.interrupted(interruption, "ending the tasks that are running");
                self.stop_all(interruption.word());
            }
        }
        Ok(())
    }

    fn group_of(&self, slot: SlotIndex) -> &'a GpuGroup {
        &self.groups[self.queue.gpu_of(slot).0]
    }

    /// Whether every group has a server that has taken no tasks for too long.
    fn has_lost_every_group(&self) -> bool {
        let is_lost = |server: &Server| server.last_up.elapsed() >= self.plan.lost_after;
        self.groups.iter().all(|group| servers_of(group, &self.servers).any(is_lost))
    }

    fn fill_slots(&mut self) -> Result<()> {
        if self.is_stopping {
            return Ok(());
        }
        while let Some((slot, task)) = self.queue.assign() {
            self.start_attempt(slot, task)?;
        }
        Ok(())
    }

    /// Has each slot wait in the pool's queue that could take a task, and no other.
    fn queue_for_slots(&mut self) {
        let Some(reserving) = &self.plan.reserving else { return };
        let in_demand = if self.is_stopping { Vec::new() } else { self.queue.slots_in_demand() };
        for index in (0..self.slots.len()).map(SlotIndex) {
            let group = self.group_of(index);
            let slot = &mut self.slots[index.0];
            if !in_demand.contains(&index) {
                slot.waiter = None;
            } else if slot.waiter.is_none() && slot.refusal.is_none() && slot.grant.is_none() {
                let events = self.events.clone();
                let report = move |admission| drop(events.send(Event::Admission(index, admission)));
                let id = self.plan.id_on_servers.clone() + &Job::new_id();
                slot.waiter = Some(Waiter::start(reserving, group, id, self.last_head.clone(), report));
            }
        }
    }

    fn admission_changed(&mut self, slot: SlotIndex, admission: Admission) -> Result<()> {
        match admission {
            // A slot that has just left the queue may still hear from it.
            _ if self.slots[slot.0].waiter.is_none() => {}
            Admission::Granted(grant) => {
                self.last_head = Some(grant.reservation.head.clone());
                self.slots[slot.0].waiter = None;
                self.slots[slot.0].grant = Some(grant);
                self.queue.set_admitted(slot, true);
                self.fill_slots()?;
                self.queue.set_admitted(slot, false);
            }
            Admission::Waiting(news) => {
                if self.queue.running() == 0 && !std::mem::replace(&mut self.has_told_of_waiting, true) {
                    self.reporter.note(format!("waiting; {news}"));
                }
            }
            Admission::Refused(why) => {
                self.slots[slot.0].waiter = None;
                if self.last_head.is_some() {
                    let gpus = name_gpus(&self.group_of(slot).records());
                    self.reporter.note(format!("starting no tasks on {gpus}: {why}"));
                }
                self.slots[slot.0].refusal = Some(why);
            }
        }
        Ok(())
    }

    fn start_attempt(&mut self, slot: SlotIndex, index: TaskIndex) -> Result<()> {
        let task = self.plan.task(index);
        let group = self.group_of(slot);
        let attempt = Attempt {
            task: task.number,
            command: self.plan.template.expand(&task.input, task.number, slot),
            environment: task_environment(self.plan, index, group, self.slots[slot.0].grant.as_ref()),
            timeout: self.plan.timeout,
        };
        let mut executor = match self.slots[slot.0].executor.take() {
            Some(executor) => executor,
            None => self.start_executor(slot)?,
        };
        self.store.start_attempt(self.plan.job, task.number, &group.records())?;
        executor.send(&Order::Run(attempt));
        self.reporter.attempt_started(index);
        let attempt = SlotAttempt { task: index, unjudged_failure: None, stopped_for_lost_server: false };
        let grant = self.slots[slot.0].grant.take();
        self.slots[slot.0] = Slot { executor: Some(executor), attempt: Some(attempt), grant, ..Slot::default() };
        self.has_told_of_waiting = false;
        Ok(())
    }

    fn start_executor(&self, slot: SlotIndex) -> Result<Executor> {
        let events = self.events.clone();
        Executor::start(self.store.folder(), self.plan.job, &self.plan.environment, move |event| {
            let _ = events.send(Event::Executor(slot, event));
        })
    }

    fn stop_all(&mut self, reason: &str) {
        self.is_stopping = true;
        for executor in self.slots.iter_mut().filter_map(|slot| slot.executor.as_mut()) {
            executor.send(&Order::Stop(reason.into()));
        }
    }

    fn attempt_ended(&mut self, slot: SlotIndex, outcome: Outcome) -> Result<()> {
        // An executor may also go while it has no attempt, or after its attempt has failed.
        let Some(attempt) = &mut self.slots[slot.0].attempt else { return Ok(()) };
        if attempt.unjudged_failure.is_some() {
            return Ok(());
        }
        let task = attempt.task;
        if outcome.error.is_none() {
            self.queue.count_success(self.queue.gpu_of(slot));
            return self.finish_attempt(slot, task, Next::Done, &outcome);
        }
        if self.is_stopping {
            // The task stays pending, for when the job is resumed.
            return self.finish_attempt(slot, task, Next::Retry, &outcome);
        }

        attempt.unjudged_failure = Some(outcome);
        let was_given_up = attempt.stopped_for_lost_server;
        let group = self.group_of(slot);
        if was_given_up || servers_of(group, &self.servers).any(Server::is_down) {
            return self.judge_failure(slot);
        }
        // A server may have gone since its last check, so the judgement waits for a new one of each.
        let mut awaited_checks = 0;
        for server in servers_of(group, &self.servers) {
            if server.watcher.request_check(slot) {
                awaited_checks += 1;
            }
        }
        self.slots[slot.0].awaited_checks = awaited_checks;
        if awaited_checks > 0 { Ok(()) } else { self.judge_failure(slot) }
    }

    /// Decides what becomes of the failed attempt in `slot`, by the last checks of its servers.
    fn judge_failure(&mut self, slot: SlotIndex) -> Result<()> {
        let Some(attempt) = &mut self.slots[slot.0].attempt else { return Ok(()) };
        let Some(mut outcome) = attempt.unjudged_failure.take() else { return Ok(()) };
        let task = attempt.task;
        let (cause, explanation) = match attempt.stopped_for_lost_server {
            // The attempt's error says so already.
            true => (Cause::Server, ""),
            false => self.find_cause(slot, &outcome),
        };
        let error = outcome.error.take().unwrap_or_default() + explanation;
        outcome.error = Some(error.clone());
        if cause != Cause::Server {
            self.queue.count_failure(self.queue.gpu_of(slot));
        }
        let next = self.count_task_failure(task, cause);
        self.finish_attempt(slot, task, next, &outcome)?;

        let name = self.plan.task_name(task);
        let gpus = name_gpus(&self.group_of(slot).records());
        let outlook = if next != Next::Done && !self.is_stopping { "; it will run again" } else { "" };
        self.reporter.note(format!("{name} failed on {gpus}: {error}{outlook}"));
        if next == Next::Done && self.plan.fail_fast && !self.is_stopping {
            self.stop_all(&format!("stopped because {name} failed"));
        }
        Ok(())
    }

    /// Returns the cause of a failure, and what to add to the attempt's error to explain it.
    fn find_cause(&self, slot: SlotIndex, outcome: &Outcome) -> (Cause, &'static str) {
        let has_timed_out = self.plan.timeout.is_some_and(|limit| outcome.seconds >= limit.as_secs_f64());
        let is_crowded = self.queue.is_crowded(self.queue.gpu_of(slot));
        match health_of(self.group_of(slot), &self.servers) {
            Health::Draining => (Cause::Server, ", and its server is draining"),
            Health::Down(_) => (Cause::Server, ", and its server was lost"),
            Health::Up if is_crowded && !has_timed_out => {
                (Cause::CrowdedGpu, ", and other programs hold memory of its GPU")
            }
            Health::Up => (Cause::Task, ""),
        }
    }

    /// Counts a failure against one of the task's two limits, and returns whether and how the task runs again.
    fn count_task_failure(&mut self, task: TaskIndex, cause: Cause) -> Next {
        let failures = self.failures.entry(task).or_default();
        let is_within_limit = if cause == Cause::Task {
            failures.own += 1;
            failures.own <= self.plan.retries
        } else {
            failures.excused += 1;
            failures.excused <= MAX_EXCUSED_FAILURES
        };
        if !is_within_limit || self.plan.coupling == Coupling::Ranks {
            return Next::Done;
        }
        if cause == Cause::CrowdedGpu { Next::MoreMemory } else { Next::Retry }
    }

    /// Records the end of the attempt in `slot`, frees the slot, and reports the task.
    fn finish_attempt(&mut self, slot: SlotIndex, task: TaskIndex, next: Next, outcome: &Outcome) -> Result<()> {
        let state = if next == Next::Done { outcome.state() } else { State::Pending };
        self.store.finish_attempt(self.plan.job, self.plan.task(task).number, state, outcome)?;
        self.slots[slot.0].attempt = None;
        self.slots[slot.0].grant = None;
        self.queue.release(slot, task, next);
        match state {
            State::Succeeded => self.reporter.task_succeeded(task),
            State::Failed => self.reporter.task_failed(task),
            State::Pending | State::Running => self.reporter.attempt_discarded(task),
        }
        Ok(())
    }

    fn server_checked(&mut self, index: ServerIndex, mut status: Status) {
        if self.plan.reserving.is_some() {
            // The pool's queue decides when a GPU is free.
            status.taken.clear();
        }
        // A grant that no task has taken is given back only now, or its slot would ask again without a pause.
        for slot in self.slots.iter_mut().filter(|slot| slot.attempt.is_none()) {
            slot.grant = None;
        }
        if let Some(note) = self.servers[index.0].set_status(status) {
            self.reporter.note(note);
        }
        let server = &self.servers[index.0];
        for (position, group) in self.groups.iter().enumerate().filter(|(_, group)| group.uses(&server.address)) {
            let is_usable = health_of(group, &self.servers) == Health::Up && !is_taken(group, &self.servers);
            self.queue.set_usable(GpuIndex(position), is_usable);
            if let Some(room) = room_of(group, &self.servers) {
                self.queue.set_room(GpuIndex(position), room);
            }
        }
        // Until this limit, the server's tasks may still get their connections back, and hours of work with them.
        if server.is_down() && server.last_answered.elapsed() >= self.plan.lost_after {
            self.stop_attempts_on(index);
        }
    }

    fn stop_attempts_on(&mut self, lost_server: ServerIndex) {
        for slot in (0..self.slots.len()).map(SlotIndex) {
            if self.group_of(slot).uses(&self.servers[lost_server.0].address)
                && let Slot { executor: Some(executor), attempt: Some(attempt), .. } = &mut self.slots[slot.0]
                && !attempt.stopped_for_lost_server
            {
                executor.send(&Order::Stop("its server was lost".into()));
                attempt.stopped_for_lost_server = true;
            }
        }
    }
}

/// Returns the variables that give one task its GPUs, and tell it which task it is.
fn task_environment(plan: &Plan, index: TaskIndex, group: &GpuGroup, grant: Option<&Grant>) -> Vec<(String, String)> {
    // Servers schedule the processes of one id together, so independent tasks need different ids.
    let mut id = plan.id_on_servers.clone();
    if let Some(grant) = grant {
        id.clone_from(&grant.job_id);
    } else if plan.coupling == Coupling::Independent && plan.tasks.len() > 1 {
        id += &Job::new_id();
    }
    // A task whose server is lost is run again elsewhere, so it does not wait as long as a program does.
    let keep = std::env::var_os(outboard_pool::KEEP_VARIABLE).is_none().then_some(plan.lost_after.max(SHORTEST_KEEP));
    let choices = group.gpus().iter().map(ChosenGpu::choice).collect();
    let mut variables = Job { id, servers: group.servers(), choices, keep }.environment();
    variables.push(("OUTBOARD_TASK", plan.task(index).number.to_string()));
    if plan.coupling == Coupling::Ranks {
        variables.extend(["OUTBOARD_RANK", "RANK", "GROUP_RANK"].map(|name| (name, index.0.to_string())));
    }
    variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
}
