//! Who is to be on the card. Everybody who fits is; when not all do, they take turns by their tenants' weights.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::session::{Session, Turn};
use crate::{Scheduler, SessionId};

/// A turn lasts this many times as long as its switch took, which then costs 2.5%.
const TURN_PER_COST: u32 = 40;
const SHORTEST_TURN: Duration = Duration::from_millis(250);
/// How much of a turn an interactive session has to wait out.
const TURN_BEFORE_INTERACTIVE: Duration = Duration::from_secs(1);
/// The lead that is overlooked in an interactive session, which its last short request has given it.
const INTERACTIVE_LEAD: f64 = 1.0;
/// An idle holder keeps its turn for as long as its switch took, but for no longer than this.
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// Whoever has waited for this many of the longest turns is next, whatever the weights.
const OVERDUE_TURNS: u32 = 12;

/// Sessions that get their turn together.
struct Group {
    members: Vec<SessionId>,
    gpus: BTreeSet<usize>,
    turn: Option<Turn>,
    lead: f64,
    fresh: bool,
    waiting_since: Duration,
}

impl Scheduler {
    /// Counts the time since the last decision towards turns, and against the tenants that kept others waiting.
    pub(crate) fn charge_turns(&mut self, elapsed: Duration) {
        let (longest, most) = (self.settings.longest_turn, self.overdue_after().as_secs_f64());
        for session in self.sessions.values_mut() {
            let loaded = session.is_loaded();
            let Some(turn) = &mut session.turn else { continue };
            if loaded {
                turn.used += elapsed;
            } else if session.loading.is_some() {
                turn.cost += elapsed;
            }
            turn.over |= turn.used >= (turn.cost * TURN_PER_COST).max(SHORTEST_TURN).min(longest);
        }
        for (index, gpu) in self.gpus.iter_mut().enumerate() {
            let here = || self.sessions.values().filter(|session| session.gpus().any(|gpu| gpu == index));
            if here().any(Session::is_waiting) {
                let holders = here().filter(|session| session.turn.is_some() && session.is_loaded());
                for (tenant, weight) in BTreeMap::from_iter(holders.map(|session| (&session.tenant, session.weight))) {
                    gpu.turn_leads.add(tenant, elapsed.as_secs_f64() / weight);
                }
            }
            let present = here().filter(|session| session.wants || session.turn.is_some());
            gpu.turn_leads.rebase(present.map(|session| &*session.tenant), most);
        }
    }

    fn overdue_after(&self) -> Duration {
        self.settings.longest_turn.saturating_mul(OVERDUE_TURNS)
    }

    /// Gives and takes turns. Returns those who have one, the best claim first.
    pub(crate) fn choose(&mut self, now: Duration) -> Vec<SessionId> {
        let groups = self.queue(now);
        let mut taken = self.floors();
        let (mut chosen, mut occupied, mut awaited) = (BTreeMap::new(), BTreeSet::new(), BTreeSet::new());
        let (mut order, mut loading) = (Vec::new(), BTreeSet::new());
        for group in groups {
            let with = self.with(&taken, &group.members);
            // What was promised always fits on a GPU that it has to itself.
            if group.gpus.iter().any(|gpu| occupied.contains(gpu) && with[*gpu] > self.gpus[*gpu].capacity_bytes()) {
                awaited.extend(group.gpus);
                continue;
            }
            // It may fill a gap behind somebody who has to wait, but only if that moves no memory and upsets no move.
            let (fills, loaded) =
                (!awaited.is_disjoint(&group.gpus), group.members.iter().all(|id| self.sessions[id].is_loaded()));
            let harmless = loaded && (group.turn.is_some() || loading.is_disjoint(&group.gpus));
            if fills && !harmless && group.gpus.iter().any(|gpu| self.excess_bytes(*gpu) > 0) {
                awaited.extend(group.gpus);
                continue;
            }
            loading.extend(group.gpus.iter().copied().filter(|_| !loaded));
            let mut turn =
                group.turn.unwrap_or(Turn { began: now, cost: Duration::ZERO, used: Duration::ZERO, over: false });
            turn.over |= fills;
            taken = with;
            occupied.extend(group.gpus);
            chosen.extend(group.members.iter().map(|id| (*id, turn)));
            order.extend(group.members);
        }
        for (id, session) in &mut self.sessions {
            // A turn that only filled a gap may end before it has been of any use, and then the wait goes on.
            if session.turn.is_some_and(|turn| turn.used >= SHORTEST_TURN) && session.is_loaded() {
                session.waiting_since = now;
            }
            session.fresh &= session.turn.is_none();
            session.turn = chosen.get(id).copied();
        }
        order
    }

    /// What stays on each GPU whoever runs.
    fn floors(&self) -> Vec<u64> {
        let mut floors = vec![0; self.gpus.len()];
        let parts = self.sessions.values().filter(|session| !session.leaving).flat_map(|session| &session.parts);
        parts.for_each(|part| floors[part.gpu] += part.floor_bytes());
        floors
    }

    fn with(&self, taken: &[u64], members: &[SessionId]) -> Vec<u64> {
        let mut taken = taken.to_vec();
        for part in members.iter().flat_map(|id| &self.sessions[id].parts) {
            taken[part.gpu] += part.need_bytes().saturating_sub(part.floor_bytes());
        }
        taken
    }

    fn queue(&self, now: Duration) -> Vec<Group> {
        let in_a_gap = |session: &Session| {
            let gap = now.saturating_sub(session.idle_since.unwrap_or(now));
            session.turn.is_some_and(|turn| gap < turn.cost.min(LONGEST_GAP))
        };
        let mut gangs = BTreeMap::<u64, Vec<SessionId>>::new();
        for (id, session) in self.sessions.iter().filter(|(_, it)| !it.leaving && (it.wants || in_a_gap(it))) {
            gangs.entry(session.gang).or_default().push(*id);
        }
        let (floors, mut groups) = (self.floors(), Vec::new());
        for members in gangs.into_values() {
            // A script may well start several programs that each want most of the card.
            if self.with(&floors, &members).iter().zip(&self.gpus).all(|(bytes, gpu)| *bytes <= gpu.capacity_bytes()) {
                groups.push(self.group(members, now));
            } else {
                groups.extend(members.into_iter().map(|id| self.group(vec![id], now)));
            }
        }

        let interactive = Vec::from_iter(groups.iter().filter(|group| group.fresh));
        let rank = |group: &Group| {
            let gives_way = |turn: Turn| {
                let rival = |other: &&Group| other.lead <= group.lead && !other.gpus.is_disjoint(&group.gpus);
                turn.used >= TURN_BEFORE_INTERACTIVE && interactive.iter().any(rival)
            };
            match group.turn {
                Some(turn) if !turn.over && !gives_way(turn) => (0, 0, false, turn.began),
                None if now.saturating_sub(group.waiting_since) >= self.overdue_after() => {
                    (1, 0, false, group.waiting_since)
                }
                _ => (2, (group.lead * 1e6) as u64, !group.fresh, group.waiting_since),
            }
        };
        let ranks = Vec::from_iter(groups.iter().map(|group| (rank(group), group.turn.is_none())));
        let mut ranked = Vec::from_iter(ranks.into_iter().zip(groups));
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.into_iter().map(|(_, group)| group).collect()
    }

    fn group(&self, members: Vec<SessionId>, now: Duration) -> Group {
        let sessions = || members.iter().map(|id| &self.sessions[id]);
        let gpus = BTreeSet::from_iter(sessions().flat_map(Session::gpus));
        // A member that wakes joins the turn that the others have, so a gang cannot stretch it by taking it in relays.
        let turn = sessions().filter_map(|session| session.turn).max_by_key(|turn| (turn.over, turn.cost, turn.used));
        let leads = sessions().flat_map(|it| it.gpus().map(|gpu| self.gpus[gpu].turn_leads.of(&it.tenant)));
        let waiting_since = sessions().map(|session| session.waiting_since).min().filter(|_| turn.is_none());
        let fresh = turn.is_none() && sessions().all(|session| session.fresh);
        Group {
            lead: (leads.fold(0.0, f64::max) - if fresh { INTERACTIVE_LEAD } else { 0.0 }).max(0.0),
            fresh,
            waiting_since: waiting_since.unwrap_or(now),
            members,
            gpus,
            turn,
        }
    }
}
