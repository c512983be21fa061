//! Sets every session's allowance, and so makes room on each card for the sessions that have a turn. Idle sessions are
//! evicted first, and only as far as is needed.
//!
//! An allowance rises only by what is free, and memory is free only when its worker has said so. So the arriving
//! session gets the evicted session's memory piece by piece, and both directions of the bus are busy at once.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::drain::Drain;
use crate::machine::{Holder, Machine};
use crate::session::{GangId, Holding, Loading, Session, SessionId, SwapIn};

/// A worker's report that the card is short counts once in this time, so that the last remedy can take effect.
const SHORTAGE_EVERY: Duration = Duration::from_millis(100);

/// The gangs that have to stop, because some member's memory is to be evicted.
pub type Drains = BTreeMap<GangId, Drain<SessionId>>;

/// The sessions that are in the way of those with a turn.
#[derive(Default)]
struct Evictions {
    /// The sessions whose memory is being taken, or is to be.
    sessions: BTreeSet<SessionId>,
    /// The GPUs on which some memory cannot move until a session's work has finished.
    stalled_gpus: BTreeSet<usize>,
}

/// Sets every allowance, and has the gangs stop that are in the way. `chosen` are the sessions with a turn, the best
/// claim first.
pub fn make_room(machine: &mut Machine, drains: &mut Drains, chosen: &[SessionId], now: Duration) {
    for session in machine.sessions.values_mut().filter(|session| session.turn.is_some()) {
        for holding in &mut session.holdings {
            holding.is_evicting = false;
        }
    }
    let mut evictions = Evictions::default();
    for gpu in 0..machine.gpus.len() {
        note_shortage(machine, gpu, now);
        if machine.promised_bytes(gpu) <= machine.gpus[gpu].capacity_bytes() {
            allow_all_promises(machine, gpu, chosen);
        } else {
            share_out(machine, gpu, chosen, &mut evictions);
        }
    }
    update_drains(machine, drains, &evictions.sessions, now);
    for session in machine.sessions.values_mut() {
        time_swap_in(session, &evictions.stalled_gpus, now);
    }
}

/// Takes what a worker has found missing off a GPU's capacity, if evicting more could then help.
///
/// The driver takes memory that nobody counts, and so do programs outside the pool.
fn note_shortage(machine: &mut Machine, gpu: usize, now: Duration) {
    let with_turn = || machine.holders(gpu).filter(|holder| holder.session.turn.is_some());
    let short_bytes = with_turn().map(|holder| holder.holding.usage.short_bytes).max().unwrap_or(0);
    let is_evictable = |Holder { session, holding, .. }: Holder| {
        session.turn.is_none() && holding.usage.resident_bytes > holding.floor_bytes()
    };
    let could_help = machine.holders(gpu).any(is_evictable) || with_turn().count() > 1;
    let is_freeing = |session: &Session| session.holding(gpu).is_some_and(|it| it.is_evicting || session.is_leaving);
    let memory_is_coming = machine.sessions.values().any(is_freeing);
    let gpu = &mut machine.gpus[gpu];
    if short_bytes == 0 || memory_is_coming || !could_help {
        gpu.short_since = now;
    } else if now.saturating_sub(gpu.short_since) >= SHORTAGE_EVERY {
        gpu.missing_bytes = (gpu.missing_bytes + short_bytes).min(gpu.pool_bytes);
        gpu.short_since = now;
    }
}

/// Allows each session all that it was promised, on a GPU where that fits. Then no worker has to ask before it
/// allocates.
fn allow_all_promises(machine: &mut Machine, gpu: usize, chosen: &[SessionId]) {
    let others = machine.holders(gpu).filter(|holder| holder.session.turn.is_none()).map(|holder| holder.id);
    let order = Vec::from_iter(chosen.iter().copied().chain(others));
    for holding in machine.sessions.values_mut().filter_map(|session| session.holding_mut(gpu)) {
        holding.is_evicting = false;
    }
    move_allowances(machine, gpu, &order, |_, holding| holding.promised_bytes);
}

/// Moves the allowances of some sessions to their targets, in the order given, as far as there is free memory.
fn move_allowances(
    machine: &mut Machine,
    gpu: usize,
    order: &[SessionId],
    mut target_bytes: impl FnMut(&Session, &Holding) -> u64,
) {
    let holdings = machine.sessions.values().filter_map(|session| session.holding(gpu));
    let held_bytes: u64 = holdings.map(|holding| holding.held_bytes).sum();
    let mut free_bytes = machine.gpus[gpu].pool_bytes.saturating_sub(held_bytes);
    for id in order {
        let Some(session) = machine.sessions.get_mut(id) else { continue };
        let Some(holding) = session.holding(gpu) else { continue };
        let bytes = target_bytes(session, holding).min(holding.held_bytes + free_bytes);
        free_bytes -= bytes.saturating_sub(holding.held_bytes);
        session.allow(gpu, bytes);
    }
}

/// Returns what a session is to have on the card, before this decision takes any more from it.
fn base_bytes(session: &Session, holding: &Holding) -> u64 {
    match session.turn {
        Some(_) => holding.need_bytes().max(holding.usage.resident_bytes),
        None if holding.is_evicting => holding.allowed_bytes.max(holding.floor_bytes()),
        None => holding.usage.resident_bytes,
    }
}

/// Sets the allowances on a GPU whose sessions have been promised more than it has.
fn share_out(machine: &mut Machine, gpu: usize, chosen: &[SessionId], evictions: &mut Evictions) {
    let capacity_bytes = machine.gpus[gpu].capacity_bytes();
    let total_bytes: u64 = machine.holders(gpu).map(|holder| base_bytes(holder.session, holder.holding)).sum();
    evict(machine, gpu, total_bytes.saturating_sub(capacity_bytes), evictions);

    // What is left over covers credit, so that not every allocation has to ask. Needs are met before any credit.
    let mut spare_bytes = capacity_bytes.saturating_sub(total_bytes);
    let mut holdings = chosen.iter().filter_map(|id| machine.sessions[id].holding(gpu));
    let needs_are_met = holdings.all(|holding| holding.need_bytes() <= holding.allowed_bytes);
    move_allowances(machine, gpu, chosen, |session, holding| {
        let base_bytes = base_bytes(session, holding);
        let most_bytes =
            if needs_are_met { holding.promised_bytes } else { holding.allowed_bytes.min(holding.promised_bytes) };
        let credit_bytes = most_bytes.saturating_sub(base_bytes).min(spare_bytes);
        spare_bytes -= credit_bytes;
        base_bytes + credit_bytes
    });
}

/// How soon a session without a turn loses its memory. Less is sooner, and the fields count in their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum EvictionOrder {
    /// The session that has been idle for the longest goes first.
    Idle { since: Option<Duration> },
    /// Sessions that could not run anyway go first, and then the one whose turn is furthest off.
    Waiting { is_loaded: bool, since: Reverse<Duration> },
}

impl EvictionOrder {
    fn of(session: &Session) -> EvictionOrder {
        if session.has_work {
            EvictionOrder::Waiting { is_loaded: session.is_loaded(), since: Reverse(session.waiting_since) }
        } else {
            EvictionOrder::Idle { since: session.idle_since }
        }
    }
}

/// Sets the allowances of a GPU's sessions that have no turn, and takes `over_bytes` from those sessions in all.
fn evict(machine: &mut Machine, gpu: usize, mut over_bytes: u64, evictions: &mut Evictions) {
    let mut candidates = Vec::from_iter(machine.holders(gpu).filter(|holder| holder.session.turn.is_none()));
    candidates.sort_by_key(|holder| EvictionOrder::of(holder.session));
    let candidates = Vec::from_iter(candidates.into_iter().map(|holder| holder.id));
    for id in candidates {
        let gang = machine.sessions[&id].gang;
        let gang_has_stopped = members_without_turn(machine, gang).all(|(_, member)| member.is_stopped());
        let Some(session) = machine.sessions.get_mut(&id) else { continue };
        let Some(holding) = session.holding(gpu) else { continue };
        let mut allowed_bytes = base_bytes(session, holding);
        let taken_bytes = over_bytes.min(allowed_bytes.saturating_sub(holding.floor_bytes()));
        over_bytes -= taken_bytes;
        if taken_bytes > 0 || holding.is_evicting {
            evictions.sessions.insert(id);
        }
        if taken_bytes > 0 && gang_has_stopped {
            allowed_bytes -= taken_bytes;
            if let Some(holding) = session.holding_mut(gpu) {
                holding.is_evicting = true;
            }
        } else if taken_bytes > 0 {
            evictions.stalled_gpus.insert(gpu);
        }
        session.allow(gpu, allowed_bytes);
    }
}

fn members_without_turn(machine: &Machine, gang: GangId) -> impl Iterator<Item = (SessionId, &Session)> {
    machine.staying().filter(move |(_, session)| session.gang == gang && session.turn.is_none())
}

/// Keeps a drain for the gang of each session that is to be evicted, and for no other gang.
///
/// A gang stops as one, before any member is evicted: a rank that is off the card cannot answer the others.
fn update_drains(machine: &mut Machine, drains: &mut Drains, evicted: &BTreeSet<SessionId>, now: Duration) {
    let gangs = BTreeSet::from_iter(evicted.iter().map(|id| machine.sessions[id].gang));
    drains.retain(|gang, _| gangs.contains(gang));
    for gang in gangs {
        let busy = members_without_turn(machine, gang).filter(|(_, member)| !member.is_stopped());
        let drain = drains.entry(gang).or_insert_with(|| Drain::new(now));
        drain.update(now, busy.map(|(id, _)| id).collect());
    }
    for (id, session) in &mut machine.sessions {
        let must_stop = session.turn.is_none() && drains.get(&session.gang).is_some_and(|drain| !drain.may_step(id));
        if must_stop && (!session.is_stopped() || session.is_evicting()) {
            session.blocking_since.get_or_insert(now);
        } else {
            session.blocking_since = None;
        }
    }
}

/// Starts or ends the timing of a session's way back to the card.
///
/// The wait for an evicted session's last kernels does not count, since the GPU is doing useful work then.
fn time_swap_in(session: &mut Session, stalled_gpus: &BTreeSet<usize>, now: Duration) {
    if session.turn.is_none() {
        session.loading = None;
    } else if session.is_loaded() {
        if let Some(Loading { began, bytes }) = session.loading.take()
            && bytes > 0
        {
            let count = session.last_swap_in.count + 1;
            session.last_swap_in = SwapIn { count, bytes, time: now.saturating_sub(began) };
        }
    } else if session.gpus().any(|gpu| stalled_gpus.contains(&gpu)) {
        session.loading = None;
    } else if session.loading.is_none() {
        session.loading = Some(Loading { began: now, bytes: session.swapped_bytes() });
    }
}
