//! Decides which sessions give way to which, by their classes.
//!
//! A batch session always gives way to the others. An interactive session goes first only while it has an *allowance of
//! time* left. That grows by its tenant's share of each second, and shrinks by the time that the session is busy. An
//! interactive session that has used its allowance up counts as a normal one, so it gets its share and no more.

use std::collections::BTreeMap;
use std::time::Duration;

use outboard_protocol::control::Class;
use outboard_protocol::supervisor::BusyWord;

use crate::machine::Machine;
use crate::session::Session;
use crate::turns::SHORTEST_TURN;

/// The most that an interactive session can save up, and the most that it can owe.
pub const MAX_SAVED_SECONDS: f64 = 1.0;
/// What a session that counts as normal has to save up, before it goes first again.
const SAVED_TO_RETURN_SECONDS: f64 = 0.5;
/// For this long after a session's last work, those that give way to it stay ready to do so at once.
const LATELY: Duration = Duration::from_secs(10);

/// Adds the time since the last decision to what each interactive session has saved up, less what it has used.
pub fn charge(machine: &mut Machine, elapsed: Duration) {
    let interactive = machine.staying().filter(|(_, session)| session.class == Class::Interactive);
    let rates = Vec::from_iter(interactive.map(|(id, session)| {
        let on_each_gpu = session.gpus().map(|gpu| saving_rate(machine, session, gpu));
        (id, on_each_gpu.fold(1.0, f64::min))
    }));
    for (id, rate) in rates {
        let Some(session) = machine.sessions.get_mut(&id) else { continue };
        let saved_seconds = session.saved_seconds + rate * elapsed.as_secs_f64();
        session.saved_seconds = saved_seconds.clamp(-MAX_SAVED_SECONDS, MAX_SAVED_SECONDS);
        if saved_seconds <= 0.0 {
            session.is_over_share = true;
        } else if saved_seconds >= SAVED_TO_RETURN_SECONDS {
            session.is_over_share = false;
        }
    }
}

/// Returns an interactive session's share of a GPU's time, less the part that it is using.
fn saving_rate(machine: &Machine, session: &Session, gpu: usize) -> f64 {
    let is_competing = |other: &&Session| other.is_runnable() && other.uses(gpu) && other.class != Class::Batch;
    let others = || machine.sessions.values().filter(is_competing).filter(|other| !std::ptr::eq(*other, session));
    // A tenant's interactive sessions have one share between them, and its normal sessions have another.
    let weights = BTreeMap::from_iter(others().chain([session]).map(|it| ((&it.tenant, it.class), it.weight)));
    let siblings = others().filter(|other| other.tenant == session.tenant && other.class == session.class).count();
    let share = session.weight / weights.values().sum::<f64>() / (1 + siblings) as f64;
    if !session.is_runnable() {
        return share;
    }
    // The driver divides the time equally among the sessions that have work in it.
    let is_beside = |other: &&Session| other.rank() == session.rank() && other.paused_since.is_none();
    let busy_beside: f64 = others().filter(is_beside).map(Session::busy_fraction).sum();
    share - session.busy_fraction() / (1.0 + busy_beside)
}

/// Gives a busy word to each session that needs one, and notes whose words each session has to watch.
///
/// Returns whether any session has a busy word and is active, as the mere passing of time may then change the outcome.
pub fn arrange(machine: &mut Machine, now: Duration) -> bool {
    if machine.staying().all(|(_, session)| session.class == Class::Normal) {
        machine.sessions.values_mut().for_each(|session| (session.own_word, session.gives_way_to) = (None, Vec::new()));
        return false;
    }
    assign_words(machine);
    let is_active = |session: &Session| session.has_work || session.idle_since.is_some_and(|it| now < it + LATELY);
    let active = Vec::from_iter(machine.staying().map(|(_, session)| session).filter(|session| is_active(session)));
    let lists = Vec::from_iter(machine.sessions.values().map(|session| {
        // A session that has waited so long for its turn is to get something out of it.
        let rank = match session.turn.filter(|turn| turn.was_overdue && !turn.is_over) {
            Some(turn) if turn.used < SHORTEST_TURN => Class::Interactive,
            Some(_) => session.rank().max(Class::Normal),
            None => session.rank(),
        };
        let ahead = active.iter().filter(|other| other.rank() > rank && are_neighbours(session, other));
        Vec::from_iter(ahead.filter_map(|other| other.own_word))
    }));
    let is_any_watched = active.iter().any(|session| session.own_word.is_some());
    machine.sessions.values_mut().zip(lists).for_each(|(session, list)| session.gives_way_to = list);
    is_any_watched
}

/// Whether two sessions use one GPU, and do not wait for each other.
fn are_neighbours(one: &Session, other: &Session) -> bool {
    one.gang != other.gang && one.gpus().any(|gpu| other.uses(gpu))
}

/// A session keeps its word while it has a neighbour that may have to give way to it.
fn assign_words(machine: &mut Machine) {
    let needs_word = Vec::from_iter(machine.sessions.values().map(|session| {
        let may_give_way = |other: &Session| other.class < session.class || session.class == Class::Interactive;
        let may_go_first = !session.is_leaving && session.class > Class::Batch;
        may_go_first && machine.staying().any(|(_, other)| may_give_way(other) && are_neighbours(session, other))
    }));
    let taken = Vec::from_iter(machine.sessions.values().filter_map(|session| session.own_word));
    let mut free = (0..BusyWord::COUNT).map(BusyWord).filter(|word| !taken.contains(word));
    for (session, needs_word) in machine.sessions.values_mut().zip(needs_word) {
        session.own_word = if needs_word { session.own_word.or_else(|| free.next()) } else { None };
    }
}
