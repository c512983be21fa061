//! The scheduler's interface: the events that it takes in, the questions that it answers, and its decisions.

use std::collections::BTreeMap;
use std::time::Duration;

use outboard_protocol::control::Class;
use outboard_protocol::supervisor::{Directive, Holdings, Status};

use crate::directives::{self, Action};
use crate::machine::{Gpu, Machine, Settings};
use crate::memory::{self, Drains};
use crate::session::{GangId, Holding, Session, SessionId, SwapIn};
use crate::time_shares::{self, Rivalry};
use crate::{classes, turns};

/// How often decisions are taken while sessions compete.
const TICK: Duration = Duration::from_millis(10);
/// A session that has had no work for this long is resting. The time is longer than the pauses of a program that is
/// starting, or loading its data.
const RESTING_AFTER: Duration = Duration::from_secs(30);

/// What a session is doing, as users are told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The session has work, and the work may run.
    Running,
    /// The session has work, and is paused or not wholly on the card.
    Waiting,
    /// The session has no work, and all its memory is on the card.
    Idle,
    /// The session has no work, and some of its memory is off the card.
    Swapped,
}

/// The scheduler of one server's GPUs. Every `now` is the time since one fixed moment of the caller's choice.
pub struct Scheduler {
    machine: Machine,
    drains: Drains,
    /// The time up to which sessions have been charged for their use.
    charged_until: Duration,
    next_decision: Option<Duration>,
}

impl Scheduler {
    /// Makes a scheduler for GPUs that each have so much memory for sessions to share.
    pub fn new(pool_bytes: impl IntoIterator<Item = u64>, settings: Settings) -> Scheduler {
        let gpus = pool_bytes.into_iter().map(|pool_bytes| Gpu { pool_bytes, ..Gpu::default() }).collect();
        Scheduler {
            machine: Machine { settings, gpus, sessions: BTreeMap::new() },
            drains: Drains::new(),
            charged_until: Duration::ZERO,
            next_decision: None,
        }
    }

    /// Returns the settings that the scheduler was made with.
    pub fn settings(&self) -> Settings {
        self.machine.settings
    }

    /// Adds a session, in a gang of its own. `gpus` are the server's numbers for its devices, and must be distinct.
    pub fn open(&mut self, id: SessionId, tenant: &str, weight: u32, gpus: &[usize]) {
        let session = Session {
            tenant: tenant.into(),
            weight: weight.max(1).into(),
            saved_seconds: classes::MAX_SAVED_SECONDS,
            gang: GangId(id.0),
            holdings: gpus.iter().map(|&gpu| Holding { gpu, ..Holding::default() }).collect(),
            directive: Directive { allowed_bytes: vec![0; gpus.len()], ..Directive::default() },
            ..Session::default()
        };
        self.machine.sessions.insert(id, session);
    }

    /// Changes the weight that a session was opened with. The caller does so for all the sessions of a tenant.
    pub fn set_weight(&mut self, id: SessionId, weight: u32) {
        if let Some(session) = self.machine.sessions.get_mut(&id) {
            session.weight = weight.max(1).into();
        }
    }

    /// Changes a session's class, which is at first the normal one.
    pub fn set_class(&mut self, id: SessionId, class: Class) {
        if let Some(session) = self.machine.sessions.get_mut(&id) {
            session.class = class;
            session.is_over_share &= class == Class::Interactive;
        }
    }

    /// Notes that a session runs under its tenant's MPS.
    pub fn note_mps(&mut self, id: SessionId) {
        if let Some(session) = self.machine.sessions.get_mut(&id) {
            session.uses_mps = true;
        }
    }

    /// Makes one gang of the gangs of two sessions, which must belong to one tenant.
    pub fn join(&mut self, one: SessionId, other: SessionId) {
        let sessions = &mut self.machine.sessions;
        let Some(old_gang) = sessions.get(&one).map(|session| session.gang) else { return };
        let Some(new_gang) = sessions.get(&other).map(|session| session.gang) else { return };
        for session in sessions.values_mut().filter(|session| session.gang == old_gang) {
            session.gang = new_gang;
        }
    }

    /// Sets the most that a session may need of one of its devices, and how much of that cannot be evicted.
    pub fn promise(&mut self, id: SessionId, device: usize, promised_bytes: u64, fixed_bytes: u64) {
        let Some(session) = self.machine.sessions.get_mut(&id) else { return };
        if let Some(holding) = session.holdings.get_mut(device) {
            holding.promised_bytes = promised_bytes;
            holding.fixed_bytes = fixed_bytes;
        }
    }

    /// Goes on from where another scheduler left a session. The session must have been opened, and given its promises.
    pub fn resume(&mut self, id: SessionId, restated: &Holdings, now: Duration) {
        if let Some(session) = self.machine.sessions.get_mut(&id) {
            session.resume(restated, now);
        }
    }

    /// Sets the value of [`Directive::host_bytes`] for a session.
    pub fn limit_host(&mut self, id: SessionId, host_bytes: Option<u64>) {
        if let Some(session) = self.machine.sessions.get_mut(&id) {
            session.host_bytes = host_bytes;
        }
    }

    /// Takes in what a session's worker has reported.
    pub fn receive_status(&mut self, id: SessionId, status: &Status, now: Duration) {
        self.charge(now);
        if let Some(session) = self.machine.sessions.get_mut(&id) {
            session.receive_status(status, now);
        }
    }

    /// Notes that a session's worker is on its way out, so that nobody is evicted for the memory that it still holds.
    pub fn begin_closing(&mut self, id: SessionId) {
        if let Some(session) = self.machine.sessions.get_mut(&id) {
            session.begin_leaving();
        }
    }

    /// Removes a session whose worker is gone.
    pub fn close(&mut self, id: SessionId) {
        let Some(session) = self.machine.sessions.remove(&id) else { return };
        // The memory that was found missing may have been this worker's.
        for holding in session.holdings {
            self.machine.gpus[holding.gpu].missing_bytes = 0;
        }
    }

    /// Returns a session's newest directive.
    pub fn directive(&self, id: SessionId) -> Option<&Directive> {
        self.machine.sessions.get(&id).map(|session| &session.directive)
    }

    /// Returns what a session is doing.
    pub fn state(&self, id: SessionId) -> Option<State> {
        let session = self.machine.sessions.get(&id)?;
        let state = if session.is_runnable() && session.paused_since.is_none() {
            State::Running
        } else if session.has_work {
            State::Waiting
        } else if session.swapped_bytes() > 0 {
            State::Swapped
        } else {
            State::Idle
        };
        Some(state)
    }

    /// Returns the last time that a session's memory was brought back to the card.
    pub fn last_swap_in(&self, id: SessionId) -> SwapIn {
        self.machine.sessions.get(&id).map(|session| session.last_swap_in).unwrap_or_default()
    }

    /// Returns for how long a session has had no work, unless it has work or has never had any.
    pub fn idle_time(&self, id: SessionId, now: Duration) -> Option<Duration> {
        Some(now.saturating_sub(self.machine.sessions.get(&id)?.idle_since?))
    }

    /// Returns how many of a GPU's sessions have had no work for a while.
    pub fn resting_on(&self, gpu: usize, now: Duration) -> usize {
        let idle_times = self.machine.holders(gpu).filter_map(|holder| holder.session.idle_since);
        idle_times.filter(|since| now >= *since + RESTING_AFTER).count()
    }

    /// Returns when [`Scheduler::decide`] must be called even if nothing has happened.
    pub fn next_decision(&self) -> Option<Duration> {
        self.next_decision
    }

    /// Decides who runs, and returns what the caller must do. Call it after every event.
    pub fn decide(&mut self, now: Duration) -> Vec<Action> {
        self.charge(now);
        let chosen = turns::choose(&mut self.machine, now);
        memory::make_room(&mut self.machine, &mut self.drains, &chosen, now);
        let is_any_giving_way = classes::arrange(&mut self.machine, now);
        let rivalry = time_shares::pause_those_ahead(&mut self.machine, now);
        let actions = directives::announce(&mut self.machine, &self.drains, now);
        self.next_decision = if rivalry == Rivalry::Present || is_any_giving_way || self.is_memory_contested() {
            Some(now + TICK)
        } else {
            self.machine.staying().filter_map(|(_, session)| directives::resend_time(session)).min()
        };
        actions
    }

    /// Whether any session is waiting for memory, or is being stopped so that its memory can be evicted.
    fn is_memory_contested(&self) -> bool {
        let is_short = |session: &Session| session.holdings.iter().any(|holding| holding.usage.short_bytes > 0);
        !self.drains.is_empty() || self.machine.staying().any(|(_, session)| session.is_waiting() || is_short(session))
    }

    /// Charges the time since the last event or decision to the sessions that used it.
    fn charge(&mut self, now: Duration) {
        let elapsed = now.saturating_sub(self.charged_until);
        if !elapsed.is_zero() {
            self.charged_until = now;
            turns::charge(&mut self.machine, elapsed);
            time_shares::charge(&mut self.machine, elapsed, now);
            classes::charge(&mut self.machine, elapsed);
        }
    }
}
