//! A server's GPUs and the sessions on them: the state that every step of a decision reads and changes.

use std::collections::BTreeMap;
use std::time::Duration;

use outboard_protocol::control::Class;

use crate::leads::Leads;
use crate::session::{Holding, Session, SessionId};

/// What an operator can choose about scheduling.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The most that a turn is lengthened to, to make up for a slow switch.
    pub longest_turn: Duration,
    /// How long others wait for a session that gives up no memory, before that session is ended.
    pub deadline: Duration,
}

/// One GPU.
#[derive(Default)]
pub struct Gpu {
    /// The memory that sessions may share.
    pub pool_bytes: u64,
    /// What workers have found to be missing from the pool.
    pub missing_bytes: u64,
    /// Since when a worker has been reporting a shortage that evicting more could cure.
    pub short_since: Duration,
    /// The tenants' leads in keeping others off the card, by [`Session::turn_class`].
    pub turn_leads: BTreeMap<Class, Leads>,
    /// The tenants' leads in running beside others, by [`Session::rank`].
    pub time_leads: BTreeMap<Class, Leads>,
}

impl Gpu {
    /// Returns how much of the pool is really there.
    pub fn capacity_bytes(&self) -> u64 {
        self.pool_bytes - self.missing_bytes
    }

    /// Returns the lead of a session's tenant in turns, among the sessions that it competes with.
    pub fn turn_lead(&self, session: &Session) -> f64 {
        self.turn_leads.get(&session.turn_class()).map_or(0.0, |leads| leads.of(&session.tenant))
    }

    /// As [`Gpu::turn_lead`], for the time beside others.
    pub fn time_lead(&self, session: &Session) -> f64 {
        self.time_leads.get(&session.rank()).map_or(0.0, |leads| leads.of(&session.tenant))
    }
}

/// A session with its holding on one GPU.
#[derive(Clone, Copy)]
pub struct Holder<'a> {
    pub id: SessionId,
    pub session: &'a Session,
    pub holding: &'a Holding,
}

/// A server's GPUs and sessions.
pub struct Machine {
    pub settings: Settings,
    pub gpus: Vec<Gpu>,
    pub sessions: BTreeMap<SessionId, Session>,
}

impl Machine {
    /// Returns the sessions that are not leaving.
    pub fn staying(&self) -> impl Iterator<Item = (SessionId, &Session)> {
        self.sessions.iter().filter(|(_, session)| !session.is_leaving).map(|(id, session)| (*id, session))
    }

    /// Returns the sessions that have a GPU among their devices, and are not leaving.
    pub fn holders(&self, gpu: usize) -> impl Iterator<Item = Holder<'_>> {
        self.staying().filter_map(move |(id, session)| Some(Holder { id, session, holding: session.holding(gpu)? }))
    }

    /// Returns all that a GPU's sessions have been promised of it.
    pub fn promised_bytes(&self, gpu: usize) -> u64 {
        self.holders(gpu).map(|holder| holder.holding.promised_bytes).sum()
    }

    /// Returns by how much the needs of a GPU's sessions exceed the GPU.
    pub fn excess_bytes(&self, gpu: usize) -> u64 {
        let need_bytes: u64 = self.holders(gpu).map(|holder| holder.holding.need_bytes()).sum();
        need_bytes.saturating_sub(self.gpus[gpu].capacity_bytes())
    }
}
