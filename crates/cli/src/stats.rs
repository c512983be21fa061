//! What `run --stats` prints: the sum of the tallies that a program's processes have kept. [`outboard_pool::stats`] has
//! the layout of a tally.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use outboard_pool::stats::{TALLY_EXTENSION, TALLY_RECORD_WORDS, TALLY_TOTALS};

const LISTED_WAITS: usize = 20;

/// The counts of one or several processes.
#[derive(Debug, Default)]
pub struct Report {
    /// How many driver calls were made.
    pub calls: u64,
    /// How often a call waited for an answer from a worker.
    pub round_trips: u64,
    /// How much was sent to workers.
    pub sent_bytes: u64,
    /// How much was received from workers.
    pub received_bytes: u64,
    waits: Vec<Wait>,
}

/// How often, and for how long in all, one kind of call waited for the server.
#[derive(Debug, Default)]
struct Wait {
    call: String,
    count: u64,
    nanoseconds: u64,
}

impl Report {
    fn of_tally(bytes: &[u8]) -> Option<Report> {
        let (totals, records) = bytes.as_chunks::<8>().0.split_first_chunk::<TALLY_TOTALS>()?;
        let [calls, round_trips, sent_bytes, received_bytes] = totals.map(u64::from_ne_bytes);
        let wait = |[name @ .., count, nanoseconds]: &[[u8; 8]; TALLY_RECORD_WORDS]| Wait {
            call: String::from_utf8_lossy(name.as_flattened()).trim_end_matches('\0').into(),
            count: u64::from_ne_bytes(*count),
            nanoseconds: u64::from_ne_bytes(*nanoseconds),
        };
        let waits = records.as_chunks().0.iter().map(wait).filter(|wait| wait.count > 0).collect();
        Some(Report { calls, round_trips, sent_bytes, received_bytes, waits })
    }
}

/// The sum of several processes' reports. It displays as lines of `key=value` words.
#[derive(Debug, Default)]
pub struct Total {
    processes: u64,
    /// The sum. Its waits are merged by call, with the longest first.
    pub report: Report,
}

impl Total {
    /// Adds up the tallies in `folder`.
    pub fn of_folder(folder: &Path) -> Total {
        let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let tallies = paths.filter(|path| path.extension().is_some_and(|extension| extension == TALLY_EXTENSION));
        Total::of(tallies.filter_map(|path| Report::of_tally(&std::fs::read(path).ok()?)))
    }

    fn of(reports: impl IntoIterator<Item = Report>) -> Total {
        let mut total = Total::default();
        let mut waits = BTreeMap::<String, Wait>::new();
        for report in reports {
            total.processes += 1;
            total.report.calls += report.calls;
            total.report.round_trips += report.round_trips;
            total.report.sent_bytes += report.sent_bytes;
            total.report.received_bytes += report.received_bytes;
            for wait in report.waits {
                let sum = waits.entry(wait.call.clone()).or_insert_with(|| Wait { call: wait.call, ..Wait::default() });
                sum.count += wait.count;
                sum.nanoseconds += wait.nanoseconds;
            }
        }
        total.report.waits = waits.into_values().collect();
        total.report.waits.sort_by_key(|wait| std::cmp::Reverse(wait.nanoseconds));
        total
    }
}

impl fmt::Display for Total {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Report { calls, round_trips, sent_bytes, received_bytes, waits } = &self.report;
        writeln!(
            out,
            "outboard: stats: processes={} calls={calls} round_trips={round_trips} sent_bytes={sent_bytes} \
             received_bytes={received_bytes}",
            self.processes
        )?;
        for Wait { call, count, nanoseconds } in waits.iter().take(LISTED_WAITS) {
            writeln!(out, "outboard: wait: call={call} count={count} ms={:.3}", *nanoseconds as f64 / 1e6)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_add_up_with_the_longest_wait_first() {
        let wait = |call: &str, count, nanoseconds| Wait { call: call.into(), count, nanoseconds };
        let report = |waits| Report { calls: 10, round_trips: 3, sent_bytes: 100, received_bytes: 7, waits };
        let first = report(vec![wait("cuA", 1, 2_000_000), wait("cuB", 2, 1_500_000)]);
        assert_eq!(
            Total::of([first, report(vec![wait("cuB", 3, 1_000_000)])]).to_string(),
            "outboard: stats: processes=2 calls=20 round_trips=6 sent_bytes=200 received_bytes=14\n\
             outboard: wait: call=cuB count=5 ms=2.500\n\
             outboard: wait: call=cuA count=1 ms=2.000\n"
        );
    }
}
