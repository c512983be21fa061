//! Turns a decision into a directive for each worker, and sees that each worker gets its newest directive.

use std::collections::BTreeSet;
use std::time::Duration;

use outboard_protocol::supervisor::{Directive, RunState};

use crate::machine::Machine;
use crate::memory::Drains;
use crate::session::{Holding, Session, SessionId};

/// A directive that its worker has not confirmed after this long is sent again.
const RESEND_AFTER: Duration = Duration::from_secs(1);

/// Something that the scheduler's caller must do.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Send a session's worker this directive. If the directive is lost, the scheduler has it sent again.
    Send(SessionId, Directive),
    /// End a session, which has kept others from its memory for longer than the deadline.
    End(SessionId),
}

/// How much competition there is for one GPU.
struct Crowding {
    /// By how much the sessions' promises exceed the GPU, once their needs do. Credit shows what is about to be needed.
    excess_bytes: u64,
    has_several_tenants: bool,
    has_unequal_weights: bool,
}

impl Crowding {
    fn of(machine: &Machine, gpu: usize) -> Crowding {
        let users = || machine.sessions.values().filter(|session| session.uses(gpu));
        let tenants = BTreeSet::from_iter(users().map(|session| &session.tenant));
        let weights = BTreeSet::from_iter(users().map(|session| session.weight.to_bits()));
        let excess_bytes = match machine.excess_bytes(gpu) {
            0 => 0,
            _ => machine.promised_bytes(gpu) - machine.gpus[gpu].capacity_bytes(),
        };
        Crowding { excess_bytes, has_several_tenants: tenants.len() > 1, has_unequal_weights: weights.len() > 1 }
    }
}

/// Brings each session's directive up to date, and returns what must be done about it.
pub fn announce(machine: &mut Machine, drains: &Drains, now: Duration) -> Vec<Action> {
    let crowding = Vec::from_iter((0..machine.gpus.len()).map(|gpu| Crowding::of(machine, gpu)));
    let mut actions = Vec::new();
    for (&id, session) in machine.sessions.iter_mut().filter(|(_, session)| !session.is_leaving) {
        if session.blocking_since.is_some_and(|since| now.saturating_sub(since) >= machine.settings.deadline) {
            session.begin_leaving();
            actions.push(Action::End(id));
            continue;
        }
        if !session.gpus().any(|gpu| crowding[gpu].has_several_tenants) {
            session.was_paused = false;
        }
        let directive = directive_for(id, session, drains, &crowding);
        // An allowance that was lowered and raised again still needs a new serial, which the worker must confirm.
        let was_lowered = session.holdings.iter().any(|holding| holding.lowered_in > directive.serial);
        if directive != session.directive || was_lowered {
            adopt(session, directive);
        } else if resend_time(session).is_none_or(|time| now < time) {
            continue;
        }
        session.directive_sent = now;
        actions.push(Action::Send(id, session.directive.clone()));
    }
    actions
}

/// Returns when a session's directive is to be sent again, unless the worker has confirmed it.
pub fn resend_time(session: &Session) -> Option<Duration> {
    (session.confirmed_serial < session.directive.serial).then(|| session.directive_sent + RESEND_AFTER)
}

/// Returns the directive that a session should have now, with the serial of the one that it has.
fn directive_for(id: SessionId, session: &Session, drains: &Drains, crowding: &[Crowding]) -> Directive {
    let may_be_stopped = |gpu: usize| crowding[gpu].excess_bytes > 0 || crowding[gpu].has_unequal_weights;
    let evictable_bytes = |holding: &Holding| {
        let movable_bytes = holding.promised_bytes.saturating_sub(holding.fixed_bytes);
        movable_bytes.min(crowding[holding.gpu].excess_bytes).max(holding.usage.swapped_bytes)
    };
    Directive {
        serial: session.directive.serial,
        run_state: run_state_of(id, session, drains),
        is_paced: session.was_paused || session.gpus().any(may_be_stopped),
        allowed_bytes: session.holdings.iter().map(|holding| holding.allowed_bytes).collect(),
        ready_bytes: session.holdings.iter().map(evictable_bytes).sum(),
        host_bytes: session.host_bytes,
        own_word: session.own_word,
        gives_way_to: session.gives_way_to.clone(),
    }
}

fn run_state_of(id: SessionId, session: &Session, drains: &Drains) -> RunState {
    if session.is_evicting() {
        return RunState::Evicting;
    }
    if session.turn.is_none()
        && let Some(drain) = drains.get(&session.gang)
    {
        return if drain.may_step(&id) { RunState::Stepping(drain.step_pause()) } else { RunState::Paused };
    }
    let is_off_the_card = session.turn.is_none() && session.swapped_bytes() > 0;
    if session.paused_since.is_some() || is_off_the_card { RunState::Paused } else { RunState::Running }
}

/// Makes `directive` the session's newest, under the next serial.
fn adopt(session: &mut Session, directive: Directive) {
    let serial = session.directive.serial + 1;
    if matches!(session.directive.run_state, RunState::Running | RunState::Stepping(_)) {
        session.stopped_in = serial;
    }
    session.directive = Directive { serial, ..directive };
}
