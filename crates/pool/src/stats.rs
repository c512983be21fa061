//! What `run --stats` prints. Each client process counts in a file of a folder that `run` names, and `run` adds them
//! up. The file is mapped, so it is complete however the process ends.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use outboard_base::files::Durability;
use outboard_base::units::wall_clock;
use serde::{Deserialize, Serialize};

/// The variable that names the folder of reports.
pub const FOLDER_VARIABLE: &str = "OUTBOARD_STATS_DIR";
const LISTED_WAITS: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub calls: u64,
    pub round_trips: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub waits: Vec<Wait>,
}

/// How often, and for how long in all, one kind of call waited for the server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Wait {
    pub call: String,
    pub count: u64,
    pub nanoseconds: u64,
}

/// The folder, and a stamp that tells this program from others that have had its process id.
fn destination() -> Option<&'static (PathBuf, u128)> {
    static DESTINATION: OnceLock<Option<(PathBuf, u128)>> = OnceLock::new();
    let find = || {
        let folder = std::env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty())?;
        Some((folder.into(), wall_clock().as_nanos()))
    };
    DESTINATION.get_or_init(find).as_ref()
}

/// Whether this process runs under `run --stats`.
pub fn wanted() -> bool {
    destination().is_some()
}

/// A tally is words in the machine's byte order: a report's four totals in order, then a record for each call that has
/// waited. That holds its name, padded with zeros, then its count and its nanoseconds.
pub const TALLY_TOTALS: usize = 4;
pub const TALLY_NAME_WORDS: usize = 8;
pub const TALLY_RECORD_WORDS: usize = TALLY_NAME_WORDS + 2;
const TALLY_EXTENSION: &str = "tally";

/// Where this process should keep its tally, if anywhere.
pub fn tally_path() -> Option<PathBuf> {
    destination().map(|(folder, stamp)| folder.join(format!("{}-{stamp}.{TALLY_EXTENSION}", std::process::id())))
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

    /// Hands this process's figures to `run`, in place of any that it saved before.
    pub fn save(&self) {
        let Some((folder, stamp)) = destination() else { return };
        let path = folder.join(format!("{}-{stamp}.json", std::process::id()));
        let bytes = serde_json::to_vec(self).unwrap_or_default();
        if let Err(error) = outboard_base::files::replace(&path, &bytes, 0o600, Durability::Unsynced) {
            log::debug!("cannot save statistics in {}: {error}", folder.display());
        }
    }
}

/// The sum of several processes' reports. Displays as lines of `key=value` words.
#[derive(Debug, Default)]
pub struct Total {
    pub processes: u64,
    /// Its waits are merged by call, the longest first.
    pub report: Report,
}

impl Total {
    pub fn of_folder(folder: &Path) -> Total {
        let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        Total::of(paths.filter_map(|path| match path.extension()?.to_str()? {
            "json" => serde_json::from_slice(&std::fs::read(&path).ok()?).ok(),
            TALLY_EXTENSION => Report::of_tally(&std::fs::read(&path).ok()?),
            _ => None,
        }))
    }

    pub fn of(reports: impl IntoIterator<Item = Report>) -> Total {
        let mut total = Total::default();
        let mut waits = BTreeMap::<String, (u64, u64)>::new();
        for report in reports {
            total.processes += 1;
            total.report.calls += report.calls;
            total.report.round_trips += report.round_trips;
            total.report.sent_bytes += report.sent_bytes;
            total.report.received_bytes += report.received_bytes;
            for wait in report.waits {
                let sum = waits.entry(wait.call).or_default();
                *sum = (sum.0 + wait.count, sum.1 + wait.nanoseconds);
            }
        }
        let waits = waits.into_iter().map(|(call, (count, nanoseconds))| Wait { call, count, nanoseconds });
        total.report.waits = waits.collect();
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
        waits.iter().take(LISTED_WAITS).try_for_each(|Wait { call, count, nanoseconds }| {
            writeln!(out, "outboard: wait: call={call} count={count} ms={:.3}", *nanoseconds as f64 / 1e6)
        })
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
