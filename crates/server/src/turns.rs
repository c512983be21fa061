//! Joins the scheduler to the world: it is told what the ledger grants and what workers report, and its decisions go
//! out at once, on the thread that caused them. One more thread calls it when only time has passed.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, MutexGuard};
use std::thread::Thread;
use std::time::{Duration, Instant};

use outboard_base::units::{Size, show_bytes, show_seconds};
use outboard_protocol::control::SwapIns;
use outboard_protocol::supervisor::{Directive, Order, Status, WithDirective};
use outboard_sched::{Action, Scheduler, SessionId, Settings, State};

use crate::ledger::{Ledger, Standing};
use crate::sessions::{SessionKey, Table, await_departure, await_release};
use crate::spill::Spill;
use crate::tokens::Tenant;
use crate::{Shared, StartError, lock};

#[derive(Clone, Debug)]
pub struct Sharing {
    /// The host memory for what is swapped out. By default, half of what is free.
    pub swap: Option<Size>,
    /// The folder for what that does not hold.
    pub spill: Option<PathBuf>,
    pub longest_turn: Duration,
    /// How long a session may keep others from a GPU's memory, once its turn is over.
    pub deadline: Duration,
}

pub struct Turns {
    scheduler: Scheduler,
    /// The host memory for swapping, where pinned memory leaves that much.
    most_swap_bytes: u64,
    spill: Option<Spill>,
    /// Each session's tenant and job, if it has one.
    jobs: BTreeMap<SessionKey, (String, String)>,
    started: Instant,
    clock: Option<Thread>,
    /// When that thread will next wake by itself.
    alarm: Option<Duration>,
}

fn id(key: SessionKey) -> SessionId {
    SessionId(key.0)
}

impl Turns {
    pub fn new(Sharing { swap, spill, longest_turn, deadline }: Sharing, ledger: &Ledger) -> Result<Turns, StartError> {
        let (total_bytes, free_bytes) = crate::machine::host_memory()?;
        let most_swap_bytes = swap.map_or(free_bytes / 2, |size| size.of(total_bytes));
        if most_swap_bytes > total_bytes {
            return Err(StartError::Swap { asked: show_bytes(most_swap_bytes), most: show_bytes(total_bytes) });
        }
        let open =
            |path: PathBuf| Spill::open(&path, most_swap_bytes).map_err(|cause| StartError::Spill { path, cause });
        let spill = spill.map(open).transpose()?;
        let pools = ledger.budgets().iter().map(|budget| budget.pool_bytes);
        let scheduler = Scheduler::new(pools, Settings { longest_turn, deadline });
        Ok(Turns {
            scheduler,
            most_swap_bytes,
            spill,
            jobs: BTreeMap::new(),
            started: Instant::now(),
            clock: None,
            alarm: None,
        })
    }

    /// The host memory that swapping may take at most.
    pub fn most_swap_bytes(&self) -> u64 {
        self.most_swap_bytes
    }

    /// The processes of one job may be ranks that wait for each other, so they take their turns together.
    pub fn open(&mut self, key: SessionKey, tenant: &Tenant, job: &str, gpus: &[usize]) {
        self.scheduler.open(id(key), &tenant.name, tenant.weight, gpus);
        if !job.is_empty() {
            let job = (tenant.name.clone(), job.into());
            let mate = self.jobs.iter().find(|(_, other)| **other == job).map(|(mate, _)| *mate);
            mate.into_iter().for_each(|mate| self.join(key, mate));
            self.jobs.insert(key, job);
        }
    }

    pub fn join(&mut self, one: SessionKey, other: SessionKey) {
        self.scheduler.join(id(one), id(other));
    }

    pub fn begin_closing(&mut self, key: SessionKey) {
        self.scheduler.begin_closing(id(key));
        self.clock.iter().for_each(Thread::unpark);
    }

    pub fn close(&mut self, key: SessionKey) {
        self.scheduler.close(id(key));
        self.jobs.remove(&key);
        self.clock.iter().for_each(Thread::unpark);
    }

    pub fn state(&self, key: SessionKey) -> &'static str {
        match self.scheduler.state(id(key)) {
            Some(State::Running) => "running",
            Some(State::Waiting) => "waiting",
            Some(State::Swapped) => "swapped",
            Some(State::Idle) | None => "idle",
        }
    }

    pub fn swap_ins(&self, key: SessionKey) -> SwapIns {
        let switch = self.scheduler.last_swap_in(id(key));
        SwapIns { count: switch.count, last_bytes: switch.bytes, last_seconds: switch.time.as_secs_f64() }
    }

    pub fn resting_on(&self, gpu: usize) -> u32 {
        self.scheduler.resting_on(gpu, self.started.elapsed()) as u32
    }
}

impl Table {
    /// The host memory that has been promised for swapping.
    pub fn promised_swap_bytes(&self, counted: Standing) -> u64 {
        let needed_bytes = self.ledger.needed_swap_bytes(counted);
        self.turns.spill.as_ref().map_or(needed_bytes, |spill| spill.placed_host_bytes().min(needed_bytes))
    }

    /// Tells the ledger how much swap there is, and sets aside the disk that its promises need. False if that is full.
    pub fn provide_swap(&mut self) -> bool {
        let pinned_bytes = self.sessions.values().map(|session| session.host_bytes).sum();
        let host_bytes = self.turns.most_swap_bytes.min(self.host_budget.open_bytes().saturating_sub(pinned_bytes));
        let Some(spill) = &mut self.turns.spill else {
            self.ledger.swap_bytes = host_bytes;
            return true;
        };
        spill.host_bytes = host_bytes;
        let provided = spill.provide(&self.ledger.swap_by_session());
        self.ledger.swap_bytes = spill.capacity_bytes();
        spill.limits().for_each(|(key, bytes)| self.turns.scheduler.limit_host(id(key), Some(bytes)));
        provided.inspect_err(|error| log::debug!("cannot set space aside to spill to: {error}")).is_ok()
    }

    pub fn pass_on_promises(&mut self, session: SessionKey) {
        for (device, holding) in self.ledger.holdings(session).iter().enumerate() {
            self.turns.scheduler.promise(id(session), device, holding.promised_bytes(), holding.floor_bytes());
        }
    }
}

/// Has the scheduler decide, and sends its orders once the lock is released. The terms of `asking` are returned instead.
fn settle(mut table: MutexGuard<Table>, asking: Option<SessionKey>) -> Option<Directive> {
    let turns = &mut table.turns;
    let (actions, deadline) = (turns.scheduler.decide(turns.started.elapsed()), turns.scheduler.settings().deadline);
    if turns.scheduler.next_decision().is_some_and(|next| turns.alarm.is_none_or(|alarm| next < alarm)) {
        turns.alarm = turns.scheduler.next_decision();
        turns.clock.iter().for_each(Thread::unpark);
    }
    let terms = asking.and_then(|key| turns.scheduler.directive(id(key)).cloned());
    let files = turns.spill.iter_mut().flat_map(|spill| spill.fresh.drain(..));
    let mut orders = Vec::from_iter(files.map(|(key, file)| (key, Order::Spill, Some(OwnedFd::from(file)))));
    for action in actions {
        match action {
            Action::Send(SessionId(key), _) if asking == Some(SessionKey(key)) => {}
            Action::Send(SessionId(key), terms) => orders.push((SessionKey(key), Order::Directive(terms), None)),
            Action::End(SessionId(key)) => {
                let (late, time) =
                    (table.sessions.get(&SessionKey(key)).map(|it| it.id.clone()), show_seconds(deadline.as_secs()));
                let why = format!("its work kept others from the GPU's memory for {time} (serve --switch-deadline)");
                table.end_where(&why, |session| Some(&session.id) == late.as_ref());
            }
        }
    }
    let addressed = |(key, order, file)| Some((table.sessions.get(&key)?.worker.clone()?, order, file));
    let orders: Vec<(_, Order, Option<OwnedFd>)> = orders.into_iter().filter_map(addressed).collect();
    drop(table);
    // Terms that do not arrive are sent again.
    orders.into_iter().for_each(|(worker, order, file)| _ = worker.order(&order, file.as_slice()));
    terms
}

pub fn keep_time(shared: Arc<Shared>) -> std::io::Result<()> {
    crate::spawn("turns", move || {
        lock(&shared.table).turns.clock = Some(std::thread::current());
        loop {
            let mut table = lock(&shared.table);
            // Already past, so that this decision does not wake us again.
            table.turns.alarm = Some(Duration::ZERO);
            settle(table, None);
            let mut table = lock(&shared.table);
            table.turns.alarm = table.turns.scheduler.next_decision();
            let nap = table.turns.alarm.map(|alarm| alarm.saturating_sub(table.turns.started.elapsed()));
            drop(table);
            nap.map_or_else(std::thread::park, std::thread::park_timeout);
        }
    })
}

pub fn request_memory(
    shared: &Shared,
    session: SessionKey,
    device: usize,
    need_bytes: u64,
    want_bytes: u64,
) -> WithDirective<u64> {
    let mut table = await_release(shared, session, |table| !table.ledger.worth_waiting(session, device, need_bytes));
    table.provide_swap();
    let mut granted_bytes = table.ledger.request(session, device, need_bytes, want_bytes);
    if !table.provide_swap() {
        table.ledger.give_back(session, device, std::mem::take(&mut granted_bytes));
    }
    table.pass_on_promises(session);
    WithDirective { answer: granted_bytes, directive: settle(table, Some(session)) }
}

pub fn fix_memory(shared: &Shared, session: SessionKey, device: usize, bytes: u64) -> WithDirective<bool> {
    // A session's first claim on a device is for its context.
    await_departure(shared, session, |table| match table.ledger.holdings(session).get(device) {
        Some(holding) if holding.promised_bytes() == 0 => table.ledger.in_the_way(holding.gpu),
        _ => Vec::new(),
    });
    let could = |table: &Table, counted| table.ledger.could_fix(session, device, bytes, counted);
    let mut table =
        await_release(shared, session, |table| could(table, Standing::Ending) || !could(table, Standing::Staying));
    let fixed = table.ledger.fix(session, device, bytes);
    table.provide_swap();
    table.pass_on_promises(session);
    WithDirective { answer: fixed, directive: settle(table, Some(session)) }
}

pub fn declare_overhead(shared: &Shared, session: SessionKey, device: usize, bytes: u64) -> bool {
    let could = |table: &Table, counted| table.ledger.could_declare_overhead(session, device, bytes, counted);
    let mut table =
        await_release(shared, session, |table| could(table, Standing::Ending) || !could(table, Standing::Staying));
    let agreed = table.ledger.declare_overhead(session, device, bytes);
    table.provide_swap();
    table.pass_on_promises(session);
    settle(table, None);
    agreed
}

pub fn return_memory(shared: &Shared, session: SessionKey, device: usize, bytes: u64) {
    let mut table = lock(&shared.table);
    table.ledger.give_back(session, device, bytes);
    table.pass_on_promises(session);
    settle(table, None);
}

pub fn hear(shared: &Shared, session: SessionKey, status: &Status) {
    let mut table = lock(&shared.table);
    for (device, usage) in status.devices.iter().enumerate() {
        table.ledger.report(session, device, usage.used_bytes, usage.swapped_bytes);
    }
    let now = table.turns.started.elapsed();
    table.turns.scheduler.receive_status(id(session), status, now);
    settle(table, None);
}
