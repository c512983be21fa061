//! Sharing time among the tenants that are on a card together.
//!
//! They run side by side, and the driver gives each busy process an equal part. A tenant that gets ahead of its
//! weight in this way is paused until the others have caught up. Equals never are.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::Scheduler;
use crate::session::Session;

/// The seconds of GPU time by which a tenant may be ahead.
const SLICE: f64 = 0.05;
/// Work that is still running after a pause is charged for no longer than this. It may be waiting for a call that the
/// pause holds back, and then the pause has to end.
const CHARGED_WHILE_PAUSED: Duration = Duration::from_secs(2);
/// A tenant's processes on other GPUs may keep it ahead for ever, so a pause this long is broken for a moment.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const RESPITE: Duration = Duration::from_millis(50);
/// What is beyond this is forgiven.
const LONGEST_LEAD: f64 = 2.0;

impl Scheduler {
    pub(crate) fn charge_time(&mut self, elapsed: Duration, now: Duration) {
        for (index, gpu) in self.gpus.iter_mut().enumerate() {
            let here = || self.sessions.values().filter(|it| it.is_runnable() && it.gpus().any(|gpu| gpu == index));
            let running = |session: &&Session| match session.paused_since {
                Some(since) => !session.is_quiet() && now.saturating_sub(since) < CHARGED_WHILE_PAUSED,
                None => true,
            };
            let part = elapsed.as_secs_f64() / here().filter(running).count().max(1) as f64;
            here().filter(running).for_each(|session| gpu.time_leads.add(&session.tenant, part / session.weight));
            gpu.time_leads.rebase(here().map(|session| &*session.tenant), LONGEST_LEAD);
        }
    }

    /// Pauses and resumes gangs. Returns whether any GPU has several tenants running.
    pub(crate) fn share_time(&mut self, now: Duration) -> bool {
        let runnable = || self.sessions.values().filter(|session| session.is_runnable());
        let mut tenants = vec![BTreeSet::new(); self.gpus.len()];
        runnable().for_each(|it| it.gpus().for_each(|gpu| _ = tenants[gpu].insert(&it.tenant)));
        // A gang is paused only if it is ahead wherever it has a rival, so the least served of a GPU always runs.
        let paused_gangs = BTreeSet::from_iter(runnable().filter(|it| it.paused_since.is_some()).map(|it| it.gang));
        let mut ahead = BTreeMap::new();
        for session in runnable() {
            let allowed = if paused_gangs.contains(&session.gang) { 0.0 } else { SLICE };
            for gpu in session.gpus().filter(|gpu| tenants[*gpu].len() > 1) {
                let lead = self.gpus[gpu].time_leads.of(&session.tenant);
                *ahead.entry(session.gang).or_insert(true) &= lead * session.weight > allowed;
            }
        }
        let overdue = |session: &&Session| session.paused_since.is_some_and(|since| now >= since + LONGEST_PAUSE);
        let spared_gangs = BTreeSet::from_iter(runnable().filter(overdue).map(|session| session.gang));
        for session in self.sessions.values_mut() {
            if spared_gangs.contains(&session.gang) {
                session.spared_until = now + RESPITE;
            }
            let paused =
                session.is_runnable() && now >= session.spared_until && ahead.get(&session.gang) == Some(&true);
            session.paused_since = paused.then(|| session.paused_since.unwrap_or(now));
            session.was_paused |= paused;
        }
        !ahead.is_empty()
    }
}
