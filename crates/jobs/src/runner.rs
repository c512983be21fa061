//! Runs a job's tasks on this machine, each with one GPU of the pool.
//!
//! One thread decides everything, from the events of keepers, watchers and signals. An outcome is recorded before it is
//! shown, and before its slot gets another task.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use outboard_base::units::show_seconds;
use outboard_link::{Address, DEFAULT_GRACE};
use outboard_pool::Connection;
use outboard_pool::choose::{self, Choice, Count, Offer, Wanted};
use outboard_pool::job::Job;
use outboard_protocol::control::Ping;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::keeper::{self, Attempt, Keeper, Order};
use crate::queue::{Next, Queue};
use crate::report::{Output, Reporter, Show, quoted};
use crate::store::{self, Earlier, Gpu, Outcome, State, Store, Todo};
use crate::template::Template;
use crate::watch::{self, Health, Look};

/// How often a task runs again for a fault that was not its own. One that brings servers down must not go on for ever.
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
    seats_among(choose::survey(servers)?, wanted)
}

/// The same for the ranks of one program, whose result depends on their number: "all" needs every server.
pub fn seats_for_ranks(servers: &[Address], wanted: &Wanted) -> Result<Vec<Seat>> {
    if wanted.count != Count::All {
        return seats(servers, wanted);
    }
    let offers = choose::survey(servers)?;
    let missing: Vec<String> = servers.iter().filter(|it| !is_offered(it, &offers)).map(Address::to_string).collect();
    if !missing.is_empty() {
        bail!(
            "without {}, the job would have fewer ranks than the pool has GPUs; try again when the pool is whole, or \
             give the number of ranks with --gpus N",
            missing.join(" and ")
        );
    }
    seats_among(offers, wanted)
}

/// Whether `server` is among `offers`, under this address or another.
fn is_offered(server: &Address, offers: &[Offer]) -> bool {
    if offers.iter().any(|offer| offer.connection.address() == server) {
        return true;
    }
    let Ok(mut connection) = Connection::open(server) else { return false };
    connection.ask(&Ping {}).is_ok() && offers.iter().any(|offer| offer.connection.is_to_same_server(&connection))
}

fn seats_among(mut offers: Vec<Offer>, wanted: &Wanted) -> Result<Vec<Seat>> {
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
    /// What servers know the job by. Tasks that are not one program get ids that begin with it.
    pub id: String,
    pub template: Template,
    pub tasks: Vec<Todo>,
    /// The tasks that are not run, and whose output is printed from the records.
    pub earlier: Vec<Earlier>,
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
        let output = self.output_of(store, &self.tasks[place]);
        if self.tag && self.ranks { Output { tag: format!("[{place}] ").into(), ..output } } else { output }
    }

    fn output_of(&self, store: &Store, Todo { number, input }: &Todo) -> Output {
        let tag = if self.tag { [input.join(OsStr::new(" ")).into_vec(), b"\t".into()].concat() } else { Vec::new() };
        Output { logs: store::logs(store.folder(), self.job, *number), tag }
    }

    /// Starts printing, beginning with what is due of the earlier tasks' output.
    pub(crate) fn reporter(&self, store: &Store) -> Reporter {
        let earlier = self.earlier.iter().map(|it| (it.todo_before, self.output_of(store, &it.task)));
        Reporter::start(self.tasks.len(), earlier.collect(), self.show, self.progress)
    }
}

/// For a job with nothing left to run: prints the earlier tasks' output.
pub fn print_earlier(plan: &Plan, store: &Store) -> Result<Summary> {
    plan.reporter(store).close().map(|()| Summary::default())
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
    /// A look at one of the servers.
    Seen(usize, Look),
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
    /// A failure that is not judged until it is known whether its server is still there, and has room.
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
                watch::start(server.clone(), plan.id.clone(), move |look| _ = events.send(Event::Seen(index, look)));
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
        reporter: plan.reporter(store),
        summary: Summary::default(),
        stopping: false,
    };
    let mut drive = || -> Result<()> {
        while runner.fill_slots()? {
            match received.recv()? {
                Event::Ended(slot, outcome) => runner.ended(slot, outcome)?,
                Event::Seen(server, look) => {
                    runner.seen(server, &look);
                    look.slots.iter().try_for_each(|slot| runner.judge(*slot, &look.health))?;
                }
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
        let id = if plan.ranks || plan.tasks.len() == 1 { plan.id.clone() } else { plan.id.clone() + &Job::new_id() };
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
            if outcome.error.is_some() {
                return self.settle(slot, place, Next::Retry, &outcome);
            }
            self.queue.count_result(self.queue.gpu_of(slot), true);
            return self.settle(slot, place, Next::Done, &outcome);
        }
        self.slots[slot].failure = Some(outcome);
        let server = &self.servers[self.server_of(slot)];
        if lost || matches!(server.health, Health::Down(_)) || server.watcher.send(slot).is_err() {
            return self.judge(slot, &server.health.clone());
        }
        Ok(())
    }

    /// Decides what becomes of a failed attempt. It is not the task's fault if the server has gone or refuses it, and
    /// may not be if other programs hold the GPU's memory.
    fn judge(&mut self, slot: usize, health: &Health) -> Result<()> {
        let (Some(place), Some(mut outcome)) = (self.slots[slot].place, self.slots[slot].failure.take()) else {
            return Ok(());
        };
        let (lost, gpu) = (self.slots[slot].lost, self.seat(slot).gpu.clone());
        let server_failed = lost || *health != Health::Up;
        let timed_out = self.plan.timeout.is_some_and(|limit| outcome.seconds >= limit.as_secs_f64());
        let crowded = !server_failed && !timed_out && self.queue.is_crowded(self.queue.gpu_of(slot));
        let circumstance = match health {
            _ if lost => "",
            Health::Draining => ", and its server is draining",
            Health::Down(_) => ", and its server was lost",
            Health::Up if crowded => ", and other programs hold memory of its GPU",
            Health::Up => "",
        };
        outcome.error = outcome.error.map(|error| error + circumstance);
        if !server_failed {
            self.queue.count_result(self.queue.gpu_of(slot), false);
        }
        let (failures, moves) = self.setbacks.entry(place).or_default();
        let (count, most) = if server_failed || crowded { (moves, MAX_MOVES) } else { (failures, self.plan.retries) };
        *count += 1;
        let next = match *count <= most && !self.plan.ranks {
            true if crowded => Next::MoreMemory,
            true => Next::Retry,
            false => Next::Done,
        };
        self.settle(slot, place, next, &outcome)?;
        let (name, error) = (self.plan.name(place), outcome.error.unwrap_or_default());
        let then = if next != Next::Done && !self.stopping { "; it will run again" } else { "" };
        self.reporter.note(format!("{name} failed on {}#{}: {error}{then}", gpu.server, gpu.index));
        if next == Next::Done && self.plan.fail_fast && !self.stopping {
            self.stop(&format!("stopped because {name} failed"));
        }
        Ok(())
    }

    fn settle(&mut self, slot: usize, place: usize, next: Next, outcome: &Outcome) -> Result<()> {
        let state = if next == Next::Done { outcome.state() } else { State::Pending };
        self.store.finish(self.plan.job, self.plan.tasks[place].number, state, outcome)?;
        self.slots[slot].place = None;
        self.queue.release(slot, place, next);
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

    fn seen(&mut self, index: usize, Look { health, rooms, .. }: &Look) {
        let server = &mut self.servers[index];
        let address = server.address.clone();
        match (&server.health, health) {
            (Health::Up | Health::Draining, Health::Down(why)) => self.reporter.note(format!("lost a server: {why}")),
            (Health::Up | Health::Down(_), Health::Draining) => self.reporter.note(format!("{address} is draining")),
            (Health::Draining | Health::Down(_), Health::Up) => self.reporter.note(format!("{address} is back")),
            _ => {}
        }
        let (up, down) = (*health == Health::Up, matches!(health, Health::Down(_)));
        server.health = health.clone();
        server.usable = if up { Instant::now() } else { server.usable };
        server.answered = if down { server.answered } else { Instant::now() };
        // Until then its tasks may still get their connections back, and hours of work with them.
        let given_up = down && server.answered.elapsed() >= self.plan.lost_after;
        for (slot, state) in self.slots.iter_mut().enumerate() {
            let gpu = self.queue.gpu_of(slot);
            if self.seats[gpu].server == address {
                self.queue.set_usable(gpu, up);
                if let Some((_, room)) = rooms.iter().find(|(index, _)| *index == self.seats[gpu].gpu.index) {
                    self.queue.set_room(gpu, *room);
                }
                if let Some(keeper) = state.keeper.as_mut().filter(|_| given_up && state.place.is_some() && !state.lost)
                {
                    keeper.tell(&Order::Stop("its server was lost".into()));
                    state.lost = true;
                }
            }
        }
    }
}
