//! Decides which sessions get to be wholly on the card. All that fit are. When not all fit, they take turns by their
//! tenants' weights. A batch session gets a turn only when no other wants it, or when it has waited for too long.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use outboard_protocol::control::Class;

use crate::machine::{Machine, Settings};
use crate::session::{GangId, Session, SessionId, Turn};

/// A turn lasts this many times as long as its switch took, which then costs 2.5%.
const TURN_PER_COST: u32 = 40;
/// No turn that has been waited for is shorter.
pub const SHORTEST_TURN: Duration = Duration::from_millis(250);
/// How much of another's turn an interactive session has to wait out.
const TURN_BEFORE_INTERACTIVE: Duration = Duration::from_secs(1);
/// The lead that is overlooked in an interactive session, whose last short request has given its tenant some.
const INTERACTIVE_LEAD: f64 = 1.0;
/// A session that runs out of work keeps its turn for as long as its switch took, but for no longer than this.
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// A session that has waited for this many of the longest turns is next, whatever the weights.
const OVERDUE_TURNS: u32 = 12;

/// Sessions that get their turn together: a gang, or one session of a gang that is too large for its GPUs.
struct Group {
    members: Vec<SessionId>,
    gpus: BTreeSet<usize>,
    /// The turn that the group has now.
    turn: Option<Turn>,
    /// The longest lead of the group's tenant on any of the group's GPUs.
    lead: f64,
    is_batch: bool,
    is_interactive: bool,
    waiting_since: Duration,
}

/// How good a group's claim to a turn is. Less is better, and the fields count in their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    /// The group has a turn that is not over.
    Holding { began: Duration },
    /// The group has waited for too long.
    Overdue { waiting_since: Duration },
    /// The group's claim depends on how much its tenant has had.
    Ordinary { is_batch: bool, lead_micros: u64, is_not_interactive: bool, waiting_since: Duration, lacks_turn: bool },
}

fn overdue_after(settings: Settings) -> Duration {
    settings.longest_turn.saturating_mul(OVERDUE_TURNS)
}

/// Counts the time since the last decision towards turns, and against the tenants that kept others waiting.
pub fn charge(machine: &mut Machine, elapsed: Duration) {
    for session in machine.sessions.values_mut() {
        let is_loaded = session.is_loaded();
        let Some(turn) = &mut session.turn else { continue };
        if is_loaded {
            turn.used += elapsed;
        } else if session.loading.is_some() {
            turn.cost += elapsed;
        }
        let length = (turn.cost * TURN_PER_COST).max(SHORTEST_TURN).min(machine.settings.longest_turn);
        turn.is_over |= turn.used >= length;
    }
    let longest_lead = overdue_after(machine.settings).as_secs_f64();
    for (index, gpu) in machine.gpus.iter_mut().enumerate() {
        for class in [Class::Batch, Class::Normal] {
            let users = || machine.sessions.values().filter(|it| it.uses(index) && it.turn_class() == class);
            let leads = gpu.turn_leads.entry(class).or_default();
            if users().any(Session::is_waiting) {
                // A tenant is charged once, however many of its sessions are on the card.
                let on_card = users().filter(|session| session.turn.is_some() && session.is_loaded());
                let weights = BTreeMap::from_iter(on_card.map(|session| (&session.tenant, session.weight)));
                for (tenant, weight) in weights {
                    leads.add(tenant, elapsed.as_secs_f64() / weight);
                }
            }
            let present = users().filter(|session| session.has_work || session.turn.is_some());
            leads.rebase(present.map(|session| &*session.tenant), longest_lead);
        }
    }
}

/// Gives and takes turns. Returns the sessions that have one, the best claim first.
pub fn choose(machine: &mut Machine, now: Duration) -> Vec<SessionId> {
    let given = give_turns(machine, now);
    let turns = BTreeMap::from_iter(given.iter().copied());
    for (id, session) in &mut machine.sessions {
        // A turn that only filled a gap may end before it has been of any use, and then the wait goes on.
        if session.turn.is_some_and(|turn| turn.used >= SHORTEST_TURN) && session.is_loaded() {
            session.waiting_since = now;
        }
        session.is_interactive &= session.turn.is_none();
        session.turn = turns.get(id).copied();
    }
    given.into_iter().map(|(id, _)| id).collect()
}

/// Goes through the groups in the order of their claims, and gives a turn to each that fits.
fn give_turns(machine: &Machine, now: Duration) -> Vec<(SessionId, Turn)> {
    let mut given = Vec::new();
    let mut taken_bytes = floors(machine);
    // The GPUs on which some group has got a turn, has to wait, or has memory to move.
    let mut occupied_gpus = BTreeSet::new();
    let mut awaited_gpus = BTreeSet::new();
    let mut loading_gpus = BTreeSet::new();
    for group in ranked_groups(machine, now) {
        let taken_with_group = with_needs_of(machine, &taken_bytes, &group.members);
        // What was promised always fits on a GPU that the group has to itself.
        let overflows =
            |gpu: &usize| occupied_gpus.contains(gpu) && taken_with_group[*gpu] > machine.gpus[*gpu].capacity_bytes();
        if group.gpus.iter().any(overflows) {
            awaited_gpus.extend(group.gpus);
            continue;
        }
        // A group may fill a gap behind one that has to wait, but only if that moves no memory and upsets no move.
        let fills_gap = !awaited_gpus.is_disjoint(&group.gpus);
        let is_loaded = group.members.iter().all(|id| machine.sessions[id].is_loaded());
        let is_harmless = is_loaded && (group.turn.is_some() || loading_gpus.is_disjoint(&group.gpus));
        if fills_gap && !is_harmless && group.gpus.iter().any(|gpu| machine.excess_bytes(*gpu) > 0) {
            awaited_gpus.extend(group.gpus);
            continue;
        }
        if !is_loaded {
            loading_gpus.extend(group.gpus.iter().copied());
        }
        let was_overdue = now.saturating_sub(group.waiting_since) >= overdue_after(machine.settings);
        let new_turn = Turn { began: now, cost: Duration::ZERO, used: Duration::ZERO, is_over: false, was_overdue };
        let mut turn = group.turn.unwrap_or(new_turn);
        turn.is_over |= fills_gap;
        taken_bytes = taken_with_group;
        occupied_gpus.extend(group.gpus);
        given.extend(group.members.into_iter().map(|id| (id, turn)));
    }
    given
}

/// Returns what stays on each GPU whoever runs.
fn floors(machine: &Machine) -> Vec<u64> {
    let mut floors = vec![0; machine.gpus.len()];
    for holding in machine.staying().flat_map(|(_, session)| &session.holdings) {
        floors[holding.gpu] += holding.floor_bytes();
    }
    floors
}

/// Returns what is taken of each GPU if `members` come wholly onto the card. `taken_bytes` includes their floors.
fn with_needs_of(machine: &Machine, taken_bytes: &[u64], members: &[SessionId]) -> Vec<u64> {
    let mut taken_bytes = taken_bytes.to_vec();
    for holding in members.iter().flat_map(|id| &machine.sessions[id].holdings) {
        taken_bytes[holding.gpu] += holding.need_bytes().saturating_sub(holding.floor_bytes());
    }
    taken_bytes
}

/// Returns the groups that want a turn, the best claim first.
fn ranked_groups(machine: &Machine, now: Duration) -> Vec<Group> {
    let groups = groups(machine, now);
    let interactive = Vec::from_iter(groups.iter().filter(|group| group.is_interactive));
    let claims = Vec::from_iter(groups.iter().map(|group| claim_of(group, &interactive, machine.settings, now)));
    let mut ranked = Vec::from_iter(claims.into_iter().zip(groups));
    ranked.sort_by_key(|(claim, _)| *claim);
    ranked.into_iter().map(|(_, group)| group).collect()
}

fn claim_of(group: &Group, interactive: &[&Group], settings: Settings, now: Duration) -> Claim {
    let Group { waiting_since, .. } = *group;
    let is_rival =
        |other: &&Group| (group.is_batch || other.lead <= group.lead) && !other.gpus.is_disjoint(&group.gpus);
    let must_give_way = |turn: Turn| turn.used >= TURN_BEFORE_INTERACTIVE && interactive.iter().any(is_rival);
    match group.turn {
        Some(turn) if !turn.is_over && !must_give_way(turn) => Claim::Holding { began: turn.began },
        None if now.saturating_sub(waiting_since) >= overdue_after(settings) => Claim::Overdue { waiting_since },
        _ => Claim::Ordinary {
            is_batch: group.is_batch,
            lead_micros: (group.lead * 1e6) as u64,
            is_not_interactive: !group.is_interactive,
            waiting_since,
            lacks_turn: group.turn.is_none(),
        },
    }
}

/// Returns the groups that want a turn.
fn groups(machine: &Machine, now: Duration) -> Vec<Group> {
    let mut gangs = BTreeMap::<GangId, Vec<SessionId>>::new();
    for (id, session) in machine.staying() {
        if session.has_work || is_in_short_gap(session, now) {
            gangs.entry(session.gang).or_default().push(id);
        }
    }
    let floors = floors(machine);
    let mut groups = Vec::new();
    for members in gangs.into_values() {
        let taken_bytes = with_needs_of(machine, &floors, &members);
        let fits = taken_bytes.iter().zip(&machine.gpus).all(|(bytes, gpu)| *bytes <= gpu.capacity_bytes());
        if fits {
            groups.push(group_of(machine, members, now));
        } else {
            // A script may well start several programs that each want most of the card.
            groups.extend(members.into_iter().map(|id| group_of(machine, vec![id], now)));
        }
    }
    groups
}

/// Whether a session has a turn, and ran out of work so lately that it keeps the turn.
fn is_in_short_gap(session: &Session, now: Duration) -> bool {
    let gap = now.saturating_sub(session.idle_since.unwrap_or(now));
    session.turn.is_some_and(|turn| gap < turn.cost.min(LONGEST_GAP))
}

fn group_of(machine: &Machine, members: Vec<SessionId>, now: Duration) -> Group {
    let sessions = || members.iter().map(|id| &machine.sessions[id]);
    let gpus = sessions().flat_map(Session::gpus).collect();
    // A member that gets work joins the turn that the others have, so a gang cannot lengthen its turn by relays.
    let turn = sessions().filter_map(|session| session.turn).max_by_key(|turn| (turn.is_over, turn.cost, turn.used));
    let waiting_since = match turn {
        Some(_) => now,
        None => sessions().map(|session| session.waiting_since).min().unwrap_or(now),
    };
    let is_interactive = turn.is_none() && sessions().all(|session| session.is_interactive);
    let mut lead = 0.0f64;
    for session in sessions() {
        for gpu in session.gpus() {
            lead = lead.max(machine.gpus[gpu].turn_lead(session));
        }
    }
    if is_interactive {
        lead = (lead - INTERACTIVE_LEAD).max(0.0);
    }
    let is_batch = sessions().all(|session| session.class == Class::Batch);
    Group { members, gpus, turn, lead, is_batch, is_interactive, waiting_since }
}
