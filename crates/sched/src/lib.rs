//! The scheduler: who is on each GPU, who is evicted, and who is paused. It does no I/O and reads no clock.
//!
//! Events and the time go in, and [`Scheduler::decide`] says what to tell the workers. It promises that the workers'
//! allowances never pass a GPU's pool, and that every session with work gets to run. For that, its caller must promise
//! a session no more than fits beside what the others have fixed on the card.
#![forbid(unsafe_code)]

mod drain;
mod leads;
mod room;
mod session;
mod shares;
mod turns;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use drain::Drain;
use leads::Leads;
use outboard_protocol::supervisor::{Directive, RunState, Status};
pub use session::Switch;
use session::{Part, Session};

/// How often decisions are taken while sessions compete.
const TICK: Duration = Duration::from_millis(10);
/// Terms that a worker has not confirmed by then are sent again.
const RESEND_AFTER: Duration = Duration::from_secs(1);
/// Longer than the pauses of a program that is starting, or loading its data.
const RESTING_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The most that a turn is stretched to, to make up for a slow switch.
    pub longest_turn: Duration,
    /// How long others wait for a session that gives up no memory, before it is ended.
    pub deadline: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Tell(SessionId, Directive),
    /// It has missed the deadline.
    End(SessionId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    /// It has work, and is paused or not wholly on the card.
    Waiting,
    Idle,
    /// Idle, with memory off the card.
    Swapped,
}

#[derive(Default)]
struct Gpu {
    pool_bytes: u64,
    /// What workers have found to be missing from the pool.
    unseen_bytes: u64,
    short_since: Duration,
    turn_leads: Leads,
    time_leads: Leads,
}

impl Gpu {
    fn capacity_bytes(&self) -> u64 {
        self.pool_bytes - self.unseen_bytes
    }
}

pub struct Scheduler {
    settings: Settings,
    gpus: Vec<Gpu>,
    sessions: BTreeMap<SessionId, Session>,
    /// By gang, for those that have to stop.
    drains: BTreeMap<u64, Drain<SessionId>>,
    charged_until: Duration,
    next_decision: Option<Duration>,
}

impl Scheduler {
    pub fn new(pool_bytes: impl IntoIterator<Item = u64>, settings: Settings) -> Scheduler {
        let gpus = pool_bytes.into_iter().map(|pool_bytes| Gpu { pool_bytes, ..Gpu::default() }).collect();
        let (sessions, drains, charged_until, next_decision) = Default::default();
        Scheduler { settings, gpus, sessions, drains, charged_until, next_decision }
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// `gpus` are distinct. Ids are never reused.
    pub fn open(&mut self, id: SessionId, tenant: &str, weight: u32, gpus: &[usize]) {
        let parts = gpus.iter().map(|&gpu| Part { gpu, ..Part::default() }).collect();
        let terms = Directive { allowed_bytes: vec![0; gpus.len()], ..Directive::default() };
        let (tenant, weight) = (tenant.into(), weight.max(1).into());
        self.sessions.insert(id, Session { tenant, weight, gang: id.0, parts, terms, ..Session::default() });
    }

    /// Makes two sessions of one tenant, and all that are joined to either, take their turns together.
    pub fn join(&mut self, one: SessionId, other: SessionId) {
        let (Some(one), Some(other)) = (self.sessions.get(&one), self.sessions.get(&other)) else { return };
        let (from, to) = (one.gang, other.gang);
        self.sessions.values_mut().filter(|session| session.gang == from).for_each(|session| session.gang = to);
    }

    /// Sets the most that a session may need of a device, and how much of that cannot be evicted.
    pub fn promise(&mut self, id: SessionId, device: usize, promised_bytes: u64, fixed_bytes: u64) {
        if let Some(part) = self.sessions.get_mut(&id).and_then(|session| session.parts.get_mut(device)) {
            (part.promised_bytes, part.fixed_bytes) = (promised_bytes, fixed_bytes);
        }
    }

    /// Sets [`Directive::host_bytes`].
    pub fn limit_host(&mut self, id: SessionId, host_bytes: Option<u64>) {
        self.sessions.entry(id).and_modify(|session| session.host_bytes = host_bytes);
    }

    pub fn hear(&mut self, id: SessionId, status: &Status, now: Duration) {
        self.charge(now);
        self.sessions.entry(id).and_modify(|session| session.hear(status, now));
    }

    /// Its worker is on the way out, so nobody is evicted for the sake of the memory that it still holds.
    pub fn begin_closing(&mut self, id: SessionId) {
        self.sessions.entry(id).and_modify(|session| (session.leaving, session.wants) = (true, false));
    }

    /// Its worker is gone.
    pub fn close(&mut self, id: SessionId) {
        for part in self.sessions.remove(&id).iter().flat_map(|session| &session.parts) {
            self.gpus[part.gpu].unseen_bytes = 0;
        }
    }

    pub fn terms(&self, id: SessionId) -> Option<&Directive> {
        self.sessions.get(&id).map(|session| &session.terms)
    }

    pub fn state(&self, id: SessionId) -> Option<State> {
        self.sessions.get(&id).map(|session| match session.wants {
            true if session.is_runnable() && session.paused_since.is_none() => State::Running,
            true => State::Waiting,
            false if session.swapped_bytes() > 0 => State::Swapped,
            false => State::Idle,
        })
    }

    pub fn last_switch(&self, id: SessionId) -> Switch {
        self.sessions.get(&id).map(|session| session.switch).unwrap_or_default()
    }

    /// How many of a GPU's sessions have had no work for a while.
    pub fn resting_on(&self, gpu: usize, now: Duration) -> usize {
        let rests = |session: &&Session| session.idle_since.is_some_and(|since| now >= since + RESTING_AFTER);
        self.sessions.values().filter(|it| !it.leaving && it.part(gpu).is_some()).filter(rests).count()
    }

    /// When [`Scheduler::decide`] must be called even if nothing has happened.
    pub fn next_decision(&self) -> Option<Duration> {
        self.next_decision
    }

    fn charge(&mut self, now: Duration) {
        let elapsed = now.saturating_sub(self.charged_until);
        if !elapsed.is_zero() {
            self.charged_until = now;
            self.charge_turns(elapsed);
            self.charge_time(elapsed, now);
        }
    }

    /// To be called after every event.
    pub fn decide(&mut self, now: Duration) -> Vec<Action> {
        self.charge(now);
        let chosen = self.choose(now);
        self.make_room(&chosen, now);
        let rivals = self.share_time(now);
        let actions = self.announce(now);

        let staying = || self.sessions.values().filter(|session| !session.leaving);
        let short = |session: &Session| session.parts.iter().any(|part| part.usage.short_bytes > 0);
        let competing = rivals || !self.drains.is_empty() || staying().any(|it| it.is_waiting() || short(it));
        let unconfirmed = staying().filter(|session| session.confirmed < session.terms.serial);
        let resend = unconfirmed.map(|session| session.terms_sent + RESEND_AFTER).min();
        self.next_decision = if competing { Some(now + TICK) } else { resend };
        actions
    }

    fn announce(&mut self, now: Duration) -> Vec<Action> {
        let excess_bytes = Vec::from_iter((0..self.gpus.len()).map(|gpu| self.coming_excess_bytes(gpu)));
        let (mut tenants, mut weights) =
            (vec![BTreeSet::new(); self.gpus.len()], vec![BTreeSet::new(); self.gpus.len()]);
        for session in self.sessions.values() {
            for gpu in session.gpus() {
                tenants[gpu].insert(session.tenant.clone());
                weights[gpu].insert(session.weight.to_bits());
            }
        }

        let mut actions = Vec::new();
        for (&id, session) in self.sessions.iter_mut().filter(|(_, session)| !session.leaving) {
            if session.ousted_since.is_some_and(|since| now.saturating_sub(since) >= self.settings.deadline) {
                (session.leaving, session.wants) = (true, false);
                actions.push(Action::End(id));
                continue;
            }
            let gate = match self.drains.get(&session.gang).filter(|_| session.turn.is_none()) {
                _ if session.parts.iter().any(|part| part.evicting) => RunState::Evicting,
                Some(drain) if drain.may_step(&id) => RunState::Stepping(drain.step_pause()),
                Some(_) => RunState::Paused,
                None if session.paused_since.is_some() => RunState::Paused,
                None if session.turn.is_none() && session.swapped_bytes() > 0 => RunState::Paused,
                None => RunState::Running,
            };
            let shared = session.gpus().any(|gpu| tenants[gpu].len() > 1);
            session.was_paused &= shared;
            let evictable = |part: &Part| {
                let bytes = part.promised_bytes.saturating_sub(part.fixed_bytes).min(excess_bytes[part.gpu]);
                bytes.max(part.usage.swapped_bytes)
            };
            let terms = Directive {
                serial: session.terms.serial,
                run_state: gate,
                is_paced: session.was_paused
                    || session.gpus().any(|gpu| excess_bytes[gpu] > 0 || weights[gpu].len() > 1),
                allowed_bytes: session.parts.iter().map(|part| part.allowed_bytes).collect(),
                ready_bytes: session.parts.iter().map(evictable).sum(),
                host_bytes: session.host_bytes,
            };
            let lowered = session.parts.iter().any(|part| part.lowered_in > terms.serial);
            if terms != session.terms || lowered {
                if matches!(session.terms.run_state, RunState::Running | RunState::Stepping(_)) {
                    session.shut_in = terms.serial + 1;
                }
                session.terms = Directive { serial: terms.serial + 1, ..terms };
            } else if session.confirmed == terms.serial || now < session.terms_sent + RESEND_AFTER {
                continue;
            }
            session.terms_sent = now;
            actions.push(Action::Tell(id, session.terms.clone()));
        }
        actions
    }
}
