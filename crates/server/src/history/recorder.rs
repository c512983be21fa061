//! Takes a sample of the sessions ten times a second, and keeps the timeline and the usage that follow from the
//! samples. Nothing on a session's own path waits for this, or for the disk.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_base::units::wall_clock;
use outboard_protocol::control::history::{Amounts, GetUsagePage, Timeline, UsageReport};
use outboard_protocol::control::{Answer, SessionInfo};
use parking_lot::Mutex;

use super::records::{self, Records, UsageByDay};
use super::tally;
use super::timeline::Spans;
use crate::table::SharedTable;
use crate::threads;
use crate::tokens::Caller;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// How often usage is saved, and so the most that a crash loses.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

/// The timeline and the usage records of one server.
pub struct History {
    /// When the server started. The timeline's clock runs on from then, so it never steps as the wall clock may.
    started: Instant,
    /// The same moment as a time since 1970.
    started_since_1970: Duration,
    sampled: Mutex<Sampled>,
    /// The files. This lock is held during I/O, and is taken before that of `sampled`.
    records: Mutex<Records>,
}

#[derive(Default)]
struct Sampled {
    spans: Spans,
    unsaved: UsageByDay,
    /// Each tenant's usage since the server started.
    since_start: BTreeMap<String, Amounts>,
}

impl History {
    /// Returns a history whose usage records are in `folder`.
    pub fn new(folder: PathBuf) -> History {
        History {
            started: Instant::now(),
            started_since_1970: wall_clock(),
            sampled: Mutex::default(),
            records: Mutex::new(Records::new(folder)),
        }
    }

    /// Starts the thread that samples `table`, and the thread that saves.
    pub fn start_recording(self: &Arc<History>, table: Arc<SharedTable>) -> io::Result<()> {
        let history = self.clone();
        threads::spawn("usage", move || {
            loop {
                std::thread::sleep(SAVE_INTERVAL);
                history.save();
            }
        })?;
        let history = self.clone();
        threads::spawn("history", move || {
            let mut last_ms = history.now_ms();
            loop {
                std::thread::sleep(SAMPLE_INTERVAL);
                let locked = table.lock();
                let sessions: Vec<_> =
                    locked.sessions.iter().map(|(&key, session)| locked.describe(key, session)).collect();
                drop(locked);
                let now_ms = history.now_ms();
                history.add_sample(&sessions, last_ms, now_ms);
                last_ms = now_ms;
            }
        })
    }

    /// Writes the usage that is not on disk yet.
    pub fn save(&self) {
        let mut records = self.records.lock();
        let unsaved = std::mem::take(&mut self.sampled.lock().unsaved);
        records.add(unsaved);
    }

    /// Returns the last `seconds` of the timeline, for the tenants that `caller` sees.
    pub fn timeline(&self, seconds: u64, caller: &Caller) -> Timeline {
        let sampled = self.sampled.lock();
        let now_ms = self.now_ms();
        let spans = sampled.spans.since(now_ms.saturating_sub(seconds.saturating_mul(1000)));
        Timeline { now_ms, spans: spans.filter(|span| caller.sees_tenant(&span.tenant)).collect() }
    }

    /// Returns usage by day, for the tenants that `caller` sees. The usage is saved first, so that no crash takes back
    /// a figure that somebody has seen.
    pub fn usage(&self, GetUsagePage { days, start, by_gpu }: GetUsagePage, caller: &Caller) -> Answer<UsageReport> {
        let days = records::days(days.from.as_deref(), days.to.as_deref(), records::day_of(wall_clock()))?;
        self.save();
        Ok(self.records.lock().report(days, start.as_ref(), by_gpu, |tenant| caller.sees_tenant(tenant)))
    }

    /// Returns the usage since the server started, for the tenants that `caller` sees.
    pub fn since_start(&self, caller: &Caller) -> BTreeMap<String, Amounts> {
        let sampled = self.sampled.lock();
        let seen = sampled.since_start.iter().filter(|(tenant, _)| caller.sees_tenant(tenant));
        seen.map(|(tenant, amounts)| (tenant.clone(), *amounts)).collect()
    }

    fn now_ms(&self) -> u64 {
        (self.started_since_1970 + self.started.elapsed()).as_millis() as u64
    }

    /// Counts `sessions` as having been the same from `from_ms` to `to_ms`.
    fn add_sample(&self, sessions: &[SessionInfo], from_ms: u64, to_ms: u64) {
        let day = records::day_of(wall_clock());
        let mut sampled = self.sampled.lock();
        sampled.spans.extend(sessions, from_ms, to_ms);
        for (tenant, used) in tally::amounts(sessions, (to_ms - from_ms) as f64 / 1e3) {
            *sampled.unsaved.entry(day).or_default().entry(tenant.into()).or_default() += &used;
            *sampled.since_start.entry(tenant.into()).or_default() += used.total;
        }
    }
}
