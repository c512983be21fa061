//! Usage on disk: one file for each day, replaced atomically. A file that cannot be read is never written, and what
//! belongs in it waits in memory until it is mended or moved away.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use outboard_base::files;
use outboard_base::stored::{self, StoreError, Stored, Unknown};
use outboard_protocol::control::history::{Amounts, PageStart, UsageReport, UsageRow};
use outboard_protocol::control::{Answer, Reason, Refusal};
use serde::{Deserialize, Serialize};
use time::{Date, OffsetDateTime};

use super::tally::Used;

/// How many days a report covers unless it is told.
const DEFAULT_DAYS: i64 = 30;
/// The most rows in one page. With the longest names a row has under 800 bytes, so a page is half of what a control
/// message may be.
const PAGE_ROWS: usize = 10_000;

/// Usage by day, and then by the tenant's name.
pub type UsageByDay = BTreeMap<Date, BTreeMap<String, Used>>;

#[derive(Default, Serialize, Deserialize)]
struct DayFile {
    tenants: BTreeMap<String, Entry>,
    #[serde(flatten)]
    unknown: Unknown,
}

#[derive(Default, Serialize, Deserialize)]
struct Entry {
    #[serde(flatten)]
    amounts: Amounts,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    gpus: BTreeMap<String, Amounts>,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Stored for DayFile {
    const FORMAT: u32 = 1;
}

/// The folder of usage files.
pub struct Records {
    folder: PathBuf,
    /// The usage that could not be saved yet.
    waiting: UsageByDay,
    /// Why each day in `waiting` could not be saved.
    failures: BTreeMap<Date, String>,
}

/// Returns the day in UTC of a time.
pub fn day_of(since_1970: Duration) -> Date {
    OffsetDateTime::UNIX_EPOCH.saturating_add(time::Duration::seconds(since_1970.as_secs() as i64)).date()
}

/// Parses a day that is written exactly as `YYYY-MM-DD`.
fn parse_day(text: &str) -> Option<Date> {
    let [year, month, day] = text.split('-').collect::<Vec<_>>()[..] else { return None };
    let month = month.parse::<u8>().ok()?.try_into().ok()?;
    Date::from_calendar_date(year.parse().ok()?, month, day.parse().ok()?).ok().filter(|date| date.to_string() == text)
}

/// Returns the days that a request names. By default they are the last [`DEFAULT_DAYS`].
pub fn days(from: Option<&str>, to: Option<&str>, today: Date) -> Answer<RangeInclusive<Date>> {
    let refuse = |message: String| Refusal::new(Reason::Malformed, message);
    let parse = |name, text: Option<&str>, default| {
        let day = text.map_or(Some(default), parse_day);
        day.ok_or_else(|| refuse(format!("\"{name}\" is not a day; write it as {today}")))
    };
    let to = parse("to", to, today)?;
    let from = parse("from", from, to.saturating_sub(time::Duration::days(DEFAULT_DAYS - 1)))?;
    if from > to {
        return Err(refuse(format!("{from} is after {to}; give \"from\" a day that is no later than \"to\"")));
    }
    Ok(from..=to)
}

impl Records {
    /// Returns the records in `folder`, which is made when there is something to save.
    pub fn new(folder: PathBuf) -> Records {
        Records { folder, waiting: UsageByDay::new(), failures: BTreeMap::new() }
    }

    fn path(&self, day: Date) -> PathBuf {
        self.folder.join(format!("{day}.json"))
    }

    /// Adds `more` to the files, together with what could not be saved before.
    pub fn add(&mut self, more: UsageByDay) {
        for (day, tenants) in more {
            let waiting = self.waiting.entry(day).or_default();
            for (tenant, used) in tenants {
                *waiting.entry(tenant).or_default() += &used;
            }
        }
        for (day, tenants) in std::mem::take(&mut self.waiting) {
            let earlier_failure = self.failures.remove(&day);
            if let Err(error) = self.save(day, &tenants).map_err(|error| error.to_string()) {
                if earlier_failure.as_ref() != Some(&error) {
                    log::error!("{error}; until then, that day's usage is kept in memory");
                }
                self.failures.insert(day, error);
                self.waiting.insert(day, tenants);
            }
        }
    }

    fn save(&self, day: Date, tenants: &BTreeMap<String, Used>) -> Result<(), StoreError> {
        let path = self.path(day);
        files::create_private_dir(&self.folder).map_err(|cause| StoreError::Write { path: path.clone(), cause })?;
        let mut file: DayFile = stored::load(&path)?;
        for (tenant, more) in tenants {
            let entry = file.tenants.entry(tenant.clone()).or_default();
            let mut used = Used { total: entry.amounts, gpus: std::mem::take(&mut entry.gpus) };
            used += more;
            entry.amounts = used.total;
            entry.gpus = used.gpus;
        }
        stored::save(&path, &file)
    }

    /// Returns the days that have a file.
    fn stored_days(&self) -> io::Result<BTreeSet<Date>> {
        let listing = match std::fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeSet::new()),
            listing => listing?,
        };
        Ok(listing
            .flatten()
            .filter_map(|entry| parse_day(entry.file_name().to_str()?.strip_suffix(".json")?))
            .collect())
    }

    /// Returns the rows of the tenants for which `is_shown` holds: one page from `start`, or all rows if there is no
    /// `start`. With `by_gpu` the rows have their parts, each of which fills a page as a row does.
    pub fn report(
        &self,
        days: RangeInclusive<Date>,
        start: Option<&PageStart>,
        by_gpu: bool,
        is_shown: impl Fn(&str) -> bool,
    ) -> UsageReport {
        let mut report = UsageReport::default();
        report.problems.extend(self.failures.range(days.clone()).map(|(_, failure)| failure.clone()));
        let stored_days = match self.stored_days() {
            Ok(stored_days) => stored_days,
            Err(error) => {
                report.problems.push(format!("cannot read {}: {error}", self.folder.display()));
                return report;
            }
        };
        let most_rows = if start.is_some() { PAGE_ROWS } else { usize::MAX };
        let start = start.cloned().unwrap_or_default();
        let mut rows_read = 0;
        let mut rows_given = 0;
        for date in stored_days.into_iter().filter(|date| days.contains(date)) {
            let day = date.to_string();
            if day < start.day {
                continue;
            }
            // Rows that are not shown take time too.
            if rows_read >= most_rows {
                report.next = Some(PageStart { day, tenant: String::new() });
                return report;
            }
            let tenants = match stored::load::<DayFile>(&self.path(date)) {
                Ok(file) => file.tenants,
                Err(_) if self.failures.contains_key(&date) => continue,
                Err(error) => {
                    report.problems.push(error.to_string());
                    continue;
                }
            };
            rows_read += tenants.len();
            for (tenant, Entry { amounts, gpus, .. }) in tenants {
                if !is_shown(&tenant) || (day == start.day && tenant < start.tenant) {
                    continue;
                }
                if rows_given >= most_rows {
                    report.next = Some(PageStart { day, tenant });
                    return report;
                }
                let gpus = if by_gpu { gpus } else { BTreeMap::new() };
                rows_given += 1 + gpus.len();
                report.usage.push(UsageRow { day: day.clone(), tenant, amounts, gpus });
            }
        }
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_change_at_midnight_in_utc() {
        let day = |seconds| day_of(Duration::from_secs(seconds)).to_string();
        assert_eq!([day(1_709_251_199), day(1_709_251_200)], ["2024-02-29", "2024-03-01"]);
        assert_eq!(["2023-02-29", "2024-3-01", "", "2024-03-01-", "+2024-03-01"].map(parse_day), [None; 5]);
        let range = days(None, None, parse_day("2024-03-01").unwrap()).unwrap();
        assert_eq!(range.start().to_string(), "2024-02-01");
    }

    #[test]
    fn usage_waits_out_a_damaged_file_and_a_newer_releases_fields_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let mut records = Records::new(folder.path().into());
        let day = parse_day("2024-03-01").unwrap();
        let used = Used { total: Amounts { gpu_seconds: 2.0, ..Amounts::default() }, ..Used::default() };
        let more = || [(day, [("a".into(), used.clone())].into())].into();
        std::fs::write(records.path(day), "{").unwrap();
        records.add(more());
        assert_eq!(std::fs::read(records.path(day)).unwrap(), b"{");
        assert_eq!(records.report(day..=day, None, false, |_| true).problems.len(), 1);

        std::fs::write(records.path(day), r#"{"format":1,"tenants":{"a":{"gpu_seconds":1,"joules":7}}}"#).unwrap();
        records.add(more());
        let report = records.report(day..=day, None, false, |_| true);
        assert_eq!((report.usage[0].amounts.gpu_seconds, report.problems.len()), (5.0, 0));
        assert!(std::fs::read_to_string(records.path(day)).unwrap().contains("\"joules\": 7"));
    }
}
