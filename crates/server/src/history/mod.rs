//! What happened on the GPUs. One thread looks at the sessions ten times a second, and from that come the timeline and
//! the usage records. Nothing on a session's own path waits for it, or for the disk.

mod records;
mod tally;
mod timeline;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outboard_base::units::wall_clock;
use outboard_protocol::control::history::{Amounts, GetTimeline, GetUsagePage, Timeline, UsageReport};
use outboard_protocol::control::{Answer, ListSessions, SessionInfo, Version};

use crate::requests::{self, Context};
use crate::tokens::Caller;
use crate::{Shared, lock};
use records::{Pending, Records};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The most usage that a crash loses.
const SAVE_EVERY: Duration = Duration::from_secs(5);

pub struct History {
    /// The timeline's clock is the wall's at the start, and never steps.
    started: (Instant, Duration),
    seen: Mutex<Seen>,
    /// Held during I/O, and taken before `seen`.
    records: Mutex<Records>,
}

#[derive(Default)]
struct Seen {
    timeline: timeline::Spans,
    unsaved: Pending,
    since_start: BTreeMap<String, Amounts>,
}

impl History {
    pub fn new(folder: PathBuf) -> History {
        History {
            started: (Instant::now(), wall_clock()),
            seen: Mutex::default(),
            records: Records::new(folder).into(),
        }
    }

    fn now_ms(&self) -> u64 {
        (self.started.1 + self.started.0.elapsed()).as_millis() as u64
    }

    /// Takes `sessions` to have been as they are now since `from_ms`.
    fn note(&self, sessions: &[SessionInfo], from_ms: u64, to_ms: u64) {
        let (day, mut seen) = (records::day_of(wall_clock()), lock(&self.seen));
        seen.timeline.extend(sessions, from_ms, to_ms);
        for (tenant, amounts) in tally::amounts(sessions, (to_ms - from_ms) as f64 / 1e3) {
            *seen.unsaved.entry(day).or_default().entry(tenant.into()).or_default() += amounts;
            *seen.since_start.entry(tenant.into()).or_default() += amounts;
        }
    }

    pub fn save(&self) {
        let mut records = lock(&self.records);
        let unsaved = std::mem::take(&mut lock(&self.seen).unsaved);
        records.add(unsaved);
    }

    /// What each tenant that `caller` may see has used since the server started.
    pub fn since_start(&self, caller: &Caller) -> Vec<(String, Amounts)> {
        let all = &lock(&self.seen).since_start;
        all.iter().filter(|(tenant, _)| caller.sees_tenant(tenant)).map(|(tenant, it)| (tenant.clone(), *it)).collect()
    }
}

/// Starts the threads that look and that save.
pub fn record(shared: &Arc<Shared>) -> std::io::Result<()> {
    let (shared, saver) = (shared.clone(), shared.clone());
    crate::spawn("usage", move || {
        loop {
            std::thread::sleep(SAVE_EVERY);
            saver.history.save();
        }
    })?;
    crate::spawn("history", move || {
        let (operator, versions, mut last_ms) = (Caller::local(), Version::ours(), shared.history.now_ms());
        loop {
            std::thread::sleep(LOOK_EVERY);
            let list = requests::list_sessions(&mut Context::within(&shared, &operator, &versions), ListSessions {});
            let now_ms = shared.history.now_ms();
            shared.history.note(&list.unwrap_or_default().sessions, last_ms, now_ms);
            last_ms = now_ms;
        }
    })
}

pub fn timeline(context: &mut Context, GetTimeline { seconds }: GetTimeline) -> Answer<Timeline> {
    let history = &context.shared.history;
    let seen = lock(&history.seen);
    let now_ms = history.now_ms();
    let spans = seen.timeline.since(now_ms.saturating_sub(seconds.saturating_mul(1000)));
    Ok(Timeline { now_ms, spans: spans.filter(|span| context.caller.sees_tenant(&span.tenant)).collect() })
}

/// Saves first, so that no crash takes back a figure that somebody has seen.
pub fn usage(context: &mut Context, GetUsagePage { days, start }: GetUsagePage) -> Answer<UsageReport> {
    let days = records::days(days.from.as_deref(), days.to.as_deref(), records::day_of(wall_clock()))?;
    let history = &context.shared.history;
    history.save();
    let mut report = lock(&history.records).report(days, start.as_ref(), |tenant| context.caller.sees_tenant(tenant));
    if !context.caller.tenant.operator && !report.problems.is_empty() {
        report.problems = vec!["some usage records cannot be read or written; tell the server's operator".into()];
    }
    Ok(report)
}
