//! Shares time among the tenants that are on a card together.
//!
//! Their sessions run side by side, and the driver gives each busy process an equal part. A tenant that gets ahead of
//! its weight in this way is paused until the others have caught up. Tenants with equal shares are never paused.
//!
//! Weights apply among normal sessions, and among batch sessions. The module `classes` limits interactive ones.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use outboard_protocol::control::Class;

use crate::machine::Machine;
use crate::session::{GangId, Session};

/// The GPU time by which a tenant may be ahead before it is paused.
const ALLOWED_LEAD_SECONDS: f64 = 0.05;
/// A lead beyond this is forgiven.
const LONGEST_LEAD_SECONDS: f64 = 2.0;
/// Work that is still running after a pause began is charged for no longer than this. The work may be waiting for a
/// call that the pause holds back, and then the pause has to end.
const CHARGED_WHILE_PAUSED: Duration = Duration::from_secs(2);
/// A tenant's processes on other GPUs may keep the tenant ahead for ever, so a pause this long gets a break.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const BREAK_IN_PAUSE: Duration = Duration::from_millis(50);

/// Splits the time since the last decision among the sessions that ran on each GPU, and adds it to their tenants'
/// leads.
pub fn charge(machine: &mut Machine, elapsed: Duration, now: Duration) {
    for (index, gpu) in machine.gpus.iter_mut().enumerate() {
        for rank in [Class::Batch, Class::Normal] {
            let is_here = |session: &&Session| session.is_runnable() && session.uses(index) && session.rank() == rank;
            let runnable = || machine.sessions.values().filter(is_here);
            let running = runnable().filter(|session| counts_as_running(session, now));
            let mut tenants_under_mps = BTreeSet::new();
            let is_another_process =
                |session: &&Session| !session.uses_mps || tenants_under_mps.insert(session.tenant.clone());
            let processes = Vec::from_iter(running.filter(is_another_process));
            let seconds_each = elapsed.as_secs_f64() / processes.len().max(1) as f64;
            let leads = gpu.time_leads.entry(rank).or_default();
            for session in processes {
                leads.add(&session.tenant, seconds_each / session.weight);
            }
            leads.rebase(runnable().map(|session| &*session.tenant), LONGEST_LEAD_SECONDS);
        }
    }
}

fn counts_as_running(session: &Session, now: Duration) -> bool {
    match session.paused_since {
        Some(since) => !session.is_stopped() && now.saturating_sub(since) < CHARGED_WHILE_PAUSED,
        None => true,
    }
}

/// Whether tenants are competing for the time of any GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rivalry {
    /// No GPU has more than one tenant running.
    None,
    /// Some GPU has several, so their leads must be watched.
    Present,
}

/// Pauses the gangs that are ahead of their share, and resumes the others.
pub fn pause_those_ahead(machine: &mut Machine, now: Duration) -> Rivalry {
    let is_ahead = gangs_with_rivals(machine);
    let is_overdue = |session: &&Session| session.paused_since.is_some_and(|since| now >= since + LONGEST_PAUSE);
    let gangs_due_a_break = BTreeSet::from_iter(runnable(machine).filter(is_overdue).map(|session| session.gang));
    for session in machine.sessions.values_mut() {
        if gangs_due_a_break.contains(&session.gang) {
            session.unpausable_until = now + BREAK_IN_PAUSE;
        }
        let may_be_paused = session.is_runnable() && now >= session.unpausable_until;
        if may_be_paused && is_ahead.get(&session.gang) == Some(&true) {
            session.paused_since.get_or_insert(now);
            session.was_paused = true;
        } else {
            session.paused_since = None;
        }
    }
    if is_ahead.is_empty() { Rivalry::None } else { Rivalry::Present }
}

fn runnable(machine: &Machine) -> impl Iterator<Item = &Session> {
    machine.sessions.values().filter(|session| session.is_runnable())
}

/// Returns each gang that runs beside another tenant of its rank, with whether the gang is ahead on every GPU where it does.
///
/// Only such a gang is paused, so the least served tenant of each GPU always runs.
fn gangs_with_rivals(machine: &Machine) -> BTreeMap<GangId, bool> {
    let mut tenants = BTreeMap::<(usize, Class), BTreeSet<&String>>::new();
    let mut paused_gangs = BTreeSet::new();
    for session in runnable(machine) {
        for gpu in session.gpus() {
            tenants.entry((gpu, session.rank())).or_default().insert(&session.tenant);
        }
        if session.paused_since.is_some() {
            paused_gangs.insert(session.gang);
        }
    }
    let mut is_ahead = BTreeMap::new();
    for session in runnable(machine) {
        // A paused gang stays paused until the others have caught up entirely.
        let allowed_seconds = if paused_gangs.contains(&session.gang) { 0.0 } else { ALLOWED_LEAD_SECONDS };
        for gpu in session.gpus().filter(|gpu| tenants[&(*gpu, session.rank())].len() > 1) {
            let lead_seconds = machine.gpus[gpu].time_lead(session) * session.weight;
            *is_ahead.entry(session.gang).or_insert(true) &= lead_seconds > allowed_seconds;
        }
    }
    is_ahead
}
