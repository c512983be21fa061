//! Making room on each card for those whose turn it is. Idle sessions go first, and only as much as is needed.
//!
//! An allowance rises only by what is free, and memory is free only when its worker has said so. The newcomer is thus
//! given the leaver's memory piece by piece, and both directions of the link are busy at once.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::session::{Part, Session, Switch};
use crate::{Drain, Scheduler, SessionId};

/// A worker's word that the card is short counts once in this time, so that the last remedy can show.
const SHORTAGE_EVERY: Duration = Duration::from_millis(100);

/// What a session is to have on the card, before anything more is taken from it.
fn base_bytes(session: &Session, part: &Part) -> u64 {
    match session.turn {
        Some(_) => part.need_bytes().max(part.usage.resident_bytes),
        None if part.evicting => part.allowed_bytes.max(part.floor_bytes()),
        None => part.usage.resident_bytes,
    }
}

impl Scheduler {
    fn on(&self, gpu: usize) -> impl Iterator<Item = (SessionId, &Session, &Part)> {
        let staying = self.sessions.iter().filter(|(_, session)| !session.leaving);
        staying.filter_map(move |(id, session)| Some((*id, session, session.part(gpu)?)))
    }

    /// By how much the sessions' needs exceed a GPU.
    pub(crate) fn excess_bytes(&self, gpu: usize) -> u64 {
        let need_bytes: u64 = self.on(gpu).map(|(.., part)| part.need_bytes()).sum();
        need_bytes.saturating_sub(self.gpus[gpu].capacity_bytes())
    }

    /// By how much what they have been promised does, once their needs do. Credit shows what is about to be needed.
    pub(crate) fn coming_excess_bytes(&self, gpu: usize) -> u64 {
        let promised_bytes: u64 = self.on(gpu).map(|(.., part)| part.promised_bytes).sum();
        if self.excess_bytes(gpu) == 0 { 0 } else { promised_bytes - self.gpus[gpu].capacity_bytes() }
    }

    fn allow(&mut self, id: SessionId, gpu: usize, bytes: u64) {
        self.sessions.entry(id).and_modify(|session| session.allow(gpu, bytes));
    }

    /// Sets every allowance, and shuts the gates of those that are in the way.
    pub(crate) fn make_room(&mut self, chosen: &[SessionId], now: Duration) {
        for session in self.sessions.values_mut().filter(|session| session.turn.is_some()) {
            session.parts.iter_mut().for_each(|part| part.evicting = false);
        }
        let (mut ousted, mut draining) = (BTreeSet::new(), BTreeSet::new());
        for gpu in 0..self.gpus.len() {
            self.note_shortage(gpu, now);
            let promised_bytes: u64 = self.on(gpu).map(|(.., part)| part.promised_bytes).sum();
            if promised_bytes <= self.gpus[gpu].capacity_bytes() {
                self.leave_all_in(gpu, chosen);
            } else if !self.share_out(gpu, chosen, &mut ousted) {
                draining.insert(gpu);
            }
        }
        self.drain(&ousted, now);
        self.sessions.values_mut().for_each(|session| time_switch(session, &draining, now));
    }

    /// The driver takes memory that nobody counts, and so do programs outside the pool.
    fn note_shortage(&mut self, gpu: usize, now: Duration) {
        let holders = self.on(gpu).filter(|(_, session, _)| session.turn.is_some());
        let short_bytes = holders.map(|(.., part)| part.usage.short_bytes).max().unwrap_or(0);
        let movable = |(_, session, part): (_, &Session, &Part)| {
            session.turn.is_none() && part.usage.resident_bytes > part.floor_bytes()
        };
        let could_help = self.on(gpu).any(movable) || self.on(gpu).filter(|it| it.1.turn.is_some()).count() > 1;
        let settling = self.sessions.values().any(|it| it.part(gpu).is_some_and(|part| part.evicting || it.leaving));
        let gpu = &mut self.gpus[gpu];
        if short_bytes == 0 || settling || !could_help {
            gpu.short_since = now;
        } else if now.saturating_sub(gpu.short_since) >= SHORTAGE_EVERY {
            (gpu.unseen_bytes, gpu.short_since) = ((gpu.unseen_bytes + short_bytes).min(gpu.pool_bytes), now);
        }
    }

    /// All that was promised fits, so nobody has to ask before it allocates.
    fn leave_all_in(&mut self, gpu: usize, chosen: &[SessionId]) {
        let others = self.on(gpu).filter(|(_, session, _)| session.turn.is_none()).map(|(id, ..)| id);
        let all = Vec::from_iter(chosen.iter().copied().chain(others));
        for session in self.sessions.values_mut() {
            session.parts.iter_mut().filter(|part| part.gpu == gpu).for_each(|part| part.evicting = false);
        }
        self.move_towards(gpu, &all, |_, part| part.promised_bytes);
    }

    /// Moves allowances to their targets, as far as there is free memory, in the order given.
    fn move_towards(&mut self, gpu: usize, order: &[SessionId], mut target: impl FnMut(&Session, &Part) -> u64) {
        let held_bytes: u64 = self.sessions.values().filter_map(|it| it.part(gpu)).map(|part| part.held_bytes).sum();
        let mut free_bytes = self.gpus[gpu].pool_bytes.saturating_sub(held_bytes);
        for id in order {
            let session = &self.sessions[id];
            let Some(part) = session.part(gpu) else { continue };
            let bytes = target(session, part).min(part.held_bytes + free_bytes);
            free_bytes -= bytes.saturating_sub(part.held_bytes);
            self.allow(*id, gpu, bytes);
        }
    }

    /// Returns false if memory cannot move until somebody's work has finished.
    fn share_out(&mut self, gpu: usize, chosen: &[SessionId], ousted: &mut BTreeSet<SessionId>) -> bool {
        let capacity_bytes = self.gpus[gpu].capacity_bytes();
        let total_bytes: u64 = self.on(gpu).map(|(_, session, part)| base_bytes(session, part)).sum();
        let mut others = Vec::from_iter(self.on(gpu).filter(|(_, session, _)| session.turn.is_none()));
        // Of the busy ones, those that cannot run anyway go first, and then those whose turn is furthest off.
        others.sort_by_key(|(_, session, _)| match session.wants {
            false => (false, false, session.idle_since, Reverse(Duration::ZERO)),
            true => (true, session.is_loaded(), None, Reverse(session.waiting_since)),
        });
        let others = Vec::from_iter(others.into_iter().map(|(id, session, part)| (id, base_bytes(session, part))));

        let (mut over_bytes, mut moving) = (total_bytes.saturating_sub(capacity_bytes), true);
        for (id, mut bytes) in others {
            let session = &self.sessions[&id];
            let Some(part) = session.part(gpu) else { continue };
            let taken_bytes = over_bytes.min(bytes.saturating_sub(part.floor_bytes()));
            over_bytes -= taken_bytes;
            ousted.extend((taken_bytes > 0 || part.evicting).then_some(id));
            if taken_bytes > 0 && self.idle_gang(session.gang).all(|(_, mate)| mate.is_quiet()) {
                bytes -= taken_bytes;
                let parts = self.sessions.get_mut(&id).into_iter().flat_map(|session| &mut session.parts);
                parts.filter(|part| part.gpu == gpu).for_each(|part| part.evicting = true);
            } else if taken_bytes > 0 {
                moving = false;
            }
            self.allow(id, gpu, bytes);
        }

        // What is left over covers credit, so that not every allocation has to ask. Needs are met before any credit.
        let mut spare_bytes = capacity_bytes.saturating_sub(total_bytes);
        let mut parts = chosen.iter().filter_map(|id| self.sessions[id].part(gpu));
        let all_met = parts.all(|part| part.need_bytes() <= part.allowed_bytes);
        self.move_towards(gpu, chosen, |session, part| {
            let base_bytes = base_bytes(session, part);
            let most_bytes = if all_met { part.promised_bytes } else { part.allowed_bytes.min(part.promised_bytes) };
            let credit_bytes = most_bytes.saturating_sub(base_bytes).min(spare_bytes);
            spare_bytes -= credit_bytes;
            base_bytes + credit_bytes
        });
        moving
    }

    /// The members of a gang that have no turn.
    fn idle_gang(&self, gang: u64) -> impl Iterator<Item = (&SessionId, &Session)> {
        self.sessions.iter().filter(move |(_, it)| it.gang == gang && it.turn.is_none() && !it.leaving)
    }

    /// A gang stops as one, before any of it is evicted: a rank that is off the card cannot answer the others.
    fn drain(&mut self, ousted: &BTreeSet<SessionId>, now: Duration) {
        let gangs = BTreeSet::from_iter(ousted.iter().map(|id| self.sessions[id].gang));
        let mut drains = BTreeMap::new();
        for gang in gangs {
            let mut drain = self.drains.remove(&gang).unwrap_or_else(|| Drain::new(now));
            drain.update(now, self.idle_gang(gang).filter(|(_, it)| !it.is_quiet()).map(|(id, _)| *id).collect());
            drains.insert(gang, drain);
        }
        for (id, session) in &mut self.sessions {
            let stopping = drains.get(&session.gang).is_some_and(|drain| session.turn.is_none() && !drain.may_step(id));
            let awaited = stopping && (!session.is_quiet() || session.parts.iter().any(|part| part.evicting));
            session.ousted_since = awaited.then(|| session.ousted_since.unwrap_or(now));
        }
        self.drains = drains;
    }
}

/// The wait for a leaver's last kernels is no part of a switch: the GPU is doing useful work.
fn time_switch(session: &mut Session, draining: &BTreeSet<usize>, now: Duration) {
    match session.loading {
        _ if session.turn.is_none() => session.loading = None,
        Some((since, bytes)) if session.is_loaded() => {
            session.loading = None;
            if bytes > 0 {
                session.switch = Switch { count: session.switch.count + 1, bytes, time: now.saturating_sub(since) };
            }
        }
        _ if session.is_loaded() || session.gpus().any(|gpu| draining.contains(&gpu)) => session.loading = None,
        None => session.loading = Some((now, session.swapped_bytes())),
        Some(_) => {}
    }
}
