//! Runs a job's tasks on this machine, each with one GPU of the pool.
//!
//! One thread decides everything, from the events of keepers, watchers and signals. An outcome is recorded before it is
//! shown, and before its slot gets another task.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use outboard_link::{Address, DEFAULT_GRACE};
use outboard_pool::choose::{self, Choice, Wanted};
use outboard_pool::job::Job;
use outboard_pool::units::show_seconds;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::keeper::{self, Attempt, Keeper, Order};
use crate::queue::Queue;
use crate::report::{Output, Reporter, Show, quoted};
use crate::store::{self, Gpu, Outcome, State, Store, Todo};
use crate::template::Template;
use crate::watch::{self, Health};

/// A task that brings servers down must not go round the pool for ever.
const MAX_MOVES: u32 = 5;

/// A GPU that takes tasks.
#[derive(Clone)]
pub struct Seat {
    pub server: Address,
    pub gpu: Gpu,
    /// Whether it is simulated, and its programs when it was chosen. Lower is better.
    pub load: (bool, u32),
}

/// The GPUs that `wanted` describes, the least busy first. Servers that do not answer are skipped with a warning.
pub fn seats(servers: &[Address], wanted: &Wanted) -> Result<Vec<Seat>> {
    let mut offers = choose::survey(servers)?;
    let choices = choose::choose(&mut offers, wanted, &Job::new_id())?;
    let seat = |Choice { server, gpu }| {
        let offer = offers.iter().find(|offer| *offer.connection.address() == server)?;
        let found = offer.gpus.iter().find(|it| it.index == gpu)?;
        let gpu = Gpu { server: server.to_string(), index: gpu, name: found.card.name.clone() };
        Some(Seat { server, gpu, load: (found.card.simulated, found.sessions + found.expected) })
    };
    let mut seats: Vec<_> = choices.into_iter().filter_map(seat).collect();
    seats.sort_by_key(|seat| seat.load);
    Ok(seats)
}

pub struct Plan {
    pub job: u32,
    /// What servers know the job by, if its tasks are one program.
    pub id: String,
    pub template: Template,
    pub tasks: Vec<Todo>,
    /// The tasks are the ranks of one program: the first runs on the first GPU and nowhere else, and so on.
    pub ranks: bool,
    pub per_gpu: usize,
    pub at_once: usize,
    pub retries: u32,
    pub timeout: Option<Duration>,
    /// How long a server may be out of reach before its tasks are ended.
    pub lost_after: Duration,
    pub fail_fast: bool,
    pub show: Show,
    pub tag: bool,
    pub progress: bool,
    /// For every task.
    pub environment: Vec<(&'static str, OsString)>,
}

impl Plan {
    pub(crate) fn name(&self, place: usize) -> String {
        let Todo { number, input } = &self.tasks[place];
        if self.ranks { format!("rank {place}") } else { format!("task {number} ({})", quoted(input)) }
    }

    pub(crate) fn output(&self, store: &Store, place: usize) -> Output {
        let Todo { number, input } = &self.tasks[place];
        let tag = match (self.tag, self.ranks) {
            (false, _) => Vec::new(),
            (true, true) => format!("[{place}] ").into(),
            (true, false) => [input.join(OsStr::new(" ")).into_vec(), b"\t".into()].concat(),
        };
        Output { logs: store::logs(store.folder(), self.job, *number), tag }
    }
}

#[derive(Default)]
pub struct Summary {
    pub succeeded: usize,
    pub failed: usize,
    /// The signal that ended the run.
    pub signal: Option<i32>,
}

/// Passes on the first SIGINT or SIGTERM. A second one ends the process at once, and keepers then kill their tasks.
pub(crate) fn on_interrupt(first: impl FnOnce(i32) + Send + 'static) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    std::thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            first(signal);
        }
        signals.forever().try_for_each(signal_hook::low_level::emulate_default_handler)
    });
    Ok(())
}

enum Event {
    /// With no outcome, the slot's keeper has gone.
    Ended(usize, Option<Outcome>),
    /// A server's health, and the slot that asked for it.
    Seen(usize, Health, Option<usize>),
    Signal(i32),
}

struct Server {
    address: Address,
    watcher: Sender<usize>,
    health: Health,
    /// When it was last `Up`, and when it last answered at all.
    usable: Instant,
    answered: Instant,
}

#[derive(Default)]
struct Slot {
    keeper: Option<Keeper>,
    place: Option<usize>,
    /// A failure that is not judged until it is known whether its server is still there.
    failure: Option<Outcome>,
    /// Its task was told to stop because its server is lost.
    lost: bool,
}

struct Runner<'a> {
    plan: &'a Plan,
    store: &'a Store,
    seats: &'a [Seat],
    servers: Vec<Server>,
    slots: Vec<Slot>,
    queue: Queue,
    /// Failures and moves, by place.
    setbacks: HashMap<usize, (u32, u32)>,
    events: Sender<Event>,
    reporter: Reporter,
    summary: Summary,
    stopping: bool,
}

pub fn run(plan: &Plan, seats: &[Seat], store: &Store) -> Result<Summary> {
    let (events, received) = mpsc::channel();
    let signals = events.clone();
    on_interrupt(move |signal| _ = signals.send(Event::Signal(signal)))?;
    let mut servers: Vec<Server> = Vec::new();
    for Seat { server, .. } in seats {
        if servers.iter().all(|known| known.address != *server) {
            let (index, events, now) = (servers.len(), events.clone(), Instant::now());
            let watcher =
                watch::start(server.clone(), move |health, slot| _ = events.send(Event::Seen(index, health, slot)));
            servers.push(Server { address: server.clone(), watcher, health: Health::Up, usable: now, answered: now });
        }
    }
    let mut runner = Runner {
        plan,
        store,
        seats,
        servers,
        slots: std::iter::repeat_with(Slot::default).take(seats.len() * plan.per_gpu).collect(),
        queue: Queue::new(plan.tasks.len(), seats.len(), plan.per_gpu, plan.at_once, plan.ranks),
        setbacks: HashMap::new(),
        events,
        reporter: Reporter::start(plan.tasks.len(), plan.show, plan.progress),
        summary: Summary::default(),
        stopping: false,
    };
    let mut drive = || -> Result<()> {
        while runner.fill_slots()? {
            match received.recv()? {
                Event::Ended(slot, outcome) => runner.ended(slot, outcome)?,
                Event::Seen(server, health, None) => runner.seen(server, health),
                Event::Seen(_, health, Some(slot)) => runner.judge(slot, &health)?,
                Event::Signal(signal) => {
                    runner.summary.signal = Some(signal);
                    runner.reporter.note("interrupted; ending the tasks that are running");
                    runner.stop("interrupted");
                }
            }
        }
        Ok(())
    };
    let driven = drive();
    drop(runner.slots);
    driven.and(runner.reporter.close()).map(|()| runner.summary)
}

impl Runner<'_> {
    fn seat(&self, slot: usize) -> &Seat {
        &self.seats[self.queue.gpu_of(slot)]
    }

    fn server_of(&self, slot: usize) -> usize {
        self.servers.iter().position(|server| server.address == self.seat(slot).server).unwrap_or_default()
    }

    /// Starts what can start, and says whether there is anything to wait for.
    fn fill_slots(&mut self) -> Result<bool> {
        while let Some((slot, place)) = (!self.stopping).then(|| self.queue.next()).flatten() {
            self.start(slot, place)?;
        }
        if self.queue.running() > 0 || self.stopping || self.queue.waiting() == 0 {
            return Ok(self.queue.running() > 0);
        }
        let hopeless = self.servers.iter().all(|server| server.usable.elapsed() >= self.plan.lost_after);
        if hopeless {
            self.reporter
                .note(format!("no server has taken tasks for {}", show_seconds(self.plan.lost_after.as_secs())));
        }
        Ok(!hopeless)
    }

    fn start(&mut self, slot: usize, place: usize) -> Result<()> {
        let (plan, Seat { server, gpu, .. }) = (self.plan, self.seat(slot).clone());
        let Todo { number, input } = &plan.tasks[place];
        // Servers schedule the processes of one id together.
        let id = if plan.ranks || plan.tasks.len() == 1 { plan.id.clone() } else { Job::new_id() };
        let choices = vec![Choice { server: server.clone(), gpu: gpu.index }];
        let mut environment =
            Job { id, servers: vec![server], choices, keep: Some(plan.lost_after).filter(|it| *it > DEFAULT_GRACE) }
                .environment();
        environment.push(("OUTBOARD_TASK", number.to_string()));
        if plan.ranks {
            environment.extend(["OUTBOARD_RANK", "RANK", "GROUP_RANK"].map(|name| (name, place.to_string())));
        }
        let environment = environment.into_iter().map(|(name, value)| (name.into(), value)).collect();
        let command = plan.template.expand(input, *number, slot + 1);

        let mut keeper = self.slots[slot].keeper.take().map_or_else(|| self.new_keeper(slot), Ok)?;
        self.store.start(plan.job, *number, Some(&gpu))?;
        keeper.tell(&Order::Run(Attempt { number: *number, command, environment, timeout: plan.timeout }));
        self.reporter.started(place, plan.output(self.store, place));
        self.slots[slot] = Slot { keeper: Some(keeper), place: Some(place), failure: None, lost: false };
        Ok(())
    }

    fn new_keeper(&self, slot: usize) -> Result<Keeper> {
        let mut command = keeper::this_program();
        command.arg(keeper::COMMAND).arg(self.store.folder()).arg(self.plan.job.to_string());
        // A task's one GPU is its device 0, which a mask meant for this machine's cards would hide.
        command.envs(self.plan.environment.iter().cloned()).env_remove("CUDA_VISIBLE_DEVICES");
        let events = self.events.clone();
        Keeper::start(command, move |outcome| _ = events.send(Event::Ended(slot, outcome)))
    }

    fn stop(&mut self, why: &str) {
        self.stopping = true;
        for keeper in self.slots.iter_mut().filter_map(|slot| slot.keeper.as_mut()) {
            keeper.tell(&Order::Stop(why.into()));
        }
    }

    fn ended(&mut self, slot: usize, outcome: Option<Outcome>) -> Result<()> {
        let outcome = outcome.unwrap_or_else(|| {
            self.slots[slot].keeper = None;
            Outcome { error: Some("the process that ran it was killed".into()), ..Outcome::default() }
        });
        let Slot { place: Some(place), failure: None, lost, .. } = self.slots[slot] else { return Ok(()) };
        if outcome.error.is_none() || self.stopping {
            let state = if outcome.error.is_none() { State::Succeeded } else { State::Pending };
            return self.settle(slot, place, state, &outcome);
        }
        self.slots[slot].failure = Some(outcome);
        let server = &self.servers[self.server_of(slot)];
        if lost || matches!(server.health, Health::Down(_)) || server.watcher.send(slot).is_err() {
            return self.judge(slot, &server.health.clone());
        }
        Ok(())
    }

    /// Decides what becomes of a failed attempt. It is not the task's fault if the server has gone or refuses it.
    fn judge(&mut self, slot: usize, health: &Health) -> Result<()> {
        let (Some(place), Some(mut outcome)) = (self.slots[slot].place, self.slots[slot].failure.take()) else {
            return Ok(());
        };
        let (lost, gpu) = (self.slots[slot].lost, self.seat(slot).gpu.clone());
        let blameless = lost || *health != Health::Up;
        if blameless && !lost {
            let what = if *health == Health::Draining { "is draining" } else { "was lost" };
            outcome.error = outcome.error.map(|error| format!("{error}, and its server {what}"));
        }
        let (failures, moves) = self.setbacks.entry(place).or_default();
        let (count, most) = if blameless { (moves, MAX_MOVES) } else { (failures, self.plan.retries) };
        *count += 1;
        let again = *count <= most && !self.plan.ranks;
        self.settle(slot, place, if again { State::Pending } else { State::Failed }, &outcome)?;
        let (name, error) = (self.plan.name(place), outcome.error.unwrap_or_default());
        let then = if again && !self.stopping { "; it will run again" } else { "" };
        self.reporter.note(format!("{name} failed on {}#{}: {error}{then}", gpu.server, gpu.index));
        if !again && self.plan.fail_fast && !self.stopping {
            self.stop(&format!("stopped because {name} failed"));
        }
        Ok(())
    }

    fn settle(&mut self, slot: usize, place: usize, state: State, outcome: &Outcome) -> Result<()> {
        self.store.finish(self.plan.job, self.plan.tasks[place].number, state, outcome)?;
        self.slots[slot].place = None;
        self.queue.release(slot, (state == State::Pending).then_some(place));
        match state {
            State::Succeeded => self.summary.succeeded += 1,
            State::Failed => self.summary.failed += 1,
            _ => {
                self.reporter.dropped(place);
                return Ok(());
            }
        }
        self.reporter.ended(place, self.plan.output(self.store, place), state == State::Succeeded);
        Ok(())
    }

    fn seen(&mut self, index: usize, health: Health) {
        let server = &mut self.servers[index];
        let address = server.address.clone();
        match (&server.health, &health) {
            (Health::Up | Health::Draining, Health::Down(why)) => self.reporter.note(format!("lost a server: {why}")),
            (Health::Up | Health::Down(_), Health::Draining) => self.reporter.note(format!("{address} is draining")),
            (Health::Draining | Health::Down(_), Health::Up) => self.reporter.note(format!("{address} is back")),
            _ => {}
        }
        let (up, down) = (health == Health::Up, matches!(health, Health::Down(_)));
        server.health = health;
        server.usable = if up { Instant::now() } else { server.usable };
        server.answered = if down { server.answered } else { Instant::now() };
        // Until then its tasks may still get their connections back, and hours of work with them.
        let given_up = down && server.answered.elapsed() >= self.plan.lost_after;
        for (slot, state) in self.slots.iter_mut().enumerate() {
            let gpu = self.queue.gpu_of(slot);
            if self.seats[gpu].server == address {
                self.queue.set_usable(gpu, up);
                if let Some(keeper) = state.keeper.as_mut().filter(|_| given_up && state.place.is_some() && !state.lost)
                {
                    keeper.tell(&Order::Stop("its server was lost".into()));
                    state.lost = true;
                }
            }
        }
    }
}
